//! All SQL that is built from the catalog. In every statement `$1` is the tenant's key, `$2` the
//! request, and `$3`, where there is one, a list of row addresses.

mod blockers;
mod compare;
pub mod fence;
pub mod guards;
mod literals;
mod objects;
mod ownership;
mod quick;
mod reading;
mod retention;
mod writing;

use std::collections::BTreeSet;
use std::time::Duration;

use super::catalog::{Oid, RelationKind};
use super::model::{Leaf, Model, Reference, TableId};
use crate::database::{Query, keyed, quote};
use crate::domain::tenant::{Subject, TenantKey};

pub use compare::key_in;
pub use objects::{MAX_KEY_BYTES, Whose};
pub use quick::{Pick, STRANGER, TOO_MANY, key_columns};
pub use reading::Window;
pub use retention::Aim;

/// Writes statements about one tenant's rows.
#[derive(Clone, Copy)]
pub struct Sql<'a> {
    pub model: &'a Model,
    /// Unknown in a guard function, which serves any tenant.
    key: Option<&'a TenantKey>,
    request: Option<uuid::Uuid>,
    with_parent: bool,
    pub served: Duration,
    pub aim: Aim,
    /// The statement is about one batch's rows.
    is_batch: bool,
    is_recount: bool,
    /// If not empty, the statement reads only these partitions of its outermost table.
    partitions: &'a [Oid],
}

/// A table in a statement's FROM.
struct Row<'a> {
    table: TableId,
    alias: String,
    outer: Option<&'a Row<'a>>,
    /// We look at this row to learn whether a row of that table is shared.
    asked_by: Option<TableId>,
}

impl Row<'_> {
    fn column(&self, name: &str) -> String {
        format!("{}.{}", self.alias, quote(name))
    }

    fn enclosing(&self) -> impl Iterator<Item = &Row<'_>> {
        std::iter::successors(Some(self), |row| row.outer)
    }
}

/// A list of addresses that the planner cannot count, so that it fetches each and scans nothing.
const GIVEN: &str = "ANY ((SELECT $3::tid[])::tid[])";

impl<'a> Sql<'a> {
    pub fn new(model: &'a Model, subject: &'a Subject) -> Self {
        let Subject { ref key, request, with_parent, served, is_recount, .. } = *subject;
        Self { key: Some(key), request, with_parent, served, is_recount, ..Self::for_any_tenant(model) }
    }

    fn for_any_tenant(model: &'a Model) -> Self {
        Self {
            model,
            key: None,
            request: None,
            with_parent: true,
            served: Duration::ZERO,
            aim: Aim::Removal,
            is_batch: false,
            is_recount: false,
            partitions: &[],
        }
    }

    fn for_a_batch(self) -> Self {
        Self { is_batch: true, ..self }
    }

    /// Writers whose statements on this table cover all of its rows together, and each keep to the lock budget.
    pub fn by_partitions(self, table: TableId) -> Vec<Self> {
        match self.model.partition_groups(table) {
            groups if groups.is_empty() => vec![self],
            groups => groups.into_iter().map(|partitions| Self { partitions, ..self }).collect(),
        }
    }

    /// The relations that a statement on this table reads to find the tenant's rows.
    pub fn relations_read(&self, table: TableId) -> BTreeSet<Oid> {
        let mut relations = self.model.read_for_ownership(table);
        relations.extend(if self.partitions.is_empty() { &self.model.tables[table].leaves } else { self.partitions });
        relations
    }

    /// `FROM … WHERE …` for the chosen partitions as one table, if this is the row that they were chosen for. With a
    /// `holder`, only for those that a key on that relation covers.
    fn chosen_partitions(&self, row: &Row, holder: Option<Oid>) -> Option<String> {
        let first = self.partitions.first().filter(|_| row.outer.is_none())?;
        let columns = self.model.relation(row.table).columns.iter().map(|column| quote(&column.name));
        let columns = columns.collect::<Vec<_>>().join(", ");
        let select = |oid: &Oid| {
            let is_covered = holder.is_none_or(|holder| self.model.catalog.covers(holder, *oid));
            format!("SELECT tableoid, ctid, {columns} FROM ONLY {} WHERE {is_covered}", self.model.catalog[*oid].sql)
        };
        let selects: Vec<String> = self.partitions.iter().map(select).collect();
        (self.model.table_of[first] == row.table)
            .then(|| format!("FROM ({}) AS {} WHERE true", selects.join(" UNION ALL "), row.alias))
    }

    pub fn query(&self, sql: String) -> Query {
        keyed(sql, self.key.expect("only a guard's text is written without a key")).bind(self.request)
    }

    /// For a statement whose plan does not depend on its values, and may be kept.
    pub fn prepared(&self, sql: String) -> Query {
        self.query(sql).persistent(true)
    }

    /// A table goes by its own name where it can, so that a `match` may use that name.
    fn row<'r>(&self, table: TableId, outer: Option<&'r Row<'r>>) -> Row<'r> {
        let own = quote(&self.model.relation(table).bare_name);
        let alias = match outer.filter(|outer| outer.enclosing().any(|row| row.alias == own)) {
            Some(outer) => format!("tenant_purge_{}", outer.enclosing().count()),
            None => own,
        };
        Row { table, alias, outer, asked_by: None }
    }

    /// `FROM … WHERE …` for all rows of a table, ready for an `AND`.
    fn all_of(&self, row: &Row) -> String {
        if let Some(partitions) = self.chosen_partitions(row, None) {
            return partitions;
        }
        let (table, head) = (&self.model.tables[row.table], self.model.relation(row.table));
        if head.kind == RelationKind::Partitioned || head.children.is_empty() {
            return format!("FROM {} AS {} WHERE true", head.sql, row.alias);
        }
        // Tables that inherit from it may have rules of their own.
        let others =
            self.model.table_of.iter().filter(|(oid, id)| **id != row.table && self.inherits(**oid, table.oid));
        let others: Vec<String> = others.map(|(oid, _)| oid.to_string()).collect();
        format!(
            "FROM {} AS {alias} WHERE {alias}.tableoid <> ALL ('{{{}}}'::oid[])",
            head.sql,
            others.join(","),
            alias = row.alias
        )
    }

    fn inherits(&self, oid: Oid, ancestor: Oid) -> bool {
        self.model.catalog[oid].parents.iter().any(|parent| *parent == ancestor || self.inherits(*parent, ancestor))
    }

    /// Like `all_of`, for just the rows that a key on the relation `oid` covers.
    fn covered(&self, oid: Option<Oid>, row: &Row) -> String {
        if let Some(partitions) = self.chosen_partitions(row, oid) {
            return partitions;
        }
        oid.map_or_else(
            || self.all_of(row),
            |oid| format!("FROM {} AS {} WHERE true", self.model.catalog[oid].own_rows(), row.alias),
        )
    }

    fn children_of(&self, reference: &Reference, row: &Row) -> String {
        self.covered(reference.key.map(|key| key.child), row)
    }

    fn parents_of(&self, reference: &Reference, row: &Row) -> String {
        self.covered(reference.key.map(|key| key.parent), row)
    }

    /// The relation and the condition that name one leaf. An address means something only there.
    fn leaf(&self, leaf: &Leaf, row: &Row) -> (String, String) {
        let (sql, alias) = (&self.model.catalog[leaf.through].sql, &row.alias);
        match leaf.through == leaf.oid {
            true => (format!("ONLY {sql} AS {alias}"), "true".to_owned()),
            false => (format!("{sql} AS {alias}"), format!("{alias}.tableoid = {}", leaf.oid)),
        }
    }

    /// `FROM … WHERE …` for the rows of a leaf whose addresses are in `$3`.
    fn given(&self, leaf: &Leaf, row: &Row) -> String {
        let (relation, only) = self.leaf(leaf, row);
        format!("FROM {relation} WHERE {only} AND {}.ctid = {GIVEN}", row.alias)
    }
}

fn any(conditions: impl IntoIterator<Item = String>) -> String {
    joined(conditions, " OR ", "false")
}

fn all(conditions: impl IntoIterator<Item = String>) -> String {
    let conditions: Vec<String> = conditions.into_iter().collect();
    match conditions.iter().any(|condition| condition == "false") {
        true => "false".to_owned(),
        false => joined(conditions, " AND ", "true"),
    }
}

fn joined(conditions: impl IntoIterator<Item = String>, by: &str, neutral: &str) -> String {
    let mut conditions: Vec<String> = conditions.into_iter().filter(|condition| condition != neutral).collect();
    match conditions.len() {
        0 => neutral.to_owned(),
        1 => conditions.remove(0),
        _ => format!("({})", conditions.join(by)),
    }
}

/// A delimiter that a function's body does not hold, whatever the tables are called.
fn dollar_quote(body: &str) -> String {
    (0..).map(|n| format!("$body{n}$")).find(|mark| !body.contains(mark)).expect("the body is finite")
}
