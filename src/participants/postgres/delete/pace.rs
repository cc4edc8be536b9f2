//! Whether the next batch must wait, and how many rows there are to delete.

use std::time::Duration;

use serde_json::Value;
use sqlx::PgConnection;

use crate::config::Limits;
use crate::domain::fault::Result;
use crate::participants::Delay;
use crate::participants::postgres::session::{QUERIES_AT_ONCE, Session};
use crate::participants::postgres::sql::RowFilter;
use crate::participants::postgres::sql::find::{self, Target};
use crate::store::pace;

const LONGEST_DELAY: Duration = Duration::from_secs(5);
const DELAY_FOR_LOCKS: Duration = Duration::from_millis(500);

/// Returns the replicas' lag, and whether another application waits for our locks.
///
/// A replica that is over ten minutes behind is delayed on purpose, or out of service. `pg_receivewal` replays nothing,
/// and Neon's `walproposer` is its storage, so neither is a replica. Asking who blocks a session is costly, so the CASE
/// asks it only of sessions that wait.
const LOAD: &str = "
    SELECT (SELECT extract(epoch FROM max(replay_lag))::float8 FROM pg_stat_replication
            WHERE replay_lag < '10 min' AND replay_lsn IS NOT NULL AND application_name <> 'walproposer'),
           EXISTS (SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
                   WHERE NOT granted AND application_name <> current_setting('application_name')
                     AND CASE WHEN NOT granted THEN pg_backend_pid() = ANY (pg_blocking_pids(pid)) END)";

/// How long to rest for a lagging replica or a blocked application. Call it before the commit releases the locks.
pub(super) async fn rest_for_load(connection: &mut PgConnection, limits: &Limits) -> sqlx::Result<Option<Delay>> {
    let (lag, blocks_application): (Option<f64>, bool) = sqlx::query_as(LOAD).fetch_one(connection).await?;
    let lag = Duration::try_from_secs_f64(lag.unwrap_or_default()).unwrap_or_default();
    if lag > limits.replica_lag {
        let why = format!("a replica is {:.1} s behind (`replica_lag`)", lag.as_secs_f64());
        return Ok(Some(Delay { wait: lag.min(LONGEST_DELAY), why }));
    }
    Ok(blocks_application
        .then(|| Delay { wait: DELAY_FOR_LOCKS, why: "another session waited for its locks".to_owned() }))
}

pub(super) async fn rest_for_rate_limit(connection: &mut PgConnection, limits: &Limits) -> Result<Option<Delay>> {
    let Some(rate) = limits.rows_per_second else { return Ok(None) };
    let wait = pace::wait(connection).await?;
    Ok((!wait.is_zero()).then(|| Delay { wait, why: format!("the cap of {rate} rows a second (`rows_per_second`)") }))
}

/// Counts deleted rows against `rows_per_second`.
pub(super) async fn spend(connection: &mut PgConnection, limits: &Limits, rows: u64) -> Result<()> {
    match limits.rows_per_second {
        Some(rate) if rows > 0 => pace::spend(connection, rows as f64 / f64::from(rate.get())).await,
        _ => Ok(()),
    }
}

/// The number of the tenant's rows in the largest tables, by the planner's statistics.
pub(super) async fn estimate_rows(session: &mut Session<'_>) -> sqlx::Result<u64> {
    let scope = session.scope;
    let mut leaves: Vec<_> = scope.plan.leaves.values().collect();
    leaves.sort_by_key(|leaf| std::cmp::Reverse(scope.model.catalog[leaf.oid].pages));
    let mut rows = 0.0;
    for leaf in leaves.into_iter().take(QUERIES_AT_ONCE) {
        let target = Target { leaf, claim: &scope.model.tables[leaf.table].claims[0], filter: RowFilter::ToDelete };
        let plan: Value =
            session.value(scope.query(format!("EXPLAIN (FORMAT JSON) {}", find::all_ctids(scope, target)))).await?;
        rows += plan[0]["Plan"]["Plan Rows"].as_f64().unwrap_or_default();
    }
    Ok(rows as u64)
}
