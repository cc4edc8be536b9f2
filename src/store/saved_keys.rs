//! Keys that outlive their rows until the purge's last recount. The batches write them themselves.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::fault::Result;

/// A saved key's list and value.
pub type Place = (String, Vec<String>);

/// Returns whether the list is new. An empty key marks it as made, even with no values.
pub async fn add(connection: &mut PgConnection, request: Uuid, list: &str, values: &[String]) -> Result<bool> {
    let sql = "WITH added AS (
                   INSERT INTO tenant_purge.saved_keys (request_id, list, key)
                   SELECT $1, $2, ARRAY[value] FROM unnest($3::text[]) value UNION ALL SELECT $1, $2, '{}'
                   ON CONFLICT DO NOTHING RETURNING key)
               SELECT EXISTS (SELECT FROM added WHERE key = '{}')";
    Ok(sqlx::query_scalar(sql).bind(request).bind(list).bind(values).fetch_one(connection).await?)
}

/// Values of a list whose keys have one part, in the order of their bytes.
pub async fn page(
    connection: &mut PgConnection,
    request: Uuid,
    list: &str,
    after: Option<&str>,
    limit: usize,
) -> Result<Vec<String>> {
    let sql = "SELECT key[1] FROM tenant_purge.saved_keys WHERE request_id = $1 AND list = $2 AND key > $3 ORDER BY key LIMIT $4";
    let query = sqlx::query_scalar(sql).bind(request).bind(list).bind(after.as_slice()).bind(limit as i64);
    Ok(query.persistent(false).fetch_all(connection).await?)
}

pub async fn among(connection: &mut PgConnection, request: Uuid, list: &str, values: &[&str]) -> Result<Vec<String>> {
    let sql = "SELECT value FROM unnest($3::text[]) value
               WHERE EXISTS (SELECT FROM tenant_purge.saved_keys WHERE request_id = $1 AND list = $2 AND key = ARRAY[value])";
    Ok(sqlx::query_scalar(sql).bind(request).bind(list).bind(values).fetch_all(connection).await?)
}

pub async fn any(connection: &mut PgConnection, request: Uuid) -> Result<bool> {
    let sql = "SELECT FROM tenant_purge.saved_keys WHERE request_id = $1 ORDER BY list, key LIMIT 1";
    Ok(sqlx::query(sql).bind(request).fetch_optional(connection).await?.is_some())
}

/// Takes a bounded number of keys beyond `after` from a request, and returns the last of them. They are forgotten,
/// unless there is an `heir`.
pub async fn take_some(
    connection: &mut PgConnection,
    request: Uuid,
    after: &Place,
    heir: Option<&Heir>,
) -> Result<Option<Place>> {
    let sql = "WITH gone AS (
                   DELETE FROM tenant_purge.saved_keys WHERE ctid = ANY (ARRAY(
                       SELECT ctid FROM tenant_purge.saved_keys WHERE request_id = $1 AND (list, key) > ($2, $3)
                       ORDER BY list, key LIMIT 20000))
                   RETURNING list, key),
               moved AS (
                   INSERT INTO tenant_purge.saved_keys (request_id, list, key)
                   SELECT $4, list, key FROM gone WHERE $4::uuid IS NOT NULL AND list <> ALL ($5) ON CONFLICT DO NOTHING)
               SELECT list, key FROM gone ORDER BY list DESC, key DESC LIMIT 1";
    let query = sqlx::query_as(sql).bind(request).bind(&after.0).bind(&after.1);
    let query = query.bind(heir.map(|heir| heir.request)).bind(heir.map(|heir| &heir.except));
    Ok(query.fetch_optional(connection).await?)
}

/// A later request that takes saved keys over.
pub struct Heir {
    pub request: Uuid,
    /// The lists that it does not take.
    pub except: Vec<String>,
}
