//! Finds the next rows of a table, without ever walking over those that earlier batches removed.
//!
//! Asking an index for "the next N" again and again does just that, and is quadratic. So beyond one
//! batch, a pass walks the table's pages where the tenant is dense or there is no index, and
//! otherwise asks the index once and keeps a list of addresses. Both are walked from the end,
//! because rows mostly refer to older ones.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sqlx::Row;

use super::places::{self, Place};
use super::{Attempt, Work};
use crate::participants::postgres::model::{Claim, Leaf};

/// Up to here, scanning a whole table is as good as an index.
const SMALL_TABLE_PAGES: i64 = 1024;
const SAMPLE_PAGES: f64 = 64.0;
const DENSE_SHARE: f64 = 0.1;
const MAX_WINDOW_PAGES: i64 = 4096;
const CHUNK_ROWS: usize = 500;
const MAX_LISTED_ROWS: usize = 1_000_000;

/// What is left of a walk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    /// Chunks of the worklist, or else pages of the table.
    listed: bool,
    range: Range<i64>,
    /// The tenant's rows to expect in each.
    density: f64,
    /// The worklist was too short for all, so another must follow.
    pub more_to_list: bool,
}

impl Span {
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    pub fn rows(&self) -> f64 {
        (self.range.end - self.range.start) as f64 * self.density
    }

    pub fn split(&self, parts: i64) -> Vec<Self> {
        let bound = |part: i64| self.range.start + (self.range.end - self.range.start) * part / parts;
        (0..parts)
            .map(|part| Self { range: bound(part)..bound(part + 1), more_to_list: false, ..self.clone() })
            .collect()
    }
}

impl Work<'_> {
    /// All of a claim's rows, if they are no more than `most` and can be found without a long scan.
    pub(super) async fn few_rows(&mut self, leaf: &Leaf, claim: &Claim, most: usize) -> Attempt<Option<Vec<Place>>> {
        let query = self.sql.query(self.sql.first_rows(leaf, claim, most + 1));
        let found = if self.model.catalog[leaf.oid].pages <= SMALL_TABLE_PAGES {
            self.places(query).await?
        } else if self.model.has_index(leaf, claim) {
            // The statistics still count the rows that are gone, and would promise a short scan.
            places::parse(&self.by_index::<String>(query).await?)
        } else {
            return Ok(None);
        };
        Ok(Some(found).filter(|found| found.len() <= most))
    }

    pub(super) async fn choose_span(&mut self, leaf: &Leaf, claim: &Claim) -> Attempt<Span> {
        let size = format!("SELECT pg_relation_size({}::oid) / current_setting('block_size')::int8", leaf.oid);
        let pages: i64 = self.value(self.sql.query(size)).await?;
        let share = (SAMPLE_PAGES / pages.max(1) as f64).min(1.0);
        let sample =
            self.sql.query(self.sql.sample(leaf, claim, 100.0 * share)).fetch_one(&mut *self.connection).await?;
        let (ours, all) = (sample.try_get::<i64, _>(0)? as f64, sample.try_get::<i64, _>(1)? as f64);
        if ours > all * DENSE_SHARE || !self.model.has_index(leaf, claim) {
            return Ok(Span {
                listed: false,
                range: 0..pages,
                density: ours / (share * pages.max(1) as f64),
                more_to_list: false,
            });
        }
        let fill = self.sql.query(self.sql.fill_worklist(leaf, claim, CHUNK_ROWS, MAX_LISTED_ROWS));
        let rows = self.value::<i64>(fill).await? as usize;
        let range = 0..rows.div_ceil(CHUNK_ROWS) as i64;
        Ok(Span { listed: true, range, density: CHUNK_ROWS as f64, more_to_list: rows == MAX_LISTED_ROWS })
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
        let width = ((most as f64 / span.density.max(0.01)) as i64).clamp(1, MAX_WINDOW_PAGES);
        let window = (span.range.end - width).max(span.range.start)..span.range.end;
        let sql = if span.listed {
            self.sql.rows_in_chunks(leaf, claim, &window)
        } else {
            self.sql.rows_on_pages(leaf, claim, &window)
        };
        let mut found = self.places(self.sql.query(sql)).await?;
        found.retain(wanted);
        found.sort_unstable();
        let mut rest = Span { range: span.range.start..window.start, ..span.clone() };
        if !span.listed {
            // Widens by at most four at a time, in case the next pages are full again.
            rest.density = (found.len() as f64 / (window.end - window.start).max(1) as f64).max(span.density / 4.0);
        }
        let taken = found.split_off(found.len().saturating_sub(most));
        if let Some(highest_left) = found.last() {
            rest.range.end = if span.listed { window.end } else { highest_left.page + 1 };
        }
        Ok((taken, rest))
    }
}
