//! Selections of the rows that would block a purge. Each starts from the tenant's rows that `claims` find.

use super::ownership::Parents;
use super::{Row, Scope, Selection, any, commas};
use crate::database::catalog::{CheckConstraint, Column};
use crate::database::{literal, quote};
use crate::domain::tenant::Subject;
use crate::participants::postgres::ownership::{Claim, Reference, TableId, retention};

fn claimed(row: &Row, claims: &[Claim]) -> Selection {
    row.select_all().and(any(claims.iter().map(|claim| row.is_claimed(claim, Parents::Unlocked))))
}

pub fn multi_owner_rows(scope: Scope, table: TableId, claims: &[Claim]) -> Selection {
    let row = scope.row(table);
    // If the only claim can give a row just one owner, it cannot name another. Omitting it often leaves a plain join.
    let needs_no_test =
        |link: &Claim| matches!(claims, [only] if std::ptr::eq(only, link)) && !scope.model.may_give_two_owners(link);
    claimed(&row, claims).and(row.has_other_owner_by(row.table().owner_links().filter(|link| !needs_no_test(link))))
}

/// The rows that refer to rows which this purge deletes, and that neither it nor a purge of the `leaving` tenants
/// would delete or detach.
pub fn foreign_referrers(scope: Scope, reference: &Reference, claims: &[Claim], leaving: &[Subject]) -> Selection {
    let stops_referring = |scope: Scope| {
        let child = scope.row(reference.child);
        if retention::is_stripped(scope.model, reference) {
            child.is_owned(Parents::Unlocked)
        } else {
            child.is_deleted_by(&child.table().claims)
        }
    };
    let others = leaving.iter().map(|other| Scope::new(scope.plan, other));
    let by_any_purge = any([stops_referring(scope)]
        .into_iter()
        .chain(others.map(|other| other.inline_parameters(&stops_referring(other)))));
    let child = scope.row(reference.child);
    let refers = child.has_parent(reference, |parent| parent.is_deleted_by(claims));
    child.select_children(reference).and(refers).and(format!("({by_any_purge}) IS NOT TRUE"))
}

/// The condition that a referring row would violate this constraint once `set_null` has cleared the reference.
pub fn refuses_null(scope: Scope, reference: &Reference, check: &CheckConstraint) -> String {
    let nulls: Vec<_> = reference.set_null.iter().map(|name| (name, None)).collect();
    would_violate(&scope.row(reference.child), check, &nulls)
}

/// The retained rows that would violate this constraint once they are stripped.
pub fn rows_that_refuse_stripping(
    scope: Scope,
    table: TableId,
    check: &CheckConstraint,
    claims: &[Claim],
) -> Selection {
    let row = scope.row(table);
    claimed(&row, claims).and(row.is_retained()).and(would_violate(&row, check, &row.replacements()))
}

/// The condition that the row would fail `check` with the new values in `changes`, where None stands for NULL.
fn would_violate(row: &Row, check: &CheckConstraint, changes: &[(&String, Option<String>)]) -> String {
    let columns = check.columns.iter().filter_map(|name| row.scope.model.relation(row.table).column(name));
    let values = commas(columns.map(|Column { name, base_type, .. }| {
        let value = match changes.iter().find(|(changed, _)| *changed == name) {
            Some((_, value)) => format!("{}::{base_type}", value.as_deref().unwrap_or("NULL")),
            None => row.column(name),
        };
        format!("{value} AS {}", quote(name))
    }));
    format!("EXISTS (SELECT FROM (SELECT {values}) AS tenant_purge_changed WHERE ({}) IS FALSE)", check.condition)
}

pub fn rows_to_delete(scope: Scope, table: TableId, claims: &[Claim]) -> Selection {
    let row = scope.row(table);
    row.select_all().and(row.is_deleted_by(claims))
}

/// The rows to delete that name a large object which only another role may unlink.
pub fn rows_with_foreign_large_objects(scope: Scope, table: TableId, claims: &[Claim]) -> Selection {
    let columns = scope.model.relation(table).columns.iter().filter(|column| column.holds_large_objects());
    rows_to_delete(scope, table, claims).and(format!(
        "NOT current_setting('lo_compat_privileges')::boolean AND EXISTS (
             SELECT FROM pg_largeobject_metadata AS tenant_purge_object
             WHERE tenant_purge_object.oid IN ({}) AND NOT pg_has_role(tenant_purge_object.lomowner, 'USAGE'))",
        commas(columns.map(|column| scope.row(table).column(&column.name)))
    ))
}

/// For each of the first `limit` rows, returns how many there are in all, and a condition such as `id = 12` that finds it.
pub fn first_keys(scope: Scope, table: TableId, rows: &Selection, limit: usize) -> String {
    let row = scope.row(table);
    let relation = scope.model.relation(table);
    // Each column comes with the specifier by which SQL's `format` prints its value.
    let columns: Vec<(&str, &str)> = match relation.primary_key() {
        key if !key.is_empty() => {
            key.iter().map(|column| (&*column.name, if column.is_integer() { "%s" } else { "%L" })).collect()
        }
        _ if relation.children.is_empty() => vec![("ctid", "%L")],
        _ => vec![("tableoid", "%s"), ("ctid", "%L")],
    };
    let conditions = columns.iter().map(|&(name, specifier)| {
        let needs_quotes = !name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
        let shown = if needs_quotes { quote(name) } else { name.to_owned() };
        format!("format('%s = {specifier}', {}, {})", literal(&shown), row.column(name))
    });
    let order = commas(columns.iter().map(|(name, _)| row.column(name)));
    format!("SELECT count(*) OVER (), concat_ws(' AND ', {}) {rows} ORDER BY {order} LIMIT {limit}", commas(conditions))
}
