//! Statements that count rows, for verification, `plan` and `check`.

use super::compare::wide_type;
use super::ownership::Parents;
use super::{Row, RowFilter, Scope, Selection, all, saved_keys};
use crate::config::Filter;
use crate::database::catalog::{Column, KeyEquality};
use crate::participants::postgres::ownership::{Claim, TableId};

/// Counts the tenant's rows that these claims find.
pub fn rows<'c>(
    scope: Scope,
    table: TableId,
    claims: impl IntoIterator<Item = &'c Claim>,
    filter: RowFilter,
) -> String {
    let row = scope.row(table);
    count_any(&row, claims.into_iter().map(|claim| row.is_target_of(claim, filter, Parents::Unlocked)).collect())
}

/// Counts the `referenced_by` rows that the tenant refers to, or used to, and that stay because others refer to them.
pub fn spared(scope: Scope, table: TableId) -> String {
    let row = scope.row(table);
    let is_spared = |claim| all([row.is_used_by_tenant(claim), row.is_not_owned()]);
    count_any(&row, row.table().claims.iter().map(is_spared).collect())
}

/// Counts the rows for which any condition holds. Each condition has its own subquery, since an OR can use no index.
fn count_any(row: &Row, conditions: Vec<String>) -> String {
    let counts = conditions.iter().enumerate().map(|(position, condition)| {
        let not_counted_yet = conditions[..position].iter().map(|earlier| format!("({earlier}) IS NOT TRUE"));
        format!("({})", row.select_all().and(condition).and(all(not_counted_yet)).count())
    });
    format!("SELECT {}", counts.collect::<Vec<_>>().join(" + "))
}

/// The rows that belong to no tenant, and that this claim would find if the right keys had been saved.
pub fn ownerless(scope: Scope, table: TableId, claim: &Claim) -> Selection {
    let model = scope.model;
    let row = scope.row(table);
    let reference = saved_keys::reference_of(model, claim);
    let has_lost_its_link = if matches!(claim, Claim::WasReferencedBy(_)) {
        let inbound = model.inbound(table).filter(|other| !model.tables[other.child].depends_on.contains(&table));
        all(inbound.map(|other| format!("NOT {}", row.has_child(other, |_| "true".to_owned()))))
    } else {
        let not_null = reference.pairs.iter().map(|pair| format!("{} IS NOT NULL", row.column(&pair.child.name)));
        all(not_null.chain([row.has_values(&reference.filter), row.has_no_parent(reference)]))
    };
    row.select_all()
        .and(has_lost_its_link)
        .and(row.is_not_owned())
        .and(format!("({}) IS NOT TRUE", row.has_other_owner()))
}

/// Counts the rows whose tenant column holds none of the tenant keys in `$3`.
pub fn unknown_tenants(scope: Scope, table: TableId, column: &Column, filter: &Filter) -> String {
    let row = scope.row(table);
    let value = row.column(&column.name);
    let is_same = match scope.model.key_equality.for_column(column) {
        KeyEquality::Exact if !column.has_one_spelling() => {
            format!("known.k = found.k OR known.k::{0} = found.k::{0}", wide_type(column))
        }
        equality => format!("{} = {}", equality.normalize_printed("known.k"), equality.normalize("found.k")),
    };
    format!(
        "SELECT coalesce(sum(n), 0)::int8 FROM (SELECT {value}::text AS k, count(*) AS n {} GROUP BY {value}) AS found
         WHERE NOT EXISTS (SELECT FROM unnest($3::text[]) AS known(k) WHERE {is_same})",
        row.select_all().and(format!("{value} IS NOT NULL")).and(row.has_values(filter))
    )
}
