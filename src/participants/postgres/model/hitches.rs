//! Tables with a tenant column whose rows can nevertheless go in their parents' batches.
//!
//! Where the tenant is sparse in such a table, its own pass would list its rows and fetch each, and the parents'
//! check would then look them all up again. So it may hitch a ride instead. Only a row that refers to another
//! tenant's parent is left behind by that, for verification to find and the next round to remove.

use super::passes::MAX_LOAD;
use super::{Claim, Model, Reference, ReferenceId, TableId};
use crate::participants::postgres::catalog::Oid;

impl Model {
    /// `levels` has each table's place in the order of removal.
    pub(super) fn add_hitches(
        &mut self,
        mut levels: Vec<Option<usize>>,
        waiting_for: impl Fn(TableId) -> Vec<TableId>,
    ) {
        for id in self.order.clone().into_iter().rev() {
            let is_in_time = |by: &ReferenceId| {
                let parent = self.references[*by].parent;
                let is_later = |other: TableId| levels[other].is_none_or(|level| Some(level) > levels[parent]);
                waiting_for(id).into_iter().all(|other| other == parent || is_later(other))
            };
            let outbound = self.tables[id].outbound.iter().copied();
            let hitch = outbound.filter(|by| self.may_hitch(&self.references[*by])).find(is_in_time);
            self.tables[id].hitch = hitch;
            if let Some(by) = hitch {
                levels[id] = levels[self.references[by].parent];
            }
        }
    }

    fn may_hitch(&self, by: &Reference) -> bool {
        let is_always_some_tenants = |id: TableId| {
            matches!(&self.tables[id].claims[..], [Claim::Column { column, filter, .. }] if column.not_null && filter.is_empty())
                && !self.tables[id].knotted
        };
        matches!(&by.pairs[..], [pair] if pair.child.not_null)
            && [by.child, by.parent].into_iter().all(is_always_some_tenants)
            && self.may_delete_referrers(by)
            && self.goes_silently(by.parent)
            && self.tables[by.child].inbound.iter().all(|id| self.references[*id].cut.is_empty())
            && self.load_by(by, self.tables[by.child].load) <= MAX_LOAD
    }

    /// Whether the rows that refer in this way are among the `hitching` leaves', and left to their parents.
    pub fn is_hitched(&self, key: &Reference, hitching: &[Oid]) -> bool {
        let child = &self.tables[key.child];
        child.hitch.is_some_and(|by| std::ptr::eq(key, &self.references[by])) && hitching.contains(&child.leaves[0])
    }

    /// The rows of other tables to expect going with each of this one's.
    pub fn load(&self, id: TableId, hitching: &[Oid]) -> f64 {
        let inbound = self.tables[id].inbound.iter().map(|id| &self.references[*id]);
        let hitched = inbound.filter(|key| self.is_hitched(key, hitching));
        self.tables[id].load + hitched.map(|key| self.load_by(key, self.load(key.child, hitching))).sum::<f64>()
    }
}
