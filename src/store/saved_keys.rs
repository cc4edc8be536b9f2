//! Keys that outlive their rows until the purge completes. The batches write them themselves.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::fault::Result;

/// A saved key's list and value.
pub type Place = (String, Vec<String>);

/// Forgets a bounded number of keys beyond `after`, and returns the last of them.
pub async fn forget_some(connection: &mut PgConnection, request: Uuid, after: &Place) -> Result<Option<Place>> {
    let sql = "WITH gone AS (
                   DELETE FROM tenant_purge.saved_keys WHERE ctid = ANY (ARRAY(
                       SELECT ctid FROM tenant_purge.saved_keys WHERE request_id = $1 AND (list, key) > ($2, $3)
                       ORDER BY list, key LIMIT 20000))
                   RETURNING list, key)
               SELECT list, key FROM gone ORDER BY list DESC, key DESC LIMIT 1";
    Ok(sqlx::query_as(sql).bind(request).bind(&after.0).bind(&after.1).fetch_optional(connection).await?)
}
