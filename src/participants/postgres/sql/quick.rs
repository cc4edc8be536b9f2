//! Statements that delete first, and that then look for what still refers to the deleted keys.

use std::collections::BTreeSet;

use super::compare::matches;
use super::ownership::Parents;
use super::reading::Window;
use super::{Row, Sql, all, any};
use crate::database::quote;
use crate::participants::postgres::catalog::Column;
use crate::participants::postgres::model::{Claim, Leaf, Pair, Reference};

/// Which rows of a leaf a statement deletes, if they are the tenant's.
#[derive(Clone, Copy)]
pub enum Pick<'a> {
    /// Those whose addresses are in `$3`.
    Given,
    Within(&'a Window, &'a Claim),
    /// Those that refer to deleted keys, with an array for each column from `$3` on.
    Referring(&'a Reference),
    /// The same, but at one that is not the tenant's the statement stops with `STRANGER`.
    AllReferring(&'a Reference),
}

/// One DELETE of a statement.
struct Deletion {
    /// For a WITH.
    named: String,
    /// Whether any of its rows is another tenant's too.
    contested: String,
}

/// Division by zero. A DELETE has no LIMIT, and nothing but an error stops one that has begun.
pub const TOO_MANY: &str = "22012";
/// The square root of a negative number.
pub const STRANGER: &str = "2201F";

/// Each column that these keys refer to, once.
pub fn key_columns<'a>(keys: &[&'a Reference]) -> Vec<&'a str> {
    let mut columns: Vec<&str> = keys.iter().flat_map(|key| key.parent_columns()).collect();
    columns.sort_unstable();
    columns.dedup();
    columns
}

/// What a statement calls the rows that it deletes from a leaf.
fn gone(leaf: &Leaf) -> String {
    format!("tenant_purge_gone_{}", leaf.oid)
}

impl Sql<'_> {
    /// Returns whether any deleted row is another tenant's too, how many went from each leaf of the `party`, and
    /// an array for each of the `key_columns` of the leaf's checked keys. The last parameter is how many rows of
    /// a leaf may go for their parents' sake. At one more, the statement stops with `TOO_MANY`.
    pub fn delete_returning(&self, leaf: &Leaf, pick: Pick) -> String {
        let (party, row) = (self.model.party(leaf), self.row(leaf.table, None));
        let in_aim = || self.for_a_batch().in_aim(&row, Parents::Locked);
        let (deletions, riders, most) = match pick {
            Pick::Given => (self.deletions(leaf, Self::is_given(&row), in_aim(), None), &party[1..], 4),
            Pick::Within(window, claim) => {
                let owned = self.for_a_batch().picked(&row, claim, Parents::Locked);
                (self.deletions(leaf, window.holds(&row), owned, None), &party[1..], 5)
            }
            Pick::Referring(key) | Pick::AllReferring(key) => {
                let owned = match pick {
                    Pick::AllReferring(_) => format!("sqrt((({}) IS TRUE)::int - 1) = 0", in_aim()),
                    _ => in_aim(),
                };
                let place = self.refers_to_keys(key, &row, &key.parent_columns());
                (self.deletions(leaf, place, owned, Some(key)), &party[..], key.pairs.len() + 3)
            }
        };
        let fit =
            all(riders.iter().map(|leaf| format!("NOT EXISTS (SELECT FROM {} OFFSET (SELECT ${most}))", gone(leaf))));
        let (named, contested): (Vec<_>, Vec<_>) = deletions.into_iter().map(|one| (one.named, one.contested)).unzip();
        let counts = party.iter().map(|leaf| format!("(SELECT count(*) FROM {})", gone(leaf)));
        let array = |name: &str| {
            // Integers and uuids travel as they are, since printing and reading them is slow. Arrays do not nest.
            let column = self.model.relation(leaf.table).column(name).filter(|column| column.has_one_spelling());
            format!(
                "ARRAY(SELECT {}::{} FROM {})",
                quote(name),
                column.map_or("text", |column| &column.base_type),
                gone(leaf)
            )
        };
        let arrays = key_columns(&self.model.checked_keys(leaf)).into_iter().map(array);
        let answers: Vec<String> = [any(contested)].into_iter().chain(counts).chain(arrays).collect();
        format!("WITH {} SELECT {} WHERE 1 / ({fit})::int = 1", named.join(", "), answers.join(", "))
    }

    /// The leaf's DELETE and those of its escorts. `by` is the key by which its rows refer to deleted ones.
    fn deletions(&self, leaf: &Leaf, place: String, owned: String, by: Option<&Reference>) -> Vec<Deletion> {
        let (row, table) = (self.row(leaf.table, None), &self.model.tables[leaf.table]);
        let is_by_deleted_parent = |claim: &Claim| by.is_some_and(|key| self.model.is_whole_link(claim, key));
        // The parent was the tenant's alone when we deleted it, and we hold its lock.
        let owned = if table.claims.iter().any(is_by_deleted_parent) { "true" } else { &owned };
        let links: Vec<&Claim> =
            table.links().filter(|claim| table.contestable && !is_by_deleted_parent(claim)).collect();
        let telling = self.rival_columns(&links);

        let (escorts, mut keys) = (self.model.escorts(leaf), self.model.checked_keys(leaf));
        keys.extend(escorts.iter().map(|(key, _)| key));
        let returned: BTreeSet<&str> = key_columns(&keys).into_iter().chain(telling.clone()).collect();
        let returned: Vec<String> = returned.into_iter().map(|name| row.column(name)).collect();
        let returned = if returned.is_empty() { "1".to_owned() } else { returned.join(", ") };
        let (relation, only) = self.leaf(leaf, &row);
        let named = format!(
            "{} AS (DELETE FROM {relation} WHERE {only} AND {place} AND ({owned}) IS TRUE RETURNING {returned})",
            gone(leaf)
        );

        let escorted = escorts.into_iter().flat_map(|(key, escort)| {
            let (Pair { child, parent, .. }, row) = (&key.pairs[0], self.row(escort.table, None));
            let keys = format!("ARRAY(SELECT {}::{} FROM {})", quote(&parent.name), parent.base_type, gone(leaf));
            let place = format!("{} = ANY ({keys})", row.column(&child.name));
            self.deletions(escort, place, self.in_aim(&row, Parents::Locked), Some(key))
        });
        [Deletion { named, contested: self.any_contested(leaf, &links, telling) }].into_iter().chain(escorted).collect()
    }

    /// Whether one of these links gives any of the leaf's deleted rows to another tenant.
    fn any_contested(&self, leaf: &Leaf, links: &[&Claim], columns: BTreeSet<&str>) -> String {
        let row = self.row(leaf.table, None);
        if columns.is_empty() {
            return "false".to_owned();
        }
        // Many rows of a join table share a parent. Values that are equal and print differently may not.
        let is_exact = |name: &&str| self.model.relation(leaf.table).column(name).is_some_and(Column::has_one_spelling);
        let distinct = if columns.iter().all(is_exact) { "DISTINCT " } else { "" };
        let columns: Vec<String> = columns.into_iter().map(quote).collect();
        format!(
            "EXISTS (SELECT FROM (SELECT {distinct}{} FROM {} OFFSET 0) AS {} WHERE ({}) IS TRUE)",
            columns.join(", "),
            gone(leaf),
            row.alias,
            self.for_a_batch().rival_by(&row, links.iter().copied())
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
        let arrays: Vec<String> = key.pairs.iter().map(|pair| format!("${}", parameter(&pair.parent.name))).collect();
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
