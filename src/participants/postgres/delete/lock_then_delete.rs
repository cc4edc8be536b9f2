//! The strategy that serves every table: lock the rows, look for their children in a later statement, deal with each of
//! those, and only then delete.
//!
//! A child that stays blocks the purge, unless `set_null` covers it. A child of the tenant's own has its reference set to
//! NULL if that breaks a cycle, and is otherwise locked and deleted too, as late rows and NOT NULL cycles are.

use std::collections::BTreeSet;

use super::locked_rows::{Children, LockedRows};
use super::step::Outcome;
use super::{BatchError, BatchResult, BatchTransaction, update};
use crate::domain::fault::Fault;
use crate::participants::postgres::messages;
use crate::participants::postgres::ownership::{Model, TableId, graph, sorted_groups};
use crate::participants::postgres::plan::Leaf;
use crate::participants::postgres::sql::ctid::{self, Ctid, RowSet};
use crate::participants::postgres::sql::{RowFilter, lock_then_delete as sql, saved_keys};

/// The most rows that one transaction locks for the sake of a NOT NULL cycle.
const MAX_LOCKED: usize = 100_000;
/// Up to this many unexpected children, over up to this many references, are deleted along with their parents.
pub(super) const FEW_ROWS: usize = 64;
pub(super) const FEW_HOPS: usize = 4;
const MAX_RESTARTS: usize = 8;
const MAX_FAILED_LOCKS: usize = 4;

type LeafRows<'a> = (&'a Leaf, &'a BTreeSet<Ctid>);

pub(super) async fn delete(tx: &mut BatchTransaction<'_>, seed: &RowSet, pinned: &RowSet) -> BatchResult<Outcome> {
    let model = tx.scope.model;
    let limit = seed.len().max(1000);
    let mut locked = LockedRows::default();
    let mut postponed = RowSet::default();
    let mut restarts = 0;
    let mut failed_locks = 0;
    locked.add(tx, seed, RowFilter::ToDelete, 0).await?;
    loop {
        let (reference, children, hops, may_be_more) = match locked.find_children(tx, limit + postponed.len()).await? {
            Children::None => break,
            Children::Detached => return Ok(Outcome::SelectAgain),
            Children::OfTenant { reference, rows, hops, may_be_more } => (reference, rows, hops, may_be_more),
        };
        let has_pinned_child =
            model.is_tenant_table(reference.child) || children.without(pinned).len() < children.len();
        // Deleting a few rows of the same table is cheaper than updating them first.
        let are_few = reference.child == reference.parent && children.len() <= FEW_ROWS && hops < FEW_HOPS;
        if (has_pinned_child || !are_few) && update::break_cycle(tx, reference, &children).await? {
            return Ok(Outcome::SelectAgain);
        }
        if has_pinned_child {
            return Err(messages::referred_to_by_pinned_row(model, reference).into());
        }
        if may_be_more && restarts < MAX_RESTARTS && !children.without(&postponed).is_empty() {
            // There are too many for one step, so these children go now, and their parents in a later step.
            postponed.add_all(std::mem::take(&mut locked).rows);
            restarts += 1;
            locked.add(tx, &children.without(&postponed), RowFilter::ToDelete, 0).await?;
        } else if locked.add(tx, &children, RowFilter::ToDelete, hops + 1).await? == 0 {
            failed_locks += 1;
        }
        if failed_locks > MAX_FAILED_LOCKS {
            let summary = format!("the referring rows of {} keep changing, or cannot be locked", reference.name);
            return Err(Fault::transient(summary).into());
        }
        if locked.rows.len() > MAX_LOCKED.max(2 * limit) {
            return Err(BatchError::TooManyRows(messages::cycle_too_large(model, reference, MAX_LOCKED)));
        }
    }
    let outcome = delete_locked(tx, &locked.rows).await?;
    Ok(if restarts > 0 { Outcome::SelectAgain } else { outcome })
}

/// Deletes rows that are locked and that no other row refers to, children first.
pub(super) async fn delete_locked(tx: &mut BatchTransaction<'_>, rows: &RowSet) -> BatchResult<Outcome> {
    let plan = tx.scope.plan;
    let by_leaf: Vec<LeafRows> = rows.by_leaf().map(|(oid, ctids)| (&plan.leaves[&oid], ctids)).collect();
    let mut triggers_ran = false;
    for group in children_first(&plan.model, by_leaf.iter().map(|(leaf, _)| leaf.table).collect()) {
        if triggers_ran {
            // The triggers may have updated the remaining rows, which then have other ctids.
            return Ok(Outcome::SelectAgain);
        }
        let in_group: Vec<LeafRows> = by_leaf.iter().copied().filter(|(leaf, _)| group.contains(&leaf.table)).collect();
        triggers_ran = delete_group(tx, &in_group).await?;
    }
    Ok(Outcome::Done)
}

/// Sorts the tables into groups, children before parents. Tables that refer to each other share a group.
fn children_first(model: &Model, tables: BTreeSet<TableId>) -> Vec<Vec<TableId>> {
    let tables = Vec::from_iter(tables);
    let position = |table: TableId| tables.binary_search(&table).ok();
    let edges = tables
        .iter()
        .flat_map(|table| model.outbound(*table))
        .filter_map(|to| position(to.child).zip(position(to.parent)));
    let groups = sorted_groups(&graph(tables.len(), edges));
    groups.into_iter().map(|group| group.into_iter().map(|position| tables[position]).collect()).collect()
}

/// Deletes the rows of one group of `children_first`. Returns whether the application's triggers ran.
async fn delete_group(tx: &mut BatchTransaction<'_>, group: &[LeafRows<'_>]) -> BatchResult<bool> {
    let model = tx.scope.model;
    let mut lists = Vec::new();
    for (leaf, ctids) in group {
        lists.push(save_keys(tx, leaf, ctids).await?.lists);
    }
    let uses_replica_role = group.iter().all(|(leaf, _)| leaf.uses_replica_role);
    tx.session.use_replica_role(uses_replica_role);
    let triggers: BTreeSet<String> = group.iter().flat_map(|(leaf, _)| leaf.running_triggers(model)).collect();
    let explain = |fault| messages::refused_with_triggers(fault, &triggers).within(model.name(group[0].0.table));
    let counts = execute_deletes(tx, group).await.map_err(|error| BatchError::explained(error, explain))?;
    tx.triggers_run.extend(triggers);

    let mut any_triggers_ran = false;
    for (((leaf, ctids), count), lists) in group.iter().zip(counts).zip(lists) {
        if count != ctids.len() {
            return Err(messages::rows_survived_delete(model, leaf).into());
        }
        tx.record_deleted(leaf.table, count, "LockThenDelete", lists);
        // Triggers that the rule skips do run if another table of the group rules out the replica role.
        let triggers_ran =
            !uses_replica_role && (!leaf.triggers.is_empty() || model.tables[leaf.table].rule.skip_delete_triggers);
        // Children whose link closes a cycle of rules have just become the tenant's, in tables whose pass is over.
        if triggers_ran || model.inbound(leaf.table).any(|reference| reference.closes_rule_cycle) {
            tx.request_rescan(leaf.table);
        }
        any_triggers_ran |= triggers_ran;
    }
    Ok(any_triggers_ran)
}

/// Returns how many rows were deleted from each leaf.
async fn execute_deletes(tx: &mut BatchTransaction<'_>, group: &[LeafRows<'_>]) -> sqlx::Result<Vec<usize>> {
    let scope = tx.scope;
    if group.len() > 1 && !group.iter().any(|(leaf, _)| scope.model.tables[leaf.table].is_guarded()) {
        let leaves: Vec<&Leaf> = group.iter().map(|(leaf, _)| *leaf).collect();
        let query = scope.query(sql::delete_together(scope, &leaves));
        let query = group.iter().fold(query, |query, (_, ctids)| query.bind(ctid::print(ctids)));
        return Ok(tx.session.value::<Vec<i64>>(query).await?.into_iter().map(|count| count as usize).collect());
    }
    let mut counts = Vec::new();
    for (leaf, ctids) in group {
        let ctids = ctid::print(ctids);
        counts.push(match &scope.model.tables[leaf.table].rule.delete_with {
            Some(function) => tx.session.count(scope.query(sql::delete_by_guard(leaf, function)).bind(ctids)).await?,
            None => tx.session.execute(scope.query(sql::delete(scope, leaf)).bind(ctids)).await?,
        });
    }
    Ok(counts)
}

#[derive(Default)]
pub(super) struct Saved {
    pub lists: Vec<String>,
    pub new_keys: usize,
}

/// Saves the keys that will be lost with these locked rows.
pub(super) async fn save_keys(
    tx: &mut BatchTransaction<'_>,
    leaf: &Leaf,
    ctids: &BTreeSet<Ctid>,
) -> BatchResult<Saved> {
    let mut saved = Saved::default();
    for (list, statement) in saved_keys::save(tx.scope, leaf) {
        saved.new_keys += tx.session.execute(tx.scope.query(statement).bind(ctid::print(ctids))).await?;
        saved.lists.push(list);
    }
    Ok(saved)
}
