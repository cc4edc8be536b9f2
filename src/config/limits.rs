//! The `[limits]` section. `docs/configuration.md` explains each setting.

use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;

use super::values;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub purges_per_hour: NonZeroU32,
    #[serde(deserialize_with = "values::duration")]
    pub grace_period: Duration,
    pub batch_rows: NonZeroU32,
    pub lanes: NonZeroU32,
    pub rows_per_second: Option<NonZeroU32>,
    #[serde(deserialize_with = "values::duration")]
    pub replica_lag: Duration,
    pub rounds: NonZeroU32,
    pub attempts: NonZeroU32,
    pub idle_batches: NonZeroU32,
    #[serde(deserialize_with = "values::duration")]
    pub retry_delay: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub lease: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub lost_after: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub rollout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub ledger_check: Duration,
    #[serde(deserialize_with = "values::durations")]
    pub recounts: Vec<Duration>,
}

impl Default for Limits {
    fn default() -> Self {
        let count = |n| NonZeroU32::new(n).expect("defaults are positive");
        Self {
            purges_per_hour: count(50),
            grace_period: Duration::from_secs(30 * 86_400),
            batch_rows: count(100_000),
            lanes: count(2),
            rows_per_second: None,
            replica_lag: Duration::from_secs(5),
            rounds: count(3),
            attempts: count(10),
            idle_batches: count(100),
            retry_delay: Duration::from_millis(250),
            lease: Duration::from_secs(3),
            lost_after: Duration::from_secs(15),
            rollout: Duration::from_secs(60),
            ledger_check: Duration::from_secs(300),
            recounts: [3600, 86_400, 7 * 86_400].map(Duration::from_secs).into(),
        }
    }
}

impl Limits {
    pub(super) fn check(&self) -> Result<(), &'static str> {
        if self.lease.min(self.lost_after) < Duration::from_secs(1) {
            return Err("`lease` and `lost_after` must each be at least 1s");
        }
        if self.batch_rows.get() > 1_000_000 || self.lanes.get() > 64 {
            return Err("`batch_rows` may be at most 1000000, and `lanes` at most 64");
        }
        Ok(())
    }

    /// Returns the most rows that one batch may pick. With `rows_per_second`, that is at most a quarter of a second's
    /// allowance, so that the load stays even.
    pub fn rows_per_batch(&self) -> usize {
        let rows_per_quarter_second = self.rows_per_second.map_or(u32::MAX, |rate| rate.get().div_ceil(4));
        self.batch_rows.get().min(rows_per_quarter_second) as usize
    }
}
