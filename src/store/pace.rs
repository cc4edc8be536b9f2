//! The allowance of rows that all purges in one database share.

use std::time::Duration;

use sqlx::PgConnection;

use crate::domain::fault::Result;

/// How long it is until the next batch may start.
pub async fn wait(connection: &mut PgConnection) -> Result<Duration> {
    let sql = "SELECT greatest(extract(epoch FROM spent_until - clock_timestamp()), 0)::float8 FROM tenant_purge.pace";
    Ok(Duration::from_secs_f64(sqlx::query_scalar(sql).fetch_one(connection).await?))
}

/// Time in which nothing was removed is not saved up.
pub async fn spend(connection: &mut PgConnection, seconds: f64) -> Result<()> {
    let sql = "UPDATE tenant_purge.pace SET spent_until = greatest(spent_until, now()) + make_interval(secs => $1)";
    sqlx::query(sql).bind(seconds).execute(connection).await?;
    Ok(())
}
