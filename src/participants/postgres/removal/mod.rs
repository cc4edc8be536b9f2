//! Removing rows inside one transaction, so that nothing cascades and nothing is orphaned.
//!
//! `quick` deletes first and then looks for referrers, as a set. `careful` locks first, looks, deals
//! with what it finds, and then deletes. Whatever `quick` does not expect, it leaves to `careful`.

mod access;
pub mod batch;
mod careful;
mod delete;
pub mod finalize;
mod pinned;
mod places;
mod quick;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sqlx::{PgConnection, Row};

use self::places::{Place, Rows};
use super::catalog::Oid;
use super::model::{Leaf, Model};
use super::sql::{Sql, fence};
use crate::database::{self, Query, set_local};
use crate::domain::counts::Counts;
use crate::domain::fault::Fault;
use crate::domain::tenant::Subject;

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
            Trouble::Sql(error) if database::code(&error) == "42P01" => Fault::passing(Fault::from(error).summary),
            Trouble::Sql(error) => error.into(),
            Trouble::Fault(fault) | Trouble::TooMany(fault) | Trouble::InTheWay(fault) => fault,
            Trouble::Stale => Fault::passing("the schema keeps changing"),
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
}

/// One transaction's work for one tenant.
pub struct Work<'a> {
    pub connection: &'a mut PgConnection,
    pub model: &'a Model,
    pub sql: Sql<'a>,
    subject: &'a Subject,
    settings: &'a BTreeMap<String, String>,
    /// The leaves that are locked, and whose entries in the catalog were found unchanged.
    trusted: BTreeSet<Oid>,
    pub removed: Counts,
    /// Rows deleted or updated.
    touched: usize,
    saved_keys: u64,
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
            "SET LOCAL row_security = {}; SET LOCAL lock_timeout = '1s'; SET LOCAL statement_timeout = {}; SET LOCAL {} = on",
            model.row_security(),
            timeout.as_millis(),
            fence::PASS
        );
        database::run(connection, setup).await?;
        set_local(connection, settings, Some(&subject.key)).await?;
        let (sql, trusted, removed) = (Sql::new(model, subject), BTreeSet::new(), Counts::default());
        Ok(Self {
            connection,
            model,
            sql,
            subject,
            settings,
            trusted,
            removed,
            touched: 0,
            saved_keys: 0,
            scanning: Duration::ZERO,
        })
    }

    /// Removes these rows of one leaf, and with them the tenant's rows that still refer to them.
    async fn remove(&mut self, leaf: &Leaf, places: Vec<Place>, pinned: &Rows) -> Attempt<Outcome> {
        if places.is_empty() || (leaf.quick && self.remove_quickly(leaf, &places).await?) {
            return Ok(Outcome::Gone);
        }
        self.remove_carefully(Rows::of(leaf.oid, places), pinned).await
    }

    /// Locks the leaf, and only then believes what the model says of its keys and triggers.
    async fn trust(&mut self, oid: Oid) -> Attempt<&'a Leaf> {
        let leaf = self.model.leaves.get(&oid).ok_or(Trouble::Stale)?;
        if !self.trusted.contains(&oid) {
            self.run(self.sql.lock_table(leaf)).await?;
            let lineage: Vec<Oid> = self.model.catalog.lineage(oid).map(|relation| relation.oid).collect();
            if !self.model.catalog.still_holds(self.connection, &lineage).await? {
                return Err(Trouble::Stale);
            }
            self.trusted.insert(oid);
        }
        Ok(leaf)
    }

    /// The statement that turns triggers and foreign keys off or on.
    fn triggers(&self, silent: bool) -> &'static str {
        match (self.model.catalog.may_skip_triggers, silent) {
            (true, true) => "SET LOCAL session_replication_role = replica",
            (true, false) => "SET LOCAL session_replication_role = origin",
            (false, _) => "",
        }
    }

    async fn run(&mut self, sql: impl Into<String>) -> sqlx::Result<()> {
        database::run(self.connection, sql).await
    }

    pub async fn value<T>(&mut self, query: Query) -> sqlx::Result<T>
    where
        T: for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
    {
        query.fetch_one(&mut *self.connection).await?.try_get(0)
    }

    /// For a query that has an index, and that the planner might still answer with a scan.
    async fn by_index<T>(&mut self, query: Query) -> sqlx::Result<T>
    where
        T: for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
    {
        self.run("SET LOCAL enable_seqscan = off").await?;
        let value = self.value(query).await?;
        self.run("SET LOCAL enable_seqscan TO DEFAULT").await?;
        Ok(value)
    }

    /// Counts the rows of a `FROM … WHERE …`.
    pub async fn count(&mut self, rows: &str) -> sqlx::Result<u64> {
        Ok(self.value::<i64>(self.sql.query(format!("SELECT count(*) {rows}"))).await? as u64)
    }

    async fn places(&mut self, query: Query) -> sqlx::Result<Vec<Place>> {
        Ok(places::parse(&self.value::<String>(query).await?))
    }

    /// Reads leaves, addresses and ownership. Returns the tenant's rows, then the others.
    async fn rows(&mut self, query: Query) -> sqlx::Result<(Rows, Rows)> {
        let (mut ours, mut others) = (Rows::default(), Rows::default());
        for row in query.fetch_all(&mut *self.connection).await? {
            let (leaf, place): (Oid, &str) = (row.try_get(0)?, row.try_get(1)?);
            let side = if row.try_get(2)? { &mut ours } else { &mut others };
            side.extend(places::parse(place).into_iter().map(|place| (leaf, place)));
        }
        Ok((ours, others))
    }
}
