//! Statements that find the addresses of the tenant's rows.

use std::ops::Range;

use super::ownership::Parents;
use super::{Row, RowFilter, Scope, Selection};
use crate::database::Query;
use crate::participants::postgres::ownership::{Claim, Reference, TableId};
use crate::participants::postgres::plan::{DeletePlan, Leaf, Pass};

/// The rows that one pass deletes or strips: those of a leaf that a claim finds and that pass the filter.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub leaf: &'a Leaf,
    pub claim: &'a Claim,
    pub filter: RowFilter,
}

impl<'a> Target<'a> {
    /// None for a pass that neither deletes nor strips, or whose leaf or claim is no longer in the plan.
    pub fn of(plan: &'a DeletePlan, pass: Pass) -> Option<Self> {
        let (leaf, claim, filter) = match pass {
            Pass::Delete { leaf, claim } => (leaf, claim, RowFilter::ToDelete),
            Pass::Strip { leaf, claim } => (leaf, claim, RowFilter::ToStrip),
            _ => return None,
        };
        let leaf = plan.leaves.get(&leaf)?;
        Some(Self { leaf, claim: plan.model.tables[leaf.table].claims.get(claim)?, filter })
    }

    fn includes(self, row: &Row) -> String {
        row.is_target_of(self.claim, self.filter, Parents::Unlocked)
    }
}

/// The part of a leaf that one step covers.
pub enum Window {
    Pages(Range<i64>),
    /// Chunks of the worklist.
    Chunks(Range<i64>),
}

impl Window {
    /// The window's ends are `$3` and `$4`, so that one plan serves all of a leaf's windows.
    pub(super) fn contains(&self, row: &Row) -> String {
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

pub fn all_ctids(scope: Scope, target: Target) -> String {
    let row = scope.row(target.leaf.table);
    format!("SELECT {}.ctid {}", row.alias, row.select_leaf(target.leaf).and(target.includes(&row)))
}

/// Returns up to `$3` ctids.
pub fn first_ctids(scope: Scope, target: Target) -> String {
    format!("SELECT ARRAY({} LIMIT $3)::text", all_ctids(scope, target))
}

/// Returns the target's ctids in the window. It avoids the tenant column's index, which is full of dead entries.
pub fn ctids_in(scope: Scope, target: Target, window: &Window) -> String {
    let row = scope.row(target.leaf.table);
    let rows = row.select_leaf(target.leaf).and(window.contains(&row)).and_row_by_row(target.includes(&row));
    format!("SELECT ARRAY(SELECT {}.ctid {rows})::text", row.alias)
}

/// Returns how many rows of a sample of the leaf are the target's, and how many rows the sample has.
pub fn sample(scope: Scope, target: Target, percent: f64) -> String {
    let row = scope.row(target.leaf.table);
    let leaf = row.select_leaf(target.leaf);
    format!(
        "SELECT count(*) FILTER (WHERE {}), count(*) FROM {} TABLESAMPLE SYSTEM ({percent:.9}) WHERE {}",
        target.includes(&row),
        leaf.relation,
        leaf.condition()
    )
}

/// Stores up to `limit` ctids in the worklist, sorted, in chunks numbered from `first_chunk`. Returns how many.
pub fn fill_worklist(scope: Scope, target: Target, first_chunk: i64, chunk_rows: usize, limit: usize) -> String {
    format!(
        "WITH tenant_purge_listed AS (
             INSERT INTO tenant_purge.worklists (request_id, chunk, places)
             SELECT $2, {first_chunk} + n / {chunk_rows}, places[n + 1 : n + {chunk_rows}]
             FROM (SELECT ARRAY(SELECT place FROM ({} LIMIT {limit}) AS found(place) ORDER BY 1) OFFSET 0) AS sorted(places),
                  generate_series(0, cardinality(places) - 1, {chunk_rows}) AS n
             ON CONFLICT (request_id, chunk) DO UPDATE SET places = excluded.places
             RETURNING cardinality(places) AS size)
         SELECT coalesce(sum(size), 0)::int8 FROM tenant_purge_listed",
        all_ctids(scope, target)
    )
}

/// Returns each row's leaf, its ctid, and whether the purge deletes it.
fn locate(row: &Row, rows: Selection) -> String {
    let is_ours = row.is_target(RowFilter::ToDelete, Parents::Unlocked);
    format!("SELECT {alias}.tableoid::int8, {alias}.ctid::text, ({is_ours}) IS TRUE {rows}", alias = row.alias)
}

/// Locates the tenant's own row.
pub fn tenant_row(scope: Scope, tenant_table: TableId) -> String {
    let row = scope.row(tenant_table);
    locate(&row, row.select_all().and(row.is_owned(Parents::Unlocked)))
}

/// Locates up to `limit` rows that refer to the leaf's rows in `$3`.
pub fn children(scope: Scope, reference: &Reference, leaf: &Leaf, limit: usize) -> String {
    let child = scope.row(reference.child);
    let parent = child.nested(reference.parent);
    let parents = parent.select_given(leaf).and(child.is_child_of(&parent, reference));
    format!(
        "{} LIMIT {limit}",
        locate(&child, child.select_children(reference).and(format!("EXISTS (SELECT {parents})")))
    )
}

/// Locates the rows that the leaf's rows in `$3` refer to.
pub fn parents(scope: Scope, reference: &Reference, leaf: &Leaf) -> String {
    let parent = scope.row(reference.parent);
    let child = parent.nested(reference.child);
    let children = child.select_given(leaf).and(child.is_child_of(&parent, reference));
    locate(&parent, parent.select_parents(reference).and(format!("EXISTS (SELECT {children})")))
}

/// Locks the rows that `parents` locates. The ownership that it returns predates the lock, so run `parents` afterwards.
pub fn lock_parents(scope: Scope, reference: &Reference, leaf: &Leaf) -> String {
    format!("{} FOR UPDATE", parents(scope, reference, leaf))
}
