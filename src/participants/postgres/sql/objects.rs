//! Statements about the objects that rows name.

use super::ownership::{Parents, filtered};
use super::{Row, Sql, all};
use crate::config::Objects;
use crate::participants::postgres::model::{Leaf, TableId};

/// S3 takes no longer key, so a longer value names nothing.
const MAX_KEY_BYTES: usize = 1024;

impl<'a> Sql<'a> {
    /// The key's expression, and the condition under which a row names it.
    fn object(&self, row: &Row, objects: &Objects) -> (String, String) {
        let key = match self.model.relation(row.table).column(&objects.key) {
            Some(column) => row.column(&column.name),
            None => format!("({}\n)", objects.key),
        };
        let condition = objects.condition.iter().map(|sql| format!("({sql}\n)"));
        (format!("{key}::text"), all(condition.chain([filtered(row, &objects.filter)])))
    }

    /// The key that a row names, or NULL.
    pub(super) fn named_key(&self, row: &Row, objects: &Objects) -> String {
        let (key, condition) = self.object(row, objects);
        format!("CASE WHEN {condition} AND octet_length({key}) BETWEEN 1 AND {MAX_KEY_BYTES} THEN {key} END")
    }

    fn in_store(&self, store: &str) -> Vec<(TableId, &'a Objects)> {
        let each = self
            .model
            .tables
            .iter()
            .enumerate()
            .flat_map(|(id, table)| table.rule.objects.iter().map(move |objects| (id, objects)));
        each.filter(|(_, objects)| objects.store == store).collect()
    }

    /// For each table, which of the keys in `$3` its rows name. Rows that are yet to go count too,
    /// unless they can only go at the very end, or no purge has begun.
    pub fn naming(&self, store: &str) -> Vec<(&'a str, String)> {
        let query = |(id, objects): (TableId, &Objects)| {
            let (table, row) = (&self.model.tables[id], self.row(id, None));
            let (key, condition) = self.object(&row, objects);
            let stays = if table.pinnable || self.request.is_none() { self.stays(&row) } else { "true".to_owned() };
            (
                table.name.as_str(),
                format!(
                    "SELECT ARRAY(SELECT DISTINCT {key} {} AND {key} = ANY ($3) AND {condition} AND {stays})",
                    self.all_of(&row)
                ),
            )
        };
        self.in_store(store).into_iter().map(query).collect()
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
