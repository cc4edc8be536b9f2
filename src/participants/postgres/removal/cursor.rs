//! Where a lane is, from one batch to the next.
//!
//! The first lane goes through the passes in order, and removes what is small. What is large it
//! queues, and at the end of each wave it deals the queue out to lanes that run side by side. When one
//! of those ends early, the next to finish a batch gives half of what it has left to a new one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::access::Span;
use super::read_ahead::ReadAhead;
use super::timing::Spent;
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::model::{Model, Pass};

/// Rows for the first step in a table, whose cost is not known yet.
const FIRST_SIZE: usize = 2000;
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    pub(super) pass: Option<Pass>,
    pub(super) span: Option<Span>,
    /// This lane walks its span, then those in its queue, and ends.
    pub(super) forked: bool,
    pub(super) queue: Vec<(Pass, Span)>,
    pub(super) lap: u32,
    /// Some parent has too many rows to carry, so every table gets its own pass.
    pub(super) on_foot: bool,
    /// The leaves whose passes were left to their parents'.
    pub(super) hitching: Vec<Oid>,
    /// None may be.
    pub unhitched: bool,
    /// Rows that are left after this round fail the purge.
    #[serde(skip)]
    pub is_last_round: bool,
    /// How many rows the tenant had, by the planner's estimate.
    pub(super) expected: Option<u64>,
    /// Rows for the next step.
    size: Option<usize>,
    /// How often a statement has timed out. Some are slow however few rows they have.
    timeouts: u32,
    read_ahead: ReadAhead,
}

impl Cursor {
    pub fn is_at_start(&self) -> bool {
        self.pass.is_none()
    }

    pub fn is_forked(&self) -> bool {
        self.forked
    }

    pub(super) fn has_met_no_trouble(&self) -> bool {
        self.size.is_none_or(|size| size >= FIRST_SIZE)
    }

    pub fn timeout(&self) -> Duration {
        FIRST_TIMEOUT * 2u32.pow(self.timeouts.min(7))
    }

    pub(super) fn size(&self, batch_rows: usize) -> usize {
        self.size.unwrap_or(FIRST_SIZE).min(batch_rows)
    }

    pub(super) fn shrink(&mut self, size: usize, timed_out: bool) {
        self.timeouts += u32::from(timed_out);
        self.size = Some(size.div_ceil(8));
    }

    pub(super) fn resize(&mut self, last: &Spent) {
        if let Some(size) = last.next_size() {
            // The first lane's next step is in another table.
            self.size = Some(if self.forked { size } else { size.min(FIRST_SIZE) });
        }
    }

    /// Whether the next batch does without reading ahead.
    pub fn reads_directly(&self) -> bool {
        self.span.as_ref().is_some_and(|span| span.listed) && !self.read_ahead.is_on()
    }

    pub(super) fn note_batch(&mut self, rows: usize, took: Duration) {
        let was_on = self.read_ahead.is_on();
        self.read_ahead = self.read_ahead.after(rows, took);
        if was_on && self.reads_directly() {
            // Rows may now take many times as long.
            self.size = self.size.min(Some(FIRST_SIZE));
        }
    }

    /// Moves a forked lane on to its next span. Returns false if there is none.
    pub(super) fn take_next(&mut self) -> bool {
        (self.pass, self.span) = self.queue.pop().unzip();
        self.size = None;
        self.span.is_some()
    }

    /// Deals the queue out. Each lane gets a share of each span that has several times `size` rows.
    pub(super) fn deal(&mut self, model: &Model, lanes: u32, size: usize) -> Vec<Self> {
        let mut queue = std::mem::take(&mut self.queue);
        queue.sort_by(|a, b| b.1.cost().total_cmp(&a.1.cost()));
        let mut hands = vec![Self { forked: true, ..self.clone() }; lanes as usize];
        for (pass, span) in queue {
            // In a knot, one lane's rows would drag in all of the next lane's.
            let parts = if model.is_knotted(pass) { 1 } else { (span.cost() / size as f64) as i64 };
            for part in span.split(parts.clamp(1, lanes.into())).into_iter().filter(|part| !part.is_empty()) {
                let lightest = hands.iter_mut().min_by(|a, b| cost(a).total_cmp(&cost(b)));
                lightest.expect("there is a lane").queue.insert(0, (pass, part));
            }
        }
        hands.retain_mut(Self::take_next);
        hands
    }

    /// What a forked lane has left, as the work of two, if that is worth a message.
    pub fn halves(&self, model: &Model, batch_rows: usize) -> Option<[Self; 2]> {
        let (mut rest, size) = (Self { span: None, ..self.clone() }, self.size(batch_rows));
        rest.queue.extend(self.pass.zip(self.span.clone()));
        if !self.forked || cost(&rest) < size as f64 {
            return None;
        }
        let mut halves: [Self; 2] = rest.deal(model, 2, size.div_ceil(2)).try_into().ok()?;
        halves.iter_mut().filter(|half| half.pass == self.pass).for_each(|half| half.size = self.size);
        Some(halves)
    }

    /// For the first lane: go through all passes again, with nothing hitching, or if nothing did, with nothing riding.
    pub(super) fn back_on_foot(&self) -> Self {
        let Self { lap, expected, timeouts, .. } = *self;
        Self { on_foot: self.hitching.is_empty(), unhitched: true, lap, expected, timeouts, ..Self::default() }
    }
}

fn cost(lane: &Cursor) -> f64 {
    lane.queue.iter().map(|(_, span)| span.cost()).sum()
}
