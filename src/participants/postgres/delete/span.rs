//! Finds the next rows of a pass, without ever walking over those that earlier batches deleted.
//!
//! Asking an index for "the next N rows" again and again does just that, and takes quadratic time. So a pass with more
//! rows than one step takes gets a span. That is the table's pages where the tenant is dense or there is no index, and
//! otherwise a worklist of ctids, for which the index is asked once. Both are walked from the end, because rows mostly
//! refer to older ones.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sqlx::Row;

use super::BatchResult;
use crate::participants::postgres::ownership::Claim;
use crate::participants::postgres::plan::indexes;
use crate::participants::postgres::session::{Planner, Session};
use crate::participants::postgres::sql::ctid::{Ctid, RowSet};
use crate::participants::postgres::sql::find::{self, Target, Window};

/// Up to this size, scanning a whole table is as good as an index.
const SMALL_TABLE_PAGES: i64 = 1024;
const SAMPLE_PAGES: f64 = 64.0;
/// A tenant is dense in a table if it has more than this share of the rows.
const DENSE_SHARE: f64 = 0.1;
const MAX_WINDOW: i64 = 4096;
const CHUNK_ROWS: usize = 250;
const MAX_WORKLIST_ROWS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    PageWalk,
    /// `is_partial` is true if the worklist could not hold all rows, so that another must follow.
    Worklist {
        is_partial: bool,
    },
}

/// The part of a pass that is left to do.
#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    pub source: Source,
    /// Pages of the table, or chunks of the worklist.
    range: Range<i64>,
    /// How many of the tenant's rows to expect in each page or chunk.
    density: f64,
    /// How many rows of other tables are expected to be deleted with each of the span's rows.
    pub fan_out: f64,
}

/// All of the target's rows, if there are no more than `limit` and they can be found without a long scan.
pub async fn few_rows(
    session: &mut Session<'_>,
    target: Target<'_>,
    limit: usize,
) -> BatchResult<Option<BTreeSet<Ctid>>> {
    let scope = session.scope;
    let relation = &scope.model.catalog[target.leaf.oid];
    let has_index = indexes::finds_claim(scope.model, relation, target.claim);
    let planner = match target.claim {
        Claim::Column { column, .. } if has_index && relation.has_plain_index(&[&column.name]) => Planner::FirstRows,
        Claim::Column { .. } if has_index => Planner::IndexLookups,
        _ if relation.pages <= SMALL_TABLE_PAGES => Planner::Unrestricted,
        _ if has_index => Planner::NoTableScans,
        _ => return Ok(None),
    };
    let query = scope.query(find::first_ctids(scope, target)).persistent(planner.keeps_plans());
    let found = session.ctids(planner, query.bind(limit as i64 + 1)).await?;
    Ok(Some(found).filter(|found| found.len() <= limit))
}

impl Span {
    /// All pages of the leaf, if a sample shows that walking them is the best way to the target's rows.
    pub async fn of_pages(session: &mut Session<'_>, target: Target<'_>, fan_out: f64) -> BatchResult<Option<Self>> {
        let scope = session.scope;
        let size = format!("SELECT pg_relation_size({}::oid) / current_setting('block_size')::int8", target.leaf.oid);
        let pages: i64 = session.value(scope.query(size)).await?;
        let share = (SAMPLE_PAGES / pages.max(1) as f64).min(1.0);
        let sample =
            session.row(Planner::Unrestricted, scope.query(find::sample(scope, target, 100.0 * share))).await?;
        let tenant_rows = sample.try_get::<i64, _>(0)? as f64;
        let sampled_rows = sample.try_get::<i64, _>(1)? as f64;
        let is_dense = tenant_rows > DENSE_SHARE * sampled_rows;
        if !is_dense && indexes::finds_claim(scope.model, &scope.model.catalog[target.leaf.oid], target.claim) {
            return Ok(None);
        }
        let density = tenant_rows / (share * pages.max(1) as f64);
        Ok(Some(Self { source: Source::PageWalk, range: 0..pages, density, fan_out }))
    }

    /// Fills a worklist with the target's rows. Worklists that are in use at the same time must differ in `number`.
    pub async fn of_worklist(
        session: &mut Session<'_>,
        target: Target<'_>,
        fan_out: f64,
        number: usize,
    ) -> BatchResult<Self> {
        let first = (number * MAX_WORKLIST_ROWS / CHUNK_ROWS) as i64;
        let fill = find::fill_worklist(session.scope, target, first, CHUNK_ROWS, MAX_WORKLIST_ROWS);
        let rows = session.count(session.scope.query(fill)).await?;
        let source = Source::Worklist { is_partial: rows == MAX_WORKLIST_ROWS };
        Ok(Self { source, range: first..first + rows.div_ceil(CHUNK_ROWS) as i64, density: CHUNK_ROWS as f64, fan_out })
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// The estimated work of the span, in rows. Scanning a page costs about as much as deleting four rows.
    pub fn cost(&self) -> f64 {
        (self.range.end - self.range.start) as f64 * (self.density * (1.0 + self.fan_out) + 4.0)
    }

    /// Divides the span into up to this many parts.
    pub fn split(&self, parts: i64) -> impl Iterator<Item = Self> {
        let bound = move |part: i64| self.range.start + (self.range.end - self.range.start) * part / parts;
        (0..parts)
            .map(move |part| Self { range: bound(part)..bound(part + 1), ..*self })
            .filter(|part| !part.is_empty())
    }

    fn last_range(&self, rows: usize) -> Range<i64> {
        let width = ((rows as f64 / self.density.max(0.01)) as i64).clamp(1, MAX_WINDOW);
        (self.range.end - width).max(self.range.start)..self.range.end
    }

    /// The end of the span that is expected to hold this many of the tenant's rows.
    pub fn window(&self, rows: usize) -> Window {
        match self.source {
            Source::PageWalk => Window::Pages(self.last_range(rows)),
            Source::Worklist { .. } => Window::Chunks(self.last_range(rows)),
        }
    }

    /// Whether the window for this many `rows` stays near that size, even if its pages hold only the tenant's rows.
    pub fn is_predictable(&self, rows: usize, rows_per_page: f64) -> bool {
        self.density <= rows as f64 && (self.source != Source::PageWalk || self.density >= DENSE_SHARE * rows_per_page)
    }

    /// Takes the window for this many `rows` off the span, now that `found` rows were in it.
    pub fn advance(&mut self, rows: usize, found: usize) {
        let window = self.last_range(rows);
        self.range.end = window.start;
        if self.source == Source::PageWalk {
            // The next window is at most four times as wide, in case its pages are full again.
            self.density = (found as f64 / (window.end - window.start).max(1) as f64).max(self.density / 4.0);
        }
    }

    /// Returns up to `limit` unpinned rows from the end of the span, and the span that is left once they are gone.
    pub async fn next_rows(
        &self,
        session: &mut Session<'_>,
        target: Target<'_>,
        limit: usize,
        pinned: &RowSet,
    ) -> BatchResult<(BTreeSet<Ctid>, Self)> {
        let window = self.window(limit);
        let query = window.bind(session.scope.query(find::ctids_in(session.scope, target, &window)));
        let mut found = session.ctids(Planner::Unrestricted, query).await?;
        found.retain(|ctid| !pinned.contains(target.leaf.oid, ctid));
        let mut rest = self.clone();
        rest.advance(limit, found.len());
        let mut descending = found.into_iter().rev();
        let taken = descending.by_ref().take(limit).collect();
        if let Some(highest_left) = descending.next() {
            rest.range.end = if self.source == Source::PageWalk { highest_left.page + 1 } else { self.range.end };
        }
        Ok((taken, rest))
    }
}
