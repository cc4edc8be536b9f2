//! Removing rows inside one transaction, so that nothing cascades and nothing is orphaned.
//!
//! `quick` deletes first and then looks for referrers, as a set. `careful` locks first, looks, deals
//! with what it finds, and then deletes. Whatever `quick` does not expect, it leaves to `careful`.

mod access;
pub mod batch;
mod careful;
pub mod cursor;
mod delete;
pub mod finalize;
pub mod pace;
mod pinned;
mod places;
mod quick;
pub mod read_ahead;
mod session;
mod strategy;
mod strip;
mod timing;
pub mod waits;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sqlx::PgConnection;

use self::places::{Place, Rows};
use self::quick::{Quick, Seed};
use super::catalog::Oid;
use super::model::{Leaf, Model, TableId};
use super::sql::{Aim, Sql, fence};
use crate::database::{self, Deferring, set_local};
use crate::domain::fault::Fault;
use crate::domain::tenant::Subject;
use crate::store::tallies::Tally;

/// In one statement, so that planning it stays quick.
pub const QUERIES_AT_ONCE: usize = 32;

pub enum Trouble {
    Sql(sqlx::Error),
    Fault(Fault),
    /// The catalog has changed since the model was built.
    Stale,
    /// Fewer rows at a time may get past this.
    TooMany(Fault),
    /// Rows that are not the tenant's, or not its alone, stand in the way.
    InTheWay(Fault),
}

impl From<sqlx::Error> for Trouble {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl From<Fault> for Trouble {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Trouble> for Fault {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            // A partition was dropped, say. The next attempt reads the catalog again.
            Trouble::Sql(error) if database::code(&error) == "42P01" => Fault::transient(Fault::from(error).summary),
            Trouble::Sql(error) => error.into(),
            Trouble::Fault(fault) | Trouble::TooMany(fault) | Trouble::InTheWay(fault) => fault,
            Trouble::Stale => Fault::transient("the schema keeps changing"),
        }
    }
}

/// Bad data, a violated constraint, a missing right, column or function, or an error that a function raised.
fn is_refusal(error: &sqlx::Error) -> bool {
    let code = database::code(error);
    database::is_raised(error)
        || (code != "42P01" && ["22", "23", "42", "P0"].iter().any(|class| code.starts_with(class)))
}

impl Trouble {
    /// Adds to an error that the application's own triggers can cause.
    fn explained(self, explain: impl FnOnce(Fault) -> Fault) -> Self {
        match self {
            Self::Sql(error) if is_refusal(&error) => Self::Fault(explain(error.into())),
            other => other,
        }
    }
}

pub type Attempt<T> = Result<T, Trouble>;

#[derive(PartialEq)]
enum Outcome {
    /// The rows are gone, or are no longer the tenant's.
    Gone,
    /// Something that stood in their way has been dealt with. Pick them again.
    Again,
    /// Nothing was done: too many rows would ride along.
    Overloaded,
}

/// One transaction's work for one tenant.
pub struct Work<'a> {
    pub connection: Deferring<'a>,
    pub model: &'a Model,
    pub sql: Sql<'a>,
    subject: &'a Subject,
    settings: &'a BTreeMap<String, String>,
    /// The leaves that are locked, and whose entries in the catalog were found unchanged.
    trusted: Vec<Oid>,
    /// As in the cursor.
    hitching: Vec<Oid>,
    in_force: session::Settings,
    mark: session::Mark,
    wait_limit: Option<waits::WaitLimit>,
    /// The relations that count against the lock budget.
    reserved: BTreeSet<Oid>,
    /// The application's delete triggers that have run, each with its table.
    triggers_run: BTreeSet<String>,
    /// Written last, since every lane updates the same rows.
    tallies: Vec<Tally>,
    strategies: Vec<(strategy::Strategy, TableId, usize)>,
    /// Rows deleted or updated.
    touched: usize,
    saved_keys: u64,
    /// Finalization has found that retained rows keep the tenant's own.
    pub row_stays: bool,
    /// Time spent scanning whole tables for referrers, which a smaller batch would not save.
    scanning: Duration,
}

impl<'a> Work<'a> {
    /// `timeout` bounds each statement. The participant's `settings` may override both timeouts.
    pub async fn begin(
        connection: &'a mut PgConnection,
        model: &'a Model,
        subject: &'a Subject,
        settings: &'a BTreeMap<String, String>,
        timeout: Duration,
    ) -> sqlx::Result<Self> {
        let setup = format!(
            "SET LOCAL row_security = {}; SET LOCAL lock_timeout = {}; SET LOCAL statement_timeout = {}; SET LOCAL {} = on; {}",
            model.row_security(),
            waits::when_reading(model).as_millis(),
            timeout.as_millis(),
            fence::PASS,
            database::PLANNED
        );
        let mut connection = Deferring::new(connection);
        connection.defer(setup);
        if !settings.is_empty() {
            set_local(connection.ready().await?, settings, Some(&subject.key)).await?;
        }
        Ok(Self {
            connection,
            model,
            sql: Sql::new(model, subject),
            subject,
            settings,
            trusted: Vec::new(),
            hitching: Vec::new(),
            in_force: session::Settings::at_start(),
            mark: session::Mark::default(),
            wait_limit: None,
            reserved: BTreeSet::new(),
            triggers_run: BTreeSet::new(),
            tallies: Vec::new(),
            strategies: Vec::new(),
            touched: 0,
            saved_keys: 0,
            row_stays: false,
            scanning: Duration::ZERO,
        })
    }

    /// Removes these rows of one leaf, and with them the tenant's rows that still refer to them.
    /// With `rides`, it is for the caller to deal with more of those than there is `room` for.
    async fn remove(
        &mut self,
        leaf: &'a Leaf,
        places: Vec<Place>,
        pinned: &Rows,
        (room, rides): (usize, bool),
    ) -> Attempt<Outcome> {
        if places.is_empty() {
            return Ok(Outcome::Gone);
        }
        if self.sql.aim == Aim::Stripping {
            return self.strip(&Rows::of(leaf.oid, places)).await;
        }
        if leaf.quick {
            match self.remove_quickly(leaf, Seed::Places(&places), room).await? {
                Quick::Gone(_) => return Ok(Outcome::Gone),
                Quick::Overloaded if rides => return Ok(Outcome::Overloaded),
                Quick::Overloaded | Quick::NeedsCare => {}
            }
        }
        self.remove_carefully(Rows::of(leaf.oid, places), pinned).await
    }
}
