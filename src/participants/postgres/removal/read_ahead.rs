//! Whether the server should read a scattered tenant's pages ahead.
//!
//! That hides a slow disk. But where the pages are in the system's cache, handing each read to another
//! process costs more than the read. So a lane does without for as long as its rows go fast.

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const OFF: &str = "SET LOCAL effective_io_concurrency = 0";
/// About three times what a row takes when nothing waits for a disk.
const SLOW_ROW: Duration = Duration::from_micros(20);
const LONGEST_SPELL: u32 = 256;

/// Counts batches.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct ReadAhead {
    spell: u32,
    left: u32,
}

impl ReadAhead {
    pub fn is_on(self) -> bool {
        self.left > 0
    }

    /// Each slow batch in a row that did without doubles the spell with it.
    pub fn after(self, rows: usize, took: Duration) -> Self {
        if self.is_on() {
            return Self { left: self.left - 1, ..self };
        }
        let spell = if took > SLOW_ROW * rows as u32 { (2 * self.spell).clamp(1, LONGEST_SPELL) } else { 0 };
        Self { spell, left: spell }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a thousand batches do without, if those take this long for a thousand rows.
    fn without(took: Duration) -> usize {
        let batches = std::iter::successors(Some(ReadAhead::default()), |last| Some(last.after(1000, took)));
        batches.take(1000).filter(|batch| !batch.is_on()).count()
    }

    #[test]
    fn a_slow_disk_is_read_ahead_in_all_but_a_few_batches_and_a_cache_never() {
        assert_eq!(without(Duration::from_millis(150)), 11);
        assert_eq!(without(Duration::from_millis(7)), 1000);
    }
}
