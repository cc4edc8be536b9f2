//! Saved keys: values that are copied out of rows before the rows are deleted, because only those rows lead to the data
//! that the values name. Examples are an object key, and the primary key of a parent whose children have no foreign
//! key.
//!
//! They are grouped into named lists, and kept until the purge's last recount. PostgreSQL batches insert theirs with
//! their own SQL, not through this module.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::fault::Result;

/// The position of a saved key in the table's order: the name of its list, and its value.
pub type Position = (String, Vec<String>);

/// Saves values in a list, and returns whether the list is new. Each list also gets a row whose key is the empty array,
/// which records that the list exists even if it has no values.
pub async fn add(connection: &mut PgConnection, request: Uuid, list: &str, values: &[String]) -> Result<bool> {
    let sql = "WITH added AS (
                   INSERT INTO tenant_purge.saved_keys (request_id, list, key)
                   SELECT $1, $2, ARRAY[value] FROM unnest($3::text[]) value UNION ALL SELECT $1, $2, '{}'
                   ON CONFLICT DO NOTHING RETURNING key)
               SELECT EXISTS (SELECT FROM added WHERE key = '{}')";
    Ok(sqlx::query_scalar(sql).bind(request).bind(list).bind(values).fetch_one(connection).await?)
}

/// Returns up to `limit` values that sort after `after`, in byte order. The list's saved keys must have one column.
pub async fn page(
    connection: &mut PgConnection,
    request: Uuid,
    list: &str,
    after: Option<&str>,
    limit: usize,
) -> Result<Vec<String>> {
    let sql = "SELECT key[1] FROM tenant_purge.saved_keys WHERE request_id = $1 AND list = $2 AND key > $3
               ORDER BY key LIMIT $4";
    let query = sqlx::query_scalar(sql).bind(request).bind(list).bind(after.as_slice()).bind(limit as i64);
    Ok(query.persistent(false).fetch_all(connection).await?)
}

/// Returns those of `values` that are saved in the list.
pub async fn among(connection: &mut PgConnection, request: Uuid, list: &str, values: &[&str]) -> Result<Vec<String>> {
    let sql = "SELECT value FROM unnest($3::text[]) value
               WHERE EXISTS (SELECT FROM tenant_purge.saved_keys
                             WHERE request_id = $1 AND list = $2 AND key = ARRAY[value])";
    Ok(sqlx::query_scalar(sql).bind(request).bind(list).bind(values).fetch_all(connection).await?)
}

/// Whether the request has any saved keys in this database.
pub async fn any(connection: &mut PgConnection, request: Uuid) -> Result<bool> {
    let sql = "SELECT FROM tenant_purge.saved_keys WHERE request_id = $1 ORDER BY list, key LIMIT 1";
    Ok(sqlx::query(sql).bind(request).fetch_optional(connection).await?.is_some())
}

/// Removes a batch of the request's saved keys that come after `after`, and returns the position of the last one. With
/// an `successor`, they are moved to that request. Otherwise they are deleted.
pub async fn move_or_delete_batch(
    connection: &mut PgConnection,
    request: Uuid,
    after: &Position,
    successor: Option<&Successor>,
) -> Result<Option<Position>> {
    let sql = "WITH gone AS (
                   DELETE FROM tenant_purge.saved_keys WHERE ctid = ANY (ARRAY(
                       SELECT ctid FROM tenant_purge.saved_keys WHERE request_id = $1 AND (list, key) > ($2, $3)
                       ORDER BY list, key LIMIT 20000))
                   RETURNING list, key),
               moved AS (
                   INSERT INTO tenant_purge.saved_keys (request_id, list, key)
                   SELECT $4, list, key FROM gone WHERE $4::uuid IS NOT NULL AND list <> ALL ($5)
                   ON CONFLICT DO NOTHING)
               SELECT list, key FROM gone ORDER BY list DESC, key DESC LIMIT 1";
    let query = sqlx::query_as(sql).bind(request).bind(&after.0).bind(&after.1);
    let query =
        query.bind(successor.map(|successor| successor.request)).bind(successor.map(|successor| &successor.except));
    Ok(query.fetch_optional(connection).await?)
}

/// A later request that takes over an earlier one's saved keys.
pub struct Successor {
    pub request: Uuid,
    /// The lists that the later request does not take over.
    pub except: Vec<String>,
}
