//! Participants: the stores and services that hold tenant data.
//!
//! The workflow knows them only through the [`Participant`] trait. The one exception is the [`TenantDatabase`], which
//! has the tenant's own row and so takes part in the last transaction. `sections.rs` says how to add a kind.

mod answers;
mod assembly;
mod cursor;
pub mod http;
pub mod ids;
pub mod postgres;
pub mod s3;
mod sections;
pub mod tagged;

use std::any::Any;

use async_trait::async_trait;
use serde_json::Value;
use uuid::Uuid;

pub use self::answers::{Batch, Delay, Finding, FindingKind, Inventory, Next, Ownership, Preview, RetainedRows};
pub use self::assembly::{Assembly, Context, LocatedDatabase, Participants, locate};
use self::cursor::{VersionedCursor, read_cursor, try_read_cursor, write_cursor};
pub use self::postgres::tenant_database::{Finalized, TenantDatabase};
pub use self::sections::{Section, Sections};
use crate::database::Database;
use crate::domain::blocker::Blocker;
use crate::domain::fault::Result;
use crate::domain::plan::{Manifest, Plan};
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;
use crate::store::requests::Request;

/// A store or service that holds tenant data.
///
/// Four methods are required: [`rules`](Self::rules), [`manifest`](Self::manifest), [`remove`](Self::remove) and
/// [`inventory`](Self::inventory). A purge calls them and the others in this order:
///
/// 1. The preflight, while the request can still be cancelled: `probe`, `manifest`, `blockers`.
/// 2. The step `prepare`: `manifest`, `prepare`.
/// 3. The step `remove`, once for each batch: `remove`.
/// 4. The step `verify`: `manifest`, `inventory`, `retained`. If anything is left, the purge goes back to 3.
/// 5. The recounts, hours and days after completion: `inventory`.
///
/// Any call may be repeated after a crash, and the next may be made by another process. So each method must be safe
/// to repeat, and must keep its state in the cursor or the store, never in memory.
///
/// A transient fault is retried with a growing delay. A blocked fault fails the request until an operator retries it.
/// A fault's summary is stored and shown, so it must hold no tenant data and no secret.
#[async_trait]
pub trait Participant: Any + Send + Sync {
    /// Returns the participant's `kind`, its address and its rules as a JSON object, without secrets.
    ///
    /// They are stored in each job's plan. A worker whose own rules differ from the plan's does no work for that job.
    fn rules(&self) -> Value;

    /// Asks the store which resources it has, such as its tables, in removal order.
    ///
    /// The answer is stored in the job's plan, and the job fails if a later one differs. It must not come from a
    /// cache. Return a blocked fault if the rules do not fit the store.
    async fn manifest(&self) -> Result<Manifest>;

    /// Removes one bounded batch of the tenant's data, and nothing of any other tenant's.
    ///
    /// The `authority` proves that the tenant is being deleted, and was checked just before this call. `planned` is
    /// the manifest in the job's plan. `cursor` is what the previous batch returned, or nothing at the start of a
    /// pass; read it with `read_cursor`.
    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch>;

    /// Counts what the store still has of the tenant, without relying on what `remove` has reported.
    ///
    /// A zero lets the purge complete, so whatever cannot be counted must be a fault.
    async fn inventory(&self, subject: &Subject) -> Result<Inventory>;

    /// Fails at once if the store is out of reach. Implement it if the other methods would keep trying for long.
    async fn probe(&self) -> Result<()> {
        Ok(())
    }

    /// Finds everything that would stop this tenant's purge part-way, or leave its data behind. It must write nothing.
    ///
    /// It is called only after `manifest` has succeeded. The `leaving` tenants are purged before this one, so their
    /// data does not block it.
    async fn blockers(&self, _subject: &Subject, _leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
        Ok(Vec::new())
    }

    /// Gets ready for a job. It is called before any participant has removed anything for that job.
    async fn prepare(&self, _authority: &Authority) -> Result<()> {
        Ok(())
    }

    /// Whether this release can read the stored cursor of a parallel lane; see `try_read_cursor`.
    ///
    /// Only a participant that answers [`Next::Split`] needs to implement this. If it returns false, the workflow ends
    /// that lane without calling `remove`, and the first lane starts the participant's removal again.
    fn can_resume(&self, _cursor: &Value) -> bool {
        true
    }

    /// A background task that runs for as long as a worker handles this participant's batches. It is restarted if it
    /// fails.
    async fn run_in_background(&self) -> Result<()> {
        std::future::pending().await
    }

    /// Returns the participant's `ids` query, if it knows tenants by values that are in the application's rows. The
    /// workflow then saves those values before it removes the rows.
    fn ids(&self) -> Option<&ids::Ids> {
        None
    }

    /// Whether this store holds rows, which may name objects in other participants.
    ///
    /// Such a store is counted again before the next participant starts, so that no object is removed while a late row
    /// names it. Any other store is assumed to spare objects for as long as another tenant has a row. So if it has
    /// spared something while another purge completed, it is verified again.
    fn holds_rows(&self) -> bool {
        false
    }

    /// Returns the participant's own records of purges, if it keeps any in its store.
    fn bookkeeping(&self) -> Option<&dyn Bookkeeping> {
        None
    }

    /// Whether any rule retains some of a tenant's records. If not, `retained` is never called.
    fn may_retain(&self) -> bool {
        false
    }

    /// Counts the tenant's records that the rules retain, for the receipt. `inventory` must leave them out.
    async fn retained(&self, _subject: &Subject) -> Result<Vec<RetainedRows>> {
        Ok(Vec::new())
    }

    /// Whether this participant could remove the data of one that has the `other` rules.
    ///
    /// A copy of the control database refuses to run while this is true for any participant of its original.
    fn reaches_the_store_of(&self, other: &Value) -> bool {
        let own = self.rules();
        // A store with bookkeeping has its own record of whether it is a copy.
        self.bookkeeping().is_none()
            && ["kind", "address", "endpoint", "bucket"].iter().all(|name| own[name] == other[name])
    }

    /// Says what a purge of the tenant would do, for the command `plan`. It must write nothing.
    async fn preview(&self, subject: &Subject) -> Result<Preview> {
        let order = self.manifest().await?.resources;
        let Inventory { left, spared, .. } = self.inventory(subject).await?;
        Ok(Preview { order, counts: left, stays: spared, ..Preview::default() })
    }

    /// Compares the rules with the store, for the command `check`. It must write nothing.
    async fn findings(&self) -> Result<Vec<Finding>> {
        Finding::about(self.manifest().await)
    }
}

/// The records that a participant keeps in its own store, so that they commit together with its batches: the job's
/// authority, the exact count of what was removed, and the saved keys.
#[async_trait]
pub trait Bookkeeping: Send + Sync {
    /// Returns the database in which `migrate` installs the local schema, and in which `adopt` records the identity.
    fn database(&self) -> &Database;

    /// Fails unless `migrate` has run in this store, and the store is not a copy.
    async fn require_ready(&self) -> Result<()>;

    /// Hands the saved keys of an `earlier` request to the subject's request, which purges the same tenant again.
    async fn inherit_saved_keys(&self, earlier: Uuid, subject: &Subject) -> Result<()>;

    /// Names the rules that have saved keys here under the `old` plan, and that the `new` plan has dropped or changed.
    /// A retry is refused unless an operator waives each of these names.
    async fn abandoned_rules(&self, subject: &Subject, old: &Plan, new: &Plan) -> Result<Vec<String>>;

    /// Whether this store's tally already includes what a participant with the `other` rules has removed, as it does
    /// when the participant has only been renamed.
    fn has_the_count_of(&self, other: &Value) -> bool;

    /// Closes the authority of a request that has ended, and drops its records. The saved keys must stay while
    /// `request.keys_until` is set, because recounts need them; this is called again when that has passed.
    async fn clean_up(&self, request: &Request) -> Result<()>;

    /// Accepts writes for a tenant key again, because the key that the `ended` requests purged now belongs to a live
    /// tenant.
    async fn open_fences(&self, tenant: &str, ended: &[Uuid]) -> Result<()>;
}
