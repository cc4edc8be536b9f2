//! The control database's copy of the ledger, and its list of deleted tenants whose rows are back.

use std::collections::{HashMap, HashSet};

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;
use sqlx::types::Json;

use crate::domain::entry::{ALL_TENANTS, Entry, Suspension};
use crate::domain::fault::Result;
use crate::domain::gate::History;

/// A deleted tenant whose row is back, and that waits for an operator.
#[derive(Serialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct Restored {
    pub tenant: String,
    pub noticed_at: DateTime<Utc>,
}

/// Stores an entry, and returns whether it is new.
pub async fn add(connection: &mut PgConnection, entry: &Entry) -> Result<bool> {
    let sql = "INSERT INTO tenant_purge.entries (path, tenant, kind, request_id, at, body)
               VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING";
    let query = sqlx::query(sql)
        .bind(entry.path())
        .bind(&entry.tenant)
        .bind(entry.kind.to_string())
        .bind(entry.request)
        .bind(entry.at)
        .bind(Json(entry));
    Ok(query.execute(connection).await?.rows_affected() > 0)
}

async fn of_tenants(connection: &mut PgConnection, tenants: &[&str]) -> Result<Vec<Entry>> {
    let sql = "SELECT body FROM tenant_purge.entries WHERE tenant = ANY ($1) ORDER BY at";
    let bodies: Vec<Json<Entry>> = sqlx::query_scalar(sql).bind(tenants).fetch_all(connection).await?;
    Ok(bodies.into_iter().map(|body| body.0).collect())
}

pub async fn history(connection: &mut PgConnection, tenant: &str) -> Result<History> {
    of_tenants(connection, &[tenant]).await.map(History)
}

pub async fn history_with_pauses(connection: &mut PgConnection, tenant: &str) -> Result<History> {
    of_tenants(connection, &[tenant, ALL_TENANTS]).await.map(History)
}

/// Returns the history of each of these tenant keys that has an entry.
pub async fn histories(connection: &mut PgConnection, tenants: &[String]) -> Result<HashMap<String, History>> {
    let tenants: Vec<&str> = tenants.iter().map(String::as_str).collect();
    let mut histories = HashMap::<String, History>::new();
    for entry in of_tenants(connection, &tenants).await? {
        histories.entry(entry.tenant.clone()).or_default().0.push(entry);
    }
    Ok(histories)
}

pub async fn pauses(connection: &mut PgConnection) -> Result<Vec<Suspension>> {
    Ok(history(connection, ALL_TENANTS).await?.pauses())
}

/// Returns the tenant keys whose requests disagree with the ledger, as they can after a restore. That is so if the
/// tenant's latest entry about a request is `requested` but the request is missing, or if a request is `scheduled`
/// although the ledger says that it has started or been withdrawn.
pub async fn tenants_with_rewound_requests(connection: &mut PgConnection) -> Result<Vec<String>> {
    let sql = "SELECT tenant FROM tenant_purge.entries e
               WHERE kind = 'requested' AND NOT EXISTS (SELECT FROM tenant_purge.requests WHERE id = e.request_id)
                 AND NOT EXISTS (SELECT FROM tenant_purge.entries
                                 WHERE tenant = e.tenant AND request_id IS NOT NULL AND at > e.at)
               UNION SELECT r.tenant FROM tenant_purge.requests r JOIN tenant_purge.entries e USING (tenant)
               WHERE r.state = 'scheduled' AND e.request_id = r.id AND e.kind <> 'requested'";
    Ok(sqlx::query_scalar(sql).fetch_all(connection).await?)
}

pub async fn get(connection: &mut PgConnection, path: &str) -> Result<Entry> {
    let sql = "SELECT body FROM tenant_purge.entries WHERE path = $1";
    Ok(sqlx::query_scalar::<_, Json<Entry>>(sql).bind(path).fetch_one(connection).await?.0)
}

/// Returns the entries whose number is below `before`, each with its number. The one stored last comes first.
pub async fn page(connection: &mut PgConnection, before: i64, limit: i64) -> Result<Vec<(i64, Entry)>> {
    let sql = "SELECT number, body FROM tenant_purge.entries WHERE number < $1 ORDER BY number DESC LIMIT $2";
    let rows: Vec<(i64, Json<Entry>)> = sqlx::query_as(sql).bind(before).bind(limit).fetch_all(connection).await?;
    Ok(rows.into_iter().map(|(number, body)| (number, body.0)).collect())
}

pub async fn paths(connection: &mut PgConnection) -> Result<HashSet<String>> {
    Ok(sqlx::query_scalar("SELECT path FROM tenant_purge.entries").fetch_all(connection).await?.into_iter().collect())
}

/// Returns the path of the newest entry, and whether the entry at the path `earlier` is still there. The caller passes
/// a path that it has seen before. Entries are only ever added, so if that one is gone, the database has been restored.
pub async fn newest(connection: &mut PgConnection, earlier: Option<&str>) -> Result<(Option<String>, bool)> {
    let sql = "SELECT (SELECT path FROM tenant_purge.entries ORDER BY number DESC LIMIT 1),
                      $1::text IS NULL OR EXISTS (SELECT FROM tenant_purge.entries WHERE path = $1)";
    Ok(sqlx::query_as(sql).bind(earlier).fetch_one(connection).await?)
}

/// Returns every tenant key under which a tenant has been deleted.
pub async fn deleted(connection: &mut PgConnection) -> Result<Vec<String>> {
    let sql = "SELECT DISTINCT tenant FROM tenant_purge.entries WHERE kind IN ('intent', 'completed')";
    Ok(sqlx::query_scalar(sql).fetch_all(connection).await?)
}

/// Returns every hold that is in force, with its tenant key.
pub async fn holds(connection: &mut PgConnection) -> Result<Vec<(String, Suspension)>> {
    let sql = "SELECT DISTINCT tenant FROM tenant_purge.entries WHERE kind = 'held' ORDER BY 1";
    let tenants: Vec<String> = sqlx::query_scalar(sql).fetch_all(&mut *connection).await?;
    let histories = histories(connection, &tenants).await?;
    let mut all = Vec::new();
    for tenant in tenants {
        let holds = histories.get(&tenant).map(History::holds).unwrap_or_default();
        all.extend(holds.into_iter().map(|hold| (tenant.clone(), hold)));
    }
    Ok(all)
}

pub async fn is_restored(connection: &mut PgConnection, tenant: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM tenant_purge.restored WHERE tenant = $1)";
    Ok(sqlx::query_scalar(sql).bind(tenant).fetch_one(connection).await?)
}

/// Adds a tenant to the list of those that are back, or takes it off. Returns whether the list changed.
pub async fn set_restored(connection: &mut PgConnection, tenant: &str, is_back: bool) -> Result<bool> {
    let sql = if is_back {
        "INSERT INTO tenant_purge.restored (tenant) VALUES ($1) ON CONFLICT DO NOTHING"
    } else {
        "DELETE FROM tenant_purge.restored WHERE tenant = $1"
    };
    Ok(sqlx::query(sql).bind(tenant).execute(connection).await?.rows_affected() > 0)
}

/// Returns a page of the deleted tenants whose rows are back, in the order of their keys.
pub async fn restored(connection: &mut PgConnection, after: &str, limit: i64) -> Result<Vec<Restored>> {
    let sql = "SELECT * FROM tenant_purge.restored WHERE tenant > $1 ORDER BY tenant LIMIT $2";
    Ok(sqlx::query_as(sql).bind(after).bind(limit).fetch_all(connection).await?)
}

/// Deletes the entries and the list of restored tenants that a copy has inherited from its original.
pub async fn void_all(connection: &mut PgConnection) -> Result<()> {
    Ok(crate::database::run(connection, "DELETE FROM tenant_purge.entries; DELETE FROM tenant_purge.restored").await?)
}
