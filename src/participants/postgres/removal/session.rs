//! Runs statements, and keeps the transaction's settings as each needs them.

use std::time::Duration;

use sqlx::Row;
use sqlx::postgres::PgRow;

use super::places::{self, Place, Rows};
use super::{Attempt, Trouble, Work};
use crate::database::Query;
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::model::{Claim, Leaf, Reference};

/// What the planner may do. Its statistics describe the average tenant, and still count the rows
/// that are gone, so left alone it scans a whole table for a few rows, or for none.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Any,
    Indexes,
    /// Nor may it read a whole index to join it. One plan then serves every tenant.
    Lookups,
    /// Nor may it ask the index for all rows, when only the first are wanted.
    FirstFew,
    /// For many keys at once: it asks the index for all, and then reads each page once, in order and ahead.
    Bitmaps,
}

/// The settings that are known to be in force.
#[derive(Default)]
pub(super) struct Settings {
    access: Option<Access>,
    silent: Option<bool>,
    pub lock_timeout: Option<Duration>,
}

impl Settings {
    pub fn at_start() -> Self {
        Self { access: Some(Access::Any), ..Self::default() }
    }
}

/// How much had been done when a step's savepoint was set.
#[derive(Clone, Copy, Default)]
pub(super) struct Mark {
    /// In its name, so that a step whose own was never set cannot undo the one before it.
    step: usize,
    touched: usize,
    tallies: usize,
    strategies: usize,
    trusted: usize,
}

impl Work<'_> {
    /// What came before can no longer be undone.
    pub(super) fn begin_step(&mut self) {
        if self.mark.step > 0 {
            self.connection.defer(format!("RELEASE step_{}", self.mark.step));
        }
        let step = self.mark.step + 1;
        self.mark = Mark {
            step,
            touched: self.touched,
            tallies: self.tallies.len(),
            strategies: self.strategies.len(),
            trusted: self.trusted.len(),
        };
        self.connection.defer(format!("SAVEPOINT step_{step}"));
    }

    pub(super) async fn undo_step(&mut self) -> sqlx::Result<()> {
        self.touched = self.mark.touched;
        self.tallies.truncate(self.mark.tallies);
        self.strategies.truncate(self.mark.strategies);
        // Their locks go with the rollback.
        self.trusted.truncate(self.mark.trusted);
        self.roll_back(&format!("ROLLBACK TO step_{}", self.mark.step)).await
    }

    pub(super) async fn roll_back(&mut self, sql: &str) -> sqlx::Result<()> {
        self.in_force = Settings::default();
        self.run(sql).await
    }

    /// Locks these leaves, and only then believes what the model says of their keys and triggers.
    pub(super) async fn trust(&mut self, oids: &[Oid]) -> Attempt<()> {
        let new: Vec<Oid> = oids.iter().copied().filter(|oid| !self.trusted.contains(oid)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let lock = |oid| self.model.leaves.get(oid).map(|leaf| self.sql.lock_table(leaf)).ok_or(Trouble::Stale);
        let locks: Vec<String> = new.iter().map(lock).collect::<Attempt<_>>()?;
        self.limit_wait();
        self.connection.defer(locks.join("; "));
        let mut lineage: Vec<Oid> =
            new.iter().flat_map(|oid| self.model.catalog.lineage(*oid)).map(|relation| relation.oid).collect();
        lineage.sort_unstable();
        lineage.dedup();
        if !self.model.catalog.still_holds(self.connection.ready().await?, &lineage).await? {
            return Err(Trouble::Stale);
        }
        self.trusted.extend(new);
        Ok(())
    }

    /// Turns triggers and foreign keys off or on.
    pub(super) fn silence(&mut self, silent: bool) {
        if self.model.catalog.server.may_skip_triggers && self.in_force.silent.replace(silent) != Some(silent) {
            let role = if silent { "replica" } else { "origin" };
            self.connection.defer(format!("SET LOCAL session_replication_role = {role}"));
        }
    }

    pub(super) fn allow(&mut self, access: Access) {
        self.limit_wait();
        if self.in_force.access.replace(access) == Some(access) {
            return;
        }
        let (scans, joins, row_by_row, bitmaps, plans) = match access {
            Access::Any => ("DEFAULT", "DEFAULT", "DEFAULT", "DEFAULT", "DEFAULT"),
            Access::Indexes => ("off", "DEFAULT", "DEFAULT", "DEFAULT", "DEFAULT"),
            Access::Lookups => ("off", "off", "DEFAULT", "DEFAULT", "force_generic_plan"),
            Access::FirstFew => ("off", "off", "DEFAULT", "off", "force_generic_plan"),
            Access::Bitmaps => ("off", "off", "off", "DEFAULT", "force_generic_plan"),
        };
        self.connection.defer(format!(
            "SET LOCAL enable_seqscan TO {scans}; SET LOCAL enable_hashjoin TO {joins}; SET LOCAL enable_mergejoin TO {joins};
             SET LOCAL enable_indexscan TO {row_by_row}; SET LOCAL enable_bitmapscan TO {bitmaps}; SET LOCAL plan_cache_mode TO {plans}"
        ));
    }

    pub(super) fn access_to_referrers(&self, reference: &Reference) -> Access {
        if self.model.is_looked_up(reference) { Access::Lookups } else { Access::Any }
    }

    /// Where it makes no difference, the same as for the statements around it.
    pub(super) fn access_by_address(&self, leaf: &Leaf) -> Access {
        let by_columns = self.model.tables[leaf.table].claims.iter().all(|claim| matches!(claim, Claim::Column { .. }));
        if by_columns && leaf.triggers.is_empty() { Access::Lookups } else { Access::Any }
    }

    pub(super) async fn run(&mut self, sql: impl Into<String>) -> sqlx::Result<()> {
        self.connection.run(sql).await
    }

    /// Returns how many rows it changed.
    pub(super) async fn execute(&mut self, query: Query) -> sqlx::Result<u64> {
        self.allow(Access::Any);
        Ok(query.execute(self.connection.ready().await?).await?.rows_affected())
    }

    pub(super) async fn row(&mut self, access: Access, query: Query) -> sqlx::Result<PgRow> {
        self.allow(access);
        query.fetch_one(self.connection.ready().await?).await
    }

    pub async fn value<T>(&mut self, query: Query) -> sqlx::Result<T>
    where
        T: for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
    {
        self.row(Access::Any, query).await?.try_get(0)
    }

    /// Limits the server's processes that may share one query.
    pub fn use_at_most(&mut self, processes: u32) {
        let (helpers, most) = ("'max_parallel_workers_per_gather'", processes - 1);
        self.connection
            .defer(format!("SELECT set_config({helpers}, least(current_setting({helpers})::int, {most})::text, true)"));
    }

    /// Runs a query that may hold the configuration's own SQL, and sees to it that this writes nothing.
    pub async fn read(&mut self, sql: String) -> sqlx::Result<Vec<i64>> {
        self.connection.defer("SET TRANSACTION READ ONLY");
        self.value(self.sql.query(sql)).await
    }

    /// Like `read`, by index lookups alone, and for no longer than `timeout` whatever `settings` say.
    pub async fn read_by_index(&mut self, sql: String, timeout: Duration) -> sqlx::Result<Vec<i64>> {
        self.connection
            .defer(format!("SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = {}", timeout.as_millis()));
        self.row(Access::Lookups, self.sql.prepared(sql)).await?.try_get(0)
    }

    /// Counts the rows of a `FROM … WHERE …`.
    pub async fn count(&mut self, rows: &str) -> sqlx::Result<u64> {
        Ok(self.value::<i64>(self.sql.query(format!("SELECT count(*) {rows}"))).await? as u64)
    }

    pub(super) async fn places(&mut self, access: Access, query: Query) -> sqlx::Result<Vec<Place>> {
        Ok(places::parse(self.row(access, query).await?.try_get(0)?))
    }

    /// Reads leaves, addresses and ownership. Returns the tenant's rows, then the others.
    pub(super) async fn rows(&mut self, access: Access, query: Query) -> sqlx::Result<(Rows, Rows)> {
        self.allow(access);
        let (mut ours, mut others) = (Rows::default(), Rows::default());
        for row in query.fetch_all(self.connection.ready().await?).await? {
            let (leaf, place): (Oid, &str) = (row.try_get(0)?, row.try_get(1)?);
            let side = if row.try_get(2)? { &mut ours } else { &mut others };
            side.extend(places::parse(place).into_iter().map(|place| (leaf, place)));
        }
        Ok((ours, others))
    }
}
