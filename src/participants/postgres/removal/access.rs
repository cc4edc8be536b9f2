//! Finds the next rows of a table, without ever walking over those that earlier batches removed.
//!
//! Asking an index for "the next N" again and again does just that, and is quadratic. So beyond one
//! step, a pass walks the table's pages where the tenant is dense or there is no index, and
//! otherwise asks the index once and keeps a list of addresses. Both are walked from the end,
//! because rows mostly refer to older ones.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sqlx::Row;

use super::places::Place;
use super::session::Access;
use super::{Attempt, Work};
use crate::participants::postgres::model::{Claim, Leaf};
use crate::participants::postgres::sql::Window;

/// Up to here, scanning a whole table is as good as an index.
const SMALL_TABLE_PAGES: i64 = 1024;
const SAMPLE_PAGES: f64 = 64.0;
const DENSE_SHARE: f64 = 0.1;
const MAX_WINDOW_PAGES: i64 = 4096;
const CHUNK_ROWS: usize = 250;
const MAX_LISTED_ROWS: usize = 1_000_000;

/// What is left of a walk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    /// Chunks of the worklist, or else pages of the table.
    pub listed: bool,
    range: Range<i64>,
    /// The tenant's rows to expect in each.
    density: f64,
    /// The rows of other tables to expect riding with each of those.
    #[serde(default)]
    pub load: f64,
    /// The worklist was too short for all, so another must follow.
    pub more_to_list: bool,
}

impl Span {
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Those that ride along included.
    pub fn rows(&self) -> f64 {
        (self.range.end - self.range.start) as f64 * self.density * (1.0 + self.load)
    }

    /// Scanning a page costs about as much as removing a few rows.
    pub fn cost(&self) -> f64 {
        self.rows() + 4.0 * (self.range.end - self.range.start) as f64
    }

    pub fn split(&self, parts: i64) -> Vec<Self> {
        let bound = |part: i64| self.range.start + (self.range.end - self.range.start) * part / parts;
        (0..parts).map(|part| Self { range: bound(part)..bound(part + 1), ..self.clone() }).collect()
    }

    fn last(&self, rows: usize) -> Range<i64> {
        let width = ((rows as f64 / self.density.max(0.01)) as i64).clamp(1, MAX_WINDOW_PAGES);
        (self.range.end - width).max(self.range.start)..self.range.end
    }

    /// The end of the span that should hold this many rows.
    pub fn window(&self, rows: usize) -> Window {
        if self.listed { Window::Chunks(self.last(rows)) } else { Window::Pages(self.last(rows)) }
    }

    /// Whether that window cannot hold many times as much, given all rows that a page has.
    pub fn is_predictable(&self, rows: usize, rows_per_page: f64) -> bool {
        self.density <= rows as f64 && (self.listed || self.density >= DENSE_SHARE * rows_per_page)
    }

    /// Takes that window off, in which there were `found` rows.
    pub fn advance(&mut self, rows: usize, found: usize) {
        let window = self.last(rows);
        self.range.end = window.start;
        if !self.listed {
            // Widens by at most four at a time, in case the next pages are full again.
            self.density = (found as f64 / (window.end - window.start).max(1) as f64).max(self.density / 4.0);
        }
    }
}

impl Work<'_> {
    /// All of a claim's rows, if they are no more than `most` and can be found without a long scan.
    pub(super) async fn few_rows(&mut self, leaf: &Leaf, claim: &Claim, most: usize) -> Attempt<Option<Vec<Place>>> {
        let (is_small, has_index) =
            (self.model.catalog[leaf.oid].pages <= SMALL_TABLE_PAGES, self.model.has_index(leaf, claim));
        let access = match claim {
            Claim::Column { .. }
                if has_index && self.model.catalog[leaf.oid].has_plain_index(&self.model.lookup_columns(claim)) =>
            {
                Access::FirstFew
            }
            Claim::Column { .. } if has_index => Access::Lookups,
            _ if is_small => Access::Any,
            _ if has_index => Access::Indexes,
            _ => return Ok(None),
        };
        let query = self
            .sql
            .query(self.sql.first_rows(leaf, claim))
            .persistent(matches!(access, Access::FirstFew | Access::Lookups));
        let found = self.places(access, query.bind(most as i64 + 1)).await?;
        Ok(Some(found).filter(|found| found.len() <= most))
    }

    /// The leaf's pages, if walking them is the way to the claim's rows.
    pub(super) async fn pages_to_walk(&mut self, leaf: &Leaf, claim: &Claim) -> Attempt<Option<Span>> {
        let size = format!("SELECT pg_relation_size({}::oid) / current_setting('block_size')::int8", leaf.oid);
        let pages: i64 = self.value(self.sql.query(size)).await?;
        let share = (SAMPLE_PAGES / pages.max(1) as f64).min(1.0);
        let sample = self.row(Access::Any, self.sql.query(self.sql.sample(leaf, claim, 100.0 * share))).await?;
        let (ours, all) = (sample.try_get::<i64, _>(0)? as f64, sample.try_get::<i64, _>(1)? as f64);
        let density = ours / (share * pages.max(1) as f64);
        let span = Span { listed: false, range: 0..pages, density, load: 0.0, more_to_list: false };
        Ok(Some(span).filter(|_| ours > all * DENSE_SHARE || !self.model.has_index(leaf, claim)))
    }

    /// Asks the index where the claim's rows lie. Lists that are in use together differ in `number`.
    pub(super) async fn list_rows(&mut self, leaf: &Leaf, claim: &Claim, number: usize) -> Attempt<Span> {
        let first = (number * MAX_LISTED_ROWS / CHUNK_ROWS) as i64;
        let fill = self.sql.query(self.sql.fill_worklist(leaf, claim, first, CHUNK_ROWS, MAX_LISTED_ROWS));
        let rows = self.value::<i64>(fill).await? as usize;
        let range = first..first + rows.div_ceil(CHUNK_ROWS) as i64;
        Ok(Span { listed: true, range, density: CHUNK_ROWS as f64, load: 0.0, more_to_list: rows == MAX_LISTED_ROWS })
    }

    /// Up to `most` rows from the end of the span, and what is left of it once they are gone.
    pub(super) async fn next_rows(
        &mut self,
        leaf: &Leaf,
        claim: &Claim,
        span: &Span,
        most: usize,
        wanted: impl Fn(&Place) -> bool,
    ) -> Attempt<(Vec<Place>, Span)> {
        let window = span.window(most);
        let query = window.bind(self.sql.query(self.sql.rows_in(leaf, claim, &window)));
        let (mut found, mut rest) = (self.places(Access::Any, query).await?, span.clone());
        found.retain(wanted);
        found.sort_unstable();
        rest.advance(most, found.len());
        let taken = found.split_off(found.len().saturating_sub(most));
        if let Some(highest_left) = found.last() {
            rest.range.end = if span.listed { span.range.end } else { highest_left.page + 1 };
        }
        Ok((taken, rest))
    }
}
