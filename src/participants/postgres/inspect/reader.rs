//! Runs read-only queries about one tenant. Counts share a transaction as far as the lock budget allows.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sqlx::postgres::PgRow;
use sqlx::{PgConnection, Row};

use crate::database::catalog::Oid;
use crate::database::{self, Query};
use crate::domain::counts::Counts;
use crate::domain::fault::{Result, Within};
use crate::domain::tenant::Subject;
use crate::participants::postgres::Postgres;
use crate::participants::postgres::delete::pinned;
use crate::participants::postgres::ownership::TableId;
use crate::participants::postgres::plan::{DeletePlan, locks};
use crate::participants::postgres::plan_cache::Age;
use crate::participants::postgres::session::{COUNT_TIMEOUT, EXCEED_LOCK_BUDGET, Planner, QUERIES_AT_ONCE, Session};
use crate::participants::postgres::sql::Scope;

/// After this long, index lookups are unlikely to beat the scans that the planner would choose.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Reader<'a> {
    pub postgres: &'a Postgres,
    pub plan: Arc<DeletePlan>,
    pub subject: &'a Subject,
}

/// A query that returns one number.
pub struct Count<'a> {
    /// The name that an error is reported under.
    pub table: &'a str,
    pub query: String,
    /// The relations that it locks.
    pub relations: BTreeSet<Oid>,
}

impl<'a> Count<'a> {
    pub fn whole(scope: Scope<'a>, table: TableId, query: String) -> Self {
        Self { table: scope.model.name(table), query, relations: scope.relations_read(table) }
    }

    /// Counts that add up to what `query` finds in a table: one, or one for each group of its partitions.
    pub fn parts(scope: Scope<'a>, table: TableId, query: impl Fn(Scope) -> String) -> Vec<Self> {
        scope.by_partitions(table).into_iter().map(|scope| Self::whole(scope, table, query(scope))).collect()
    }
}

impl<'a> Reader<'a> {
    pub async fn new(postgres: &'a Postgres, subject: &'a Subject) -> Result<Self> {
        Ok(Self { postgres, plan: postgres.plan(Age::Any).await?, subject })
    }

    pub fn scope(&self) -> Scope<'_> {
        Scope::new(&self.plan, self.subject)
    }

    /// Starts a session, and makes its transaction read-only, since queries may contain SQL from the configuration.
    pub async fn session<'s>(&'s self, tx: &'s mut PgConnection) -> sqlx::Result<Session<'s>> {
        let mut session = Session::begin(tx, self.scope(), &self.postgres.config.settings, COUNT_TIMEOUT).await?;
        session.connection.defer("SET TRANSACTION READ ONLY");
        Ok(session)
    }

    /// Runs a query about this table in a transaction of its own.
    pub async fn rows(&self, table: &str, query: Query) -> Result<Vec<PgRow>> {
        let mut tx = self.postgres.database.begin().await?;
        let rows = query.fetch_all(self.session(&mut tx).await?.connection.ready().await?).await.within(table)?;
        tx.commit().await?;
        Ok(rows)
    }

    pub async fn count_pinned(&self) -> Result<Counts> {
        let model = &self.plan.model;
        if !self.plan.order.pins_any() {
            return Ok(model.tenant_table.iter().map(|table| (model.name(*table), 1)).collect());
        }
        let mut tx = self.postgres.database.begin().await?;
        Ok(pinned::count(&mut self.session(&mut tx).await?).await?)
    }

    pub async fn count(&self, table: TableId, query: String) -> Result<u64> {
        Ok(self.sums(&[vec![Count::whole(self.scope(), table, query)]]).await?[0])
    }

    /// The sum of each list of counts.
    pub async fn sums(&self, lists: &[Vec<Count<'_>>]) -> Result<Vec<u64>> {
        // After a large removal, each count has many dead rows to get past, and is worth a connection of its own.
        let per_transaction = if self.subject.is_large { 1 } else { QUERIES_AT_ONCE };
        let connections = if self.subject.is_large { self.postgres.limits.lanes.get() } else { 1 };
        let mut running = Vec::new();
        for (position, group) in self.group(lists, per_transaction).into_iter().enumerate() {
            running.push(self.count_group(group).map_ok(move |numbers| (position, numbers)));
        }
        let numbers: BTreeMap<_, _> =
            stream::iter(running).buffer_unordered(connections as usize).try_collect().await?;
        Ok(add_up(lists, numbers.into_values().flatten()))
    }

    /// Like `sums`, but tries index lookups first. The planner goes by the average tenant, and so would scan whole
    /// tables for a small one.
    pub async fn sums_preferring_indexes(&self, lists: &[Vec<Count<'_>>]) -> Result<Vec<u64>> {
        if lists.iter().flatten().any(|count| self.exceeds_lock_budget(&count.relations)) {
            return self.sums(lists).await;
        }
        let mut numbers = Vec::new();
        for group in self.group(lists, QUERIES_AT_ONCE) {
            match self.count_at_once(&group, Planner::IndexLookups).await {
                Ok(counted) => numbers.extend(counted),
                Err(fault) => {
                    tracing::debug!(%fault, "counting by index lookups failed, so the planner gets to choose");
                    return self.sums(lists).await;
                }
            }
        }
        Ok(add_up(lists, numbers.into_iter()))
    }

    /// Runs the counts in one query. If that fails, it runs them one by one, to learn which table is at fault.
    async fn count_group(&self, group: Vec<&Count<'_>>) -> Result<Vec<u64>> {
        if group.len() > 1
            && let Ok(numbers) = self.count_at_once(&group, Planner::Unrestricted).await
        {
            return Ok(numbers);
        }
        let mut numbers = Vec::new();
        for count in group {
            numbers.extend(self.count_at_once(&[count], Planner::Unrestricted).await.within(count.table)?);
        }
        Ok(numbers)
    }

    async fn count_at_once(&self, group: &[&Count<'_>], planner: Planner) -> Result<Vec<u64>> {
        let mut tx = self.postgres.database.begin().await?;
        if self.exceeds_lock_budget(&group[0].relations) {
            database::run(&mut tx, EXCEED_LOCK_BUDGET).await?;
        }
        let mut session = self.session(&mut tx).await?;
        if planner == Planner::IndexLookups {
            // Starting a parallel worker takes longer than all of a small tenant's lookups.
            session.limit_processes(1);
            session.connection.defer(format!("SET LOCAL statement_timeout = {}", LOOKUP_TIMEOUT.as_millis()));
        } else if self.subject.is_large {
            session.limit_processes(self.postgres.limits.lanes.get());
        }
        let subqueries: Vec<String> = group.iter().map(|count| format!("({})", count.query)).collect();
        let query = self.scope().query(format!("SELECT ARRAY[{}]", subqueries.join(", ")));
        let numbers: Vec<i64> = session.row(planner, query.persistent(planner.keeps_plans())).await?.try_get(0)?;
        tx.commit().await?;
        Ok(numbers.into_iter().map(|number| number as u64).collect())
    }

    fn exceeds_lock_budget(&self, relations: &BTreeSet<Oid>) -> bool {
        locks::count(&self.plan.model, relations) > locks::budget(&self.plan.model)
    }

    /// Groups the counts by transaction, in their order. A count that exceeds the budget by itself is alone in its
    /// group.
    fn group<'c>(&self, lists: &'c [Vec<Count<'c>>], per_transaction: usize) -> Vec<Vec<&'c Count<'c>>> {
        let mut groups: Vec<Vec<&Count>> = Vec::new();
        let mut locked = BTreeSet::new();
        for count in lists.iter().flatten() {
            locked.extend(&count.relations);
            match groups.last_mut() {
                Some(last) if last.len() < per_transaction && !self.exceeds_lock_budget(&locked) => last.push(count),
                _ => {
                    groups.push(vec![count]);
                    locked.clone_from(&count.relations);
                }
            }
        }
        groups
    }
}

/// The sum for each list. `numbers` has the result of each count of each list, in order.
fn add_up(lists: &[Vec<Count>], mut numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    lists.iter().map(|list| numbers.by_ref().take(list.len()).sum()).collect()
}
