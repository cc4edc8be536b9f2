//! The conditions that say whose a row is.

use std::collections::BTreeSet;

use super::compare::{as_parent, holds_key, matches, wide_type};
use super::{Row, Sql, all, any};
use crate::database::literal;
use crate::participants::postgres::catalog::Column;
use crate::participants::postgres::model::{Claim, Filter, Pair, Reference};

/// Whether a condition keeps the parents that it looks at from moving to another tenant.
#[derive(Clone, Copy, PartialEq)]
pub enum Parents {
    Free,
    Locked,
}

impl Sql<'_> {
    pub(super) fn owned(&self, row: &Row, parents: Parents) -> String {
        any(self.model.tables[row.table].claims.iter().map(|claim| self.claimed(row, claim, parents)))
    }

    pub(super) fn unowned(&self, row: &Row) -> String {
        format!("({}) IS NOT TRUE", self.owned(row, Parents::Free))
    }

    pub(super) fn claimed(&self, row: &Row, claim: &Claim, parents: Parents) -> String {
        match claim {
            Claim::Column { column, filter, .. } => all([self.is_tenants(row, column), filtered(row, filter)]),
            // On its own line, in case it ends in a comment.
            Claim::Match(sql) => format!("({sql}\n)"),
            Claim::Via(id, filter) => {
                let reference = &self.model.references[*id];
                let table = &self.model.tables[reference.parent];
                let lock = match parents {
                    // Protected history can be neither updated nor, by our role, locked.
                    _ if table.rule.delete_with.is_some() => "",
                    // Only this strength keeps another tenant from starting to refer to the parent.
                    Parents::Locked if table.is_by_reference() => " FOR UPDATE",
                    Parents::Locked => " FOR SHARE",
                    Parents::Free => "",
                };
                all([
                    filtered(row, filter),
                    self.has_parent(row, reference, |parent| self.owned(parent, parents) + lock),
                ])
            }
            Claim::Referred(_) | Claim::Released(_) => all([self.referred(row, claim), self.unshared(row)]),
            Claim::Orphan(id) => {
                let reference = &self.model.references[*id];
                let lives = self.has_parent(row, reference, |_| "true".to_owned());
                all([filtered(row, &reference.filter), self.is_saved(row, claim), format!("NOT {lives}")])
            }
        }
    }

    fn is_tenants(&self, row: &Row, column: &Column) -> String {
        // A batch's own rows are given, so there the key has no bearing on the plan.
        holds_key(
            column,
            &row.column(&column.name),
            self.key,
            &self.model.key_equality,
            self.is_batch && row.outer.is_none(),
        )
    }

    /// Whether the tenant refers to the row, or did, whoever else does.
    pub(super) fn referred(&self, row: &Row, claim: &Claim) -> String {
        match claim {
            _ if self.model.parent == Some(row.table) && !self.with_parent => "false".to_owned(),
            Claim::Referred(id) => {
                self.has_child(row, &self.model.references[*id], |child| self.owned(child, Parents::Free))
            }
            // A row that was spared, and that its other tenants have let go of since, is theirs to delete.
            Claim::Released(_) if !self.is_recount => self.is_saved(row, claim),
            _ => "false".to_owned(),
        }
    }

    /// No row that stays refers to this one. Rows that follow it by `via` have no say.
    fn unshared(&self, row: &Row) -> String {
        let references = self.model.tables[row.table].inbound.iter().map(|id| &self.model.references[*id]);
        let with_a_say = references.filter(|reference| self.model.keeps_shared_row(reference));
        all(with_a_say.map(|reference| {
            let stays = |child: &Row| match row.enclosing().any(|outer| outer.asked_by == Some(row.table)) {
                false => self.unowned(&Row { asked_by: Some(row.table), alias: child.alias.clone(), ..*child }),
                // Tables that share each other's rows would ask for ever. In doubt, a row stays.
                true => "true".to_owned(),
            };
            format!("NOT {}", self.has_child(row, reference, stays))
        }))
    }

    /// Whether some link gives the row to another tenant.
    pub(super) fn rival(&self, row: &Row) -> String {
        self.rival_by(row, self.model.tables[row.table].links())
    }

    /// All that `rival_by` reads of a contestable table's row.
    pub(super) fn rival_columns<'c>(&'c self, links: &[&'c Claim]) -> BTreeSet<&'c str> {
        let mut columns = BTreeSet::new();
        for link in links {
            let (Claim::Column { filter, .. } | Claim::Via(_, filter)) = link else { continue };
            let on_reference = link.reference().into_iter().flat_map(|id| self.model.references[id].filter.keys());
            columns
                .extend(filter.keys().chain(on_reference).map(String::as_str).chain(self.model.lookup_columns(link)));
        }
        columns
    }

    pub(super) fn rival_by<'c>(&self, row: &Row, links: impl Iterator<Item = &'c Claim>) -> String {
        let rival = any(links.map(|claim| match claim {
            Claim::Column { column, filter, .. } => {
                let value = row.column(&column.name);
                all([
                    format!("{value} IS NOT NULL"),
                    format!("NOT ({})", self.is_tenants(row, column)),
                    filtered(row, filter),
                ])
            }
            Claim::Via(id, filter) => {
                let reference = &self.model.references[*id];
                // Left alone, the planner may hash the whole parent table again for each batch.
                let by_its_key = if self.is_batch && reference.key.is_some() { " OFFSET 0" } else { "" };
                all([filtered(row, filter), self.has_parent(row, reference, |parent| self.rival(parent) + by_its_key)])
            }
            _ => "false".to_owned(),
        }));
        match self.model.tables[row.table].rule.remove_shared {
            true => all([rival, self.unowned(row)]),
            false => rival,
        }
    }

    /// For a row that is the tenant's: whether it is another's too.
    pub(super) fn contested(&self, row: &Row) -> String {
        match self.model.tables[row.table].contestable {
            true => format!("({}) IS TRUE", self.rival(row)),
            false => "false".to_owned(),
        }
    }

    pub(super) fn has_parent(&self, row: &Row, reference: &Reference, test: impl Fn(&Row) -> String) -> String {
        let parent = self.row(reference.parent, Some(row));
        format!(
            "EXISTS (SELECT {} AND {} AND {})",
            self.parents_of(reference, &parent),
            refers(reference, row, &parent),
            test(&parent)
        )
    }

    pub(super) fn has_child(&self, row: &Row, reference: &Reference, test: impl Fn(&Row) -> String) -> String {
        let child = self.row(reference.child, Some(row));
        format!(
            "EXISTS (SELECT {} AND {} AND {})",
            self.children_of(reference, &child),
            refers(reference, &child, row),
            test(&child)
        )
    }

    /// The name under which a claim's keys are saved. They are kept as text, in the parent's type.
    pub fn list(&self, claim: &Claim) -> String {
        let reference = &self.model.references[claim.reference().expect("keys are saved for references")];
        let (child, parent) = (&self.model.tables[reference.child].name, &self.model.tables[reference.parent].name);
        let target = format!("{parent}({})", reference.parent_columns().join(", "));
        match claim {
            Claim::Released(_) => format!("{child}({}) > {target}", reference.child_columns().join(", ")),
            _ => target,
        }
    }

    pub(super) fn is_saved(&self, row: &Row, claim: &Claim) -> String {
        let (Some(id), true) = (claim.reference(), self.request.is_some() || self.key.is_none()) else {
            return "false".to_owned();
        };
        let list = literal(&self.list(claim));
        let as_seen = |pair: &Pair| match claim {
            Claim::Released(_) => Pair { child: pair.parent.clone(), operator: None, ..pair.clone() },
            _ => Pair { operator: None, ..pair.clone() },
        };
        let pairs: Vec<Pair> = self.model.references[id].pairs.iter().map(as_seen).collect();
        let mut conditions = vec![format!("tenant_purge_saved.request_id = $2 AND tenant_purge_saved.list = {list}")];
        for (position, pair) in pairs.iter().enumerate() {
            // The CASE keeps the cast away from other lists' keys.
            let saved = format!("tenant_purge_saved.key[{}]::{}", position + 1, wide_type(&pair.parent));
            let collate =
                pair.parent.collation.as_ref().map(|collation| format!(" COLLATE {collation}")).unwrap_or_default();
            let saved = format!("(CASE WHEN tenant_purge_saved.list = {list} THEN {saved} END{collate})");
            conditions.push(matches(pair, &saved, &row.column(&pair.child.name)));
        }
        // The same again as text, where that is the same, for the saved keys' own index.
        if pairs.iter().all(|pair| pair.parent.has_one_spelling() && pair.child.has_one_spelling()) {
            let texts: Vec<String> = pairs
                .iter()
                .map(|pair| format!("({})::text COLLATE \"C\"", as_parent(pair, &row.column(&pair.child.name))))
                .collect();
            conditions.push(format!("tenant_purge_saved.key = ARRAY[{}]", texts.join(", ")));
        }
        format!("EXISTS (SELECT FROM tenant_purge.saved_keys AS tenant_purge_saved WHERE {})", all(conditions))
    }
}

pub(super) fn refers(reference: &Reference, child: &Row, parent: &Row) -> String {
    let equal = |pair: &Pair| matches(pair, &parent.column(&pair.parent.name), &child.column(&pair.child.name));
    all(reference.pairs.iter().map(equal).chain([filtered(child, &reference.filter)]))
}

pub(super) fn filtered(row: &Row, filter: &Filter) -> String {
    all(filter.iter().map(|(column, value)| format!("{} = {}", row.column(column), literal(value))))
}
