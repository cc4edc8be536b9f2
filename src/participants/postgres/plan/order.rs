//! The order of deletion: children before their parents, and the tenant table last.
//!
//! Where references form a cycle, a nullable one is chosen to break it, and is set to NULL in the tenant's own rows.
//! The rows of a cycle that has no nullable reference are deleted together.
//!
//! The tenant's row is deleted last, whatever it refers to. A row that it refers to by a NOT NULL key is *pinned*, as
//! is any row that a pinned row refers to in that way: it can only be deleted together with the tenant's row.

use std::collections::BTreeSet;

use petgraph::algo::has_path_connecting;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::participants::postgres::ownership::{Model, Reference, ReferenceId, TableId, graph, sorted_groups};
use crate::participants::postgres::problems::Problems;

/// An edge leads from a table to one that must be deleted after it.
pub type Precedence = DiGraph<(), (), usize>;

#[derive(Default)]
pub struct Order {
    /// The tables with tenant data.
    pub tables: Vec<TableId>,
    pub(super) precedence: Precedence,
    cycle_breakers: BTreeSet<ReferenceId>,
    in_not_null_cycle: BTreeSet<TableId>,
    pinning: BTreeSet<ReferenceId>,
    with_pinned_rows: BTreeSet<TableId>,
}

impl Order {
    pub(super) fn new(model: &Model, problems: &mut Problems) -> Self {
        let mut order = Self::default();
        order.add_references(model);
        // A `match` that reads another table finds its rows only while that table's are still there.
        for reader in &model.tables {
            for read in model.tables_read_by_match(reader.id) {
                if order.precedes(read, reader.id) {
                    let problem = format!(
                        "`match` reads {}, whose rows must go first; use `via` or `referenced_by`",
                        model.name(read)
                    );
                    problems.add_wrong_rule(reader, &problem);
                } else {
                    order.precedence.add_edge(reader.id.into(), read.into(), ());
                }
            }
        }
        for group in sorted_groups(&order.precedence) {
            if group.len() > 1 || order.precedence.contains_edge(group[0].into(), group[0].into()) {
                order.in_not_null_cycle.extend(&group);
            }
            order.tables.extend(group.into_iter().filter(|id| model.is_purged(*id) && !model.is_tenant_table(*id)));
        }
        order.tables.extend(model.tenant_table);
        order.find_pinned_tables(model);
        order
    }

    /// Orders each reference's child before its parent. The exception is a reference that would close a cycle and can
    /// be set to NULL, which becomes a cycle breaker.
    fn add_references(&mut self, model: &Model) {
        let is_clearable = |reference: &&Reference| !reference.clearable_columns.is_empty();
        let edge = |reference: &&Reference| (reference.child, reference.parent);
        self.cycle_breakers = model.references.iter().filter(is_clearable).map(|reference| reference.id).collect();
        let ordering =
            model.references.iter().filter(|from| model.is_purged(from.child) && !model.is_tenant_table(from.child));
        let (clearable, fixed): (Vec<_>, Vec<_>) = ordering.partition(is_clearable);
        // Only a reference within a strongly connected component can close a cycle, which saves most searches.
        let mut component = vec![0; model.tables.len()];
        let all_references = graph(model.tables.len(), fixed.iter().chain(&clearable).map(edge));
        for (number, group) in sorted_groups(&all_references).iter().enumerate() {
            group.iter().for_each(|table| component[*table] = number);
        }
        self.precedence = graph(model.tables.len(), fixed.iter().map(edge));
        for &Reference { id, child, parent, .. } in clearable {
            if component[child] != component[parent] || !self.precedes(parent, child) {
                self.precedence.add_edge(child.into(), parent.into(), ());
                self.cycle_breakers.remove(&id);
            }
        }
    }

    fn precedes(&self, first: TableId, second: TableId) -> bool {
        has_path_connecting(&self.precedence, NodeIndex::new(first), NodeIndex::new(second), None)
    }

    fn find_pinned_tables(&mut self, model: &Model) {
        let mut open: Vec<TableId> = model.tenant_table.into_iter().collect();
        while let Some(table) = open.pop() {
            if !self.with_pinned_rows.insert(table) {
                continue;
            }
            for reference in model.outbound(table).filter(|reference| !model.is_tenant_table(reference.parent)) {
                let mut columns = reference.pairs.iter().map(|pair| &pair.child);
                let check_may_forbid_null =
                    columns.any(|column| column.has_check && reference.clearable_columns.contains(&column.name));
                if !self.breaks_cycle(reference) || check_may_forbid_null {
                    self.pinning.insert(reference.id);
                    open.push(reference.parent);
                }
            }
        }
    }

    /// Whether the reference's `clearable_columns` are set to NULL in the tenant's rows, so that their parents can go
    /// first.
    pub fn breaks_cycle(&self, reference: &Reference) -> bool {
        self.cycle_breakers.contains(&reference.id)
    }

    pub fn is_in_not_null_cycle(&self, table: TableId) -> bool {
        self.in_not_null_cycle.contains(&table)
    }

    /// Whether a pinned child pins its parent through this reference.
    pub fn pins_parent(&self, reference: &Reference) -> bool {
        self.pinning.contains(&reference.id)
    }

    /// Whether the schema can pin any row besides the tenant's own.
    pub fn pins_any(&self) -> bool {
        !self.pinning.is_empty()
    }

    /// Whether the table may have rows that only the finalization can delete. That includes the tenant table.
    pub fn may_be_pinned(&self, table: TableId) -> bool {
        self.with_pinned_rows.contains(&table)
    }
}
