//! What holds for the whole deployment.

use chrono::{DateTime, Utc};
use serde_json::Value;
use sqlx::PgConnection;

use crate::domain::fault::Result;

/// Waits for every other decision about the whole deployment, such as a pause.
pub async fn lock(connection: &mut PgConnection) -> Result<()> {
    sqlx::query("SELECT FROM tenant_purge.settings FOR NO KEY UPDATE").execute(connection).await?;
    Ok(())
}

/// The tenant table and key column that this database is bound to, such as `public.workspaces.id`. Nothing until
/// `migrate` has run. It does not call the SQL function of the same name, which a schema before version 3 lacks.
pub async fn tenant_column(connection: &mut PgConnection) -> Result<Option<String>> {
    let sql = "SELECT tenant_table || '.' || key_column FROM tenant_purge.settings WHERE tenant_table IS NOT NULL";
    Ok(sqlx::query_scalar(sql).fetch_optional(connection).await?)
}

/// The oid of the published key column's table, and that column's name by now. Nothing if it has been dropped.
pub async fn key_column_now(connection: &mut PgConnection) -> Result<Option<(i64, String)>> {
    let sql = "SELECT attrelid::int8, attname::text FROM tenant_purge.settings
               JOIN pg_attribute ON (attrelid, attnum) = (key_relation::oid, key_attnum) AND NOT attisdropped";
    Ok(sqlx::query_as(sql).fetch_optional(connection).await?)
}

/// Tells the SQL functions where the tenants are, and what else they need of the configuration.
pub async fn publish(
    connection: &mut PgConnection,
    [table, key, key_type]: [&str; 3],
    application: Value,
) -> Result<()> {
    let sql = "UPDATE tenant_purge.settings SET (tenant_table, key_column, key_type, application) = ($1, $2, $3, new)
               FROM (SELECT $4::jsonb || jsonb_build_object('search_path', coalesce(string_agg(quote_ident(name), ', '), 'pg_catalog'))
                     FROM unnest(current_schemas(false)) name) published(new)
               WHERE (tenant_table, key_column, key_type, application) IS DISTINCT FROM ($1, $2, $3, new)";
    sqlx::query(sql).bind(table).bind(key).bind(key_type).bind(application).execute(&mut *connection).await?;
    let sql = "UPDATE tenant_purge.settings SET (key_relation, key_attnum) = (attrelid, attnum) FROM pg_attribute
               WHERE attrelid = tenant_table::regclass AND attname = key_column
                 AND (key_relation::oid, key_attnum) IS DISTINCT FROM (attrelid, attnum)";
    sqlx::query(sql).execute(connection).await?;
    Ok(())
}

/// The one clock by which decisions are ordered, wherever they are made.
pub async fn now(connection: &mut PgConnection) -> Result<DateTime<Utc>> {
    Ok(sqlx::query_scalar("SELECT clock_timestamp()").fetch_one(connection).await?)
}

/// Each gauge's name and value. A request that waits for a hold or a pause does so on purpose, and is not counted.
pub async fn gauges(connection: &mut PgConnection) -> Result<Vec<(String, f64)>> {
    let held: Vec<String> = super::entries::holds(connection).await?.into_iter().map(|(tenant, _)| tenant).collect();
    let is_paused = !super::entries::pauses(connection).await?.is_empty();
    let sql = "SELECT name, coalesce(value, 0)::float8 FROM (VALUES
        ('oldest_running_seconds', (SELECT extract(epoch FROM now() - min(started_at)) FROM tenant_purge.requests WHERE state = 'executing')),
        ('oldest_queued_seconds', (SELECT extract(epoch FROM now() - min(due_at)) FROM tenant_purge.lanes WHERE state = 'queued' AND due_at < now())),
        ('oldest_due_seconds', (SELECT extract(epoch FROM now() - min(due_at)) FROM tenant_purge.requests WHERE state = 'scheduled' AND due_at < now() AND waiting IS NULL AND unconfirmed IS NULL)),
        ('waiting_requests', (SELECT count(*) FROM tenant_purge.requests WHERE state = 'scheduled' AND (unconfirmed IS NOT NULL OR (waiting IS NOT NULL AND tenant <> ALL ($1) AND NOT $2)))),
        ('failed_requests', (SELECT count(*) FROM tenant_purge.requests WHERE state = 'failed')),
        ('owed_ledger_entries', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('ledger_entry', 'announcement', 'cancellation'))),
        ('owed_notices', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('notice', 'flush'))),
        ('restored_tenants', (SELECT count(*) FROM tenant_purge.restored)),
        ('paused', $2::int)) gauges(name, value)";
    Ok(sqlx::query_as(sql).bind(held).bind(is_paused).fetch_all(connection).await?)
}
