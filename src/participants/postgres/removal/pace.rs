//! Whether the database needs a rest after a batch, and how much is left to do.

use std::time::Duration;

use serde_json::Value;

use super::cursor::Cursor;
use super::{Attempt, QUERIES_AT_ONCE, Work};
use crate::config::Limits;
use crate::participants::Rest;

const LONGEST_REST: Duration = Duration::from_secs(5);
const REST_FOR_LOCKS: Duration = Duration::from_millis(500);

/// A replica that is over ten minutes behind is delayed on purpose, or out of service. `pg_receivewal` replays
/// nothing, and Neon's `walproposer` is its storage, so neither is a replica. Asking who
/// blocks a session is costly, so it is asked only of those that wait.
const STRAIN: &str = "
    SELECT (SELECT extract(epoch FROM max(replay_lag))::float8 FROM pg_stat_replication
            WHERE replay_lag < '10 min' AND replay_lsn IS NOT NULL AND application_name <> 'walproposer'),
           EXISTS (SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
                   WHERE NOT granted AND application_name <> current_setting('application_name')
                     AND CASE WHEN NOT granted THEN pg_backend_pid() = ANY (pg_blocking_pids(pid)) END)";

impl Work<'_> {
    /// Ask before the commit, while this batch's locks are held.
    pub async fn rest(&mut self, limits: &Limits) -> Attempt<Option<Rest>> {
        let (lag, is_in_the_way): (Option<f64>, bool) =
            sqlx::query_as(STRAIN).fetch_one(self.connection.ready().await?).await?;
        let lag = Duration::try_from_secs_f64(lag.unwrap_or_default()).unwrap_or_default();
        Ok(if lag > limits.replica_lag {
            let why = format!("a replica is {:.1} s behind (`replica_lag`)", lag.as_secs_f64());
            Some(Rest { wait: lag.min(LONGEST_REST), why })
        } else {
            is_in_the_way.then(|| Rest { wait: REST_FOR_LOCKS, why: "another session waited for its locks".to_owned() })
        })
    }

    /// The tenant's rows in the largest tables, by the planner's statistics.
    pub(super) async fn estimate_rows(&mut self) -> Attempt<u64> {
        let model = self.model;
        let mut leaves: Vec<_> = model.leaves.values().collect();
        leaves.sort_by_key(|leaf| std::cmp::Reverse(model.catalog[leaf.oid].pages));
        let mut rows = 0.0;
        for leaf in leaves.into_iter().take(QUERIES_AT_ONCE) {
            let query = self.sql.addresses(leaf, &model.tables[leaf.table].claims[0]);
            let plan: Value = self.value(self.sql.query(format!("EXPLAIN (FORMAT JSON) {query}"))).await?;
            rows += plan[0]["Plan"]["Plan Rows"].as_f64().unwrap_or_default();
        }
        Ok(rows as u64)
    }
}

impl Cursor {
    /// Nothing once the estimate has proved too low.
    pub fn rows_left(&self, removed: u64) -> Option<u64> {
        self.expected?.checked_sub(removed)
    }
}
