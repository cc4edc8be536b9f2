//! Refuses tables whose rows our statements cannot all see, or cannot delete safely.

use super::{Model, TableId};
use crate::participants::postgres::catalog::{Column, Storage};

impl Model {
    pub(super) fn refuse_unsupported_storage(&mut self) {
        let has_large_objects = self.has_large_objects();
        for id in 0..self.tables.len() {
            let Some(storage) = self.unsupported_storage(id) else { continue };
            let Some(need) = self.why_it_is_read(id, has_large_objects) else { continue };
            let what = match storage {
                Storage::CompressedChunk => "has compressed TimescaleDB chunks, whose rows a purge cannot lock or \
                    delete one by one. Remove its compression policy and run decompress_chunk on them"
                    .to_owned(),
                Storage::Citus => "is managed by Citus, and a purge cannot lock or check rows in shards. Make it a \
                    local table with undistribute_table"
                    .to_owned(),
                Storage::AccessMethod(name) => format!(
                    "uses the table access method {name}, and a purge relies on the row addresses and locks of heap. \
                     Convert it with ALTER TABLE … SET ACCESS METHOD heap"
                ),
            };
            self.problem("storage", format!("{} {need}, but {what}", self.tables[id].name), None);
        }
    }

    fn unsupported_storage(&self, id: TableId) -> Option<&Storage> {
        let table = &self.tables[id];
        [&table.oid].into_iter().chain(&table.leaves).find_map(|oid| self.catalog[*oid].unsupported_storage.as_ref())
    }

    /// Nothing for a kept table that has no bearing on any purge.
    fn why_it_is_read(&self, id: TableId, has_large_objects: bool) -> Option<String> {
        let table = &self.tables[id];
        let names_large_objects =
            has_large_objects && self.relation(id).columns.iter().any(Column::holds_large_objects);
        if self.is_purged(id) {
            Some("has tenant data".to_owned())
        } else if let Some(reference) = table.outbound.first().map(|id| &self.references[*id]) {
            Some(format!("refers to {}", self.tables[reference.parent].name))
        } else {
            (names_large_objects || !table.rule.objects.is_empty()).then(|| "may name a tenant's objects".to_owned())
        }
    }
}
