//! Sizes each step by the one before it, so that a batch fills its time and seldom overruns it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const STEP_TIME: Duration = Duration::from_millis(100);
/// The number of rows for the first step in a table, whose cost is not known yet.
const FIRST_ROWS: usize = 2000;
const FIRST_TIMEOUT: Duration = Duration::from_secs(5);

/// What a step took.
pub(super) struct StepCost {
    planned_rows: usize,
    rows: usize,
    row_time: Duration,
    /// The time spent scanning whole tables, which is the same for any number of rows.
    scan_time: Duration,
}

impl StepCost {
    pub fn new(planned_rows: usize, rows: usize, total_time: Duration, scan_time: Duration) -> Self {
        Self { planned_rows, rows, row_time: total_time.saturating_sub(scan_time), scan_time }
    }

    /// How many rows the next step should take, or None if this one did too little to judge by. The next step aims to
    /// spend `STEP_TIME` on its rows, or as long as this one spent scanning if that is longer.
    fn next_size(&self) -> Option<usize> {
        let is_representative = self.rows * 2 >= self.planned_rows || (self.row_time > STEP_TIME && self.rows > 0);
        let row_time = STEP_TIME.max(self.scan_time).clamp(self.row_time / 4, self.row_time * 4);
        let fewest_rows = (2 * self.planned_rows).min(100);
        is_representative.then(|| self.rows_in(row_time + self.scan_time).max(fewest_rows))
    }

    /// How many rows another step at this pace could delete in the given time.
    pub fn rows_in(&self, time: Duration) -> usize {
        let rows = self.rows.max(self.planned_rows.div_ceil(2));
        (rows as f64 * time.saturating_sub(self.scan_time).div_duration_f64(self.row_time)) as usize
    }
}

/// How many rows a lane's next step aims at, and how long a statement may take.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct StepSize {
    rows: Option<usize>,
    /// How often a statement has timed out. Each time doubles the timeout, since some are slow even for few rows.
    timeouts: u32,
}

impl StepSize {
    pub fn rows(self, batch_rows: usize) -> usize {
        self.rows.unwrap_or(FIRST_ROWS).min(batch_rows)
    }

    pub fn statement_timeout(self) -> Duration {
        FIRST_TIMEOUT * 2u32.pow(self.timeouts.min(7))
    }

    pub fn has_shrunk(self) -> bool {
        self.rows.is_some_and(|rows| rows < FIRST_ROWS)
    }

    pub fn shrink(&mut self, failed_rows: usize, timed_out: bool) {
        self.rows = Some(failed_rows.div_ceil(8));
        self.timeouts += u32::from(timed_out);
    }

    /// Sizes the next step by the last one. It can grow beyond `FIRST_ROWS` only if it `is_in_same_table`.
    pub fn adapt(&mut self, last: &StepCost, is_in_same_table: bool) {
        if let Some(rows) = last.next_size() {
            self.rows = Some(if is_in_same_table { rows } else { rows.min(FIRST_ROWS) });
        }
    }

    pub fn for_new_table(self) -> Self {
        Self { rows: None, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next_size(size: usize, rows: usize, ms: u64, scanning_ms: u64) -> Option<usize> {
        StepCost::new(size, rows, Duration::from_millis(ms), Duration::from_millis(scanning_ms)).next_size()
    }

    #[test]
    fn the_next_step_aims_at_its_time_and_changes_at_most_fourfold() {
        assert_eq!(next_size(2000, 2000, 200, 0), Some(1000));
        assert_eq!(next_size(2000, 2000, 1, 0), Some(8000));
        assert_eq!(next_size(2000, 2000, 4000, 0), Some(500));
    }

    #[test]
    fn a_step_that_found_little_says_nothing_and_a_long_scan_allows_more_rows() {
        assert_eq!(next_size(2000, 10, 5, 0), None);
        assert_eq!(next_size(2000, 2000, 1500, 1000), Some(4000));
    }
}
