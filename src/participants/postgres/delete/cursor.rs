//! Where a lane is, from one batch to the next.
//!
//! The first lane goes through the passes in order. It deletes a pass's rows itself if they are few, and otherwise
//! queues a span of them. At the end of each wave it divides the queued spans among lanes that run in parallel.

use serde::{Deserialize, Serialize};

use super::span::Span;
use super::step_size::StepSize;
use crate::participants::VersionedCursor;
use crate::participants::postgres::plan::{DeletePlan, Pass};
use crate::participants::postgres::sql::find::Target;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    /// The first lane's current pass. None at the start.
    pub(super) pass: Option<Pass>,
    /// The spans that the first lane has queued, or that a parallel lane has yet to delete, starting with the last.
    pub(super) spans: Vec<(Pass, Span)>,
    pub is_parallel_lane: bool,
    /// True once a single parent has had more children than a batch may delete. No table is then deleted with its parent.
    pub(super) one_pass_per_table: bool,
    pub(super) rescans: u32,
    /// How many rows the tenant had, by the planner's estimate.
    pub(super) expected_rows: Option<u64>,
    pub(super) step_size: StepSize,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

impl Cursor {
    pub fn is_at_start(&self) -> bool {
        self.pass.is_none() && !self.is_parallel_lane
    }

    /// Moves a parallel lane on to its next span.
    pub(super) fn end_span(&mut self) {
        self.spans.pop();
        self.step_size = self.step_size.for_new_table();
    }

    /// Empties the queue into cursors for up to `lanes` parallel lanes. A span that needs several steps is divided.
    pub(super) fn split_queue(&mut self, plan: &DeletePlan, lanes: u32, batch_rows: usize) -> Vec<Self> {
        let mut queue = std::mem::take(&mut self.spans);
        queue.sort_by(|(_, a), (_, b)| b.cost().total_cmp(&a.cost()));
        let step_size = self.step_size.for_new_table();
        let mut cursors = vec![Self { is_parallel_lane: true, step_size, ..self.clone() }; lanes as usize];
        let cost = |cursor: &Self| cursor.spans.iter().map(|(_, span)| span.cost()).sum::<f64>();
        for (pass, span) in queue {
            // In a NOT NULL cycle, one lane would have to delete the rows of the other lanes too.
            let is_in_cycle =
                Target::of(plan, pass).is_some_and(|target| plan.order.is_in_not_null_cycle(target.leaf.table));
            let steps = (span.cost() / step_size.rows(batch_rows) as f64) as i64;
            let parts = if is_in_cycle { 1 } else { steps.clamp(1, lanes.into()) };
            for part in span.split(parts) {
                let least_busy = cursors.iter_mut().min_by(|a, b| cost(a).total_cmp(&cost(b)));
                least_busy.expect("`lanes` is at least 1").spans.insert(0, (pass, part));
            }
        }
        cursors.retain(|cursor| !cursor.spans.is_empty());
        cursors
    }

    /// A cursor with which the first lane starts again, and gives every table a pass of its own.
    pub(super) fn replan(&self) -> Self {
        let Self { rescans, expected_rows, step_size, .. } = *self;
        Self {
            one_pass_per_table: true,
            rescans,
            expected_rows,
            step_size: step_size.for_new_table(),
            ..Self::default()
        }
    }
}
