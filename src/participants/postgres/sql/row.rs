//! One table in a statement: its FROM clause, and its joins to parents and children.

use std::fmt;

use super::{Scope, all, commas, compare};
use crate::config::Filter;
use crate::database::catalog::{Oid, RelationKind};
use crate::database::{literal, quote};
use crate::participants::postgres::ownership::{ColumnPair, Reference, Table, TableId};
use crate::participants::postgres::plan::Leaf;

/// Some rows of one table. It prints as `FROM … WHERE …`.
pub struct Selection {
    pub(super) relation: String,
    conditions: Vec<String>,
}

impl Selection {
    pub(super) fn of(relation: impl Into<String>) -> Self {
        Self { relation: relation.into(), conditions: Vec::new() }
    }

    pub fn and(mut self, condition: impl Into<String>) -> Self {
        self.conditions.push(condition.into());
        self.conditions.retain(|condition| condition != "true");
        self
    }

    /// Adds a condition for which the planner will use no index, and which it will not turn into a join.
    pub(super) fn and_row_by_row(self, condition: String) -> Self {
        if condition == "true" { self } else { self.and(format!("({condition}) IS TRUE")) }
    }

    pub(super) fn condition(&self) -> String {
        if self.conditions.is_empty() { "true".to_owned() } else { self.conditions.join(" AND ") }
    }

    pub fn count(&self) -> String {
        format!("SELECT count(*) {self}")
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "FROM {} WHERE {}", self.relation, self.condition())
    }
}

/// A table under an alias. Methods whose names begin with `is_` or `has_` return a SQL condition.
pub(super) struct Row<'a> {
    pub scope: Scope<'a>,
    pub table: TableId,
    pub alias: String,
    /// The row of the enclosing query, if this one is in a subquery.
    pub outer: Option<&'a Row<'a>>,
    /// The `referenced_by` table, if this row is examined to learn whether a row of that table is shared.
    pub referrer_of: Option<TableId>,
}

impl<'a> Row<'a> {
    pub fn table(&self) -> &'a Table {
        &self.scope.model.tables[self.table]
    }

    pub fn column(&self, name: &str) -> String {
        format!("{}.{}", self.alias, quote(name))
    }

    /// This row, and the rows of all enclosing queries.
    pub fn enclosing(&self) -> impl Iterator<Item = &Row<'_>> {
        std::iter::successors(Some(self), |row| row.outer)
    }

    /// A row for a subquery of this one's query. It gets a numbered alias if its table's name is taken.
    pub fn nested(&self, table: TableId) -> Row<'_> {
        let mut row = Row { outer: Some(self), ..self.scope.row(table) };
        if self.enclosing().any(|outer| outer.alias == row.alias) {
            row.alias = format!("tenant_purge_{}", self.enclosing().count());
        }
        row
    }

    pub fn select_all(&self) -> Selection {
        if let Some(partitions) = self.select_partition_group(None) {
            return partitions;
        }
        let model = self.scope.model;
        let relation = model.relation(self.table);
        let all = Selection::of(format!("{} AS {}", relation.sql, self.alias));
        if relation.kind == RelationKind::Partitioned || relation.children.is_empty() {
            return all;
        }
        // A table that inherits from this one is left out if it has a rule of its own.
        let others =
            model.table_of.iter().filter(|(oid, id)| **id != self.table && model.catalog.inherits(**oid, relation.oid));
        all.and(format!(
            "{}.tableoid <> ALL ('{{{}}}'::oid[])",
            self.alias,
            commas(others.map(|(oid, _)| oid.to_string()))
        ))
    }

    /// The rows that can be children by this reference.
    pub fn select_children(&self, reference: &Reference) -> Selection {
        self.select_covered(reference.foreign_key.map(|key| key.child))
    }

    pub fn select_parents(&self, reference: &Reference) -> Selection {
        self.select_covered(reference.foreign_key.map(|key| key.parent))
    }

    /// The rows that a foreign key from or to this relation applies to. None, for a link with no key, selects all rows.
    fn select_covered(&self, relation: Option<Oid>) -> Selection {
        let Some(oid) = relation else { return self.select_all() };
        let whole = || Selection::of(format!("{} AS {}", self.scope.model.catalog[oid].own_rows(), self.alias));
        self.select_partition_group(relation).unwrap_or_else(whole)
    }

    /// The scope's partitions as one UNION ALL. None unless this is the outermost row, and they belong to its table.
    fn select_partition_group(&self, covered_by: Option<Oid>) -> Option<Selection> {
        let Scope { model, partitions, .. } = self.scope;
        let first = partitions.first()?;
        if self.outer.is_some() || model.table_of[first] != self.table {
            return None;
        }
        let columns = commas(model.relation(self.table).columns.iter().map(|column| quote(&column.name)));
        let select = |oid: &Oid| {
            let is_covered = covered_by.is_none_or(|holder| model.catalog.covers(holder, *oid));
            format!("SELECT tableoid, ctid, {columns} FROM ONLY {} WHERE {is_covered}", model.catalog[*oid].sql)
        };
        let selects: Vec<String> = partitions.iter().map(select).collect();
        Some(Selection::of(format!("({}) AS {}", selects.join(" UNION ALL "), self.alias)))
    }

    pub fn select_leaf(&self, leaf: &Leaf) -> Selection {
        let relation = format!("{} AS {}", self.scope.model.catalog[leaf.named_as].sql, self.alias);
        if leaf.named_as == leaf.oid {
            return Selection::of(format!("ONLY {relation}"));
        }
        Selection::of(relation).and(format!("{}.tableoid = {}", self.alias, leaf.oid))
    }

    /// The rows of a leaf whose ctids are in `$3`.
    pub fn select_given(&self, leaf: &Leaf) -> Selection {
        self.select_leaf(leaf).and(self.has_ctid_in(3))
    }

    /// The subquery hides the list's length from the planner, which then fetches each row by its ctid and never scans.
    pub fn has_ctid_in(&self, parameter: usize) -> String {
        format!("{}.ctid = ANY ((SELECT ${parameter}::tid[])::tid[])", self.alias)
    }

    pub fn has_values(&self, filter: &Filter) -> String {
        all(filter.iter().map(|(column, value)| format!("{} = {}", self.column(column), literal(value))))
    }

    pub fn is_child_of(&self, parent: &Row, reference: &Reference) -> String {
        let equal =
            |pair: &ColumnPair| compare::equal(pair, &parent.column(&pair.parent.name), &self.column(&pair.child.name));
        all(reference.pairs.iter().map(equal).chain([self.has_values(&reference.filter)]))
    }

    /// This row's parents for which `test` holds.
    pub fn parents_where(&self, reference: &Reference, test: impl Fn(&Row) -> String) -> Selection {
        let parent = self.nested(reference.parent);
        parent.select_parents(reference).and(self.is_child_of(&parent, reference)).and(test(&parent))
    }

    pub fn has_parent(&self, reference: &Reference, test: impl Fn(&Row) -> String) -> String {
        format!("EXISTS (SELECT {})", self.parents_where(reference, test))
    }

    pub fn has_no_parent(&self, reference: &Reference) -> String {
        format!("NOT {}", self.has_parent(reference, |_| "true".to_owned()))
    }

    pub fn has_child(&self, reference: &Reference, test: impl Fn(&Row) -> String) -> String {
        let child = self.nested(reference.child);
        format!(
            "EXISTS (SELECT {})",
            child.select_children(reference).and(child.is_child_of(self, reference)).and(test(&child))
        )
    }
}
