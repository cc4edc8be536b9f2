//! A set of rows that are locked for deletion, and the search for other rows that refer to them.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use sqlx::Row;

use super::{BatchError, BatchResult, BatchTransaction, update};
use crate::database::catalog::Oid;
use crate::participants::postgres::messages;
use crate::participants::postgres::ownership::Reference;
use crate::participants::postgres::plan::Leaf;
use crate::participants::postgres::session::{Located, Planner};
use crate::participants::postgres::sql::ctid::{self, Ctid, RowSet};
use crate::participants::postgres::sql::{RowFilter, find, lock_then_delete as sql};

#[derive(Default)]
pub(super) struct LockedRows {
    pub rows: RowSet,
    /// The rows whose children have yet to be looked for, each set with the number of references that led to it.
    unchecked: VecDeque<(Oid, BTreeSet<Ctid>, usize)>,
}

/// What a search for the children of the locked rows has found.
pub(super) enum Children<'a> {
    None,
    /// The children were rows that stay, and `set_null` has now cleared their references.
    Detached,
    /// Rows of the tenant that are not locked yet.
    OfTenant {
        reference: &'a Reference,
        rows: RowSet,
        hops: usize,
        may_be_more: bool,
    },
}

impl LockedRows {
    /// Locks those of `rows` that are the tenant's and pass the filter, and adds them. Returns how many it added.
    pub async fn add(
        &mut self,
        tx: &mut BatchTransaction<'_>,
        rows: &RowSet,
        filter: RowFilter,
        hops: usize,
    ) -> BatchResult<usize> {
        let scope = tx.scope;
        let before = self.rows.len();
        for (oid, ctids) in rows.by_leaf() {
            let (leaf, mut locked) = lock(tx, oid, ctids, filter).await?;
            // Another tenant may have begun to refer to a row before we got its lock, which only a later statement sees.
            if scope.model.tables[leaf.table].may_have_two_owners || scope.model.depends_on_referrers(leaf.table) {
                let confirm = scope.query(sql::confirm_owner(scope, leaf, filter)).bind(ctid::print(&locked));
                let answer = tx.session.row(Planner::Unrestricted, confirm).await?;
                if answer.try_get(1)? {
                    return Err(BatchError::BlockingRows(messages::multi_owner_rows(scope.model, leaf.table, "rows")));
                }
                locked = ctid::parse(answer.try_get(0)?);
            }
            if !locked.is_empty() {
                self.rows.add(oid, locked.clone());
                self.unchecked.push_back((oid, locked, hops));
            }
        }
        Ok(self.rows.len() - before)
    }

    /// Returns the first children it finds that are not locked yet, up to about `limit`. Their parents stay `unchecked`
    /// until a search finds no such child, so that a child that has moved in the meantime is not missed.
    pub async fn find_children<'a>(
        &mut self,
        tx: &mut BatchTransaction<'a>,
        limit: usize,
    ) -> BatchResult<Children<'a>> {
        let plan = tx.scope.plan;
        let limit = limit + self.rows.len() + 1;
        while let Some((oid, ctids, hops)) = self.unchecked.front() {
            let leaf = &plan.leaves[oid];
            for reference in plan.inbound(leaf).filter(|reference| plan.model.can_read_referrers(reference)) {
                let found = locate_children(tx, reference, leaf, ctids, limit).await?;
                let staying = found.staying.without(&self.rows);
                if !staying.is_empty() {
                    update::detach(tx, reference, &staying).await?;
                    return Ok(Children::Detached);
                }
                let rows = found.to_delete.without(&self.rows);
                if !rows.is_empty() {
                    return Ok(Children::OfTenant { reference, rows, hops: *hops, may_be_more: found.len() == limit });
                }
            }
            self.unchecked.pop_front();
        }
        Ok(Children::None)
    }
}

/// Locks those of a leaf's rows that are the tenant's and pass the filter, and returns them.
pub(super) async fn lock<'a>(
    tx: &mut BatchTransaction<'a>,
    leaf: Oid,
    ctids: &BTreeSet<Ctid>,
    filter: RowFilter,
) -> BatchResult<(&'a Leaf, BTreeSet<Ctid>)> {
    tx.lock_and_revalidate([leaf]).await?;
    let leaf = &tx.scope.plan.leaves[&leaf];
    tx.session.before_locking_parents_of(leaf.table);
    let query = tx.scope.query(sql::lock_rows(tx.scope, leaf, filter)).bind(ctid::print(ctids));
    Ok((leaf, tx.session.ctids(Planner::Unrestricted, query).await?))
}

/// Up to `limit` rows that have this reference to the given rows of the leaf.
pub(super) async fn locate_children(
    tx: &mut BatchTransaction<'_>,
    reference: &Reference,
    leaf: &Leaf,
    ctids: &BTreeSet<Ctid>,
    limit: usize,
) -> BatchResult<Located> {
    let started = Instant::now();
    let scopes = tx.scope.by_partitions(reference.child);
    let is_in_groups = !tx.scope.plan.tables[reference.child].partition_groups.is_empty();
    let mut found = Located::default();
    for scope in scopes {
        let query = scope.query(find::children(scope, reference, leaf, limit - found.len())).bind(ctid::print(ctids));
        if is_in_groups {
            tx.session.begin_reading();
        }
        tx.session.locate(tx.planner_for_children(reference), query, &mut found).await?;
        if is_in_groups {
            tx.session.release_read_locks().await?;
        }
    }
    if is_in_groups {
        tx.require_same_partitions().await?;
    }
    tx.note_search(reference, started);
    Ok(found)
}
