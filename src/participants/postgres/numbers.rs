//! Runs counting queries, as many in one transaction as the lock budget allows.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::catalog::Oid;
use super::model::{Model, TableId};
use super::removal::{QUERIES_AT_ONCE, Work, waits};
use super::sql::Sql;
use super::{COUNT_TIMEOUT, Postgres};
use crate::database;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::tenant::Subject;

/// After this long, index lookups are unlikely to beat the planner's scans.
const LOOKUP_TIMEOUT: Duration = Duration::from_millis(50);

/// A query that returns one number.
pub(super) struct Count<'a> {
    /// To blame for an error.
    table: &'a str,
    query: String,
    /// What it locks.
    relations: BTreeSet<Oid>,
}

impl<'a> Count<'a> {
    /// The counts that add up to what `query` finds in a table: one, or one for each group of its partitions.
    pub fn parts(sql: Sql<'a>, table: TableId, query: impl Fn(Sql) -> String) -> Vec<Self> {
        let name = &sql.model.tables[table].name;
        let part = |sql: Sql| Self { table: name, query: query(sql), relations: sql.relations_read(table) };
        sql.by_partitions(table).into_iter().map(part).collect()
    }

    /// For a query that looks at the tenant's rows in this other table too.
    pub fn also_reading(mut self, sql: Sql, table: TableId) -> Self {
        self.relations.extend(sql.relations_read(table));
        self
    }
}

impl Postgres {
    /// Runs queries that each return one number. Each comes with the name of the table that it is about.
    pub(super) async fn numbers(
        &self,
        model: &Model,
        subject: &Subject,
        queries: &[(&str, String)],
    ) -> Result<Vec<u64>> {
        let (sql, mut counts) = (Sql::new(model, subject), Vec::new());
        for (table, query) in queries {
            let relations = model.table_named(table).map(|id| sql.relations_read(id)).unwrap_or_default();
            counts.push(vec![Count { table, query: query.clone(), relations }]);
        }
        self.sums(model, subject, &counts).await
    }

    /// The sum of each list of counts.
    pub(super) async fn sums(&self, model: &Model, subject: &Subject, lists: &[Vec<Count<'_>>]) -> Result<Vec<u64>> {
        // After a large removal each count has many dead rows to get past, and is worth a lane.
        let (at_once, lanes) = if subject.is_large { (1, self.limits.lanes.get()) } else { (QUERIES_AT_ONCE, 1) };
        let mut running = Vec::new();
        for (at, counts) in group(model, lists.iter().flatten(), at_once).into_iter().enumerate() {
            running.push(self.count_together(model, subject, counts).map_ok(move |numbers| (at, numbers)));
        }
        let numbers: BTreeMap<_, _> = stream::iter(running).buffer_unordered(lanes as usize).try_collect().await?;
        Ok(add_up(lists, numbers.into_values().flatten()))
    }

    /// The same by index lookups alone. The planner goes by the average tenant, and so would scan whole tables for a
    /// small one. Returns nothing if that is not quick, as for a large tenant, or fails.
    pub(super) async fn sums_by_index(
        &self,
        model: &Model,
        subject: &Subject,
        lists: &[Vec<Count<'_>>],
    ) -> Option<Vec<u64>> {
        let mut numbers = Vec::new();
        for counts in group(model, lists.iter().flatten(), QUERIES_AT_ONCE) {
            if model.locks_on(&counts[0].relations) > model.lock_budget() {
                return None;
            }
            let mut tx = self.database.begin().await.ok()?;
            let mut work = Work::begin(&mut tx, model, subject, &self.config.settings, COUNT_TIMEOUT).await.ok()?;
            // Starting a parallel worker takes longer than all of a small tenant's lookups.
            work.use_at_most(1);
            numbers.extend(work.read_by_index(as_array(&counts), LOOKUP_TIMEOUT).await.ok()?);
            tx.commit().await.ok()?;
        }
        Some(add_up(lists, numbers.into_iter().map(|number| number as u64)))
    }

    /// After an error it asks one by one, to learn which table is at fault.
    async fn count_together(&self, model: &Model, subject: &Subject, counts: Vec<&Count<'_>>) -> Result<Vec<u64>> {
        let ask = async |counts: &[&Count]| {
            let mut tx = self.database.begin().await?;
            if model.locks_on(&counts[0].relations) > model.lock_budget() {
                database::run(&mut tx, waits::EXCEED_LOCK_BUDGET).await?;
            }
            let mut work = Work::begin(&mut tx, model, subject, &self.config.settings, COUNT_TIMEOUT).await?;
            if subject.is_large {
                work.use_at_most(self.limits.lanes.get());
            }
            let numbers: Vec<i64> = work.read(as_array(counts)).await?;
            tx.commit().await?;
            Ok::<_, Fault>(numbers.into_iter().map(|number| number as u64).collect::<Vec<_>>())
        };
        if counts.len() > 1
            && let Ok(numbers) = ask(&counts).await
        {
            return Ok(numbers);
        }
        let mut numbers = Vec::new();
        for count in counts.chunks(1) {
            numbers.extend(ask(count).await.within(count[0].table)?);
        }
        Ok(numbers)
    }
}

fn as_array(counts: &[&Count]) -> String {
    let each: Vec<String> = counts.iter().map(|count| format!("({})", count.query)).collect();
    format!("SELECT ARRAY[{}]", each.join(", "))
}

/// `numbers` has one for each count of each list.
fn add_up(lists: &[Vec<Count>], mut numbers: impl Iterator<Item = u64>) -> Vec<u64> {
    lists.iter().map(|list| numbers.by_ref().take(list.len()).sum()).collect()
}

/// Keeps the order. A count that exceeds the budget by itself is alone in its group.
fn group<'c>(model: &Model, counts: impl Iterator<Item = &'c Count<'c>>, at_once: usize) -> Vec<Vec<&'c Count<'c>>> {
    let (mut groups, mut locked): (Vec<Vec<&Count>>, BTreeSet<Oid>) = Default::default();
    for count in counts {
        locked.extend(&count.relations);
        match groups.last_mut() {
            Some(last) if last.len() < at_once && model.locks_on(&locked) <= model.lock_budget() => last.push(count),
            _ => {
                groups.push(vec![count]);
                locked.clone_from(&count.relations);
            }
        }
    }
    groups
}
