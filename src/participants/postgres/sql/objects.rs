//! Statements about the objects that rows name.

use super::ownership::{Parents, filtered};
use super::{Aim, Row, Sql, all};
use crate::config::Objects;
use crate::database::literal;
use crate::participants::postgres::model::{Leaf, TableId, objects_list};

/// S3 takes no longer key, so a longer value names nothing.
pub const MAX_KEY_BYTES: usize = 1024;
/// A longer value, such as a `data:` URL, is read only this far. That leaves it too long for a key, and leaves the
/// path of a signed URL whole.
const MAX_VALUE_CHARS: usize = 4 * MAX_KEY_BYTES;

/// Which rows of a table a statement about objects reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Whose {
    All,
    /// The tenant's, whether they are removed or retained, unless the value is among the saved keys.
    Unsaved,
    /// The tenant's that this purge removes.
    Removed,
    /// The tenant's that this purge retains.
    Retained,
    /// Other tenants', and shared ones.
    Others,
    /// Those that keep an object from being deleted now. Rows that are yet to be removed do so too, unless they can
    /// only go at the very end, or no purge has begun.
    Protecting,
}

impl<'a> Sql<'a> {
    /// The key's expression, in its own type.
    fn key_expression(&self, row: &Row, objects: &Objects) -> String {
        match self.model.relation(row.table).column(&objects.key) {
            Some(column) => row.column(&column.name),
            None => format!("({}\n)", objects.key),
        }
    }

    /// The key as text, and the condition under which a row names it.
    fn object(&self, row: &Row, objects: &Objects) -> (String, String) {
        let condition = objects.condition.iter().map(|sql| format!("({sql}\n)"));
        (format!("{}::text", self.key_expression(row, objects)), all(condition.chain([filtered(row, &objects.filter)])))
    }

    fn is_among(&self, row: &Row, objects: &Objects, whose: Whose) -> String {
        match whose {
            Whose::All => "true".to_owned(),
            Whose::Unsaved => {
                let unsaved = self.request.map(|_| {
                    format!(
                        "NOT EXISTS (SELECT FROM (SELECT key AS tenant_purge_key {}) AS tenant_purge_saved \
                         WHERE tenant_purge_key = ARRAY[{} COLLATE \"C\"])",
                        saved_rows(&objects.store),
                        self.named_key(row, objects)
                    )
                });
                all([self.owned(row, Parents::Free)].into_iter().chain(unsaved))
            }
            Whose::Removed => self.in_aim(row, Parents::Free),
            Whose::Retained => self.aiming_at(Aim::Retained).in_aim(row, Parents::Free),
            Whose::Others => self.unowned(row),
            Whose::Protecting if self.model.tables[row.table].pinnable || self.request.is_none() => self.stays(row),
            Whose::Protecting => "true".to_owned(),
        }
    }

    /// The key that a row names, or NULL.
    pub(super) fn named_key(&self, row: &Row, objects: &Objects) -> String {
        let (key, condition) = self.object(row, objects);
        format!("CASE WHEN {condition} AND octet_length({key}) BETWEEN 1 AND {MAX_KEY_BYTES} THEN {key} END")
    }

    pub fn in_store(&self, store: &str) -> Vec<(TableId, &'a Objects)> {
        let each = self
            .model
            .tables
            .iter()
            .enumerate()
            .flat_map(|(id, table)| table.rule.objects.iter().map(move |objects| (id, objects)));
        each.filter(|(_, objects)| objects.store == store).collect()
    }

    /// For each table, which of the keys in `$3` these rows name.
    pub fn naming(&self, store: &str, whose: Whose) -> Vec<(&'a str, String)> {
        let query = |(id, objects): (TableId, &Objects)| {
            let row = self.row(id, None);
            let ((key, condition), among) = (self.object(&row, objects), self.is_among(&row, objects, whose));
            (
                self.model.tables[id].name.as_str(),
                format!(
                    "SELECT ARRAY(SELECT DISTINCT {key} {} AND {key} = ANY ($3) AND {condition} AND {among})",
                    self.all_of(&row)
                ),
            )
        };
        self.in_store(store).into_iter().map(query).collect()
    }

    /// A rule's value, and `FROM … WHERE …` for the rows that have one. Unlike `named_key`, this includes values that
    /// are too long for a key.
    pub fn values(&self, id: TableId, objects: &Objects, whose: Whose) -> (String, String) {
        let row = self.row(id, None);
        let (key, condition) = self.object(&row, objects);
        // The CASE keeps the expression away from rows that `where` leaves out, on which it may fail.
        let value = format!("left(CASE WHEN {condition} THEN {key} END, {MAX_VALUE_CHARS}) COLLATE \"C\"");
        let has_value = format!("{value} NOT IN ('', {})", literal(constant_start(&objects.key)));
        (value, format!("{} AND {}", self.all_of(&row), all([self.is_among(&row, objects, whose), has_value])))
    }

    /// Like `values`, for the keys that rows named before they were removed.
    pub fn saved_values(store: &str) -> (String, String) {
        ("key[1]".to_owned(), saved_rows(store))
    }

    /// The name of the key's type if that is an array or JSON, whose text is never an object's key. Otherwise NULL.
    pub fn container_type(&self, id: TableId, objects: &Objects) -> String {
        let row = self.row(id, None);
        // COALESCE turns a domain into its base type.
        format!(
            "SELECT (SELECT format_type(oid, NULL) FROM pg_type WHERE oid = key_type AND (typcategory = 'A' OR typname IN ('json', 'jsonb')))
             FROM pg_typeof(COALESCE((SELECT {} {} LIMIT 0), NULL)) AS key_type",
            self.key_expression(&row, objects),
            self.all_of(&row)
        )
    }

    pub fn count_named(&self, store: &str) -> Vec<(&'a str, String)> {
        let query =
            |(id, objects): (TableId, &Objects)| (self.model.tables[id].name.as_str(), self.count_keys(id, objects));
        self.in_store(store).into_iter().map(query).collect()
    }

    pub fn count_keys(&self, id: TableId, objects: &Objects) -> String {
        let row = self.row(id, None);
        format!(
            "SELECT count(DISTINCT {}) {} AND {}",
            self.named_key(&row, objects),
            self.all_of(&row),
            self.in_aim(&row, Parents::Free)
        )
    }

    /// Has the given rows name no object, where the key is a column that may be NULL.
    pub fn let_go_of_objects(&self, leaf: &Leaf) -> Option<String> {
        let (row, relation) = (self.row(leaf.table, None), &self.model.catalog[leaf.oid]);
        let table = &self.model.tables[leaf.table];
        let columns = table.rule.objects.iter().filter_map(|objects| relation.column(&objects.key));
        let mut names: Vec<&str> = columns
            .filter(|column| table.clearable_keys.contains(&column.name))
            .map(|column| column.name.as_str())
            .collect();
        names.dedup();
        let (target, only) = self.leaf(leaf, &row);
        let nulls: Vec<String> = names.iter().map(|name| format!("{} = NULL", crate::database::quote(name))).collect();
        let named = super::any(names.iter().map(|name| format!("{} IS NOT NULL", row.column(name))));
        (!names.is_empty()).then(|| {
            format!("UPDATE {target} SET {} WHERE {only} AND {} AND {named}", nulls.join(", "), Self::is_given(&row))
        })
    }
}

fn saved_rows(store: &str) -> String {
    format!("FROM tenant_purge.saved_keys WHERE request_id = $2 AND list = {}", literal(&objects_list(store)))
}

/// `media/` for `'media/' || file`. That is the expression's value where the column is empty, which is how Django,
/// for one, says that there is no file.
fn constant_start(expression: &str) -> &str {
    let split = expression.trim_start().strip_prefix('\'').and_then(|rest| rest.split_once('\''));
    split.filter(|(_, rest)| rest.trim_start().starts_with("||")).map_or("", |(constant, _)| constant)
}
