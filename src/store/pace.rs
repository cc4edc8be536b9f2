//! Enforces `rows_per_second` across all purges and workers of one database.
//!
//! The table holds one timestamp: the time until which the batches so far have used up the allowance.

use std::time::Duration;

use sqlx::PgConnection;

use crate::domain::fault::Result;

/// Returns how long the next batch must wait.
pub async fn wait(connection: &mut PgConnection) -> Result<Duration> {
    let sql = "SELECT greatest(extract(epoch FROM spent_until - clock_timestamp()), 0)::float8 FROM tenant_purge.pace";
    Ok(Duration::from_secs_f64(sqlx::query_scalar(sql).fetch_one(connection).await?))
}

/// Uses up `seconds` of the allowance. Idle time earns no credit, so no burst follows a pause.
pub async fn spend(connection: &mut PgConnection, seconds: f64) -> Result<()> {
    let sql = "UPDATE tenant_purge.pace SET spent_until = greatest(spent_until, now()) + make_interval(secs => $1)";
    sqlx::query(sql).bind(seconds).execute(connection).await?;
    Ok(())
}
