//! Dead letters. They are shown from here, because looking into a quorum queue ages its messages.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::domain::fault::{Failure, Result};

#[derive(Serialize, sqlx::FromRow)]
pub struct DeadLetter {
    pub id: i64,
    pub at: DateTime<Utc>,
    pub kind: String,
    pub tenant: Option<String>,
    #[sqlx(json)]
    #[serde(flatten)]
    pub failure: Failure,
    /// Its request is still failed for this reason.
    pub open: bool,
}

/// Returns whether it is new.
pub async fn add(
    connection: &mut PgConnection,
    origin: &str,
    job: Option<Uuid>,
    kind: &str,
    failure: &Failure,
) -> Result<bool> {
    let sql = "INSERT INTO tenant_purge.dead_letters (origin, job_id, kind, failure) VALUES ($1, $2, $3, $4)
               ON CONFLICT DO NOTHING";
    let done = sqlx::query(sql).bind(origin).bind(job).bind(kind).bind(Json(failure)).execute(connection).await?;
    Ok(done.rows_affected() > 0)
}

/// The newest first.
pub async fn list(connection: &mut PgConnection, limit: i64) -> Result<Vec<DeadLetter>> {
    let sql = "SELECT d.id, d.at, d.kind, r.tenant, d.failure,
                      coalesce(r.state = 'failed' AND r.job_id::text = d.origin, false) AS open
               FROM tenant_purge.dead_letters d
               LEFT JOIN tenant_purge.jobs j ON j.id = d.job_id
               LEFT JOIN tenant_purge.requests r ON r.id = j.request_id
               ORDER BY d.id DESC LIMIT $1";
    Ok(sqlx::query_as(sql).bind(limit).fetch_all(connection).await?)
}
