//! All SQL that is built from the catalog. `tests/snapshots/` has examples of it.
//!
//! In every statement `$1` is the tenant key and `$2` the request's id. A [`Row`] is one table in a statement, and
//! writes the conditions on it, such as who owns it. The other modules put those together into statements.

pub mod blockers;
pub mod compare;
pub mod count;
pub mod ctid;
pub mod delete_first;
pub mod fence;
pub mod find;
pub mod guards;
pub mod lock_then_delete;
pub mod objects;
mod ownership;
pub mod retention;
mod row;
pub mod saved_keys;

use std::collections::BTreeSet;
use std::time::Duration;

pub use self::retention::RowFilter;
use self::row::Row;
pub use self::row::Selection;
use super::ownership::{Model, TableId};
use super::plan::{DeletePlan, locks};
use crate::database::catalog::Oid;
use crate::database::{Query, keyed, literal, quote, tokens};
use crate::domain::tenant::{Subject, TenantKey};

/// The schema and the tenant that a statement is written for.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub plan: &'a DeletePlan,
    pub model: &'a Model,
    /// None in a guard or a fence, which serves every tenant.
    subject: Option<&'a Subject>,
    /// True if the statement finds its rows by address. Its conditions are then written to be tested row by row.
    is_batch: bool,
    /// If not empty, the statement reads only these partitions of its outermost table.
    partitions: &'a [Oid],
}

impl<'a> Scope<'a> {
    pub fn new(plan: &'a DeletePlan, subject: &'a Subject) -> Self {
        Self { subject: Some(subject), ..Self::for_any_tenant(plan) }
    }

    fn for_any_tenant(plan: &'a DeletePlan) -> Self {
        Self { plan, model: &plan.model, subject: None, is_batch: false, partitions: &[] }
    }

    fn for_batch(self) -> Self {
        Self { is_batch: true, ..self }
    }

    /// One scope for each group of the table's partitions, so that no statement on it exceeds the lock budget.
    pub fn by_partitions(self, table: TableId) -> Vec<Self> {
        match &self.plan.tables[table].partition_groups[..] {
            [] => vec![self],
            groups => groups.iter().map(|partitions| Self { partitions, ..self }).collect(),
        }
    }

    pub fn subject(self) -> &'a Subject {
        self.subject.expect("the SQL of guards and fences is only printed, never run")
    }

    fn key(self) -> Option<&'a TenantKey> {
        self.subject.map(|subject| &subject.key)
    }

    /// For how long the tenant's records have been retained.
    pub fn retained_for(self) -> Duration {
        self.subject.map_or(Duration::ZERO, |subject| subject.retained_for)
    }

    /// The relations that a statement on this table reads to find the tenant's rows.
    pub fn relations_read(self, table: TableId) -> BTreeSet<Oid> {
        let mut relations = locks::taken_for_ownership(self.model, table);
        relations.extend(if self.partitions.is_empty() { &self.model.tables[table].leaves } else { self.partitions });
        relations
    }

    /// Binds `$1` and `$2`. PostgreSQL plans the query afresh for its values.
    pub fn query(self, statement: String) -> Query {
        tracing::trace!(statement);
        keyed(statement, &self.subject().key).bind(self.subject().request)
    }

    /// Like `query`, for a statement whose plan does not depend on its values, and is therefore cached.
    pub fn prepared(self, statement: String) -> Query {
        self.query(statement).persistent(true)
    }

    /// A query for these rows that a person can run as it stands.
    pub fn runnable_query(self, rows: &Selection) -> String {
        format!("SELECT * {};", self.inline_parameters(&rows.to_string()))
    }

    fn inline_parameters(self, sql: &str) -> String {
        let Subject { key, request, .. } = self.subject();
        let key = format!("{}::{}", literal(&key.to_string()), key.key_type().sql());
        let request = format!("{}::uuid", literal(&request.unwrap_or_default().to_string()));
        tokens::inline_parameters(sql, &[&key, &request])
    }

    /// A statement's outermost table. Its alias is its own name, so that a `match` can use that name.
    fn row(self, table: TableId) -> Row<'a> {
        Row { scope: self, table, alias: quote(&self.model.relation(table).bare_name), outer: None, referrer_of: None }
    }
}

/// `any` and `all` fold the constants `true` and `false`, so that callers can see when a condition is trivial.
fn any(conditions: impl IntoIterator<Item = String>) -> String {
    join_conditions(conditions, " OR ", "false")
}

fn all(conditions: impl IntoIterator<Item = String>) -> String {
    let conditions: Vec<String> = conditions.into_iter().collect();
    if conditions.iter().any(|condition| condition == "false") {
        return "false".to_owned();
    }
    join_conditions(conditions, " AND ", "true")
}

fn join_conditions(conditions: impl IntoIterator<Item = String>, operator: &str, neutral: &str) -> String {
    let mut conditions: Vec<String> = conditions.into_iter().filter(|condition| condition != neutral).collect();
    match conditions.len() {
        0 => neutral.to_owned(),
        1 => conditions.remove(0),
        _ => format!("({})", conditions.join(operator)),
    }
}

fn commas(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// Puts SQL from the configuration in parentheses. The line break keeps a trailing `--` comment from hiding the `)`.
fn configured(sql: &String) -> String {
    format!("({sql}\n)")
}

/// Quotes a function's body, with a delimiter that the body does not contain.
fn dollar_quote(body: &str) -> String {
    let delimiter = (0..).map(|n| format!("$body{n}$")).find(|mark| !body.contains(mark)).expect("the body is finite");
    format!("{delimiter}{body}{delimiter}")
}
