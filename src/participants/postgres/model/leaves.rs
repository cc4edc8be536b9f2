//! How the rows of each relation are deleted, and whether our role may do that.

use super::{Claim, Leaf, Model, Reference, TableId};
use crate::domain::text::list;
use crate::participants::postgres::catalog::{Column, Oid, Relation, RelationKind, Trigger};

/// A function's name with its schema, as the catalog lists guards.
pub fn qualified(function: &str) -> String {
    if function.contains('.') { function.to_owned() } else { format!("public.{function}") }
}

impl Model {
    pub(super) fn add_leaves(&mut self) {
        for table in self.order.clone() {
            for oid in self.tables[table].leaves.clone() {
                let leaf = self.leaf(table, oid);
                self.require_rights(&leaf);
                self.leaves.insert(oid, leaf);
            }
            self.require_guard(table);
            let table = &self.tables[table];
            if self.is_filtered(table) && !table.rule.trust_row_security {
                let message = format!(
                    "row security may hide rows of {} from this role. If `settings` show it all of the tenant's, add \
                     `trust_row_security = true` to the rule; or else let the role bypass it",
                    table.name
                );
                self.problem(
                    "row_security",
                    message,
                    Some(format!("ALTER ROLE {} BYPASSRLS;", self.catalog.server.role)),
                );
            }
        }
        if self.catalog.server.skips_triggers_by_default && !self.catalog.server.may_skip_triggers {
            self.problem(
                "rights",
                "this role runs as a replica, with foreign keys unchecked, and may not change that".into(),
                None,
            );
        }
        self.problems.dedup_by(|a, b| a.message == b.message);
    }

    fn leaf(&self, id: TableId, oid: Oid) -> Leaf {
        let table = &self.tables[id];
        let (own, head) = (&self.catalog[oid], &self.catalog[table.oid]);
        let is_skipped = |trigger: &Trigger| table.rule.skip_delete_triggers && !trigger.for_replicas;
        let is_only_above = |trigger: &&Trigger| trigger.on_delete && trigger.per_statement && oid != table.oid;
        let above: Vec<&Trigger> = head.triggers.iter().filter(is_only_above).collect();
        let rights = |relation: &Relation| [relation.may_select, relation.may_delete, relation.may_update];
        let through = if above.iter().any(|trigger| !is_skipped(trigger)) || rights(own) < rights(head) {
            table.oid
        } else {
            oid
        };
        let all =
            own.triggers.iter().filter(|trigger| trigger.on_delete).chain(above.into_iter().filter(|_| through != oid));
        let all: Vec<&Trigger> = all.collect();

        let may_hold = |id: &usize| !self.references[*id].trails && self.covers(&self.references[*id], oid);
        let inbound: Vec<usize> = table.inbound.iter().copied().filter(may_hold).collect();
        let references = || inbound.iter().map(|id| &self.references[*id]);
        let silent = self.catalog.server.may_skip_triggers
            && all.iter().all(|trigger| is_skipped(trigger))
            && !references().any(|reference| reference.hidden && reference.key.is_some());
        let triggers: Vec<String> = all.iter().filter(|_| !silent).map(|trigger| trigger.name.clone()).collect();

        let saves = !self.saved_with(id).is_empty()
            || !table.rule.objects.is_empty()
            || own.columns.iter().any(Column::holds_large_objects);
        let keys_suffice = references()
            .all(|reference| reference.key.is_some_and(|key| silent || (!key.acts && reference.set_null.is_empty())));
        let quick = triggers.is_empty()
            && keys_suffice
            && !self.hangs_on_referrers(id)
            && !saves
            && table.rule.delete_with.is_none();
        Leaf { oid, table: id, through, inbound, triggers, silent, quick }
    }

    /// Whether a reference can point at rows of this leaf. A key may refer to one partition alone.
    fn covers(&self, reference: &Reference, leaf: Oid) -> bool {
        reference.key.is_none_or(|key| self.catalog.covers(key.parent, leaf))
    }

    /// The claims of other tables that need keys saved when rows of this one go.
    pub fn saved_with(&self, id: TableId) -> Vec<&Claim> {
        let table = &self.tables[id];
        let children = table.inbound.iter().flat_map(|id| {
            self.tables[self.references[*id].child]
                .claims
                .iter()
                .filter(move |claim| matches!(claim, Claim::Orphan(by) if by == id))
        });
        let targets = table.outbound.iter().flat_map(|id| {
            self.tables[self.references[*id].parent]
                .claims
                .iter()
                .filter(move |claim| matches!(claim, Claim::Released(by) if by == id))
        });
        children.chain(targets).collect()
    }

    fn require_rights(&mut self, leaf: &Leaf) {
        let (table, relation, role) =
            (&self.tables[leaf.table], &self.catalog[leaf.through], self.catalog.server.role.clone());
        let (name, head) = (table.name.clone(), &self.catalog[table.oid]);
        if self.catalog[leaf.oid].kind == RelationKind::Foreign {
            let message = format!(
                "{name} keeps rows in the foreign table {}, which cannot be purged from here",
                self.catalog[leaf.oid].name
            );
            return self.problem("wrong_rule", message, None);
        }
        let guarded = table.rule.delete_with.is_some();
        let is_parent = table.inbound.iter().any(|id| {
            self.tables[self.references[*id].child]
                .claims
                .iter()
                .any(|claim| matches!(claim, Claim::Via(by, _) if by == id))
        });
        // Locking a row takes the right to update it.
        let locks = !leaf.quick || !table.strip.is_empty() || is_parent || self.root == Some(leaf.table);
        let needs = [
            ("SELECT", head.may_select),
            ("DELETE", relation.may_delete || guarded),
            ("UPDATE", relation.may_update || guarded || !locks),
        ];
        let missing: Vec<&str> = needs.iter().filter(|(_, has)| !has).map(|(right, _)| *right).collect();
        let fix = format!("GRANT {} ON {} TO {role};", missing.join(", "), head.sql);

        let ordinary = self
            .catalog
            .lineage(leaf.oid)
            .flat_map(|up| &up.triggers)
            .filter(|trigger| trigger.on_delete && !trigger.for_replicas);
        let unskipped: Vec<String> = ordinary
            .filter(|trigger| leaf.triggers.contains(&trigger.name))
            .map(|trigger| trigger.name.clone())
            .collect();
        if table.rule.skip_delete_triggers && !guarded && !unskipped.is_empty() {
            let (why, fix) = match self.catalog.server.may_skip_triggers {
                true => {
                    ("it also has an ALWAYS or REPLICA trigger, or a referring table is hidden from this role", None)
                }
                false => {
                    ("this role may not", Some(format!("GRANT SET ON PARAMETER session_replication_role TO {role};")))
                }
            };
            self.problem("triggers", format!("the rule of {name} says to skip {}, but {why}", list(unskipped)), fix);
        }
        if !missing.is_empty() {
            self.problem("rights", format!("this role lacks {} on {name}", list(missing)), Some(fix));
        }
    }

    fn require_guard(&mut self, table: TableId) {
        let Some(function) = self.tables[table].rule.delete_with.clone() else { return };
        match self.catalog.guards.get(&qualified(&function)) {
            Some(true) => {}
            Some(false) => self.problem(
                "guard",
                format!("this role may not run {function}; `tenant-purge sql guards` prints the grant"),
                None,
            ),
            None => self.problem(
                "guard",
                format!("the function {function} is missing; `tenant-purge sql guards` prints it"),
                None,
            ),
        }
    }
}
