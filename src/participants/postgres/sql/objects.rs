//! Statements about the objects in other stores that rows name.

use super::ownership::Parents;
use super::{Row, RowFilter, Scope, Selection, all, any, commas, configured, saved_keys};
use crate::config::Objects;
use crate::database::{literal, quote};
use crate::participants::postgres::ownership::TableId;
use crate::participants::postgres::plan::Leaf;

/// S3's limit on the length of an object key. A longer value cannot name an object.
pub const MAX_KEY_BYTES: usize = 1024;
/// How much of a long value, such as a `data:` URL, is read. The truncated value is still too long to be mistaken for
/// a key, and the path of a signed URL stays whole.
const MAX_VALUE_CHARS: usize = 4 * MAX_KEY_BYTES;

/// Which rows of a table a statement about objects reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Whose {
    All,
    /// The tenant's rows, deleted or retained, whose value is not among the saved keys.
    Unsaved,
    /// The tenant's rows that this purge deletes.
    Removed,
    /// The tenant's rows that this purge retains.
    Retained,
    /// Other tenants' rows, and shared ones.
    Others,
    /// The rows that keep an object from being deleted now. During a purge, that includes the tenant's own remaining
    /// rows, except for pinned ones, which are deleted after the objects.
    Protecting,
}

fn is_among(row: &Row, objects: &Objects, whose: Whose) -> String {
    let has_begun = row.scope.subject().request.is_some();
    match whose {
        Whose::All => "true".to_owned(),
        Whose::Unsaved if has_begun => format!(
            "{} AND NOT EXISTS (SELECT FROM (SELECT key AS tenant_purge_key {}) AS tenant_purge_saved \
             WHERE tenant_purge_key = ARRAY[{} COLLATE \"C\"])",
            row.is_owned(Parents::Unlocked),
            saved_values(&objects.store).1,
            named_key(row, objects)
        ),
        Whose::Unsaved => row.is_owned(Parents::Unlocked),
        Whose::Removed => row.is_target(RowFilter::ToDelete, Parents::Unlocked),
        Whose::Retained => row.is_target(RowFilter::Retained, Parents::Unlocked),
        Whose::Others => row.is_not_owned(),
        Whose::Protecting if has_begun && !row.scope.plan.order.may_be_pinned(row.table) => "true".to_owned(),
        Whose::Protecting => format!("({}) IS NOT TRUE", is_among(row, objects, Whose::Removed)),
    }
}

/// The rule's `key`, which is a column or an expression, in its own type.
fn key_expression(row: &Row, objects: &Objects) -> String {
    match row.scope.model.relation(row.table).column(&objects.key) {
        Some(column) => row.column(&column.name),
        None => configured(&objects.key),
    }
}

/// The rule's `where`.
fn applies(row: &Row, objects: &Objects) -> String {
    all(objects.condition.iter().map(configured).chain([row.has_values(&objects.filter)]))
}

/// The object key that a row names, or NULL.
pub(super) fn named_key(row: &Row, objects: &Objects) -> String {
    let key = format!("{}::text", key_expression(row, objects));
    format!("CASE WHEN {} AND octet_length({key}) BETWEEN 1 AND {MAX_KEY_BYTES} THEN {key} END", applies(row, objects))
}

/// Returns those of the object keys in `$3` that these rows name.
pub fn named_among(scope: Scope, table: TableId, objects: &Objects, whose: Whose) -> String {
    let row = scope.row(table);
    let key = format!("{}::text", key_expression(&row, objects));
    let rows = row.select_all().and(format!("{key} = ANY ($3)")).and(applies(&row, objects));
    format!("SELECT ARRAY(SELECT DISTINCT {key} {})", rows.and(is_among(&row, objects, whose)))
}

/// A rule's value, and the rows that have one. Unlike `named_key`, this includes values that are too long for a key.
pub fn values(scope: Scope, table: TableId, objects: &Objects, whose: Whose) -> (String, Selection) {
    let row = scope.row(table);
    // The CASE keeps the expression away from the rows that `where` leaves out, on which it may fail.
    let value = format!("CASE WHEN {} THEN {}::text END", applies(&row, objects), key_expression(&row, objects));
    let value = format!("left({value}, {MAX_VALUE_CHARS}) COLLATE \"C\"");
    let has_value = format!("{value} NOT IN ('', {})", literal(constant_start(&objects.key)));
    (value, row.select_all().and(is_among(&row, objects, whose)).and(has_value))
}

/// Like `values`, for the object keys that rows named before they were deleted.
pub fn saved_values(store: &str) -> (String, Selection) {
    let is_in_list = format!("request_id = $2 AND list = {}", literal(&saved_keys::list_for_store(store)));
    ("key[1]".to_owned(), Selection::of("tenant_purge.saved_keys").and(is_in_list))
}

/// Returns the name of the key's type if that is an array or JSON, whose text is never an object's key, and else NULL.
pub fn container_type(scope: Scope, table: TableId, objects: &Objects) -> String {
    let row = scope.row(table);
    // COALESCE turns a domain into its base type.
    format!(
        "SELECT (SELECT format_type(oid, NULL) FROM pg_type WHERE oid = key_type AND (typcategory = 'A' OR typname IN ('json', 'jsonb')))
         FROM pg_typeof(COALESCE((SELECT {} {} LIMIT 0), NULL)) AS key_type",
        key_expression(&row, objects),
        row.select_all()
    )
}

pub fn count_keys(scope: Scope, table: TableId, objects: &Objects, whose: Whose) -> String {
    let row = scope.row(table);
    format!(
        "SELECT count(DISTINCT {}) {}",
        named_key(&row, objects),
        row.select_all().and(is_among(&row, objects, whose))
    )
}

/// Sets the `clearable_object_keys` of the rows in `$3` to NULL. None if the table has no such column.
pub fn clear_keys(scope: Scope, leaf: &Leaf) -> Option<String> {
    let row = scope.row(leaf.table);
    let columns = &row.table().clearable_object_keys;
    let rows = row.select_given(leaf).and(any(columns.iter().map(|name| format!("{} IS NOT NULL", row.column(name)))));
    let nulls = commas(columns.iter().map(|name| format!("{} = NULL", quote(name))));
    (!columns.is_empty()).then(|| format!("UPDATE {} SET {nulls} WHERE {}", rows.relation, rows.condition()))
}

/// The literal with which an expression starts, such as `media/` in `'media/' || file`. The expression has just that
/// value where the column is an empty string, which is how Django, for example, stores "no file".
fn constant_start(expression: &str) -> &str {
    let split = expression.trim_start().strip_prefix('\'').and_then(|rest| rest.split_once('\''));
    split.filter(|(_, rest)| rest.trim_start().starts_with("||")).map_or("", |(constant, _)| constant)
}
