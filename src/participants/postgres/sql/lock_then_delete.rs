//! Statements that lock, change and delete the rows whose ctids are in `$3`. Until a row is locked, each repeats the
//! test of ownership, because its ctid may have come to hold another row since it was read.

use super::ownership::Parents;
use super::{RowFilter, Scope, Selection, all, commas, guards};
use crate::database::catalog::Oid;
use crate::database::quote;
use crate::participants::postgres::ownership::{Model, Reference};
use crate::participants::postgres::plan::Leaf;

/// Keeps the leaf's foreign keys, triggers and rules from changing. Every strategy begins with this.
pub fn lock_table(model: &Model, leaf: &Leaf) -> String {
    let only = if leaf.named_as == leaf.oid { "ONLY " } else { "" };
    // Our role may not take the stronger lock on a guarded table, so the guard takes it.
    let mode = if model.tables[leaf.table].is_guarded() { "ACCESS SHARE" } else { "ROW EXCLUSIVE" };
    format!("LOCK TABLE {only}{} IN {mode} MODE", model.catalog[leaf.named_as].sql)
}

/// Locks those of the rows that are the tenant's, and returns their ctids.
pub fn lock_rows(scope: Scope, leaf: &Leaf, filter: RowFilter) -> String {
    let row = scope.row(leaf.table);
    let rows = row.select_given(leaf).and_row_by_row(row.is_target(filter, Parents::Locked));
    let lock = if row.table().is_guarded() { "" } else { " FOR UPDATE" };
    format!("SELECT ARRAY(SELECT {}.ctid {rows}{lock})::text", row.alias)
}

/// Returns the ctids of those rows that are still the tenant's, and whether any of them is a multi-owner row.
pub fn confirm_owner(scope: Scope, leaf: &Leaf, filter: RowFilter) -> String {
    let row = scope.row(leaf.table);
    format!(
        "SELECT coalesce(array_agg({}.ctid), '{{}}')::text, coalesce(bool_or({}), false) {}",
        row.alias,
        scope.for_batch().row(leaf.table).has_second_owner(),
        row.select_given(leaf).and_row_by_row(row.is_target(filter, Parents::Unlocked))
    )
}

/// Deletes rows that are locked and checked. It uses no WITH, where PostgreSQL refuses a table with rewrite rules.
pub fn delete(scope: Scope, leaf: &Leaf) -> String {
    format!("DELETE {}", scope.row(leaf.table).select_given(leaf))
}

/// Deletes the rows of a NOT NULL cycle, whose foreign keys hold only if all go in one statement. Takes a list of ctids
/// for each leaf from `$3` on, and returns an array of counts.
pub fn delete_together(scope: Scope, leaves: &[&Leaf]) -> String {
    let delete = |(number, leaf): (usize, &&Leaf)| {
        let row = scope.row(leaf.table);
        format!(
            "tenant_purge_{number} AS (DELETE {} RETURNING 1)",
            row.select_leaf(leaf).and(row.has_ctid_in(3 + number))
        )
    };
    let counts = (0..leaves.len()).map(|number| format!("(SELECT count(*) FROM tenant_purge_{number})"));
    format!("WITH {} SELECT ARRAY[{}]", commas(leaves.iter().enumerate().map(delete)), commas(counts))
}

pub fn delete_by_guard(leaf: &Leaf, function: &str) -> String {
    format!("SELECT {}($1::text, cardinality($3::tid[]), {}::oid, $3::tid[])", guards::quoted_name(function), leaf.oid)
}

/// Why a reference is set to NULL.
#[derive(Clone, Copy)]
pub enum Clearing {
    /// In rows that stay, because a rule has `set_null`.
    ByRule,
    /// In the tenant's own rows.
    ToBreakCycle,
}

/// Sets the reference to NULL in the rows of one leaf, where they still refer to the tenant's rows. Returns how many
/// have the NULL afterwards, which is fewer if a trigger has put the old value back.
pub fn set_null(scope: Scope, reference: &Reference, leaf: Oid, clearing: Clearing) -> String {
    let child = scope.row(reference.child);
    let (columns, may_be_changed) = match clearing {
        Clearing::ByRule => (&reference.set_null, "true".to_owned()),
        Clearing::ToBreakCycle => (
            &reference.clearable_columns,
            all([child.is_owned(Parents::Locked), format!("NOT {}", child.has_second_owner())]),
        ),
    };
    let refers_to_tenant = child.has_parent(reference, |parent| parent.is_owned(Parents::Unlocked));
    let rows = Selection::of(format!("{} AS {}", scope.model.relation(reference.child).sql, child.alias))
        .and(format!("{}.tableoid = {leaf}", child.alias))
        .and(child.has_ctid_in(3))
        .and_row_by_row(all([refers_to_tenant, may_be_changed]));
    format!(
        "WITH tenant_purge_cleared AS (UPDATE {} SET {} WHERE {} RETURNING {} IS NULL AS cleared)
         SELECT count(*) FILTER (WHERE cleared) FROM tenant_purge_cleared",
        rows.relation,
        commas(columns.iter().map(|name| format!("{} = NULL", quote(name)))),
        rows.condition(),
        child.column(&columns[0])
    )
}
