//! Equality between columns whose types may differ. A comparison must not miss a row that a foreign key would match,
//! raise a cast error on a neighbour's value, or truncate a value so that it equals a neighbour's.

use super::all;
use crate::database::catalog::{Column, KeyEquality};
use crate::domain::fault::{Fault, Result};
use crate::domain::tenant::{KeyType, TenantKey};
use crate::participants::postgres::ownership::ColumnPair;

/// Whether a column's type can hold this tenant key at all. Fails if the type would change the key's spelling, since
/// the result could be another tenant's key.
pub fn can_hold(column: &Column, key: &TenantKey) -> Result<bool> {
    let text = key.to_string();
    match KeyType::of(&column.base_type).parse(&text) {
        None => Ok(false),
        Some(stored) if stored.to_string() == text => Ok(true),
        Some(stored) => Err(Fault::blocked(format!(
            "{} has the type {}, in which the key `{text}` becomes `{stored}`; say with `match` which rows are the tenant's",
            column.name, column.base_type
        ))),
    }
}

/// The condition that the SQL `value` of a tenant column is the tenant key in `$1`. With `hides_key`, the key is cast
/// in a subquery: the planner cannot see it there, but a cached plan then casts it once and not for each row.
pub fn holds_key(
    column: &Column,
    value: &str,
    key: Option<&TenantKey>,
    equality: &KeyEquality,
    hides_key: bool,
) -> String {
    let convert =
        |key: &str, to: &str| if hides_key { format!("(SELECT {key}::{to})::{to}") } else { format!("{key}::{to}") };
    if key.is_some_and(|key| !matches!(can_hold(column, key), Ok(true))) {
        return "false".to_owned();
    }
    let is_key_or = |other: &str| {
        let spellings = convert(&format!("ARRAY[$1::text, {other}]"), &format!("{}[]", column.base_type));
        format!("{value} {} ANY ({spellings})", equality_operator(column))
    };
    match equality.for_column(column) {
        KeyEquality::Exact => {
            format!("{value} {} {}", equality_operator(column), convert("$1::text", &column.base_type))
        }
        KeyEquality::Uuid => is_key_or("upper($1::text)"),
        KeyEquality::Padded(length) => is_key_or(&format!("$1::text || repeat(' ', {length} - length($1::text))")),
        folding => format!("{} = {}", folding.normalize(value), folding.normalize_printed("$1::text")),
    }
}

fn equality_operator(column: &Column) -> String {
    match column.operators.as_str() {
        "pg_catalog" => "=".to_owned(),
        schema => format!("OPERATOR({schema}.=)"),
    }
}

/// The type in which a parent's key is read back from text.
pub fn wide_type(parent: &Column) -> &str {
    if parent.is_integer() { "bigint" } else { &parent.base_type }
}

/// The child's value in the parent's type. NULL where the child is text that is not a valid value of that type.
pub fn as_parent_type(pair: &ColumnPair, child: &str) -> String {
    let guarded = |pattern: &str| {
        format!(
            "CASE WHEN {child}::text COLLATE \"C\" ~ '{pattern}' THEN {child}::text::{} END",
            wide_type(&pair.parent)
        )
    };
    match (pair.child.is_string(), pair.parent.is_integer(), pair.parent.is_uuid()) {
        (true, true, _) => {
            guarded("^(0|-?([1-9][0-9]{0,17}|[1-8][0-9]{18}|9[01][0-9]{17}|92[01][0-9]{16}|922[0-2][0-9]{15}))$")
        }
        (true, _, true) => guarded("^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"),
        _ => child.to_owned(),
    }
}

/// Whether the SQL values `parent` and `child` are equal as the pair's foreign key would compare them.
pub fn equal(pair: &ColumnPair, parent: &str, child: &str) -> String {
    let ColumnPair { child: from, parent: to, operator } = pair;
    // As in a foreign key, the parent's collation decides.
    let collate = to.collation.as_ref().filter(|_| from.collation.is_some() && from.collation != to.collation);
    let collate = collate.map(|collation| format!(" COLLATE {collation}")).unwrap_or_default();
    let cast = |value: &str, column: &Column, wanted: &Option<String>| match wanted {
        Some(wanted) if *wanted == column.base_type => value.to_owned(),
        wanted => format!("{value}::{}", wanted.as_ref().unwrap_or(&column.base_type)),
    };
    if let Some(operator) = operator {
        let name = operator.name.strip_prefix("OPERATOR(pg_catalog.=)").map_or(operator.name.as_str(), |_| "=");
        format!("{} {name} {}{collate}", cast(parent, to, &operator.left), cast(child, from, &operator.right))
    } else if from.base_type == to.base_type || (from.is_number() && to.is_number()) {
        format!("{parent} {} {child}{collate}", equality_operator(to))
    } else if to.is_string() {
        format!("{parent} {} {child}::text::{}{collate}", equality_operator(to), to.base_type)
    } else if from.is_string() && (to.is_integer() || to.is_uuid()) {
        // The comparison is written in both types, so that an index on either side can serve.
        let spellings =
            if to.is_uuid() { format!("{parent}::text, upper({parent}::text)") } else { format!("{parent}::text") };
        all([format!("{parent} = {}", as_parent_type(pair, child)), format!("{child}::text IN ({spellings})")])
    } else {
        format!("{parent}::text = {child}::text")
    }
}
