//! Sizes each step by the one before it, so that a batch fills its time and seldom overruns it.

use std::time::{Duration, Instant};

const STEP_TIME: Duration = Duration::from_millis(100);
const BATCH_TIME: Duration = Duration::from_millis(150);

/// What a step took.
pub(super) struct Spent {
    /// The rows that it aimed at.
    size: usize,
    rows: usize,
    on_rows: Duration,
    /// On whole tables, which is the same for any size.
    scanning: Duration,
}

impl Spent {
    pub fn new(size: usize, rows: usize, in_all: Duration, scanning: Duration) -> Self {
        Self { size, rows, on_rows: in_all.saturating_sub(scanning), scanning }
    }

    /// Nothing if it was too short to tell. A step may spend as long on its rows as on scanning.
    pub fn next_size(&self) -> Option<usize> {
        let is_telling = self.rows * 2 >= self.size || (self.on_rows > STEP_TIME && self.rows > 0);
        let time = STEP_TIME.max(self.scanning).clamp(self.on_rows / 4, self.on_rows * 4);
        is_telling.then(|| self.rows_in(time).max((2 * self.size).min(100)))
    }

    fn rows_in(&self, time: Duration) -> usize {
        (self.rows.max(self.size.div_ceil(2)) as f64 * time.div_duration_f64(self.on_rows)) as usize
    }
}

pub(super) struct Stopwatch {
    pub started: Instant,
    pub last: Option<Spent>,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { started: Instant::now(), last: None }
    }

    /// In the rest of the batch's time, at the last step's pace.
    pub fn rows_that_fit(&self) -> usize {
        let fit = |last: &Spent| last.rows_in(BATCH_TIME.saturating_sub(self.started.elapsed() + last.scanning));
        self.last.as_ref().map_or(usize::MAX, fit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next_size(size: usize, rows: usize, ms: u64, scanning_ms: u64) -> Option<usize> {
        Spent::new(size, rows, Duration::from_millis(ms), Duration::from_millis(scanning_ms)).next_size()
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
