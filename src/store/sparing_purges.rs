//! The number of completed purges that left something to the other tenants that use it.

use sqlx::PgConnection;

use crate::domain::fault::Result;

pub async fn read(connection: &mut PgConnection) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT completed FROM tenant_purge.sparing_purges").fetch_one(connection).await?)
}

/// Counts the caller's purge, and returns the number before it. Others wait until the caller has committed.
pub async fn add_one(connection: &mut PgConnection) -> Result<i64> {
    let sql = "UPDATE tenant_purge.sparing_purges SET completed = completed + 1 RETURNING completed - 1";
    Ok(sqlx::query_scalar(sql).fetch_one(connection).await?)
}
