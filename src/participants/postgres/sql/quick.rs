//! Statements that delete first, and that then look for what still refers to the deleted keys.

use super::compare::matches;
use super::ownership::Parents;
use super::reading::Window;
use super::{Row, Sql, all, any};
use crate::participants::postgres::model::{Claim, Leaf, Pair, Reference};

/// Which rows of a leaf a statement deletes, if they are the tenant's.
#[derive(Clone, Copy)]
pub enum Pick<'a> {
    /// Those whose addresses are in `$3`.
    Given,
    Within(&'a Window, &'a Claim),
    /// Those that refer to deleted keys, with an array for each column from `$3` on.
    Referring(&'a Reference),
    /// Those that refer to what the same statement deletes from this other leaf.
    Escorting(&'a Reference, &'a Leaf),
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

/// What a statement calls the rows that it deletes from a leaf.
fn gone(leaf: &Leaf) -> String {
    format!("tenant_purge_gone_{}", leaf.oid)
}

impl Sql<'_> {
    /// Returns whether any deleted row is another tenant's too, how many went from each leaf of the `party`, and
    /// an array for each of the `key_columns` of the leaf's checked keys. The last parameter is how many rows of
    /// a leaf may go for their parents' sake. At one more, the statement stops with `TOO_MANY`.
    pub fn delete_returning(&self, leaf: &Leaf, pick: Pick) -> String {
        let party = self.model.party(leaf);
        let (riders, most) = match pick {
            Pick::Referring(key) => (&party[..], key.pairs.len() + 3),
            Pick::Given => (&party[1..], 4),
            Pick::Within(..) | Pick::Escorting(..) => (&party[1..], 3),
        };
        let fit =
            all(riders.iter().map(|leaf| format!("NOT EXISTS (SELECT FROM {} OFFSET (SELECT ${most}))", gone(leaf))));
        let contested = any(party.iter().map(|leaf| format!("EXISTS (SELECT FROM {} WHERE contested)", gone(leaf))));
        let counts = party.iter().map(|leaf| format!("(SELECT count(*) FROM {})", gone(leaf)));
        let array = |(at, name): (usize, &str)| {
            // Integers and uuids travel as they are, since printing and reading them is slow. Arrays do not nest.
            let column = self.model.relation(leaf.table).column(name).filter(|column| column.has_one_spelling());
            format!("ARRAY(SELECT k{at}::{} FROM {})", column.map_or("text", |column| &column.base_type), gone(leaf))
        };
        let arrays = key_columns(&self.model.checked_keys(leaf)).into_iter().enumerate().map(array);
        let answers: Vec<String> = [contested].into_iter().chain(counts).chain(arrays).collect();
        format!("WITH {} SELECT {} WHERE 1 / ({fit})::int = 1", self.deletions(leaf, pick), answers.join(", "))
    }

    /// The leaf's DELETE and those of its escorts, for a WITH.
    fn deletions(&self, leaf: &Leaf, pick: Pick) -> String {
        let (row, table) = (self.row(leaf.table, None), &self.model.tables[leaf.table]);
        let by = if let Pick::Referring(key) | Pick::Escorting(key, _) = pick { Some(key) } else { None };
        let is_by_deleted_parent = |claim: &Claim| by.is_some_and(|key| self.model.is_whole_link(claim, key));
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
            Pick::Escorting(key, parent) => {
                let Pair { child, parent: to, .. } = &key.pairs[0];
                let at =
                    self.returned_columns(parent).iter().position(|name| *name == to.name).expect("it is returned");
                format!(
                    "{} = ANY (ARRAY(SELECT k{at}::{} FROM {}))",
                    row.column(&child.name),
                    to.base_type,
                    gone(parent)
                )
            }
        };
        let contested = self.for_a_batch().rival_by(&row, |claim| table.contestable && !is_by_deleted_parent(claim));
        let columns = self.returned_columns(leaf).into_iter().enumerate();
        let returned: String = columns.map(|(at, name)| format!(", {} AS k{at}", row.column(name))).collect();
        let (relation, only) = self.leaf(leaf, &row);
        let own = format!(
            "{} AS (DELETE FROM {relation} WHERE {only} AND {place} AND ({owned}) IS TRUE
                    RETURNING ({contested}) IS TRUE AS contested{returned})",
            gone(leaf)
        );
        let escorts = self.model.escorts(leaf).into_iter();
        escorts.fold(own, |all, (key, escort)| format!("{all}, {}", self.deletions(escort, Pick::Escorting(key, leaf))))
    }

    fn returned_columns(&self, leaf: &Leaf) -> Vec<&str> {
        let mut keys = self.model.checked_keys(leaf);
        keys.extend(self.model.escorts(leaf).into_iter().map(|(key, _)| key));
        key_columns(&keys)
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
