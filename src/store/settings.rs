//! The one row of settings for the whole deployment, which the SQL functions read in place of `purge.toml`.

use chrono::{DateTime, Utc};
use serde_json::Value;
use sqlx::PgConnection;

use crate::domain::fault::Result;

/// Takes the lock that serializes decisions about the whole deployment, such as a pause.
pub async fn lock(connection: &mut PgConnection) -> Result<()> {
    sqlx::query("SELECT FROM tenant_purge.settings FOR NO KEY UPDATE").execute(connection).await?;
    Ok(())
}

/// Returns the tenant table and key column that this database is bound to, such as `public.workspaces.id`, or `None`
/// before the first `migrate`. It does not call the SQL function of the same name, which a schema before version 3
/// lacks.
pub async fn tenant_column(connection: &mut PgConnection) -> Result<Option<String>> {
    let sql = "SELECT tenant_table || '.' || key_column FROM tenant_purge.settings WHERE tenant_table IS NOT NULL";
    Ok(sqlx::query_scalar(sql).fetch_optional(connection).await?)
}

/// Looks up the key column that `publish` stored by its table's oid and its column number, which a rename does not
/// change. Returns that oid and the column's current name, or `None` if the column has been dropped.
pub async fn key_column_now(connection: &mut PgConnection) -> Result<Option<(i64, String)>> {
    let sql = "SELECT attrelid::int8, attname::text FROM tenant_purge.settings
               JOIN pg_attribute ON (attrelid, attnum) = (key_relation::oid, key_attnum) AND NOT attisdropped";
    Ok(sqlx::query_as(sql).fetch_optional(connection).await?)
}

/// Stores the tenant table, its key column and that column's type, with the other settings that the SQL functions need.
pub async fn publish(
    connection: &mut PgConnection,
    [table, key, key_type]: [&str; 3],
    application: Value,
) -> Result<()> {
    let sql = "UPDATE tenant_purge.settings SET (tenant_table, key_column, key_type, application) = ($1, $2, $3, new)
               FROM (SELECT $4::jsonb || jsonb_build_object(
                         'search_path', coalesce(string_agg(quote_ident(name), ', '), 'pg_catalog'))
                     FROM unnest(current_schemas(false)) name) published(new)
               WHERE (tenant_table, key_column, key_type, application) IS DISTINCT FROM ($1, $2, $3, new)";
    sqlx::query(sql).bind(table).bind(key).bind(key_type).bind(application).execute(&mut *connection).await?;
    let sql = "UPDATE tenant_purge.settings SET (key_relation, key_attnum) = (attrelid, attnum) FROM pg_attribute
               WHERE attrelid = tenant_table::regclass AND attname = key_column
                 AND (key_relation::oid, key_attnum) IS DISTINCT FROM (attrelid, attnum)";
    sqlx::query(sql).execute(connection).await?;
    Ok(())
}

/// Returns the control database's time. Decisions are ordered by this one clock, whichever host makes them.
pub async fn now(connection: &mut PgConnection) -> Result<DateTime<Utc>> {
    Ok(sqlx::query_scalar("SELECT clock_timestamp()").fetch_one(connection).await?)
}
