//! Enforces `rows_per_second` across all purges and workers of one database.
//!
//! The table holds one timestamp, `spent_until`, before which no batch may start. Each batch moves it forward by the
//! time that its rows are worth: 500 rows at 1,000 rows per second move it by half a second.

use std::time::Duration;

use sqlx::PgConnection;

use crate::domain::fault::Result;

/// Returns how long the next batch must wait.
pub async fn wait(connection: &mut PgConnection) -> Result<Duration> {
    let sql = "SELECT greatest(extract(epoch FROM spent_until - clock_timestamp()), 0)::float8 FROM tenant_purge.pace";
    Ok(Duration::from_secs_f64(sqlx::query_scalar(sql).fetch_one(connection).await?))
}

/// Moves `spent_until` forward by `seconds`, from now if it is in the past. So idle time cannot be saved up for a
/// burst.
pub async fn spend(connection: &mut PgConnection, seconds: f64) -> Result<()> {
    let sql = "UPDATE tenant_purge.pace SET spent_until = greatest(spent_until, now()) + make_interval(secs => $1)";
    sqlx::query(sql).bind(seconds).execute(connection).await?;
    Ok(())
}
