//! The owners of tenant data. Each states its manifest, removes one batch, and counts what is left.

pub mod http;
pub mod ids;
pub mod postgres;
pub mod s3;
pub mod tagged;

use std::time::Duration;

use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::domain::blocker::Blocker;
use crate::domain::counts::{Counts, Removed};
use crate::domain::fault::{Fault, FaultKind, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;

/// What follows a batch. A cursor is the participant's own note of where it is.
pub enum Next {
    More(Value),
    /// Run `lanes` side by side, each until it is done, and go on at `then`.
    Split {
        lanes: Vec<Value>,
        then: Value,
    },
    /// This lane of a split ends early, and the split goes on at this cursor instead.
    Abandoned(Value),
    Done,
    NotApplicable,
    /// The batch's removals count, but then it met this. The next attempt may need another cursor.
    Stopped(Fault, Option<Value>),
}

pub struct Batch {
    pub removed: Removed,
    /// For metrics: rows or objects removed by this batch alone.
    pub size: u64,
    /// Whether it got any nearer to the end.
    pub progressed: bool,
    pub next: Next,
    /// For a lane of a split: two cursors that together cover the one in `More`.
    pub halves: Option<[Value; 2]>,
    pub rest: Option<Rest>,
    /// An estimate of what the participant still has to remove.
    pub left: Option<u64>,
}

/// How long a participant asks us to leave it alone.
pub struct Rest {
    pub wait: Duration,
    pub why: String,
}

impl Batch {
    /// For a store that keeps no tally.
    fn of(removed: Counts, next: Next) -> Self {
        let progressed = !removed.is_empty() || !matches!(next, Next::Stopped(..));
        Self {
            size: removed.sum(),
            removed: Removed::Now(removed),
            progressed,
            next,
            halves: None,
            rest: None,
            left: None,
        }
    }
}

#[derive(Default)]
pub struct Inventory {
    pub left: Counts,
    /// What the tenant's rows referred to or named, and what stays because others use it too.
    pub spared: Counts,
    /// Some of the tenant's data could only be found by saved keys, and those are gone.
    pub is_incomplete: bool,
    /// The exact count of all removals, where the participant keeps one.
    pub tally: Option<Counts>,
}

/// What a purge would do, for `plan`.
#[derive(Default)]
pub struct Preview {
    pub order: Vec<String>,
    pub counts: Counts,
    /// What the tenant refers to or names, and what stays because others use it too.
    pub stays: Counts,
    pub retained: Vec<Kept>,
    pub owners: Vec<Ownership>,
}

/// Rows that a rule retains.
#[derive(Serialize)]
pub struct Kept {
    pub resource: String,
    pub rows: u64,
    /// The keys that they name.
    pub objects: u64,
    pub why: String,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub period: Duration,
}

fn seconds<S: serde::Serializer>(period: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_u64(period.as_secs())
}

/// How a resource comes to be the tenant's.
pub struct Ownership {
    pub resource: String,
    /// Another resource, or else the tenant itself.
    pub owner: Option<String>,
    pub how: String,
    /// It goes only with the last row that refers to it.
    pub shared: bool,
}

/// Something that `check` has to say.
pub struct Finding {
    /// Whether a purge would fail or be wrong, rather than slow or worth knowing about.
    pub error: bool,
    pub kind: &'static str,
    pub message: String,
    /// A statement that puts it right.
    pub fix: Option<String>,
    /// The table that lacks an index, if this finding is the advice to add one.
    pub unindexed_table: Option<String>,
}

impl Finding {
    /// A store that is out of reach stays an error of its own.
    fn about(manifest: Result<Manifest>) -> Result<Vec<Self>> {
        match manifest {
            Err(fault) if fault.kind == FaultKind::Blocked => Ok(vec![Self::error("manifest", fault.to_string())]),
            other => other.map(|_| Vec::new()),
        }
    }

    pub fn error(kind: &'static str, message: String) -> Self {
        Self { error: true, kind, message, fix: None, unindexed_table: None }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.fix {
            Some(fix) => write!(out, "{}. Run: {fix}", self.message),
            None => out.write_str(&self.message),
        }
    }
}

#[async_trait]
pub trait Participant: Send + Sync {
    /// Its address and rules, without secrets, as they go into a plan.
    fn rules(&self) -> Value;

    /// Whether this participant could remove what one with the `other` rules holds.
    fn reaches_the_store_of(&self, other: &Value) -> bool {
        let own = self.rules();
        // A database has its own record of whether it is a copy.
        own["kind"] != "postgres"
            && ["kind", "address", "endpoint", "bucket"].iter().all(|name| own[name] == other[name])
    }

    /// Read afresh from the store. Blocked where the rules do not fit it.
    async fn manifest(&self) -> Result<Manifest>;

    /// This participant's part of the preflight: all that would stop this tenant's purge part-way, or leave its
    /// data behind. It writes nothing. `manifest` has passed. What belongs to the `leaving` tenants is no blocker,
    /// since they are purged first.
    async fn blockers(&self, _subject: &Subject, _leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
        Ok(Vec::new())
    }

    /// Runs before any participant has removed anything for this job.
    async fn prepare(&self, _: &Authority) -> Result<()> {
        Ok(())
    }

    /// What the application's rows know it by.
    fn ids(&self) -> Option<&ids::Ids> {
        None
    }

    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch>;

    /// Counts afresh. What cannot be counted is a fault, never a zero.
    async fn inventory(&self, subject: &Subject) -> Result<Inventory>;

    async fn preview(&self, subject: &Subject) -> Result<Preview> {
        let order = self.manifest().await?.resources;
        let Inventory { left, spared, .. } = self.inventory(subject).await?;
        Ok(Preview { order, counts: left, stays: spared, ..Preview::default() })
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        Finding::about(self.manifest().await)
    }
}

/// A cursor that cannot be read, as after an upgrade, starts the participant again from the top.
fn read_cursor<T: DeserializeOwned + Default>(cursor: Option<&Value>) -> T {
    cursor.and_then(|value| T::deserialize(value).ok()).unwrap_or_default()
}

fn write_cursor(cursor: &impl Serialize) -> Value {
    serde_json::to_value(cursor).expect("a cursor is plain data")
}
