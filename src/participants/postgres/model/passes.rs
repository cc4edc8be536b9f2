//! The passes of a removal: which tables need one, and which can run side by side.
//!
//! A table that is the tenant's only `via` a foreign key is costly to walk, since each of its rows
//! must look its parent up and lock it. Where parents have few such rows, those ride along instead:
//! the parents' keys are looked up in that table anyway, once the parents are deleted.

use std::collections::BTreeSet;

use petgraph::algo::has_path_connecting;
use petgraph::graph::{DiGraph, NodeIndex};

use super::order::{children_first, graph};
use super::{Claim, Leaf, Model, Pass, Reference, ReferenceId, TableId};
use crate::participants::postgres::catalog::Oid;

/// With more rows than this for each parent, on average, batches of parents are too coarse.
pub(super) const MAX_LOAD: f64 = 32.0;

impl Model {
    pub(super) fn add_passes(&mut self) {
        let mut order = graph(self.tables.len(), self.precedence.iter().copied());
        for table in self.order.clone() {
            self.try_to_ride(table, &mut order);
        }
        let mut levels: Vec<Option<usize>> = vec![None; self.tables.len()];
        let mut passes = Vec::new();
        for (position, id) in children_first(&order).into_iter().flatten().enumerate() {
            if !self.is_purged(id) || self.root == Some(id) {
                continue;
            }
            let table = &self.tables[id];
            // A reference that is cut sets no order, but its two ends still must not go at once.
            let tied = table.inbound.iter().chain(&table.outbound).map(|id| &self.references[*id]);
            let tied = tied.flat_map(|reference| [reference.child, reference.parent]);
            let neighbours = order.neighbors_undirected(NodeIndex::new(id)).map(NodeIndex::index).chain(tied);
            let after = |other: TableId| Some(levels[other]? + usize::from(!self.tables[other].rides));
            let level = neighbours.filter_map(after).max().unwrap_or(0);
            levels[id] = Some(level);
            // Riders seldom need their passes, so these hold no other back: they go one by one at the level's start.
            let turn = if table.rides { position } else { usize::MAX };
            for claim in 0..table.claims.len() {
                // Retained rows must let go of what they refer to before any of that is removed.
                let stripped = table.leaves.iter().filter(|_| !table.strip.is_empty());
                passes.extend(stripped.map(|leaf| ((None, claim), Pass::Strip(*leaf, claim))));
                passes.extend(table.leaves.iter().map(|leaf| ((Some((level, turn)), claim), Pass::Rows(*leaf, claim))));
            }
        }
        self.add_hitches(levels, |id| order.neighbors(NodeIndex::new(id)).map(NodeIndex::index).collect());
        passes.sort_by_key(|(wave, _)| *wave);
        for (wave, alike) in passes.chunk_by(|a, b| a.0 == b.0).enumerate() {
            self.passes.extend(alike.iter().map(|(_, pass)| *pass));
            self.waves.resize(self.passes.len(), wave);
        }
        self.passes.extend([Pass::Detach, Pass::LastObjects, Pass::Lap]);
        self.passes.extend(self.has_large_objects().then_some(Pass::LargeObjects));
        self.passes.extend(self.views.iter().filter(|view| !view.last).map(|view| Pass::Refresh(view.oid)));
        self.waves.resize(self.passes.len(), usize::MAX);
    }

    /// All that had to wait for the table must then wait for the parent that carries it.
    fn try_to_ride(&mut self, id: TableId, order: &mut DiGraph<(), ()>) {
        let Some(by) = self.carrier(id) else { return };
        let carrier = self.references[by].parent;
        let load = self.load_by(&self.references[by], self.tables[id].load);
        let parent = NodeIndex::new(carrier);
        let later: Vec<NodeIndex> = order.neighbors(NodeIndex::new(id)).filter(|other| *other != parent).collect();
        if load > MAX_LOAD || later.iter().any(|other| has_path_connecting(&*order, *other, parent, None)) {
            return;
        }
        later.into_iter().for_each(|other| _ = order.update_edge(parent, other, ()));
        self.tables[id].rides = true;
        self.tables[carrier].load += load;
        if !self.goes_silently(id) {
            self.tables[carrier].escorts.push(by);
        }
    }

    /// The reference to the largest parent by which each of the tenant's rows is sure to be reached.
    fn carrier(&self, id: TableId) -> Option<ReferenceId> {
        let table = &self.tables[id];
        let via = |claim: &Claim| match claim {
            Claim::Via(id, filter) if filter.is_empty() => Some((*id, &self.references[*id])),
            _ => None,
        };
        let references: Vec<(ReferenceId, &Reference)> = table.claims.iter().map(via).collect::<Option<_>>()?;
        let is_plain = |reference: &Reference| {
            (self.may_follow(reference) && self.goes_silently(reference.parent)) || self.may_escort(reference)
        };
        let reaches_all = |reference: &Reference| {
            references.len() == 1
                || (!table.rule.remove_shared && reference.pairs.iter().all(|pair| pair.child.not_null))
        };
        let carriers = references.iter().filter(|(_, by)| reaches_all(by) && self.is_looked_up(by));
        let (largest, _) = carriers.max_by(|(_, a), (_, b)| self.rows(a.parent).total_cmp(&self.rows(b.parent)))?;
        (!table.knotted && references.iter().all(|(_, by)| is_plain(by))).then_some(*largest)
    }

    /// Whether one statement can delete both ends of a key that PostgreSQL checks.
    fn may_escort(&self, reference: &Reference) -> bool {
        reference.key.is_some_and(|key| key.enforced && self.tables[reference.child].leaves == [key.child])
            && reference.pairs.len() == 1
            && [reference.child, reference.parent].into_iter().all(|id| self.goes_quickly(id, |leaf| !leaf.silent))
            && !self.relies_on_row_security
    }

    /// The keys by which rows go in one statement with this leaf's, each with the leaf that holds those.
    pub fn escorts(&self, leaf: &Leaf) -> Vec<(&Reference, &Leaf)> {
        let keys = self.tables[leaf.table].escorts.iter().filter(|id| leaf.inbound.contains(id));
        keys.map(|id| &self.references[*id]).map(|key| (key, &self.leaves[&self.tables[key.child].leaves[0]])).collect()
    }

    /// The leaves from which one statement deletes: this one, and then each after its parent.
    pub fn party<'a>(&'a self, leaf: &'a Leaf) -> Vec<&'a Leaf> {
        let escorts = self.escorts(leaf).into_iter().flat_map(|(_, escort)| self.party(escort));
        [leaf].into_iter().chain(escorts).collect()
    }

    /// The leaves from which a batch of this one is sure to delete, itself included.
    pub fn retinue(&self, leaf: &Leaf, hitching: &[Oid]) -> Vec<Oid> {
        let (mut all, mut open) = (BTreeSet::new(), self.party(leaf));
        while let Some(leaf) = open.pop() {
            if all.insert(leaf.oid) {
                let riding = self.checked_keys(leaf).into_iter().filter(|key| self.takes_along(key, hitching));
                open.extend(riding.map(|key| &self.leaves[&self.tables[key.child].leaves[0]]));
            }
        }
        all.into_iter().collect()
    }

    /// Whether rows that refer to deleted ones in this way can be deleted after them.
    pub fn may_follow(&self, reference: &Reference) -> bool {
        reference.key.is_some_and(|key| key.enforced)
            && self.goes_silently(reference.child)
            && self.partition_groups(reference.child).is_empty()
            && !self.relies_on_row_security
    }

    /// Whether one DELETE removes every row that refers to deleted ones in this way, and so needs no count.
    pub fn takes_along(&self, reference: &Reference, hitching: &[Oid]) -> bool {
        let child = &self.tables[reference.child];
        let rides = child.rides && child.claims.iter().any(|claim| self.is_whole_link(claim, reference));
        (rides && self.may_delete_referrers(reference)) || self.is_hitched(reference, hitching)
    }

    /// Whether one DELETE by an index reaches all of them.
    pub(super) fn may_delete_referrers(&self, reference: &Reference) -> bool {
        self.may_follow(reference)
            && self.is_looked_up(reference)
            && self.root != Some(reference.parent)
            && reference.key.is_some_and(|key| self.tables[reference.child].leaves == [key.child])
    }

    /// Whether this claim gives every row that refers in this way to its parent's tenant.
    pub fn is_whole_link(&self, claim: &Claim, reference: &Reference) -> bool {
        matches!(claim, Claim::Via(id, filter) if filter.is_empty() && std::ptr::eq(reference, &self.references[*id]))
    }

    pub(super) fn goes_silently(&self, id: TableId) -> bool {
        self.goes_quickly(id, |leaf| leaf.silent)
    }

    fn goes_quickly(&self, id: TableId, also: impl Fn(&Leaf) -> bool) -> bool {
        let is_quick = |oid| self.leaves.get(oid).is_some_and(|leaf| leaf.quick && also(leaf));
        let table = &self.tables[id];
        self.is_purged(id) && !table.pinnable && table.rule.retain.is_none() && table.leaves.iter().all(is_quick)
    }

    /// The rows that this reference brings for each parent, if each child carries `own` more.
    pub(super) fn load_by(&self, by: &Reference, own: f64) -> f64 {
        (1.0 + own) * self.rows(by.child) / self.rows(by.parent).max(1.0)
    }

    fn rows(&self, table: TableId) -> f64 {
        self.tables[table].leaves.iter().map(|oid| self.catalog[*oid].rows).sum()
    }
}
