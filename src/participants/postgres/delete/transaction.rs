//! The state of a transaction that deletes rows: its savepoint, its table locks, and its count of what it has done.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use uuid::Uuid;

use super::{BatchError, BatchResult};
use crate::database::catalog::Oid;
use crate::domain::counts::Counts;
use crate::domain::fault::Fault;
use crate::participants::postgres::messages;
use crate::participants::postgres::ownership::{Reference, TableId};
use crate::participants::postgres::plan::{Leaf, indexes, locks};
use crate::participants::postgres::session::{EXCEED_LOCK_BUDGET, Planner, Session};
use crate::participants::postgres::sql::{self, Scope};
use crate::store::tallies::{self, Tally};

/// Each unlinked object keeps a slot in the server's shared lock table until the commit.
const LARGE_OBJECTS_AT_ONCE: usize = 500;

pub struct BatchTransaction<'a> {
    pub session: Session<'a>,
    pub scope: Scope<'a>,
    /// How many rows it has deleted or updated.
    pub rows_changed: usize,
    /// The time spent scanning whole tables for referring rows, which a smaller step would not save.
    pub scan_time: Duration,
    /// The application's delete triggers that have run, each with its table's name.
    pub triggers_run: BTreeSet<String>,
    /// The counts to store. They are written just before the commit, since every lane updates the same rows.
    tallies: Vec<Tally>,
    /// The leaves that are locked, and whose entries in the catalog were then found unchanged.
    validated: Vec<Oid>,
    /// The relations that count against the lock budget.
    reserved: BTreeSet<Oid>,
    savepoint: Savepoint,
}

/// How much had been done when the current step began.
#[derive(Default)]
struct Savepoint {
    /// Part of the savepoint's name, so that a step whose own savepoint was never sent cannot undo the step before it.
    number: usize,
    rows_changed: usize,
    tallies: usize,
    validated: usize,
}

impl<'a> BatchTransaction<'a> {
    pub fn new(session: Session<'a>) -> Self {
        Self {
            scope: session.scope,
            session,
            rows_changed: 0,
            scan_time: Duration::ZERO,
            triggers_run: BTreeSet::new(),
            tallies: Vec::new(),
            validated: Vec::new(),
            reserved: BTreeSet::new(),
            savepoint: Savepoint::default(),
        }
    }

    /// Sets a savepoint for `undo_step`. Earlier steps can then no longer be undone.
    pub fn begin_step(&mut self) {
        if self.savepoint.number > 0 {
            self.session.connection.defer(format!("RELEASE step_{}", self.savepoint.number));
        }
        self.savepoint = Savepoint {
            number: self.savepoint.number + 1,
            rows_changed: self.rows_changed,
            tallies: self.tallies.len(),
            validated: self.validated.len(),
        };
        self.session.connection.defer(format!("SAVEPOINT step_{}", self.savepoint.number));
    }

    pub async fn undo_step(&mut self) -> sqlx::Result<()> {
        self.rows_changed = self.savepoint.rows_changed;
        self.tallies.truncate(self.savepoint.tallies);
        // The rollback releases the locks on these leaves.
        self.validated.truncate(self.savepoint.validated);
        self.session.roll_back(&format!("ROLLBACK TO step_{}", self.savepoint.number)).await
    }

    /// Locks these leaves, and then confirms that they still have the foreign keys and triggers that the plan assumes.
    pub async fn lock_and_revalidate(&mut self, leaves: impl IntoIterator<Item = Oid>) -> BatchResult<()> {
        let Scope { plan, model, .. } = self.scope;
        let new: Vec<Oid> = leaves.into_iter().filter(|oid| !self.validated.contains(oid)).collect();
        if new.is_empty() {
            return Ok(());
        }
        self.session.update_lock_timeout();
        for oid in &new {
            let leaf = plan.leaves.get(oid).ok_or(BatchError::StalePlan)?;
            self.session.connection.defer(sql::lock_then_delete::lock_table(model, leaf));
        }
        let with_ancestors: BTreeSet<Oid> =
            new.iter().flat_map(|oid| model.catalog.lineage(*oid)).map(|relation| relation.oid).collect();
        if !model.catalog.are_unchanged(self.session.connection.ready().await?, &Vec::from_iter(with_ancestors)).await?
        {
            return Err(BatchError::StalePlan);
        }
        self.validated.extend(new);
        Ok(())
    }

    /// Counts a delete from this leaf against the lock budget. Returns false if it must be left to the next batch.
    /// A delete that alone exceeds the budget is allowed, but only in one transaction at a time.
    pub fn reserve_locks(&mut self, leaf: &Leaf) -> bool {
        let model = self.scope.model;
        let relations = locks::taken_by_delete(self.scope.plan, leaf);
        let needed = locks::count(model, &relations);
        let budget = locks::budget(model);
        // The other partitions of a table that exceeds the budget add little to what is held already.
        let allowed = if needed > budget { needed + budget } else { budget };
        if !self.reserved.is_empty() && locks::count(model, self.reserved.union(&relations)) > allowed {
            return false;
        }
        if needed > budget {
            self.session.connection.defer(EXCEED_LOCK_BUDGET);
        }
        self.reserved.extend(relations);
        true
    }

    /// Fails if tables were added or dropped. A search by groups of partitions would miss a new partition.
    pub async fn require_same_partitions(&mut self) -> BatchResult<()> {
        let connection = self.session.prepare(Planner::Unrestricted).await?;
        if self.scope.model.catalog.has_same_tables(connection).await? { Ok(()) } else { Err(BatchError::StalePlan) }
    }

    pub fn planner_for_children(&self, reference: &Reference) -> Planner {
        if indexes::finds_children(self.scope.model, reference) { Planner::IndexLookups } else { Planner::Unrestricted }
    }

    /// Adds the time of a search for children to `scan_time`, unless an index served it.
    pub fn note_search(&mut self, reference: &Reference, started: Instant) {
        if !indexes::leaves_without(self.scope.model, reference.child, &reference.child_columns()).is_empty() {
            self.scan_time += started.elapsed();
        }
    }

    /// Counts deleted rows. `strategy` is for the log, and `lists` are the lists into which the rows' keys were saved.
    pub fn record_deleted(&mut self, table: TableId, rows: usize, strategy: &str, lists: Vec<String>) {
        let name = self.scope.model.name(table);
        if rows > 0 {
            tracing::debug!(%strategy, table = name, rows, "deleted");
        }
        self.record(name, rows, lists, false);
    }

    /// Asks for another pass over all tables, because a trigger may have written a row or an update has moved one.
    pub fn request_rescan(&mut self, table: TableId) {
        self.record(self.scope.model.name(table), 0, Vec::new(), true);
    }

    fn record(&mut self, resource: &str, rows: usize, lists: Vec<String>, needs_rescan: bool) {
        self.rows_changed += rows;
        self.tallies.push(Tally { resource: resource.to_owned(), removed: rows as u64, lists, needs_rescan });
    }

    /// Whether any batch of this request has requested a rescan since this was last asked.
    pub async fn take_rescan_request(&mut self) -> BatchResult<bool> {
        let request = self.request()?;
        let mut is_requested = tallies::take_needs_rescan(self.session.connection.ready().await?, request).await?;
        for tally in &mut self.tallies {
            is_requested |= std::mem::take(&mut tally.needs_rescan);
        }
        Ok(is_requested)
    }

    /// Unlinks some of the large objects that only deleted rows named. Returns whether there may be more.
    pub async fn unlink_large_objects(&mut self) -> BatchResult<bool> {
        let unlink = sql::saved_keys::unlink_large_objects(self.scope.model, LARGE_OBJECTS_AT_ONCE);
        let count = self.session.count(self.scope.query(unlink)).await?;
        self.record(sql::saved_keys::LARGE_OBJECTS, count, Vec::new(), false);
        Ok(count == LARGE_OBJECTS_AT_ONCE)
    }

    /// Runs deferred triggers now, while lock waits are short and an error can still be explained.
    pub async fn run_deferred_triggers(&mut self) -> BatchResult<()> {
        if self.triggers_run.is_empty() {
            return Ok(());
        }
        self.session.update_lock_timeout();
        let result = self.session.connection.run("SET CONSTRAINTS ALL IMMEDIATE").await;
        result.map_err(|error| {
            BatchError::explained(error, |fault| messages::refused_with_triggers(fault, &self.triggers_run))
        })
    }

    /// How many rows it has deleted.
    pub fn rows_deleted(&self) -> u64 {
        self.tallies.iter().map(|tally| tally.removed).sum()
    }

    /// Stores this transaction's counts, which must precede the commit. Returns all that the request has deleted.
    pub async fn store_counts(mut self) -> BatchResult<Counts> {
        let request = self.request()?;
        let connection = self.session.connection.ready().await?;
        tallies::add(connection, request, &self.tallies).await?;
        Ok(tallies::read(connection, request).await?)
    }

    fn request(&self) -> Result<Uuid, Fault> {
        self.scope.subject().request.ok_or_else(Fault::superseded)
    }
}
