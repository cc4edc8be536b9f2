//! The conditions that say who owns a row.

use super::{Row, all, any, compare, configured, saved_keys};
use crate::database::catalog::Column;
use crate::participants::postgres::ownership::Claim;

/// Whether a condition locks the `via` parents that it looks at, so that none can move to another tenant.
#[derive(Clone, Copy, PartialEq)]
pub enum Parents {
    Unlocked,
    Locked,
}

impl Row<'_> {
    pub fn is_owned(&self, parents: Parents) -> String {
        any(self.table().claims.iter().map(|claim| self.is_claimed(claim, parents)))
    }

    pub fn is_not_owned(&self) -> String {
        format!("({}) IS NOT TRUE", self.is_owned(Parents::Unlocked))
    }

    pub fn is_claimed(&self, claim: &Claim, parents: Parents) -> String {
        let model = self.scope.model;
        match claim {
            Claim::Column { column, filter, .. } => all([self.has_tenant_key_in(column), self.has_values(filter)]),
            Claim::Match(sql) => configured(sql),
            Claim::Via(id, filter) => {
                let reference = &model.references[*id];
                let parent_table = &model.tables[reference.parent];
                let lock = match parents {
                    Parents::Unlocked => "",
                    // Protected history cannot be updated, and our role may not lock it.
                    Parents::Locked if parent_table.is_guarded() => "",
                    // Only FOR UPDATE keeps another tenant from starting to refer to the parent.
                    Parents::Locked if parent_table.is_shareable() => " FOR UPDATE",
                    Parents::Locked => " FOR SHARE",
                };
                let owned_parents = self.parents_where(reference, |parent| parent.is_owned(parents));
                all([self.has_values(filter), format!("EXISTS (SELECT {owned_parents}{lock})")])
            }
            Claim::ReferencedBy(_) | Claim::WasReferencedBy(_) => {
                all([self.is_used_by_tenant(claim), self.is_unshared()])
            }
            Claim::Orphan(_) => self.is_orphan(claim, "$2"),
        }
    }

    /// Whether a request has deleted this row's parent. `request` is SQL for that request's id.
    pub fn is_orphan(&self, claim: &Claim, request: &str) -> String {
        let reference = saved_keys::reference_of(self.scope.model, claim);
        all([
            self.has_values(&reference.filter),
            saved_keys::contain(self, claim, request),
            self.has_no_parent(reference),
        ])
    }

    fn has_tenant_key_in(&self, column: &Column) -> String {
        // A batch's own rows are found by address, so the planner has no use for the key's value.
        let hides_key = self.scope.is_batch && self.outer.is_none();
        compare::holds_key(
            column,
            &self.column(&column.name),
            self.scope.key(),
            &self.scope.model.key_equality,
            hides_key,
        )
    }

    /// Whether the tenant refers to this `referenced_by` row, or used to, no matter who else does.
    pub fn is_used_by_tenant(&self, claim: &Claim) -> String {
        let (model, subject) = (self.scope.model, self.scope.subject);
        let keeps_parent = subject.is_some_and(|subject| !subject.with_parent);
        let is_recount = subject.is_some_and(|subject| subject.is_recount);
        match claim {
            _ if keeps_parent && model.tenant_parent == Some(self.table) => "false".to_owned(),
            Claim::ReferencedBy(id) => {
                self.has_child(&model.references[*id], |child| child.is_owned(Parents::Unlocked))
            }
            // A row that the purge spared has been another tenant's since, so a recount leaves it alone.
            Claim::WasReferencedBy(_) if !is_recount => saved_keys::contain(self, claim, "$2"),
            _ => "false".to_owned(),
        }
    }

    /// Whether this `referenced_by` row may be deleted, because only the tenant's own rows keep it in use.
    fn is_unshared(&self) -> String {
        let model = self.scope.model;
        // Tables that share each other's rows would recurse for ever, so on a second visit all referrers stay.
        let is_circular = self.enclosing().any(|outer| outer.referrer_of == Some(self.table));
        let stays = |child: &Row| {
            if is_circular {
                return "true".to_owned();
            }
            Row { referrer_of: Some(self.table), alias: child.alias.clone(), ..*child }.is_not_owned()
        };
        let references = model.inbound(self.table).filter(|reference| model.keeps_shared_row(reference));
        all(references.map(|reference| format!("NOT {}", self.has_child(reference, stays))))
    }

    pub fn has_other_owner(&self) -> String {
        self.has_other_owner_by(self.table().owner_links())
    }

    /// Whether one of these links gives the row to another tenant.
    pub fn has_other_owner_by<'c>(&self, links: impl IntoIterator<Item = &'c Claim>) -> String {
        let other_owner = any(links.into_iter().map(|link| match link {
            Claim::Column { column, filter, .. } => all([
                format!("{} IS NOT NULL", self.column(&column.name)),
                format!("NOT ({})", self.has_tenant_key_in(column)),
                self.has_values(filter),
            ]),
            Claim::Via(id, filter) => {
                let reference = &self.scope.model.references[*id];
                // Without OFFSET 0, the planner may hash the whole parent table again for each batch.
                let row_by_row = if self.scope.is_batch && reference.foreign_key.is_some() { " OFFSET 0" } else { "" };
                let parents = self.parents_where(reference, |parent| parent.has_other_owner());
                all([self.has_values(filter), format!("EXISTS (SELECT {parents}{row_by_row})")])
            }
            _ => "false".to_owned(),
        }));
        if self.table().rule.remove_shared { all([other_owner, self.is_not_owned()]) } else { other_owner }
    }

    /// Whether a row that is known to be the tenant's is a multi-owner row. The condition is never NULL.
    pub fn has_second_owner(&self) -> String {
        if self.table().may_have_two_owners {
            format!("({}) IS TRUE", self.has_other_owner())
        } else {
            "false".to_owned()
        }
    }
}
