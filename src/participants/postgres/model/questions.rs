//! What the statements and batches ask of a finished model.

use std::collections::BTreeSet;

use super::{Claim, Leaf, Model, Pair, Pass, Reference, TableId};
use crate::config::Link;
use crate::database::quote;
use crate::participants::postgres::catalog::Relation;

impl Model {
    /// Whether a row's owner depends on what refers to it or to one of its parents.
    pub fn hangs_on_referrers(&self, table: TableId) -> bool {
        self.tables[table].depends_on.iter().chain([&table]).any(|table| self.tables[*table].is_by_reference())
    }

    /// Whether removing its rows makes others the tenant's, in tables that have been passed.
    pub fn is_trailed(&self, table: TableId) -> bool {
        self.tables[table].inbound.iter().any(|id| self.references[*id].trails)
    }

    pub fn is_knotted(&self, pass: Pass) -> bool {
        matches!(pass, Pass::Rows(oid, _) if self.table_of.get(&oid).is_some_and(|table| self.tables[*table].knotted))
    }

    /// Whether any rows may have to wait for the tenant's own.
    pub fn pins_any(&self) -> bool {
        self.references.iter().any(|reference| reference.pins)
    }

    /// Whether rows that go last may name objects.
    pub fn names_objects_last(&self) -> bool {
        self.tables.iter().any(|table| table.pinnable && !table.rule.objects.is_empty())
    }

    /// We cannot read this key's table, so triggers stay on and PostgreSQL's own check stops us.
    pub fn is_left_to_postgres(&self, reference: &Reference) -> bool {
        let holder = &self.catalog[reference.key.map_or(self.tables[reference.child].oid, |key| key.child)];
        !holder.may_select || (holder.filtered && !self.tables[reference.child].rule.trust_row_security)
    }

    /// Whether the schema and the rules allow a row that stays to refer in this way to one that goes, and our role
    /// can look for such a row.
    pub fn may_block(&self, reference: &Reference) -> bool {
        let is_doubtful = || self.doubtful_ends().any(|end| std::ptr::eq(end, reference));
        let by_reference = |claim: &Claim| matches!(claim, Claim::Referred(_) | Claim::Released(_));
        let spares_it =
            self.keeps_shared_row(reference) && self.tables[reference.parent].claims.iter().all(by_reference);
        let is_ruled_out = reference.confined || spares_it;
        reference.set_null.is_empty() && !self.is_left_to_postgres(reference) && (!is_ruled_out || is_doubtful())
    }

    /// Whether a row that stays, and refers in this way to a `referenced_by` row, makes that row shared. Rows that
    /// follow it by `via` do not. Nor do those of a kept table, which belong to no other tenant, unless
    /// `referenced_by` names that table.
    pub fn keeps_shared_row(&self, reference: &Reference) -> bool {
        let Reference { child, parent, .. } = *reference;
        let follows = reference.trails || child == parent || self.tables[child].depends_on.contains(&parent);
        // Only another tenant keeps the tenant's parent. Any other row that refers to it blocks.
        let may_keep = self.parent != Some(parent) || self.root == Some(child);
        let names_it =
            |link: &Link| matches!(link, Link::ReferencedBy { referrer, .. } if *referrer == self.tables[child].name);
        let may_keep = may_keep && (self.is_purged(child) || self.tables[parent].rule.links.iter().any(names_it));
        self.tables[parent].is_by_reference() && !follows && may_keep && reference.set_null.is_empty()
    }

    /// Whether the update that opens a cycle skips the table's triggers, as its deletes do.
    pub fn updates_silently(&self, table: TableId) -> bool {
        let table = &self.tables[table];
        let mut triggers = table.leaves.iter().chain([&table.oid]).flat_map(|oid| &self.catalog[*oid].triggers);
        table.rule.skip_delete_triggers && !triggers.any(|trigger| trigger.for_replicas)
    }

    /// The leaves of a table in which no index starts with one of these columns.
    pub fn unindexed(&self, table: TableId, columns: &[&str]) -> Vec<&Relation> {
        self.tables[table]
            .leaves
            .iter()
            .map(|oid| &self.catalog[*oid])
            .filter(|leaf| !leaf.is_indexed(columns))
            .collect()
    }

    /// Whether an index finds each key's referrers. Only then may the planner be told to use one:
    /// without, each row would be compared with every key.
    pub fn is_looked_up(&self, reference: &Reference) -> bool {
        let is_alike = |Pair { child, parent, .. }: &Pair| {
            child.has_one_spelling()
                && ((child.is_integer() && parent.is_integer())
                    || (child.base_type == parent.base_type && child.collation == parent.collation))
        };
        let (mut leaves, columns) = (self.tables[reference.child].leaves.iter(), reference.child_columns());
        reference.pairs.iter().all(is_alike) && leaves.all(|oid| self.catalog[*oid].has_plain_index(&columns))
    }

    /// The foreign keys that we check when rows of this leaf go, because PostgreSQL does not.
    pub fn checked_keys(&self, leaf: &Leaf) -> Vec<&Reference> {
        leaf.inbound.iter().filter(|_| leaf.silent).map(|id| &self.references[*id]).collect()
    }

    /// The columns by which a claim's rows are looked up.
    pub fn lookup_columns<'a>(&'a self, claim: &'a Claim) -> Vec<&'a str> {
        match claim {
            Claim::Column { column, .. } => vec![&column.name],
            Claim::Via(id, _) | Claim::Orphan(id) => self.references[*id].child_columns(),
            Claim::Referred(id) | Claim::Released(id) => self.references[*id].parent_columns(),
            Claim::Match(_) => Vec::new(),
        }
    }

    /// What an index must be on to find a claim's rows, where its column alone will not do.
    pub fn index_expression(&self, claim: &Claim) -> Option<String> {
        let Claim::Column { column, .. } = claim else { return None };
        self.key_equality.for_column(column).index_expression(&quote(&column.name))
    }

    /// The application's delete triggers and rules that run during a purge, each with its table.
    pub fn running_triggers(&self) -> BTreeSet<String> {
        self.leaves.values().flat_map(|leaf| self.triggers_of(leaf)).collect()
    }

    /// Those of one leaf. A guard function skips them.
    pub fn triggers_of(&self, leaf: &Leaf) -> Vec<String> {
        let table = &self.tables[leaf.table];
        let running = leaf.triggers.iter().filter(|_| table.rule.delete_with.is_none());
        running.map(|trigger| format!("{trigger} on {}", table.name)).collect()
    }

    pub fn has_index(&self, leaf: &Leaf, claim: &Claim) -> bool {
        let relation = &self.catalog[leaf.oid];
        match claim {
            Claim::Match(sql) => {
                relation.has_expression_index()
                    || relation
                        .columns
                        .iter()
                        .any(|column| sql.contains(&column.name) && relation.is_indexed(&[&column.name]))
            }
            Claim::Column { column, .. } if self.index_expression(claim).is_some() => {
                self.key_equality.is_indexed(relation, &column.name)
            }
            Claim::Via(_, filter) => {
                relation.is_indexed(&[self.lookup_columns(claim), filter.keys().map(String::as_str).collect()].concat())
            }
            _ => relation.is_indexed(&self.lookup_columns(claim)),
        }
    }
}
