//! Counts the completed purges that spared something because other tenants use it too.
//!
//! Two purges that run at once may each spare a shared object because the other's tenant still uses it, so that neither
//! deletes it. Finalization detects that risk by a change in this counter, and verifies again.

use sqlx::PgConnection;

use crate::domain::fault::Result;

pub async fn read(connection: &mut PgConnection) -> Result<i64> {
    Ok(sqlx::query_scalar("SELECT completed FROM tenant_purge.sparing_purges").fetch_one(connection).await?)
}

/// Counts the caller's purge, and returns the count before it. Other callers wait until this one has committed.
pub async fn add_one(connection: &mut PgConnection) -> Result<i64> {
    let sql = "UPDATE tenant_purge.sparing_purges SET completed = completed + 1 RETURNING completed - 1";
    Ok(sqlx::query_scalar(sql).fetch_one(connection).await?)
}
