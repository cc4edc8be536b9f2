//! How many entries in the server's lock table a statement takes.
//!
//! A query locks each partition and index of the tables that it names, until its transaction ends. All sessions share
//! one lock table, and when that is full the application's statements fail too. So a transaction of ours keeps to a
//! budget, and reads a table with many partitions a few partitions at a time.

use std::collections::BTreeSet;

use super::{Leaf, Model, TableId};
use crate::domain::text::list;
use crate::participants::postgres::catalog::Oid;

/// A worker runs up to this many transactions at once.
const TRANSACTIONS: usize = 16;
const SMALLEST_BUDGET: usize = 64;

impl Model {
    /// For one transaction.
    pub fn lock_budget(&self) -> usize {
        (self.catalog.server.lock_slots / TRANSACTIONS).max(SMALLEST_BUDGET)
    }

    pub fn locks_on<'o>(&self, relations: impl IntoIterator<Item = &'o Oid>) -> usize {
        relations.into_iter().map(|oid| self.catalog[*oid].locks()).sum()
    }

    /// The partitions of a table in groups that each take up to half the budget. Empty if one query can read them all,
    /// or must, because our grants or the row security policies are on the parent.
    pub fn partition_groups(&self, id: TableId) -> Vec<&[Oid]> {
        let (table, most) = (&self.tables[id], self.lock_budget() / 2);
        let is_readable = |oid: &Oid| self.catalog[*oid].may_select;
        if self.locks_on(&table.leaves) <= most || self.is_filtered(table) || !table.leaves.iter().all(is_readable) {
            return Vec::new();
        }
        let each = table.leaves.iter().map(|oid| self.catalog[*oid].locks()).max().unwrap_or(1);
        table.leaves.chunks((most / each).max(1)).collect()
    }

    /// The relations of other tables that a query reads to learn whose a row of this table is.
    pub fn read_for_ownership(&self, id: TableId) -> BTreeSet<Oid> {
        let mut tables = self.tables[id].depends_on.clone();
        let shared = self.tables[id].depends_on.iter().chain([&id]).filter(|id| self.tables[**id].is_by_reference());
        tables.extend(shared.flat_map(|id| &self.tables[*id].inbound).map(|id| self.references[*id].child));
        tables.iter().flat_map(|id| self.tables[*id].leaves.iter().copied()).collect()
    }

    /// The relations that stay locked once rows of this leaf have been deleted.
    pub fn locked_by_delete(&self, leaf: &Leaf) -> BTreeSet<Oid> {
        let references = leaf.inbound.iter().map(|id| &self.references[*id]);
        let held = references.filter(|reference| {
            (reference.key.is_some() && !leaf.silent) || self.partition_groups(reference.child).is_empty()
        });
        let mut relations = self.read_for_ownership(leaf.table);
        relations.extend(held.flat_map(|reference| &self.tables[reference.child].leaves).chain([&leaf.oid]));
        relations
    }

    /// PostgreSQL's own check of a foreign key reads all partitions of the referring table, and cannot be split.
    pub(super) fn require_room_for_key_checks(&mut self) {
        for id in self.order.clone() {
            let (table, server) = (&self.tables[id], &self.catalog.server);
            let Some(leaf) = table.leaves.iter().map(|oid| &self.leaves[oid]).find(|leaf| !leaf.silent) else {
                continue;
            };
            let keys = leaf.inbound.iter().map(|id| &self.references[*id]).filter(|reference| reference.key.is_some());
            let children: BTreeSet<TableId> = keys.map(|key| key.child).collect();
            let needed = self.locks_on(children.iter().flat_map(|child| &self.tables[*child].leaves));
            if needed <= server.lock_slots {
                continue;
            }
            let message = format!(
                "no row of {} can be deleted: PostgreSQL would lock {needed} partitions and indexes of {} to check \
                 their foreign keys, and its lock table has room for {}. Raise max_locks_per_transaction, or let the \
                 purge check the keys itself, which takes the right to set session_replication_role and no delete \
                 trigger that must run",
                table.name,
                list(children.iter().map(|child| &self.tables[*child].name)),
                server.lock_slots
            );
            let grant = format!("GRANT SET ON PARAMETER session_replication_role TO {};", server.role);
            self.problem("locks", message, Some(grant).filter(|_| !server.may_skip_triggers));
        }
    }
}
