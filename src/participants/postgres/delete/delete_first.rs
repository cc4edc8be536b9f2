//! The strategies that delete rows without locking them first.
//!
//! PostgreSQL checks a foreign key with one query for each deleted row, which is nine tenths of the cost of a purge. A
//! set-checked delete turns that off, and then looks once for any row that still refers to the deleted ones. This is as
//! strict: a writer that holds a row makes our DELETE wait, and the check, being a later statement, then sees what it
//! wrote. From then on no child can be added, so the tenant's own children can be deleted in turn, and checked in the
//! same way. Where a rule makes all children the tenant's, deleting them is that later statement.
//!
//! A plain delete runs only the first statement, and leaves the check to PostgreSQL.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use sqlx::Row;

use super::lock_then_delete::{FEW_HOPS, FEW_ROWS};
use super::{BatchError, BatchResult, BatchTransaction};
use crate::database::{Opaque, Query, SqlState};
use crate::participants::postgres::ownership::{Claim, Reference, TableId};
use crate::participants::postgres::plan::{Leaf, Strategy, indexes};
use crate::participants::postgres::session::{Planner, QUERIES_AT_ONCE};
use crate::participants::postgres::sql::ctid::{self, Ctid};
use crate::participants::postgres::sql::delete_first::{self as sql, Pick, key_columns};
use crate::participants::postgres::sql::find::Window;

/// With this many keys, a bitmap scan for all of them beats a lookup for each.
const MANY_KEYS: usize = 256;

/// The rows that a delete starts from.
#[derive(Clone, Copy)]
pub(super) enum Seed<'a> {
    Ctids(&'a BTreeSet<Ctid>),
    Window(&'a Window, &'a Claim),
}

/// Why a delete was undone.
#[derive(strum::Display)]
pub(super) enum Fallback {
    #[strum(to_string = "the rows have more children than the batch may delete")]
    TooManyChildren,
    #[strum(to_string = "the window has more rows than the batch may delete")]
    TooManyRows,
    #[strum(to_string = "a selected row has changed, or is not the tenant's")]
    RowsDiffer,
    #[strum(to_string = "a child changed while it was being deleted with its parent")]
    ChildChanged,
    #[strum(to_string = "a row belongs to another tenant too")]
    MultiOwnerRow,
    #[strum(to_string = "rows still refer to the deleted ones through {0}")]
    StillReferredTo(String),
    #[strum(to_string = "PostgreSQL found rows that still refer to the deleted ones")]
    ForeignKeyViolation,
}

enum Failure {
    Fallback(Fallback),
    Error(BatchError),
}

impl<E: Into<BatchError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        match error.sql_state() {
            Some(SqlState::ForeignKeyViolation | SqlState::RestrictViolation) => {
                Self::Fallback(Fallback::ForeignKeyViolation)
            }
            _ => Self::Error(error),
        }
    }
}

fn require(holds: bool, otherwise: Fallback) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::Fallback(otherwise)) }
}

/// Deletes the seed's rows and the tenant's children of them, up to `limit` rows in all. Returns the number of the seed's
/// rows, or why it has undone the step. The caller must have begun a step, and written nothing in it.
pub(super) async fn delete<'a>(
    tx: &mut BatchTransaction<'a>,
    leaf: &Leaf,
    seed: Seed<'_>,
    limit: usize,
) -> BatchResult<Result<usize, Fallback>> {
    let leaf = &tx.scope.plan.leaves[&leaf.oid];
    let mut deletion = Deletion { tx, rows_left: limit, unchecked: VecDeque::new(), counts: Vec::new() };
    let result = deletion.run(leaf, seed).await;
    let counts = deletion.counts;
    match result {
        Ok(rows) => {
            for (table, rows, strategy) in counts {
                tx.record_deleted(table, rows, strategy.into(), Vec::new());
            }
            Ok(Ok(rows))
        }
        Err(Failure::Fallback(reason)) => {
            tracing::debug!(table = tx.scope.model.name(leaf.table), %reason, "a delete was undone");
            tx.undo_step().await?;
            // The rollback has also released the advisory lock for exceeding the lock budget.
            tx.reserve_locks(leaf);
            Ok(Err(reason))
        }
        Err(Failure::Error(error)) => Err(error),
    }
}

struct Deletion<'t, 'a> {
    tx: &'t mut BatchTransaction<'a>,
    rows_left: usize,
    unchecked: VecDeque<DeletedRows<'a>>,
    /// How many rows each statement deleted from each table. They are recorded only once all checks have passed.
    counts: Vec<(TableId, usize, Strategy)>,
}

/// Rows that are deleted, and whose children have yet to be looked for.
struct DeletedRows<'a> {
    leaf: &'a Leaf,
    count: usize,
    /// An array for each of the `key_columns` of the leaf's `references_to_check`.
    keys: Vec<Opaque>,
    /// How many references were followed from the seed to these rows, not counting those that the plan expects.
    hops: usize,
}

impl<'a> Deletion<'_, 'a> {
    async fn run(&mut self, leaf: &'a Leaf, seed: Seed<'_>) -> Result<usize, Failure> {
        let scope = self.tx.scope;
        let has_children_in_statement = !scope.plan.children_in_statement(leaf).is_empty();
        let needs_no_join =
            scope.model.tables[leaf.table].claims.iter().all(|claim| matches!(claim, Claim::Column { .. }));
        // Where the planner has no choice to make, it gets the settings that the next statements need anyway.
        let planner = match seed {
            Seed::Ctids(_) if needs_no_join => Planner::IndexLookups,
            _ if has_children_in_statement => Planner::NoTableScans,
            Seed::Window(..) if needs_no_join => Planner::Bitmaps,
            _ => Planner::Unrestricted,
        };
        let query = match seed {
            Seed::Ctids(ctids) => scope.prepared(sql::delete(scope, leaf, Pick::Ctids)).bind(ctid::print(ctids)),
            Seed::Window(window, claim) => {
                let statement = sql::delete(scope, leaf, Pick::Window(window, claim));
                window.bind(scope.query(statement).persistent(planner.keeps_plans()))
            }
        };
        self.tx.session.use_replica_role(leaf.uses_replica_role);
        self.tx.lock_and_revalidate(scope.plan.leaves_to_lock(leaf)).await?;
        let count = self.execute(leaf, query, planner, None).await?;
        if let Seed::Ctids(ctids) = seed {
            require(count == ctids.len(), Fallback::RowsDiffer)?;
        }
        if !leaf.uses_replica_role {
            // A deferred foreign key would otherwise fail the whole batch at its commit.
            self.tx.session.connection.run("SET CONSTRAINTS ALL IMMEDIATE").await?;
            return Ok(count);
        }
        // With row security off, a check that could miss a hidden row fails instead.
        if scope.model.relies_on_row_security {
            self.tx.session.connection.defer("SET LOCAL row_security = off");
        }
        while let Some(parents) = self.unchecked.pop_front() {
            self.check_references(&parents).await?;
        }
        if scope.model.relies_on_row_security {
            self.tx.session.connection.defer("SET LOCAL row_security = on");
        }
        Ok(count)
    }

    /// Runs a statement of `sql::delete`, and returns how many rows of `leaf` it deleted. `hops` is None for the seed.
    async fn execute(
        &mut self,
        leaf: &'a Leaf,
        query: Query,
        planner: Planner,
        hops: Option<usize>,
    ) -> Result<usize, Failure> {
        let plan = self.tx.scope.plan;
        self.tx.session.before_locking_parents_of(leaf.table);
        let answer = self.tx.session.row(planner, query.bind(self.rows_left as i64)).await?;
        let counts: Vec<usize> = answer.try_get::<Vec<i64>, _>(0)?.into_iter().map(|count| count as usize).collect();
        let total: usize = counts.iter().sum();
        require(hops.is_some() || counts[0] <= self.rows_left, Fallback::TooManyRows)?;
        require(total <= self.rows_left, Fallback::TooManyChildren)?;
        let deleted_exactly_the_selected: bool = answer.try_get(1)?;
        let has_planned_children = counts.len() > 1 || plan.strategy(leaf.table).is_with_parent();
        let difference = if has_planned_children { Fallback::ChildChanged } else { Fallback::RowsDiffer };
        require(deleted_exactly_the_selected, difference)?;
        let has_multi_owner_row: bool = answer.try_get(2)?;
        require(!has_multi_owner_row, Fallback::MultiOwnerRow)?;
        self.rows_left -= total;
        for (deleted_from, count) in plan.leaves_in_statement(leaf).into_iter().zip(&counts) {
            let strategy = plan.strategy(deleted_from.table);
            let is_seed = hops.is_none() && deleted_from.oid == leaf.oid;
            self.counts.push((deleted_from.table, *count, if is_seed { strategy.in_own_pass() } else { strategy }));
        }
        if counts[0] > 0 {
            let keys = (3..answer.len()).map(|column| answer.try_get(column)).collect::<Result<_, _>>()?;
            self.unchecked.push_back(DeletedRows { leaf, count: counts[0], keys, hops: hops.unwrap_or(0) });
        }
        Ok(counts[0])
    }

    /// Deletes the tenant's rows that refer to these deleted ones, and falls back if any other row does.
    async fn check_references(&mut self, parents: &DeletedRows<'a>) -> Result<(), Failure> {
        let plan = self.tx.scope.plan;
        let (to_delete, to_count): (Vec<_>, Vec<_>) =
            plan.inbound(parents.leaf).partition(|reference| plan.children_deleted_at_once(reference).is_some());
        for reference in to_delete {
            // Testing each row for a second owner takes index lookups, which the settings for bitmap scans forbid.
            let planner = if plan.model.tables[reference.child].may_have_two_owners {
                self.tx.planner_for_children(reference)
            } else {
                self.planner_for(&[reference], parents)
            };
            self.delete_children(reference, parents, planner, parents.hops).await?;
        }
        for (reference, children) in self.count_children(parents, to_count).await? {
            let is_expected = plan.strategy(reference.child).is_with_parent();
            let hops = parents.hops + usize::from(!is_expected);
            let is_few = children <= FEW_ROWS.min(self.rows_left) && hops <= FEW_HOPS;
            let still_referred_to = || Fallback::StillReferredTo(reference.name.clone());
            // A child of the tenant table's row was written after the verification, which must then be repeated.
            let may_delete = plan.can_delete_after_parent(reference) && !plan.model.is_tenant_table(reference.parent);
            require(may_delete && (is_expected || is_few), still_referred_to())?;
            require(children <= self.rows_left, Fallback::TooManyChildren)?;
            let deleted =
                self.delete_children(reference, parents, self.tx.planner_for_children(reference), hops).await?;
            // A child that was counted and not deleted has moved, or lies in a partition that is newer than the plan.
            require(deleted == children, still_referred_to())?;
        }
        Ok(())
    }

    async fn delete_children(
        &mut self,
        reference: &Reference,
        parents: &DeletedRows<'a>,
        planner: Planner,
        hops: usize,
    ) -> Result<usize, Failure> {
        let scope = self.tx.scope;
        let mut deleted = 0;
        for leaf in scope.model.tables[reference.child].leaves.iter().map(|oid| &scope.plan.leaves[oid]) {
            self.tx.lock_and_revalidate([leaf.oid]).await?;
            let statement = sql::delete(scope, leaf, Pick::Children(reference));
            let query = self.bind_keys(statement, planner, parents, &reference.parent_columns());
            deleted += self.execute(leaf, query, planner, Some(hops)).await?;
        }
        Ok(deleted)
    }

    /// Those of the references that still have children, each with their number. Counting stops past `rows_left`.
    async fn count_children(
        &mut self,
        parents: &DeletedRows<'a>,
        references: Vec<&'a Reference>,
    ) -> BatchResult<Vec<(&'a Reference, usize)>> {
        let scope = self.tx.scope;
        let (whole, in_groups): (Vec<_>, Vec<_>) = references
            .into_iter()
            .partition(|reference| scope.plan.tables[reference.child].partition_groups.is_empty());
        let (indexed, scanned): (Vec<_>, Vec<_>) =
            whole.into_iter().partition(|reference| indexes::finds_children(scope.model, reference));
        let mut found = Vec::new();
        for reference in in_groups {
            found.push((reference, self.count_children_in_groups(parents, reference).await?));
        }
        for references in indexed.chunks(QUERIES_AT_ONCE).chain(scanned.chunks(1)) {
            let started = Instant::now();
            let planner = self.planner_for(references, parents);
            let query =
                self.bind_keys(sql::count_children(scope, references), planner, parents, &key_columns(references));
            let counts: Vec<i64> =
                self.tx.session.row(planner, query.bind(self.rows_left as i64 + 1)).await?.try_get(0)?;
            self.tx.note_search(references[0], started);
            found.extend(references.iter().zip(counts).map(|(reference, count)| (*reference, count as usize)));
        }
        found.retain(|(_, count)| *count > 0);
        Ok(found)
    }

    /// Counts children in a table with more partitions than a transaction may lock, releasing each group's locks in
    /// turn. No child can be added to a group that has been read, since its writer would wait for the deleted parent.
    async fn count_children_in_groups(
        &mut self,
        parents: &DeletedRows<'a>,
        reference: &Reference,
    ) -> BatchResult<usize> {
        let started = Instant::now();
        let mut children = 0;
        for scope in self.tx.scope.by_partitions(reference.child) {
            let statement = sql::count_children(scope, &[reference]);
            // There are too many of these statements to cache their plans.
            let query = self.bind_keys(statement, Planner::Unrestricted, parents, &key_columns(&[reference]));
            let planner = self.tx.planner_for_children(reference);
            self.tx.session.begin_reading();
            let answer = self.tx.session.row(planner, query.bind(self.rows_left as i64 + 1)).await?;
            self.tx.session.release_read_locks().await?;
            children += answer.try_get::<Vec<i64>, _>(0)?[0] as usize;
        }
        self.tx.scan_time += started.elapsed();
        self.tx.require_same_partitions().await?;
        Ok(children)
    }

    fn planner_for(&self, references: &[&Reference], parents: &DeletedRows) -> Planner {
        let has_many_keys = parents.count >= MANY_KEYS && references.iter().all(|reference| reference.pairs.len() == 1);
        match self.tx.planner_for_children(references[0]) {
            Planner::IndexLookups if has_many_keys => Planner::Bitmaps,
            other => other,
        }
    }

    /// Binds the parents' keys for each of these columns.
    fn bind_keys(&self, statement: String, planner: Planner, parents: &DeletedRows, columns: &[&str]) -> Query {
        let returned = key_columns(&self.tx.scope.plan.references_to_check(parents.leaf));
        // Plans are cached by statement text, so this SQL comment gives each of the two planner settings its own plan.
        let comment = if planner == Planner::Bitmaps { " -- for many keys" } else { "" };
        let query = self.tx.scope.query(format!("{statement}{comment}")).persistent(planner.keeps_plans());
        columns.iter().fold(query, |query, name| {
            let position =
                returned.iter().position(|column| column == name).expect("the DELETE returned each key column");
            query.bind(&parents.keys[position])
        })
    }
}
