//! Runs statements on the application's tables inside one transaction, with the settings that each of them needs.

mod lock_waits;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sqlx::postgres::PgRow;
use sqlx::{PgConnection, Row};

pub use self::lock_waits::EXCEED_LOCK_BUDGET;
use self::lock_waits::WaitLimit;
use super::ownership::TableId;
use super::sql::ctid::{self, Ctid, RowSet};
use super::sql::{Scope, fence};
use crate::database::{self, Deferring, Query, set_local};

/// The timeout for statements that read all of a tenant's rows in a table.
pub const COUNT_TIMEOUT: Duration = Duration::from_secs(3600);

/// The most subqueries or tables that one statement covers, so that planning it stays fast.
pub const QUERIES_AT_ONCE: usize = 32;

/// Which plans the planner may choose. Its statistics describe the average tenant, and still count the rows that have
/// been deleted, so left to itself it scans a whole table for a few rows, or for none.
#[derive(Clone, Copy, PartialEq)]
pub enum Planner {
    Unrestricted,
    NoTableScans,
    /// Nested loops over indexes. One plan then serves every tenant, and is cached.
    IndexLookups,
    /// Like `IndexLookups`, without the bitmap scans that would find all rows when only the first few are wanted.
    FirstRows,
    /// Bitmap scans, for many keys at once. They ask the index for all keys, and then read each page once and in order.
    Bitmaps,
}

impl Planner {
    /// Whether a statement is planned once for all parameter values, and that plan is cached.
    pub fn keeps_plans(self) -> bool {
        matches!(self, Self::IndexLookups | Self::FirstRows | Self::Bitmaps)
    }
}

/// The settings that are known to be in force, and so need not be sent again.
#[derive(Default)]
struct Settings {
    planner: Option<Planner>,
    replica_role: Option<bool>,
    forbids_pruning: Option<bool>,
    lock_timeout: Option<Duration>,
}

/// The rows that a statement of `sql::find` has located.
#[derive(Default)]
pub struct Located {
    pub to_delete: RowSet,
    /// Other tenants' rows, shared rows and retained rows.
    pub staying: RowSet,
}

impl Located {
    pub fn len(&self) -> usize {
        self.to_delete.len() + self.staying.len()
    }
}

pub struct Session<'a> {
    pub connection: Deferring<'a>,
    pub scope: Scope<'a>,
    /// The participant's `settings`.
    configured: &'a BTreeMap<String, String>,
    in_force: Settings,
    wait_limit: Option<WaitLimit>,
}

impl<'a> Session<'a> {
    /// `timeout` bounds each statement. The participant's `settings` may override it.
    pub async fn begin(
        connection: &'a mut PgConnection,
        scope: Scope<'a>,
        configured: &'a BTreeMap<String, String>,
        timeout: Duration,
    ) -> sqlx::Result<Self> {
        let mut connection = Deferring::new(connection);
        // With row security off, a query that a policy would filter fails, and cannot silently miss rows.
        connection.defer(format!(
            "SET LOCAL row_security = {}; SET LOCAL lock_timeout = {}; SET LOCAL statement_timeout = {}; SET LOCAL {} = on; {}",
            scope.model.relies_on_row_security,
            lock_waits::timeout_for_reads(scope.model).as_millis(),
            timeout.as_millis(),
            fence::BYPASS,
            database::CUSTOM_PLANS
        ));
        if !configured.is_empty() {
            set_local(connection.ready().await?, configured, Some(&scope.subject().key)).await?;
        }
        let in_force =
            Settings { planner: Some(Planner::Unrestricted), forbids_pruning: Some(false), ..Settings::default() };
        Ok(Self { connection, scope, configured, in_force, wait_limit: None })
    }

    /// Under the replica role, PostgreSQL runs no ordinary trigger and checks no foreign key.
    pub fn use_replica_role(&mut self, is_on: bool) {
        if self.scope.model.catalog.server.may_use_replica_role
            && self.in_force.replica_role.replace(is_on) != Some(is_on)
        {
            let role = if is_on { "replica" } else { "origin" };
            self.connection.defer(format!("SET LOCAL session_replication_role = {role}"));
        }
    }

    /// Must precede each statement that locks the `via` parents of this table's rows. See `plan::pruning`.
    pub fn before_locking_parents_of(&mut self, table: TableId) {
        let is_forbidden = self.scope.plan.tables[table].forbids_pruning;
        if self.in_force.forbids_pruning.replace(is_forbidden) != Some(is_forbidden) {
            let value = if is_forbidden { "off" } else { "DEFAULT" };
            self.connection.defer(format!("SET LOCAL enable_partition_pruning TO {value}"));
        }
    }

    /// Limits how many of the server's processes may share one query.
    pub fn limit_processes(&mut self, processes: u32) {
        let name = "'max_parallel_workers_per_gather'";
        let workers = format!("least(current_setting({name})::int, {})", processes - 1);
        self.connection.defer(format!("SELECT set_config({name}, {workers}::text, true)"));
    }

    /// Resets the participant's `settings`, row security and the statement timeout.
    pub async fn reset_settings(&mut self) -> sqlx::Result<()> {
        set_local(self.connection.ready().await?, self.configured, None).await?;
        self.in_force.lock_timeout = None;
        self.connection.defer("SET LOCAL row_security TO DEFAULT; SET LOCAL statement_timeout = 0");
        Ok(())
    }

    /// Returns the connection, set up for the next statement.
    pub async fn prepare(&mut self, planner: Planner) -> sqlx::Result<&mut PgConnection> {
        self.update_lock_timeout();
        if self.in_force.planner.replace(planner) != Some(planner) {
            let off_if = |is_off: bool| if is_off { "off" } else { "DEFAULT" };
            self.connection.defer(format!(
                "SET LOCAL enable_seqscan TO {}; SET LOCAL enable_hashjoin TO {joins}; SET LOCAL enable_mergejoin TO {joins};
                 SET LOCAL enable_indexscan TO {}; SET LOCAL enable_bitmapscan TO {}; SET LOCAL plan_cache_mode TO {}",
                off_if(planner != Planner::Unrestricted),
                off_if(planner == Planner::Bitmaps),
                off_if(planner == Planner::FirstRows),
                if planner.keeps_plans() { "force_generic_plan" } else { "DEFAULT" },
                joins = off_if(planner.keeps_plans())
            ));
        }
        self.connection.ready().await
    }

    /// Returns how many rows the query changed.
    pub async fn execute(&mut self, query: Query) -> sqlx::Result<usize> {
        Ok(query.execute(self.prepare(Planner::Unrestricted).await?).await?.rows_affected() as usize)
    }

    pub async fn row(&mut self, planner: Planner, query: Query) -> sqlx::Result<PgRow> {
        query.fetch_one(self.prepare(planner).await?).await
    }

    pub async fn value<T>(&mut self, query: Query) -> sqlx::Result<T>
    where
        T: for<'r> sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
    {
        self.row(Planner::Unrestricted, query).await?.try_get(0)
    }

    pub async fn count(&mut self, query: Query) -> sqlx::Result<usize> {
        Ok(self.value::<i64>(query).await? as usize)
    }

    pub async fn ctids(&mut self, planner: Planner, query: Query) -> sqlx::Result<BTreeSet<Ctid>> {
        Ok(ctid::parse(self.row(planner, query).await?.try_get(0)?))
    }

    /// Adds the rows that the query finds to `located`.
    pub async fn locate(&mut self, planner: Planner, query: Query, located: &mut Located) -> sqlx::Result<()> {
        for row in query.fetch_all(self.prepare(planner).await?).await? {
            let rows = if row.try_get(2)? { &mut located.to_delete } else { &mut located.staying };
            rows.add(row.try_get(0)?, ctid::parse(row.try_get(1)?));
        }
        Ok(())
    }

    /// Runs a `ROLLBACK TO`, and forgets which settings are in force, since the rollback undoes those changed since.
    pub async fn roll_back(&mut self, statements: &str) -> sqlx::Result<()> {
        self.in_force = Settings::default();
        self.connection.run(statements).await
    }

    /// Sets a savepoint, so that `release_read_locks` can release the table locks of the reads that follow.
    pub fn begin_reading(&mut self) {
        self.connection.defer("SAVEPOINT reading");
    }

    pub async fn release_read_locks(&mut self) -> sqlx::Result<()> {
        self.roll_back("ROLLBACK TO reading; RELEASE reading").await
    }
}
