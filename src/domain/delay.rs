//! The delay before a retry: exponential backoff with jitter.

use std::time::Duration;

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;

const MAX_DELAY: Duration = Duration::from_secs(300);

/// Returns the delay after `failures` failures in a row. It starts at `first`, doubles up to five minutes, and varies
/// at random by up to 25%.
pub fn after(failures: u32, first: Duration) -> Duration {
    let mut delays = ExponentialBackoffBuilder::new()
        .with_initial_interval(first)
        .with_multiplier(2.0)
        .with_randomization_factor(0.25)
        .with_max_interval(MAX_DELAY.max(first))
        .with_max_elapsed_time(None)
        .build();
    (0..failures.clamp(1, 32)).filter_map(|_| delays.next_backoff()).last().unwrap_or(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_with_jitter_up_to_a_ceiling() {
        for (failures, seconds) in [(1, 1.0), (2, 2.0), (5, 16.0), (1000, 300.0)] {
            let delay = after(failures, Duration::from_secs(1)).as_secs_f64();
            assert!((0.74..1.26).contains(&(delay / seconds)), "{failures}: {delay}");
        }
    }
}
