//! The parts of the ownership model: tables, the claims on their rows, and the references between them.

use std::collections::BTreeSet;

use crate::config::{Filter, Rule, Strip};
use crate::database::catalog::{Column, Oid, Operator};

/// A position in `Model::tables`.
pub type TableId = usize;
/// A position in `Model::references`.
pub type ReferenceId = usize;

#[derive(Default)]
pub struct Table {
    pub id: TableId,
    pub name: String,
    pub oid: Oid,
    pub rule: Rule,
    /// The relations that hold its rows: the table itself, its partitions, or tables that inherit from it.
    pub leaves: Vec<Oid>,
    /// A row is the tenant's if any of these claims holds.
    pub claims: Vec<Claim>,
    /// NOT NULL foreign keys to the tenant table that the rule ignores. They never make a row the purged tenant's, but
    /// can show that another tenant owns it too.
    pub other_owner_links: Vec<Claim>,
    pub inbound: Vec<ReferenceId>,
    pub outbound: Vec<ReferenceId>,
    /// The tables whose rows decide, directly or not, who owns the rows of this one.
    pub depends_on: BTreeSet<TableId>,
    /// True if the rules could give one row to two tenants. Such a multi-owner row blocks a purge.
    pub may_have_two_owners: bool,
    /// The columns that hold an object's key, and that may be set to NULL.
    pub clearable_object_keys: BTreeSet<String>,
    /// The new values for the columns of its retained rows.
    pub strip: Strip,
}

/// One way in which a rule gives a row to the tenant.
#[derive(Clone)]
pub enum Claim {
    /// The column holds the tenant key. It is `enforced` if a foreign key keeps the row from outliving the tenant's.
    Column { column: Column, filter: Filter, enforced: bool },
    /// The SQL of a `match` holds for the row.
    Match(String),
    /// The row's parent is the tenant's.
    Via(ReferenceId, Filter),
    /// The row's parent was the tenant's and has been deleted, which no foreign key prevented. Found by saved keys.
    Orphan(ReferenceId),
    /// Only the tenant's rows refer to the row.
    ReferencedBy(ReferenceId),
    /// Deleted rows of the tenant referred to the row, and no other row does. Found by saved keys.
    WasReferencedBy(ReferenceId),
}

/// A foreign key, or a link that only the configuration declares.
#[derive(Default)]
pub struct Reference {
    pub id: ReferenceId,
    pub name: String,
    pub child: TableId,
    pub parent: TableId,
    /// None for a declared link, which applies to all partitions of its two tables.
    pub foreign_key: Option<KeyConstraint>,
    pub pairs: Vec<ColumnPair>,
    /// The values that a child must have for a declared link to apply, such as the type of a polymorphic link.
    pub filter: Filter,
    /// True if the rules give every child of the tenant's rows to the tenant too.
    pub stays_within_tenant: bool,
    /// The columns that a `set_null` rule lets us clear in rows that stay.
    pub set_null: Vec<String>,
    /// The columns that can be set to NULL in the tenant's own rows without losing track of their owner.
    pub clearable_columns: Vec<String>,
    /// True for a declared link that would make the rules circular. Its children are deleted after their parents.
    pub closes_rule_cycle: bool,
}

#[derive(Clone, Copy)]
pub struct KeyConstraint {
    /// The relations at its two ends. Either may be a single partition.
    pub child: Oid,
    pub parent: Oid,
    /// True for ON DELETE CASCADE, SET NULL and SET DEFAULT.
    pub changes_children: bool,
    pub match_full: bool,
    /// True if it is validated, and applies to every row of the child table.
    pub enforced: bool,
}

#[derive(Clone)]
pub struct ColumnPair {
    pub child: Column,
    pub parent: Column,
    pub operator: Option<Operator>,
}

impl Table {
    /// All links that can give one of its rows to some tenant.
    pub fn owner_links(&self) -> impl Iterator<Item = &Claim> {
        self.claims.iter().chain(&self.other_owner_links)
    }

    /// True for a `referenced_by` table, whose rows stay for as long as another tenant refers to them.
    pub fn is_shareable(&self) -> bool {
        self.claims.iter().any(|claim| matches!(claim, Claim::ReferencedBy(_)))
    }

    /// True for protected history, which only the function of `delete_with` may delete.
    pub fn is_guarded(&self) -> bool {
        self.rule.delete_with.is_some()
    }

    pub fn match_conditions(&self) -> impl Iterator<Item = &String> {
        self.claims.iter().filter_map(|claim| if let Claim::Match(sql) = claim { Some(sql) } else { None })
    }
}

impl Claim {
    pub fn reference(&self) -> Option<ReferenceId> {
        match self {
            Self::Via(id, _) | Self::Orphan(id) | Self::ReferencedBy(id) | Self::WasReferencedBy(id) => Some(*id),
            Self::Column { .. } | Self::Match(_) => None,
        }
    }

    pub fn uses_saved_keys(&self) -> bool {
        matches!(self, Self::Orphan(_) | Self::WasReferencedBy(_))
    }

    /// Whether this claim is a `via` over this reference with no `where`, so that each child has its parent's tenant.
    pub fn takes_all_children_of(&self, reference: &Reference) -> bool {
        matches!(self, Self::Via(id, filter) if filter.is_empty() && *id == reference.id)
    }
}

impl Reference {
    pub fn is_enforced(&self) -> bool {
        self.foreign_key.is_some_and(|key| key.enforced)
    }

    pub fn child_columns(&self) -> Vec<&str> {
        self.pairs.iter().map(|pair| pair.child.name.as_str()).collect()
    }

    pub fn parent_columns(&self) -> Vec<&str> {
        self.pairs.iter().map(|pair| pair.parent.name.as_str()).collect()
    }
}
