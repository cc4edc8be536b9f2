//! What holds for the whole deployment.

use chrono::{DateTime, Utc};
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

/// Tells the SQL function `standing` where the tenants are.
pub async fn set_tenant_table(connection: &mut PgConnection, table: &str, key: &str, key_type: &str) -> Result<()> {
    let sql = "UPDATE tenant_purge.settings SET (tenant_table, key_column, key_type) = ($1, $2, $3)
               WHERE (tenant_table, key_column, key_type) IS DISTINCT FROM ($1, $2, $3)";
    sqlx::query(sql).bind(table).bind(key).bind(key_type).execute(connection).await?;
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
        ('failed_requests', (SELECT count(*) FROM tenant_purge.requests WHERE state = 'failed')),
        ('owed_ledger_entries', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' = 'ledger_entry')),
        ('owed_notices', (SELECT count(*) FROM tenant_purge.owed WHERE debt ->> 'kind' IN ('notice', 'flush'))),
        ('restored_tenants', (SELECT count(*) FROM tenant_purge.restored)),
        ('paused', (SELECT count(pause) FROM tenant_purge.settings))) gauges(name, value)";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}
