//! Pending deliveries: effects outside the control database, such as a ledger entry or a notice.
//!
//! Each is stored in the transaction that calls for it, and retried until it succeeds. The table is named `owed`, and
//! its column `debt` holds the payload.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::domain::entry::Entry;
use crate::domain::fault::Result;
use crate::domain::request::Decision;

/// What is to be delivered.
#[derive(Clone, Serialize, Deserialize, strum::Display)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Payload {
    LedgerEntry {
        entry: Box<Entry>,
    },
    /// Each database must close the request's authority, and drop its saved keys unless recounts still need them.
    Cleanup,
    Notice {
        body: serde_json::Value,
    },
    /// The cache flush, which tells the application to drop its cached access decisions.
    Flush {
        body: serde_json::Value,
    },
    /// A request was made through a SQL function, and still needs its ledger entry and its notice.
    Announcement,
    /// A request was cancelled through a SQL function, and the cancellation still needs its ledger entry and its
    /// notice.
    Cancellation(Decision),
}

impl Payload {
    /// Whether the ledger lacks an entry until this is delivered.
    pub fn is_for_the_ledger(&self) -> bool {
        matches!(self, Self::LedgerEntry { .. } | Self::Announcement | Self::Cancellation(_))
    }
}

#[derive(sqlx::FromRow)]
pub struct PendingDelivery {
    pub id: Uuid,
    pub tenant: String,
    pub request_id: Option<Uuid>,
    #[sqlx(json, rename = "debt")]
    pub payload: Payload,
    #[sqlx(try_from = "i32")]
    pub attempts: u32,
    pub last_fault: Option<String>,
}

pub async fn add(connection: &mut PgConnection, tenant: &str, request: Option<Uuid>, payload: &Payload) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.owed (id, tenant, request_id, debt) VALUES ($1, $2, $3, $4)";
    sqlx::query(sql).bind(Uuid::now_v7()).bind(tenant).bind(request).bind(Json(payload)).execute(connection).await?;
    Ok(())
}

/// Takes a few due deliveries of the requests in `only`, or of all requests, and hides them from other processes for
/// the time of `lease`.
pub async fn claim(
    connection: &mut PgConnection,
    only: Option<&[Uuid]>,
    lease: Duration,
) -> Result<Vec<PendingDelivery>> {
    let sql = "WITH due AS MATERIALIZED (
                   SELECT id FROM tenant_purge.owed
                   WHERE due_at <= now() AND ($1::uuid[] IS NULL OR request_id = ANY ($1))
                   ORDER BY due_at, id LIMIT 8 FOR UPDATE SKIP LOCKED)
               UPDATE tenant_purge.owed o SET attempts = attempts + 1, due_at = now() + make_interval(secs => $2)
               FROM due WHERE o.id = due.id RETURNING o.*";
    Ok(sqlx::query_as(sql).bind(only).bind(lease.as_secs_f64()).fetch_all(connection).await?)
}

/// Takes a tenant's pending ledger entries, whether or not they are due.
pub async fn claim_for_ledger(
    connection: &mut PgConnection,
    tenant: &str,
    lease: Duration,
) -> Result<Vec<PendingDelivery>> {
    let sql = "UPDATE tenant_purge.owed SET attempts = attempts + 1, due_at = now() + make_interval(secs => $2)
               WHERE tenant = $1 AND debt ->> 'kind' = 'ledger_entry' RETURNING *";
    Ok(sqlx::query_as(sql).bind(tenant).bind(lease.as_secs_f64()).fetch_all(connection).await?)
}

pub async fn postpone(connection: &mut PgConnection, id: Uuid, fault: &str, delay: Duration) -> Result<()> {
    let sql = "UPDATE tenant_purge.owed SET last_fault = $2, due_at = now() + make_interval(secs => $3) WHERE id = $1";
    sqlx::query(sql).bind(id).bind(fault).bind(delay.as_secs_f64()).execute(connection).await?;
    Ok(())
}

/// Makes the pending deliveries of these requests due at once.
pub async fn retry_now(connection: &mut PgConnection, requests: &[Uuid]) -> Result<()> {
    let sql = "UPDATE tenant_purge.owed SET last_fault = NULL, due_at = now() WHERE request_id = ANY ($1)";
    sqlx::query(sql).bind(requests).execute(connection).await?;
    Ok(())
}

/// Deletes a delivery that has succeeded. Returns false if another process has done so first.
pub async fn remove(connection: &mut PgConnection, id: Uuid) -> Result<bool> {
    let sql = "DELETE FROM tenant_purge.owed WHERE id = $1";
    Ok(sqlx::query(sql).bind(id).execute(connection).await?.rows_affected() > 0)
}

pub async fn of_tenants(connection: &mut PgConnection, tenants: &[&str]) -> Result<Vec<PendingDelivery>> {
    let sql = "SELECT * FROM tenant_purge.owed WHERE tenant = ANY ($1) ORDER BY id";
    Ok(sqlx::query_as(sql).bind(tenants).fetch_all(connection).await?)
}
