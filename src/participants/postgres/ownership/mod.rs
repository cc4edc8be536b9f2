//! Whose each row is: the configuration's rules, resolved against the catalog.
//!
//! A [`Model`] is built without I/O, and never changes afterwards. It does not say in which order or by which
//! statements rows are deleted; that is the job of `plan/`.

mod claims;
mod references;
pub mod retention;
mod rules;
mod table;

use std::collections::BTreeMap;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};

pub use self::rules::{add_missing_rule, rules_for};
pub use self::table::{Claim, ColumnPair, KeyConstraint, Reference, ReferenceId, Table, TableId};
use super::problems::Problems;
use crate::config::{Link, Rule, Tenants};
use crate::database::catalog::{Catalog, Column, ForeignKey, KeyEquality, Oid, Relation};
use crate::database::tokens;
use crate::domain::text::nearest;

pub struct Model {
    pub catalog: Catalog,
    pub key_equality: KeyEquality,
    /// Sorted by name. A partition has no entry of its own, and belongs to its parent's.
    pub tables: Vec<Table>,
    /// The table that each relation belongs to.
    pub table_of: BTreeMap<Oid, TableId>,
    /// The foreign keys and declared links that point at tenant data.
    pub references: Vec<Reference>,
    /// Set if the tenant table is in this database.
    pub tenant_table: Option<TableId>,
    /// The table of `[tenants] parent`. Its row is the tenant's only if the request says so.
    pub tenant_parent: Option<TableId>,
    /// True if a rule trusts a row security policy that applies to our role.
    pub relies_on_row_security: bool,
}

impl Model {
    /// Builds the model. `tenants` is `None` unless this database has the tenant table.
    pub fn resolve(
        catalog: Catalog,
        rules: &BTreeMap<String, Rule>,
        tenants: Option<&Tenants>,
        key_equality: KeyEquality,
        problems: &mut Problems,
    ) -> Self {
        let mut model = Self {
            catalog,
            key_equality,
            tables: Vec::new(),
            table_of: BTreeMap::new(),
            references: Vec::new(),
            tenant_table: None,
            tenant_parent: None,
            relies_on_row_security: false,
        };
        rules::add_tables(&mut model, rules, tenants, problems);
        references::add_foreign_keys(&mut model);
        claims::add_claims(&mut model, problems);
        references::apply_rules(&mut model, tenants, problems);
        retention::check_rules(&mut model, tenants, problems);
        model
    }

    pub fn name(&self, table: TableId) -> &str {
        &self.tables[table].name
    }

    pub fn relation(&self, table: TableId) -> &Relation {
        &self.catalog[self.tables[table].oid]
    }

    /// The relations that hold the table's rows, and then the table itself.
    pub fn relations(&self, table: TableId) -> impl Iterator<Item = &Relation> {
        let table = &self.tables[table];
        table.leaves.iter().chain([&table.oid]).map(|oid| &self.catalog[*oid])
    }

    pub fn table_named(&self, name: &str) -> Result<TableId, String> {
        self.tables.binary_search_by(|table| table.name.as_str().cmp(name)).map_err(|_| {
            format!("there is no table `{name}`{}", nearest(name, self.tables.iter().map(|table| table.name.as_str())))
        })
    }

    fn column(&self, table: TableId, name: &str) -> Result<Column, String> {
        let relation = self.relation(table);
        relation.column(name).cloned().ok_or_else(|| {
            let hint = nearest(name, relation.columns.iter().map(|column| column.name.as_str()));
            format!("{} has no column `{name}`{hint}", relation.name)
        })
    }

    pub fn is_purged(&self, table: TableId) -> bool {
        !self.tables[table].rule.links.is_empty()
    }

    pub fn is_tenant_table(&self, table: TableId) -> bool {
        self.tenant_table == Some(table)
    }

    pub fn has_row_security(&self, table: TableId) -> bool {
        self.relations(table).any(|relation| relation.has_row_security)
    }

    pub fn has_large_objects(&self) -> bool {
        let purged = self.tables.iter().filter(|table| self.is_purged(table.id));
        purged.flat_map(|table| &table.leaves).any(|leaf| self.catalog[*leaf].names_large_objects())
    }

    /// The references that point at this table.
    pub fn inbound(&self, table: TableId) -> impl Iterator<Item = &Reference> {
        self.tables[table].inbound.iter().map(|id| &self.references[*id])
    }

    /// The references from this table to tenant data.
    pub fn outbound(&self, table: TableId) -> impl Iterator<Item = &Reference> {
        self.tables[table].outbound.iter().map(|id| &self.references[*id])
    }

    /// All of the table's foreign keys, including those to tables that are kept.
    fn foreign_keys_from(&self, table: TableId) -> impl Iterator<Item = &ForeignKey> {
        self.catalog.foreign_keys.iter().filter(move |key| self.table_of[&key.child] == table)
    }

    fn is_in_foreign_key(&self, table: TableId, column: &str) -> bool {
        self.foreign_keys_from(table).flat_map(|key| self.catalog.pairs(key)).any(|(child, _)| child.name == column)
    }

    /// The relation that holds the referring rows. A foreign key may be declared on a single partition.
    pub fn referring_relation(&self, reference: &Reference) -> &Relation {
        &self.catalog[reference.foreign_key.map_or(self.tables[reference.child].oid, |key| key.child)]
    }

    /// Whether our role may be unable to see some of the referring rows.
    pub fn has_hidden_referrers(&self, reference: &Reference) -> bool {
        let relation = self.referring_relation(reference);
        relation.has_row_security || !relation.may_select
    }

    /// Whether our role can look for the referring rows. If not, we rely on PostgreSQL's own check of the foreign key.
    pub fn can_read_referrers(&self, reference: &Reference) -> bool {
        let relation = self.referring_relation(reference);
        relation.may_select && (!relation.has_row_security || self.tables[reference.child].rule.trust_row_security)
    }

    /// The reference that a `via` claim follows.
    pub fn via(&self, claim: &Claim) -> Option<&Reference> {
        if let Claim::Via(id, _) = claim { Some(&self.references[*id]) } else { None }
    }

    /// The columns by which a claim's rows are looked up.
    pub fn lookup_columns<'a>(&'a self, claim: &'a Claim) -> Vec<&'a str> {
        match claim {
            Claim::Column { column, .. } => vec![&column.name],
            Claim::Via(id, _) | Claim::Orphan(id) => self.references[*id].child_columns(),
            Claim::ReferencedBy(id) | Claim::WasReferencedBy(id) => self.references[*id].parent_columns(),
            Claim::Match(_) => Vec::new(),
        }
    }

    /// Whether a row's owner depends on which rows refer to it, or to one of its `via` ancestors.
    pub fn depends_on_referrers(&self, table: TableId) -> bool {
        self.tables[table].depends_on.iter().chain([&table]).any(|table| self.tables[*table].is_shareable())
    }

    /// Whether this one claim can give a row to two tenants: the row has several parents, or a multi-owner parent.
    pub fn may_give_two_owners(&self, claim: &Claim) -> bool {
        self.via(claim).is_some_and(|via| {
            let has_one_parent =
                via.foreign_key.is_some() || self.relation(via.parent).is_unique(&via.parent_columns());
            !has_one_parent || self.tables[via.parent].may_have_two_owners
        })
    }

    /// Whether a child that stays keeps its `referenced_by` parent from being deleted, through this reference. A child
    /// that belongs to that parent by `via` does not. Nor does a row of a kept table, which belongs to no other tenant,
    /// unless `referenced_by` names that table.
    pub fn keeps_shared_row(&self, reference: &Reference) -> bool {
        let Reference { child, parent, .. } = *reference;
        let belongs_to_parent =
            reference.closes_rule_cycle || child == parent || self.tables[child].depends_on.contains(&parent);
        let names_child =
            |link: &Link| matches!(link, Link::ReferencedBy { referrer, .. } if referrer == self.name(child));
        let is_counted = self.is_purged(child) || self.tables[parent].rule.links.iter().any(names_child);
        // Only another tenant's own row keeps the row of `[tenants] parent`. Any other row that refers to it blocks.
        let blocks = self.tenant_parent == Some(parent) && !self.is_tenant_table(child);
        self.tables[parent].is_shareable()
            && is_counted
            && !belongs_to_parent
            && !blocks
            && reference.set_null.is_empty()
    }

    /// The claims of other tables that need keys to be saved when rows of this table are deleted.
    pub fn claims_needing_keys_of(&self, table: TableId) -> Vec<&Claim> {
        let of_children = self.inbound(table).flat_map(|reference| {
            let claims = self.tables[reference.child].claims.iter();
            claims.filter(|claim| matches!(claim, Claim::Orphan(id) if *id == reference.id))
        });
        let of_parents = self.outbound(table).flat_map(|reference| {
            let claims = self.tables[reference.parent].claims.iter();
            claims.filter(|claim| matches!(claim, Claim::WasReferencedBy(id) if *id == reference.id))
        });
        of_children.chain(of_parents).collect()
    }

    /// The other purged tables that the table's `match` reads.
    pub fn tables_read_by_match(&self, table: TableId) -> Vec<TableId> {
        self.tables[table].match_conditions().flat_map(|sql| self.tables_read(table, sql)).collect()
    }

    /// The purged tables that `sql` reads, other than `reader` itself and the tenant table, which is deleted last.
    fn tables_read(&self, reader: TableId, sql: &str) -> Vec<TableId> {
        let names = tokens::Names::in_sql(sql);
        let others = (0..self.tables.len()).filter(|id| *id != reader && !self.is_tenant_table(*id));
        others.filter(|id| self.is_purged(*id) && names.may_read_table(&self.relation(*id).bare_name)).collect()
    }
}

/// A graph of tables, in which an edge says that its first table comes before its second.
pub fn graph(nodes: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> DiGraph<(), (), usize> {
    let mut graph = DiGraph::default();
    for _ in 0..nodes {
        graph.add_node(());
    }
    graph.extend_with_edges(edges);
    graph
}

/// The graph's nodes in topological order. The nodes of a cycle share a group.
pub fn sorted_groups(graph: &DiGraph<(), (), usize>) -> Vec<Vec<usize>> {
    kosaraju_scc(graph).into_iter().rev().map(|group| group.into_iter().map(NodeIndex::index).collect()).collect()
}
