//! Statements that find and count rows.

use std::ops::Range;

use super::compare::wide_type;
use super::ownership::{Parents, filtered, refers};
use super::{GIVEN, Row, Sql, all, any};
use crate::database::{Query, literal, quote};
use crate::participants::postgres::catalog::KeyEquality;
use crate::participants::postgres::model::{Claim, LARGE_OBJECTS, Leaf, Reference, TableId};

/// A part of a leaf that one step of a walk covers.
pub enum Window {
    Pages(Range<i64>),
    /// Of the worklist.
    Chunks(Range<i64>),
}

impl Window {
    /// Its ends are `$3` and `$4`, so that one plan can serve a whole walk.
    pub(super) fn holds(&self, row: &Row) -> String {
        let ctid = format!("{}.ctid", row.alias);
        match self {
            Self::Pages(_) => format!("{ctid} >= $3::tid AND {ctid} < $4::tid"),
            Self::Chunks(_) => format!(
                "{ctid} = ANY (ARRAY(SELECT unnest(places) FROM tenant_purge.worklists
                                     WHERE request_id = $2 AND chunk >= $3 AND chunk < $4))"
            ),
        }
    }

    pub fn bind(&self, query: Query) -> Query {
        match self {
            Self::Pages(Range { start, end }) => query.bind(format!("({start},0)")).bind(format!("({end},0)")),
            Self::Chunks(Range { start, end }) => query.bind(start).bind(end),
        }
    }
}

impl Sql<'_> {
    /// The addresses of up to `$3` of a claim's rows, found however the planner likes.
    pub fn first_rows(&self, leaf: &Leaf, claim: &Claim) -> String {
        format!("SELECT ARRAY({} LIMIT $3)::text", self.addresses(leaf, claim))
    }

    pub fn addresses(&self, leaf: &Leaf, claim: &Claim) -> String {
        let row = self.row(leaf.table, None);
        let (relation, only) = self.leaf(leaf, &row);
        format!(
            "SELECT {}.ctid FROM {relation} WHERE {only} AND {}",
            row.alias,
            self.picked(&row, claim, Parents::Free)
        )
    }

    pub fn rows_in(&self, leaf: &Leaf, claim: &Claim, window: &Window) -> String {
        let row = self.row(leaf.table, None);
        let ((relation, only), claimed) = (self.leaf(leaf, &row), self.picked(&row, claim, Parents::Free));
        // IS TRUE keeps the planner off the tenant's index, which is full of what we have removed.
        format!(
            "SELECT ARRAY(SELECT {}.ctid FROM {relation} WHERE {only} AND {} AND ({claimed}) IS TRUE)::text",
            row.alias,
            window.holds(&row)
        )
    }

    /// How many rows of a sample are the claim's, and how many there are.
    pub fn sample(&self, leaf: &Leaf, claim: &Claim, percent: f64) -> String {
        let row = self.row(leaf.table, None);
        let ((relation, only), claimed) = (self.leaf(leaf, &row), self.picked(&row, claim, Parents::Free));
        format!(
            "SELECT count(*) FILTER (WHERE {claimed}), count(*) FROM {relation} TABLESAMPLE SYSTEM ({percent:.9}) WHERE {only}"
        )
    }

    /// Of the given rows, those that are the tenant's, and whether any is another's too.
    pub fn still_owned(&self, leaf: &Leaf) -> String {
        let row = self.row(leaf.table, None);
        format!(
            "SELECT coalesce(array_agg({}.ctid), '{{}}')::text, coalesce(bool_or({}), false) {} AND ({}) IS TRUE",
            row.alias,
            self.for_a_batch().contested(&row),
            self.given(leaf, &row),
            self.in_aim(&row, Parents::Free)
        )
    }

    /// The leaf and address of rows that refer to the given ones, and whether each is the tenant's.
    pub fn referrers(&self, reference: &Reference, leaf: &Leaf, limit: usize) -> String {
        let child = self.row(reference.child, None);
        let parent = self.row(reference.parent, Some(&child));
        format!(
            "SELECT {alias}.tableoid::int8, {alias}.ctid::text, ({}) IS TRUE {} AND EXISTS (SELECT {} AND {}) LIMIT {limit}",
            self.in_aim(&child, Parents::Free),
            self.children_of(reference, &child),
            self.given(leaf, &parent),
            refers(reference, &child, &parent),
            alias = child.alias
        )
    }

    /// The leaf and address of the rows that the given ones refer to, and whether each is the
    /// tenant's. With `lock`, that answer is from before the lock: ask again.
    pub fn targets(&self, reference: &Reference, leaf: &Leaf, lock: bool) -> String {
        let parent = self.row(reference.parent, None);
        let child = self.row(reference.child, Some(&parent));
        format!(
            "SELECT {alias}.tableoid::int8, {alias}.ctid::text, ({}) IS TRUE {} AND EXISTS (SELECT {} AND {}){}",
            self.in_aim(&parent, Parents::Free),
            self.parents_of(reference, &parent),
            self.given(leaf, &child),
            refers(reference, &child, &parent),
            if lock { " FOR UPDATE" } else { "" },
            alias = parent.alias
        )
    }

    /// The tenant's own row.
    pub fn root_row(&self, root: TableId) -> String {
        let row = self.row(root, None);
        format!(
            "SELECT {alias}.tableoid::int8, {alias}.ctid::text, true {} AND {}",
            self.all_of(&row),
            self.owned(&row, Parents::Free),
            alias = row.alias
        )
    }

    /// The tenant's rows in a table, by these of its claims.
    pub fn count<'c>(&self, table: TableId, claims: impl IntoIterator<Item = &'c Claim>) -> String {
        let row = self.row(table, None);
        self.count_any(&row, claims.into_iter().map(|claim| self.picked(&row, claim, Parents::Free)).collect())
    }

    /// The rows that the tenant refers to, or did, and that stay.
    pub fn count_spared(&self, table: TableId) -> String {
        let row = self.row(table, None);
        let claims = self.model.tables[table].claims.iter();
        self.count_any(&row, claims.map(|claim| all([self.referred(&row, claim), self.unowned(&row)])).collect())
    }

    /// The rows for which any of these holds. One count for each, so that each can use its own index.
    fn count_any(&self, row: &Row, conditions: Vec<String>) -> String {
        let counts = conditions.iter().enumerate().map(|(at, condition)| {
            let earlier = any(conditions[..at].to_vec());
            format!("(SELECT count(*) {} AND {condition} AND ({earlier}) IS NOT TRUE)", self.all_of(row))
        });
        format!("SELECT {}", counts.collect::<Vec<_>>().join(" + "))
    }

    /// `FROM … WHERE …` for rows that a claim on saved keys can give to nobody.
    pub fn ownerless(&self, table: TableId, claim: &Claim) -> String {
        let row = self.row(table, None);
        let reference = &self.model.references[claim.reference().expect("saved keys belong to a reference")];
        let anything = |_: &Row| "true".to_owned();
        let conditions = match claim {
            Claim::Released(_) => {
                let inbound = self.model.tables[table].inbound.iter().map(|id| &self.model.references[*id]);
                let others = inbound.filter(|other| !self.model.tables[other.child].depends_on.contains(&table));
                others.map(|other| format!("NOT {}", self.has_child(&row, other, anything))).collect()
            }
            _ => {
                let filled = reference.pairs.iter().map(|pair| format!("{} IS NOT NULL", row.column(&pair.child.name)));
                let lacks_parent = format!("NOT {}", self.has_parent(&row, reference, anything));
                filled.chain([filtered(&row, &reference.filter), lacks_parent]).collect::<Vec<_>>()
            }
        };
        format!(
            "{} AND {} AND {} AND ({}) IS NOT TRUE",
            self.all_of(&row),
            all(conditions),
            self.unowned(&row),
            self.rival(&row)
        )
    }

    /// The keys that a tenant column holds, each with its number of rows, other than those in `$3`.
    pub fn unknown_tenants(&self, table: TableId, claim: &Claim) -> Option<String> {
        let Claim::Column { column, filter, enforced: false } = claim else { return None };
        let row = self.row(table, None);
        let (value, equality) = (row.column(&column.name), self.model.key_equality.for_column(column));
        let is_same = match equality {
            KeyEquality::Exact if !column.has_one_spelling() => {
                format!("known.k = found.k OR known.k::{0} = found.k::{0}", wide_type(column))
            }
            _ => format!("{} = {}", equality.normalize_printed("known.k"), equality.normalize("found.k")),
        };
        Some(format!(
            "SELECT count(*), coalesce(sum(n), 0)::int8 FROM (SELECT {value}::text AS k, count(*) AS n {} AND {value} IS NOT NULL AND {} GROUP BY {value}) AS found
             WHERE NOT EXISTS (SELECT FROM unnest($3::text[]) AS known(k) WHERE {is_same})",
            self.all_of(&row),
            filtered(&row, filter),
        ))
    }

    /// `FROM … WHERE …` for the large objects of removed rows that no row names any more.
    pub fn loose_large_objects(&self) -> String {
        let list = literal(LARGE_OBJECTS);
        let holders =
            self.model.table_of.keys().map(|oid| &self.model.catalog[*oid]).filter(|relation| !relation.is_partition);
        let columns = holders.flat_map(|holder| {
            holder.columns.iter().filter(|column| column.holds_large_objects()).map(move |column| (holder, column))
        });
        let unnamed = columns.map(|(holder, column)| {
            format!("NOT EXISTS (SELECT FROM {} AS h WHERE h.{} = o.oid)", holder.own_rows(), quote(&column.name))
        });
        format!(
            "FROM tenant_purge.saved_keys AS s JOIN pg_largeobject_metadata AS o ON o.oid = CASE WHEN s.list = {list} THEN s.key[1]::oid END
             WHERE s.request_id = $2 AND s.list = {list} AND {}",
            all(unnamed)
        )
    }

    pub(super) fn is_given(row: &Row) -> String {
        format!("{}.ctid = {GIVEN}", row.alias)
    }
}
