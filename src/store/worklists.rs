//! Lists of row addresses. The batches write and read them themselves.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::fault::Result;

pub async fn forget(connection: &mut PgConnection, request: Uuid) -> Result<()> {
    sqlx::query("DELETE FROM tenant_purge.worklists WHERE request_id = $1").bind(request).execute(connection).await?;
    Ok(())
}
