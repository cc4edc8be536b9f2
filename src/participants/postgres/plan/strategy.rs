//! Chooses how each table is deleted, in two steps.
//!
//! 1. [`for_own_pass`] chooses the fastest safe way to delete the table by itself. The choice does not spread: the
//!    parents and children of a lock-then-delete table can still be set-checked.
//! 2. [`DeletePlan::delete_children_with_parents`] then lets some `via` tables be deleted with their parents. A pass
//!    over such a table is slow, since each row must look up and lock its parent. But a batch of parents looks for its
//!    children anyway, and can delete them instead.
//!
//! Step 2 needs an index on the child's foreign key, and step 1 must have given the child and its parents the same
//! strategy: `SetChecked` then becomes `AfterParent`, and `PlainDelete` becomes `InParentsStatement`. For example, a
//! delete trigger on `messages` makes that table lock-then-delete, and so `reactions` keeps its strategy from step 1.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::algo::has_path_connecting;
use petgraph::graph::NodeIndex;

use super::order::Precedence;
use super::{DeletePlan, Leaf, indexes};
use crate::database::catalog::Oid;
use crate::participants::postgres::ownership::{Model, Reference, ReferenceId, Table, TableId};

/// The most rows that one child table, with the tables that are deleted with it, may have for an average parent. With
/// more, a batch of parents is too hard to size.
const MAX_FAN_OUT: f64 = 32.0;

#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
pub enum Strategy {
    /// The table has no tenant data.
    Keep,
    /// Delete under the replica role, in which PostgreSQL checks no foreign key. Then check each key for all of the
    /// deleted rows at once.
    SetChecked,
    /// Delete, and let PostgreSQL check the foreign keys row by row. This serves where the replica role cannot be used.
    PlainDelete,
    /// Lock the rows, deal with whatever refers to them, and only then delete them.
    LockThenDelete(LockReason),
    /// Set-checked, in the statement after the one that deletes the row's parent by this reference.
    AfterParent(ReferenceId),
    /// A plain delete, in the statement that deletes the row's parent, since PostgreSQL checks keys at the end of that.
    InParentsStatement(ReferenceId),
}

/// Why a table's rows cannot be deleted first and checked afterwards. `plan` prints each text after "because".
#[derive(Clone, Copy, PartialEq, strum::Display)]
pub enum LockReason {
    #[strum(to_string = "only the function of `delete_with` may delete from it")]
    Guarded,
    #[strum(to_string = "its delete triggers must run")]
    Triggers,
    #[strum(to_string = "a row's owner depends on what refers to it (`referenced_by`)")]
    SharedRows,
    #[strum(to_string = "keys must be saved from its rows")]
    SavesKeys,
    #[strum(to_string = "a link with no foreign key points at it")]
    DeclaredLink,
    #[strum(to_string = "rows that refer to it would be changed, by a cascade or by `set_null`")]
    Cascade,
    #[strum(to_string = "only some of its partitions can be set-checked")]
    MixedPartitions,
}

impl Strategy {
    pub fn is_with_parent(self) -> bool {
        matches!(self, Self::AfterParent(_) | Self::InParentsStatement(_))
    }

    pub fn locks_first(self) -> bool {
        matches!(self, Self::LockThenDelete(_))
    }

    /// The strategy that [`for_own_pass`] chose. A removal falls back to it if one parent has too many children.
    pub fn in_own_pass(self) -> Self {
        match self {
            Self::AfterParent(_) => Self::SetChecked,
            Self::InParentsStatement(_) => Self::PlainDelete,
            other => other,
        }
    }
}

pub(super) fn for_own_pass(model: &Model, table: &Table, all_leaves: &BTreeMap<Oid, Leaf>) -> Strategy {
    if !model.is_purged(table.id) {
        return Strategy::Keep;
    }
    let leaves: Vec<&Leaf> = table.leaves.iter().map(|oid| &all_leaves[oid]).collect();
    let inbound = || leaves.iter().flat_map(|leaf| &leaf.inbound).map(|id| &model.references[*id]);
    let changes_children = |reference: &Reference| {
        reference.foreign_key.is_some_and(|key| key.changes_children) || !reference.set_null.is_empty()
    };
    let saves_keys = !model.claims_needing_keys_of(table.id).is_empty()
        || !table.rule.objects.is_empty()
        || model.relations(table.id).any(|relation| relation.names_large_objects());

    if table.is_guarded() {
        Strategy::LockThenDelete(LockReason::Guarded)
    } else if leaves.iter().any(|leaf| !leaf.triggers.is_empty()) {
        Strategy::LockThenDelete(LockReason::Triggers)
    } else if model.depends_on_referrers(table.id) {
        Strategy::LockThenDelete(LockReason::SharedRows)
    } else if inbound().any(|reference| reference.foreign_key.is_none()) {
        Strategy::LockThenDelete(LockReason::DeclaredLink)
    } else if saves_keys {
        Strategy::LockThenDelete(LockReason::SavesKeys)
    } else if model.catalog.server.may_use_replica_role && leaves.iter().all(|leaf| leaf.uses_replica_role) {
        // Nothing cascades under the replica role, so cascades do not matter here.
        Strategy::SetChecked
    } else if inbound().any(changes_children) {
        // A plain delete would cascade to every child, even another tenant's, and would not apply `set_null`.
        Strategy::LockThenDelete(LockReason::Cascade)
    } else if leaves.iter().any(|leaf| leaf.uses_replica_role) {
        Strategy::LockThenDelete(LockReason::MixedPartitions)
    } else {
        Strategy::PlainDelete
    }
}

impl DeletePlan {
    pub fn strategy(&self, table: TableId) -> Strategy {
        self.tables[table].strategy
    }

    /// The strategy in words, for `tenant-purge plan`.
    pub fn describe_strategy(&self, table: TableId) -> String {
        let parent = |id: ReferenceId| self.model.name(self.model.references[id].parent);
        match self.strategy(table) {
            _ if self.model.is_tenant_table(table) => "last, as the purge completes".to_owned(),
            Strategy::Keep => "kept".to_owned(),
            Strategy::SetChecked => "set-checked delete".to_owned(),
            Strategy::PlainDelete => "plain delete, with foreign keys checked by PostgreSQL".to_owned(),
            Strategy::LockThenDelete(reason) => format!("lock-then-delete, because {reason}"),
            Strategy::AfterParent(id) => format!("with its parent {}", parent(id)),
            Strategy::InParentsStatement(id) => format!("with its parent {}, in the same statement", parent(id)),
        }
    }

    /// Goes through the tables children first, so that a table's fan-out is known when its own turn comes. Returns the
    /// precedence of the tables, in which whatever had to wait for a child now waits for that child's parent.
    pub(super) fn delete_children_with_parents(&mut self) -> Precedence {
        let mut precedence = self.order.precedence.clone();
        for table in self.order.tables.clone() {
            let Some(&Reference { id, parent, .. }) = self.parent_to_delete_with(&self.model.tables[table]) else {
                continue;
            };
            let fan_out =
                (1.0 + self.tables[table].fan_out) * self.estimated_rows(table) / self.estimated_rows(parent).max(1.0);
            let parent_node = NodeIndex::new(parent);
            let waiting: Vec<_> = precedence.neighbors(table.into()).filter(|other| *other != parent_node).collect();
            let precedes_parent =
                |other: &NodeIndex<usize>| has_path_connecting(&precedence, *other, parent_node, None);
            let would_make_cycle = waiting.iter().any(precedes_parent);
            if fan_out > MAX_FAN_OUT || would_make_cycle {
                continue;
            }
            for other in waiting {
                precedence.update_edge(parent_node, other, ());
            }
            self.tables[parent].fan_out += fan_out;
            self.tables[table].strategy = match self.strategy(table) {
                Strategy::SetChecked => Strategy::AfterParent(id),
                _ => Strategy::InParentsStatement(id),
            };
        }
        precedence
    }

    /// The reference to the parent whose batches should delete this table's rows. There is one only if:
    ///
    /// - every claim of the table is a `via` with no `where`, and could be deleted with its parent;
    /// - the table is in no NOT NULL cycle;
    /// - one of those references is indexed, and reaches all of the tenant's rows. Of several, the largest parent wins.
    fn parent_to_delete_with(&self, table: &Table) -> Option<&Reference> {
        let unfiltered_via = |claim| self.model.via(claim).filter(|via| claim.takes_all_children_of(via));
        let references: Vec<&Reference> = table.claims.iter().map(unfiltered_via).collect::<Option<_>>()?;
        let can_go_with_parent = |via: &&Reference| {
            (self.can_delete_after_parent(via) && self.deletes_all_rows_by(via.parent, Strategy::SetChecked))
                || self.can_delete_in_parents_statement(via)
        };
        if self.order.is_in_not_null_cycle(table.id) || !references.iter().all(can_go_with_parent) {
            return None;
        }
        // With several claims, a NULL key or `remove_shared` lets a row be the tenant's through another parent alone.
        let is_only_claim = references.len() == 1;
        let reaches_all_rows = |via: &Reference| {
            is_only_claim || (!table.rule.remove_shared && via.pairs.iter().all(|pair| pair.child.not_null))
        };
        let candidates =
            references.into_iter().filter(|via| reaches_all_rows(via) && indexes::finds_children(&self.model, via));
        candidates.max_by(|a, b| self.estimated_rows(a.parent).total_cmp(&self.estimated_rows(b.parent)))
    }

    /// Whether a set-checked delete of parents may go on to delete the tenant's rows that still have this reference.
    pub fn can_delete_after_parent(&self, reference: &Reference) -> bool {
        reference.is_enforced()
            && self.deletes_all_rows_by(reference.child, Strategy::SetChecked)
            && self.tables[reference.child].partition_groups.is_empty()
            && !self.model.relies_on_row_security
    }

    fn can_delete_in_parents_statement(&self, reference: &Reference) -> bool {
        reference.is_enforced()
            && reference.pairs.len() == 1
            && self.only_leaf_of_children(reference).is_some()
            && self.deletes_all_rows_by(reference.child, Strategy::PlainDelete)
            && self.deletes_all_rows_by(reference.parent, Strategy::PlainDelete)
            && !self.model.relies_on_row_security
    }

    /// Whether [`for_own_pass`] gave the table this strategy, and none of its rows can be pinned or retained.
    fn deletes_all_rows_by(&self, table: TableId, strategy: Strategy) -> bool {
        self.strategy(table).in_own_pass() == strategy
            && !self.order.may_be_pinned(table)
            && self.model.tables[table].rule.retain.is_none()
    }

    /// The child table's leaf, if it has just one, and the foreign key is declared on that leaf.
    fn only_leaf_of_children(&self, reference: &Reference) -> Option<&Leaf> {
        let key = reference.foreign_key.filter(|key| self.model.tables[reference.child].leaves == [key.child])?;
        self.leaves.get(&key.child)
    }

    fn estimated_rows(&self, table: TableId) -> f64 {
        self.model.tables[table].leaves.iter().map(|oid| self.model.catalog[*oid].rows).sum()
    }

    /// The leaf of the children, if one indexed DELETE removes every row that has this reference to a deleted parent.
    /// That DELETE then replaces the check of the foreign key.
    pub fn children_deleted_at_once(&self, reference: &Reference) -> Option<&Leaf> {
        let is_at_once = matches!(self.strategy(reference.child), Strategy::AfterParent(_))
            && self.model.tables[reference.child].claims.iter().any(|claim| claim.takes_all_children_of(reference))
            && indexes::finds_children(&self.model, reference);
        self.only_leaf_of_children(reference).filter(|_| is_at_once)
    }

    /// The leaves that are deleted `InParentsStatement` with this one, each with its reference to it.
    pub fn children_in_statement<'a>(&'a self, leaf: &'a Leaf) -> Vec<(&'a Reference, &'a Leaf)> {
        let references =
            self.inbound(leaf).filter(|key| self.strategy(key.child) == Strategy::InParentsStatement(key.id));
        references.filter_map(|key| Some((key, self.only_leaf_of_children(key)?))).collect()
    }

    /// All leaves that one statement deletes from: this one first, and each other after its parent.
    pub fn leaves_in_statement<'a>(&'a self, leaf: &'a Leaf) -> Vec<&'a Leaf> {
        let descendants =
            self.children_in_statement(leaf).into_iter().flat_map(|(_, child)| self.leaves_in_statement(child));
        [leaf].into_iter().chain(descendants).collect()
    }

    /// The leaves that a delete from this one is sure to delete from, itself included.
    pub fn leaves_to_lock(&self, leaf: &Leaf) -> Vec<Oid> {
        let mut found = BTreeSet::new();
        let mut open = self.leaves_in_statement(leaf);
        while let Some(leaf) = open.pop() {
            if found.insert(leaf.oid) {
                open.extend(self.inbound(leaf).filter_map(|reference| self.children_deleted_at_once(reference)));
            }
        }
        found.into_iter().collect()
    }
}
