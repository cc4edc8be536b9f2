//! Statements that delete first, and that then look for what still refers to the deleted keys.

use super::compare::matches;
use super::ownership::Parents;
use super::reading::Window;
use super::{Row, Sql, all};
use crate::participants::postgres::model::{Claim, Leaf, Reference};

/// Which rows of a leaf a statement deletes, if they are the tenant's.
#[derive(Clone, Copy)]
pub enum Pick<'a> {
    /// Those whose addresses are in `$3`.
    Given,
    Within(&'a Window, &'a Claim),
    /// Those that refer to deleted keys, with an array for each column from `$3` on. The next parameter
    /// is how many there may be. At one more, the statement stops with `TOO_MANY`.
    Referring(&'a Reference),
}

/// Division by zero. A DELETE has no LIMIT, and nothing but an error stops one that has begun.
pub const TOO_MANY: &str = "22012";

/// Each column that these keys refer to, once.
pub fn key_columns<'a>(keys: &[&'a Reference]) -> Vec<&'a str> {
    let mut columns: Vec<&str> = keys.iter().flat_map(|key| key.parent_columns()).collect();
    columns.sort_unstable();
    columns.dedup();
    columns
}

impl Sql<'_> {
    /// Returns how many rows it deleted, whether any is another tenant's too, and then each of the
    /// `key_columns` of the leaf's checked keys as an array in text.
    pub fn delete_returning(&self, leaf: &Leaf, pick: Pick) -> String {
        let (row, table) = (self.row(leaf.table, None), &self.model.tables[leaf.table]);
        let is_by_deleted_parent =
            |claim: &Claim| matches!(pick, Pick::Referring(key) if self.model.is_whole_link(claim, key));
        let owned = match pick {
            Pick::Within(_, claim) => self.picked(&row, claim, Parents::Locked),
            // The parent was the tenant's alone when we deleted it, and we hold its lock.
            _ if table.claims.iter().any(is_by_deleted_parent) => "true".to_owned(),
            _ => self.in_aim(&row, Parents::Locked),
        };
        let place = match pick {
            Pick::Given => Self::is_given(&row),
            Pick::Within(window, _) => window.holds(&row),
            Pick::Referring(key) => self.refers_to_keys(key, &row, &key.parent_columns()),
        };
        let contested = self.for_a_batch().rival_by(&row, |claim| table.contestable && !is_by_deleted_parent(claim));
        let columns = key_columns(&self.model.checked_keys(leaf));
        let returned: String =
            columns.iter().enumerate().map(|(at, name)| format!(", {} AS k{at}", row.column(name))).collect();
        let array = |(at, name): (usize, &&str)| {
            // Arrays do not nest, and printing each value twice is slow.
            let is_plain = self.model.relation(leaf.table).column(name).is_some_and(|column| column.has_one_spelling());
            format!(", array_agg(k{at}{})::text", if is_plain { "" } else { "::text" })
        };
        let arrays: String = columns.iter().enumerate().map(array).collect();
        let (relation, only) = self.leaf(leaf, &row);
        let bound = match pick {
            Pick::Referring(key) => format!(
                " WHERE 1 / (NOT EXISTS (SELECT FROM tenant_purge_gone OFFSET (SELECT ${})))::int = 1",
                key.pairs.len() + 3
            ),
            Pick::Given | Pick::Within(..) => String::new(),
        };
        format!(
            "WITH tenant_purge_gone AS (DELETE FROM {relation} WHERE {only} AND {place} AND ({owned}) IS TRUE
                                        RETURNING ({contested}) IS TRUE AS contested{returned})
             SELECT count(*), bool_or(contested) IS TRUE{arrays} FROM tenant_purge_gone{bound}"
        )
    }

    /// For each key, how many rows refer to the deleted ones. Takes an array for each of `columns`
    /// from `$3` on, and then the number at which counting may stop.
    pub fn count_referrers(&self, keys: &[&Reference], columns: &[&str]) -> String {
        let count = |key: &&Reference| {
            let child = self.row(key.child, None);
            let rows = format!("{} AND {}", self.children_of(key, &child), self.refers_to_keys(key, &child, columns));
            match self.model.is_looked_up(key) {
                true => {
                    format!("(SELECT count(*) FROM (SELECT {rows} LIMIT (SELECT ${})) AS found)", columns.len() + 3)
                }
                // A limit would have the planner bet on an early match.
                false => format!("(SELECT count(*) {rows})"),
            }
        };
        format!("SELECT {}", keys.iter().map(count).collect::<Vec<_>>().join(", "))
    }

    fn refers_to_keys(&self, key: &Reference, child: &Row, columns: &[&str]) -> String {
        let parameter = |name: &str| 3 + columns.iter().position(|column| *column == name).expect("each is given");
        // One pass over an index for a whole array is several times as fast as a join.
        if let ([pair], true) = (key.pairs.as_slice(), self.model.is_looked_up(key)) {
            let (array, at) = (format!("{}[]", pair.parent.base_type), parameter(&pair.parent.name));
            return format!("{} = ANY ((SELECT ${at}::{array})::{array})", child.column(&pair.child.name));
        }
        let arrays: Vec<String> =
            key.pairs.iter().map(|pair| format!("${}::text[]", parameter(&pair.parent.name))).collect();
        let names: Vec<String> = (0..key.pairs.len()).map(|at| format!("k{at}")).collect();
        let equal = key.pairs.iter().zip(&names).map(|(pair, name)| {
            matches(
                pair,
                &format!("tenant_purge_keys.{name}::{}", pair.parent.base_type),
                &child.column(&pair.child.name),
            )
        });
        format!(
            "EXISTS (SELECT FROM unnest({}) AS tenant_purge_keys({}) WHERE {})",
            arrays.join(", "),
            names.join(", "),
            all(equal)
        )
    }
}
