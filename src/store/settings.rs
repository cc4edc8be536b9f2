//! What holds for the whole deployment.

use chrono::{DateTime, Utc};
use serde_json::Value;
use sqlx::PgConnection;
use sqlx::types::Json;

use crate::domain::entry::Entry;
use crate::domain::fault::Result;
use crate::domain::gate::History;
use crate::domain::request::Decision;

pub async fn pause(connection: &mut PgConnection) -> Result<Option<Decision>> {
    let pause: Option<Json<Decision>> =
        sqlx::query_scalar("SELECT pause FROM tenant_purge.settings").fetch_one(connection).await?;
    Ok(pause.map(|pause| pause.0))
}

/// A tenant's holds and releases, and the pause.
pub async fn brakes(connection: &mut PgConnection, tenant: &str) -> Result<(History, Option<Decision>)> {
    let sql = "SELECT ARRAY(SELECT body FROM tenant_purge.entries WHERE tenant = $1 AND kind IN ('held', 'released') ORDER BY at),
                      pause FROM tenant_purge.settings";
    let (holds, pause): (Vec<Json<Entry>>, Option<Json<Decision>>) =
        sqlx::query_as(sql).bind(tenant).fetch_one(connection).await?;
    Ok((History(holds.into_iter().map(|entry| entry.0).collect()), pause.map(|pause| pause.0)))
}

pub async fn set_pause(connection: &mut PgConnection, pause: Option<&Decision>) -> Result<()> {
    sqlx::query("UPDATE tenant_purge.settings SET pause = $1").bind(pause.map(Json)).execute(connection).await?;
    Ok(())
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
    sqlx::query(sql).bind(table).bind(key).bind(key_type).bind(application).execute(connection).await?;
    Ok(())
}

/// The one clock by which decisions are ordered, wherever they are made.
pub async fn now(connection: &mut PgConnection) -> Result<DateTime<Utc>> {
    Ok(sqlx::query_scalar("SELECT clock_timestamp()").fetch_one(connection).await?)
}

/// Each gauge's name and value.
pub async fn gauges(connection: &mut PgConnection) -> Result<Vec<(String, f64)>> {
    let sql = "SELECT name, coalesce(value, 0)::float8 FROM (VALUES
        ('oldest_running_seconds', (SELECT extract(epoch FROM now() - min(started_at)) FROM tenant_purge.requests WHERE state = 'executing')),
        ('oldest_queued_seconds', (SELECT extract(epoch FROM now() - min(due_at)) FROM tenant_purge.lanes WHERE state = 'queued' AND due_at < now())),
        ('oldest_due_seconds', (SELECT extract(epoch FROM now() - min(due_at)) FROM tenant_purge.requests WHERE state = 'scheduled' AND due_at < now() AND waiting IS NULL)),
        ('failed_requests', (SELECT count(*) FROM tenant_purge.requests WHERE state = 'failed')),
        ('owed_ledger_entries', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('ledger_entry', 'cancellation'))),
        ('owed_notices', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('notice', 'flush'))),
        ('restored_tenants', (SELECT count(*) FROM tenant_purge.restored)),
        ('paused', (SELECT count(pause) FROM tenant_purge.settings))) gauges(name, value)";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}
