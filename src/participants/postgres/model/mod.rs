//! The rules, resolved against the catalog: which rows are the tenant's, what refers to them, and
//! in which order and manner they go. Built without I/O.

mod claims;
mod hitches;
mod leaves;
mod locks;
mod order;
mod passes;
mod questions;
mod references;
mod retention;
mod storage;
mod tables;

use std::collections::{BTreeMap, BTreeSet};

use super::catalog::{Catalog, Column, KeyEquality, Oid, Operator, Relation};
use crate::config::{Rule, Strip, Tenants};
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::participants::Finding;

pub use leaves::qualified;
pub use tables::rule_for;

pub type TableId = usize;
pub type ReferenceId = usize;
pub type Filter = BTreeMap<String, String>;

pub const LARGE_OBJECTS: &str = "large objects";

/// The name under which the keys of a store's objects are saved.
pub fn objects_list(store: &str) -> String {
    format!("objects in {store}")
}

pub struct Model {
    pub catalog: Catalog,
    pub key_equality: KeyEquality,
    /// By name. A partition belongs to its parent's entry.
    pub tables: Vec<Table>,
    /// The table that each relation belongs to.
    pub table_of: BTreeMap<Oid, TableId>,
    pub leaves: BTreeMap<Oid, Leaf>,
    /// Those that point at tenant data.
    pub references: Vec<Reference>,
    /// The tenant table, if it is in this database.
    pub root: Option<TableId>,
    /// What the tenant belongs to. It is the tenant's only if the request says so.
    pub parent: Option<TableId>,
    /// The tables with tenant data, children first and the tenant table last.
    pub order: Vec<TableId>,
    /// Materialized views to refresh, each after those that it reads.
    pub views: Vec<View>,
    /// Each table whose `match` reads another that is purged, with that other.
    pub readers: Vec<(TableId, TableId)>,
    /// The SQL of every `match`.
    matches: Vec<String>,
    /// Each table, with one that must be purged after it.
    precedence: Vec<(TableId, TableId)>,
    pub passes: Vec<Pass>,
    /// For each pass. Those of one wave do not depend on each other, and stand together.
    pub waves: Vec<usize>,
    /// A rule trusts a policy that applies to our role.
    pub relies_on_row_security: bool,
    pub manifest: Manifest,
    /// Nothing may be removed while there is one.
    pub problems: Vec<Finding>,
}

pub struct Table {
    pub name: String,
    pub oid: Oid,
    pub rule: Rule,
    /// The relations that hold its rows.
    pub leaves: Vec<Oid>,
    /// A row is the tenant's if any of these holds.
    pub claims: Vec<Claim>,
    /// NOT NULL keys to the tenant table that the rule ignores. They claim no row, but can give one
    /// to another tenant.
    pub witnesses: Vec<Claim>,
    pub inbound: Vec<ReferenceId>,
    pub outbound: Vec<ReferenceId>,
    /// The tables whose rows decide whose these are, directly or not.
    pub depends_on: BTreeSet<TableId>,
    /// A row could be claimed for this tenant and another at once.
    pub contestable: bool,
    /// It lies on a cycle of references that cannot be set to NULL.
    pub knotted: bool,
    /// Some of its rows may have to wait for the tenant's own row.
    pub pinnable: bool,
    /// The columns with an object's key that may be set to NULL.
    pub clearable_keys: Vec<String>,
    /// What becomes of the columns of those of its rows that are retained.
    pub strip: Strip,
    /// Its rows can go in their parents' batches, and then need no pass of their own.
    pub rides: bool,
    /// The reference by which its rows may ride, though it has a tenant column.
    pub hitch: Option<ReferenceId>,
    /// The references by which others ride in the very statement that deletes its rows. That is where PostgreSQL
    /// checks the keys, which it does at the end of each statement.
    pub escorts: Vec<ReferenceId>,
    /// The rows of other tables to expect riding with each of its own.
    pub load: f64,
}

#[derive(Clone)]
pub enum Claim {
    /// `enforced`: a foreign key keeps such rows from outliving the tenant's own.
    Column {
        column: Column,
        filter: Filter,
        enforced: bool,
    },
    Match(String),
    /// Its parent is the tenant's.
    Via(ReferenceId, Filter),
    /// Its parent was the tenant's, and no foreign key made it go first.
    Orphan(ReferenceId),
    /// Only the tenant's rows refer to it.
    Referred(ReferenceId),
    /// Rows of the tenant referred to it, and now none does.
    Released(ReferenceId),
}

/// A foreign key, or a link that only the configuration declares.
pub struct Reference {
    pub name: String,
    pub child: TableId,
    pub parent: TableId,
    /// Where a foreign key is declared. A declared link covers its tables whole.
    pub key: Option<Key>,
    pub pairs: Vec<Pair>,
    pub filter: Filter,
    /// Our role may not see every referring row.
    pub hidden: bool,
    /// By the rules, whatever refers to the tenant's rows in this way is the tenant's too.
    pub confined: bool,
    /// The columns that a `set_null` rule lets us clear in rows that stay.
    pub set_null: Vec<String>,
    /// The columns that we clear in the tenant's own rows, to open a cycle.
    pub cut: Vec<String>,
    /// What the tenant's own row refers to in this way can only go together with it.
    pub pins: bool,
    /// A declared link that would close a circle of rules. Its rows go after their parents, by saved keys alone.
    pub trails: bool,
}

#[derive(Clone, Copy)]
pub struct Key {
    pub child: Oid,
    pub parent: Oid,
    pub acts: bool,
    pub match_full: bool,
    /// It holds for every row of the child table.
    pub enforced: bool,
}

#[derive(Clone)]
pub struct Pair {
    pub child: Column,
    pub parent: Column,
    pub operator: Option<Operator>,
}

/// One relation that holds tenant data, and how its rows are deleted.
pub struct Leaf {
    pub oid: Oid,
    pub table: TableId,
    /// The relation that statements name. It is an ancestor where only that has the statement
    /// triggers or our grants.
    pub through: Oid,
    pub inbound: Vec<ReferenceId>,
    /// The application's delete triggers and rules that will run.
    pub triggers: Vec<String>,
    /// Deletes run as a replica, so that we check the keys and PostgreSQL does not.
    pub silent: bool,
    /// Rows may be deleted first and their referrers looked for afterwards.
    pub quick: bool,
}

pub struct View {
    pub oid: Oid,
    /// It shows rows that only finalization removes.
    pub last: bool,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Pass {
    /// The rows of one leaf that one claim finds.
    Rows(Oid, usize),
    /// Those of them that are retained, and not stripped yet.
    Strip(Oid, usize),
    /// Clears what `set_null` allows among the references to the tenant's own row.
    Detach,
    /// Saves the keys of objects that the rows which go last name.
    LastObjects,
    /// Starts over if triggers may have written rows, or updates moved some.
    Lap,
    LargeObjects,
    Refresh(Oid),
}

impl Model {
    /// `tenants` is given for the database that has the tenant table.
    pub fn new(
        catalog: Catalog,
        rules: &BTreeMap<String, Rule>,
        tenants: Option<&Tenants>,
        key_equality: KeyEquality,
    ) -> Self {
        let mut model = Self {
            catalog,
            key_equality,
            tables: Vec::new(),
            table_of: BTreeMap::new(),
            leaves: BTreeMap::new(),
            references: Vec::new(),
            root: None,
            parent: None,
            order: Vec::new(),
            views: Vec::new(),
            readers: Vec::new(),
            matches: Vec::new(),
            precedence: Vec::new(),
            passes: Vec::new(),
            waves: Vec::new(),
            relies_on_row_security: false,
            manifest: Manifest::default(),
            problems: Vec::new(),
        };
        model.match_rules(rules, tenants);
        model.relies_on_row_security =
            model.tables.iter().any(|table| table.rule.trust_row_security && model.is_filtered(table));
        model.adopt_parent(tenants);
        model.add_foreign_keys();
        model.add_claims();
        model.open_circles();
        model.trace_dependencies();
        model.treat_references(tenants);
        model.sort();
        model.check_retention(tenants);
        model.add_leaves();
        model.refuse_unsupported_storage();
        model.require_room_for_key_checks();
        model.add_views(rules);
        model.add_passes();
        model.add_manifest();
        model
    }

    pub fn relation(&self, table: TableId) -> &Relation {
        &self.catalog[self.tables[table].oid]
    }

    pub fn is_purged(&self, table: TableId) -> bool {
        !self.tables[table].rule.links.is_empty()
    }

    pub fn has_large_objects(&self) -> bool {
        self.leaves.keys().any(|leaf| self.catalog[*leaf].columns.iter().any(Column::holds_large_objects))
    }

    /// Row security stays on only if the rules rely on it. Off, a query that it would filter fails.
    pub fn row_security(&self) -> &'static str {
        if self.relies_on_row_security { "on" } else { "off" }
    }

    fn is_filtered(&self, table: &Table) -> bool {
        table.leaves.iter().chain([&table.oid]).any(|oid| self.catalog[*oid].filtered)
    }

    pub fn require_sound(&self) -> Result<()> {
        let Some(first) = self.problems.first() else { return Ok(()) };
        let more = match self.problems.len() - 1 {
            0 => String::new(),
            more => format!(" ({more} more; `tenant-purge check` lists all)"),
        };
        Err(Fault::blocked(format!("{first}{more}")))
    }

    fn problem(&mut self, kind: &'static str, message: String, fix: Option<String>) {
        self.problems.push(Finding { fix, ..Finding::error(kind, message) });
    }

    fn wrong_rule(&mut self, table: TableId, problem: String) {
        let Table { name, rule, .. } = &self.tables[table];
        self.problem("wrong_rule", format!("{}: {name}: {problem}", rule.place), None);
    }
}

impl Table {
    /// All that can give one of its rows to a tenant.
    pub fn links(&self) -> impl Iterator<Item = &Claim> {
        self.claims.iter().chain(&self.witnesses)
    }

    pub fn is_by_reference(&self) -> bool {
        self.claims.iter().any(|claim| matches!(claim, Claim::Referred(_)))
    }
}

impl Claim {
    pub fn reference(&self) -> Option<ReferenceId> {
        match self {
            Self::Via(id, _) | Self::Orphan(id) | Self::Referred(id) | Self::Released(id) => Some(*id),
            Self::Column { .. } | Self::Match(_) => None,
        }
    }

    pub fn uses_saved_keys(&self) -> bool {
        matches!(self, Self::Orphan(_) | Self::Released(_))
    }
}

impl Reference {
    pub fn child_columns(&self) -> Vec<&str> {
        self.pairs.iter().map(|pair| pair.child.name.as_str()).collect()
    }

    pub fn parent_columns(&self) -> Vec<&str> {
        self.pairs.iter().map(|pair| pair.parent.name.as_str()).collect()
    }
}
