//! The order of removal: children before their parents, with cycles opened where they can be.

use std::collections::BTreeSet;

use petgraph::algo::{has_path_connecting, kosaraju_scc};
use petgraph::graph::{DiGraph, NodeIndex};

use super::{Claim, Model, ReferenceId, TableId};

pub(super) fn graph(nodes: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> DiGraph<(), ()> {
    let mut graph = DiGraph::new();
    (0..nodes).for_each(|_| _ = graph.add_node(()));
    graph.extend_with_edges(edges.into_iter().map(|(from, to)| (NodeIndex::new(from), NodeIndex::new(to))));
    graph
}

/// The graph's strongly connected parts, each before those that it points at.
pub(super) fn children_first(graph: &DiGraph<(), ()>) -> Vec<Vec<usize>> {
    kosaraju_scc(graph).into_iter().rev().map(|part| part.into_iter().map(NodeIndex::index).collect()).collect()
}

impl Model {
    pub(super) fn sort(&mut self) {
        let edge = |id: &ReferenceId| (self.references[*id].child, self.references[*id].parent);
        // The tenant's row goes last whatever it refers to, so its references set no order.
        let ordering =
            (0..self.references.len()).filter(|id| self.is_purged(edge(id).0) && self.root != Some(edge(id).0));
        let (hard, soft): (Vec<ReferenceId>, Vec<ReferenceId>) =
            ordering.partition(|id| self.references[*id].cut.is_empty());
        let mut part_of = vec![0; self.tables.len()];
        for (number, part) in
            children_first(&graph(self.tables.len(), hard.iter().chain(&soft).map(edge))).iter().enumerate()
        {
            part.iter().for_each(|table| part_of[*table] = number);
        }
        let mut order = graph(self.tables.len(), hard.iter().map(edge));
        let mut whole = Vec::new();
        for id in soft {
            let (child, parent) = edge(&id);
            let (from, to) = (NodeIndex::new(child), NodeIndex::new(parent));
            if part_of[child] != part_of[parent] || !has_path_connecting(&order, to, from, None) {
                order.add_edge(from, to, ());
                whole.push(id);
            }
        }
        whole.into_iter().for_each(|id| self.references[id].cut.clear());
        // A `match` that reads other tables finds its rows only while theirs are still there.
        for (reader, read) in self.readers.clone() {
            let (from, to) = (NodeIndex::new(reader), NodeIndex::new(read));
            if has_path_connecting(&order, to, from, None) {
                self.wrong_rule(
                    reader,
                    format!(
                        "`match` reads {}, whose rows must go first; use `via` or `referenced_by`",
                        self.tables[read].name
                    ),
                );
            } else {
                order.add_edge(from, to, ());
            }
        }
        for part in children_first(&order) {
            for table in part.iter().copied() {
                self.tables[table].knotted =
                    part.len() > 1 || order.contains_edge(NodeIndex::new(table), NodeIndex::new(table));
                if self.is_purged(table) && self.root != Some(table) {
                    self.order.push(table);
                }
            }
        }
        self.order.extend(self.root);
        self.precedence = order.raw_edges().iter().map(|edge| (edge.source().index(), edge.target().index())).collect();
        self.mark_pins();
    }

    /// Each table whose `match` has a subquery, with each purged table that it names.
    pub(super) fn tables_read_by_matches(&self) -> Vec<(TableId, TableId)> {
        let mut pairs = Vec::new();
        for (reader, table) in self.tables.iter().enumerate() {
            for claim in &table.claims {
                let Claim::Match(sql) = claim else { continue };
                pairs.extend(self.tables_read(reader, sql).into_iter().map(|read| (reader, read)));
            }
        }
        pairs
    }

    /// The other purged tables that a subquery in the `reader`'s rule names, but for the tenant table.
    pub(super) fn tables_read(&self, reader: TableId, sql: &str) -> Vec<TableId> {
        let sql = sql.to_lowercase();
        let outside_strings = sql.split('\'').step_by(2);
        let words: BTreeSet<&str> =
            outside_strings.flat_map(|part| part.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
        let is_read = |other: &TableId| {
            *other != reader
                && self.root != Some(*other)
                && self.is_purged(*other)
                && words.contains(self.relation(*other).bare_name.to_lowercase().as_str())
        };
        (0..self.tables.len()).filter(|_| words.contains("from")).filter(is_read).collect()
    }

    fn mark_pins(&mut self) {
        let mut open: Vec<TableId> = self.root.into_iter().collect();
        while let Some(table) = open.pop() {
            if std::mem::replace(&mut self.tables[table].pinnable, true) {
                continue;
            }
            for id in &self.tables[table].outbound {
                let reference = &mut self.references[*id];
                // A CHECK constraint may forbid the NULL.
                let may_refuse =
                    reference.pairs.iter().any(|pair| pair.child.checked && reference.cut.contains(&pair.child.name));
                reference.pins = (reference.cut.is_empty() || may_refuse) && self.root != Some(reference.parent);
                open.extend(reference.pins.then_some(reference.parent));
            }
        }
    }

    /// Sorts some tables children first. Those that refer to each other share a group.
    pub fn groups(&self, tables: &BTreeSet<TableId>) -> Vec<Vec<TableId>> {
        let tables: Vec<TableId> = tables.iter().copied().collect();
        let outbound = tables
            .iter()
            .enumerate()
            .flat_map(|(from, table)| self.tables[*table].outbound.iter().map(move |id| (from, *id)));
        let edges =
            outbound.filter_map(|(from, id)| Some((from, tables.binary_search(&self.references[id].parent).ok()?)));
        children_first(&graph(tables.len(), edges))
            .into_iter()
            .map(|part| part.into_iter().map(|at| tables[at]).collect())
            .collect()
    }

    pub(super) fn add_manifest(&mut self) {
        let tables = self.order.iter().map(|table| self.tables[*table].name.clone());
        self.manifest.resources =
            tables.chain(self.views.iter().map(|view| self.catalog[view.oid].name.clone())).collect();
        // By table and columns, so that a new partition's copy of a key is nothing new.
        let keys = self.references.iter().filter(|reference| reference.key.is_some()).map(|key| {
            let (child, parent) = (&self.tables[key.child].name, &self.tables[key.parent].name);
            format!("the foreign key from {child}({}) to {parent}", key.child_columns().join(", "))
        });
        self.manifest.facts = keys.collect();
    }
}
