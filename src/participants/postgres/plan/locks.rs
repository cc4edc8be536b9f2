//! Estimates how many entries in the server's lock table a statement takes.
//!
//! A query locks each partition and index of the tables that it names, until its transaction ends. All sessions share
//! one lock table, and when that is full the application's statements fail too. So each of our transactions keeps to a
//! budget, and reads a table with many partitions a few partitions at a time.

use std::collections::BTreeSet;

use super::{DeletePlan, Leaf};
use crate::database::catalog::Oid;
use crate::participants::postgres::ownership::{Model, Table, TableId};

/// A worker runs up to this many transactions at once.
const TRANSACTIONS_PER_WORKER: usize = 16;
const SMALLEST_BUDGET: usize = 64;

/// The number of locks that one transaction may take.
pub fn budget(model: &Model) -> usize {
    (model.catalog.server.lock_slots / TRANSACTIONS_PER_WORKER).max(SMALLEST_BUDGET)
}

/// The number of locks that a query on these relations takes.
pub fn count<'a>(model: &Model, relations: impl IntoIterator<Item = &'a Oid>) -> usize {
    relations.into_iter().map(|oid| model.catalog[*oid].locks()).sum()
}

/// The table's partitions in groups that each take up to half the budget. There are none if one query can read all
/// partitions, or has to, because our grants or the row security policies are on the parent.
pub(super) fn partition_groups(model: &Model, table: &Table) -> Vec<Vec<Oid>> {
    let limit = budget(model) / 2;
    let partitions = || table.leaves.iter().map(|oid| &model.catalog[*oid]);
    if count(model, &table.leaves) <= limit
        || model.has_row_security(table.id)
        || !partitions().all(|leaf| leaf.may_select)
    {
        return Vec::new();
    }
    let locks_per_partition = partitions().map(|partition| partition.locks()).max().unwrap_or(1);
    table.leaves.chunks((limit / locks_per_partition).max(1)).map(<[Oid]>::to_vec).collect()
}

/// The relations of other tables that a query reads to learn who owns a row of this table.
pub fn taken_for_ownership(model: &Model, table: TableId) -> BTreeSet<Oid> {
    let depends_on = &model.tables[table].depends_on;
    let shareable = depends_on.iter().chain([&table]).filter(|id| model.tables[**id].is_shareable());
    let referrers = shareable.flat_map(|id| model.inbound(*id)).map(|reference| reference.child);
    depends_on.iter().copied().chain(referrers).flat_map(|id| model.tables[id].leaves.iter().copied()).collect()
}

/// The relations that stay locked once rows of this leaf have been deleted.
pub fn taken_by_delete(plan: &DeletePlan, leaf: &Leaf) -> BTreeSet<Oid> {
    // The locks on a referring table are released again if we check it ourselves, one group of partitions at a time.
    let kept = plan.inbound(leaf).filter(|reference| {
        let is_checked_by_postgres = reference.foreign_key.is_some() && !leaf.uses_replica_role;
        is_checked_by_postgres || plan.tables[reference.child].partition_groups.is_empty()
    });
    let mut relations = taken_for_ownership(&plan.model, leaf.table);
    relations.extend(kept.flat_map(|reference| &plan.model.tables[reference.child].leaves).chain([&leaf.oid]));
    relations
}
