//! Dead letters. They are shown from here, because looking into a quorum queue ages its messages.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::domain::fault::{Failure, Result};
use crate::domain::text::command;

/// Why a message was dead-lettered.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, sqlx::Type, strum::Display)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DeadLetterKind {
    /// Its job met a fault that needs an operator.
    Blocked,
    /// Its job ran out of attempts or rounds.
    Exhausted,
    /// It is not a message that this release can read.
    Unreadable,
    /// It reached the dead-letter queue although its job has not failed.
    Stray,
}

#[derive(Serialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct DeadLetter {
    pub id: i64,
    pub at: DateTime<Utc>,
    #[schema(value_type = String)]
    pub kind: DeadLetterKind,
    pub tenant: Option<String>,
    #[sqlx(json)]
    #[serde(flatten)]
    pub failure: Failure,
    /// Its request is still failed for this reason.
    pub open: bool,
    /// The command that deals with it.
    #[sqlx(skip)]
    pub next: String,
}

impl DeadLetter {
    pub fn headline(&self) -> String {
        let attempts = match self.failure.attempts {
            0 => String::new(),
            1 => " on its first attempt".to_owned(),
            several => format!(" after {several} attempts"),
        };
        match (&self.tenant, &self.failure.step, self.kind) {
            (Some(tenant), Some(step), DeadLetterKind::Blocked) => {
                format!("Tenant {tenant} was blocked at {step}{attempts}")
            }
            (Some(tenant), Some(step), DeadLetterKind::Exhausted) => {
                format!("Tenant {tenant} was given up at {step}{attempts}")
            }
            (.., kind) => format!("A message was {kind}"),
        }
    }
}

/// Returns whether it is new.
pub async fn add(
    connection: &mut PgConnection,
    origin: &str,
    job: Option<Uuid>,
    kind: DeadLetterKind,
    failure: &Failure,
) -> Result<bool> {
    let sql = "INSERT INTO tenant_purge.dead_letters (origin, job_id, kind, failure) VALUES ($1, $2, $3, $4)
               ON CONFLICT DO NOTHING";
    let done = sqlx::query(sql).bind(origin).bind(job).bind(kind).bind(Json(failure)).execute(connection).await?;
    Ok(done.rows_affected() > 0)
}

/// The newest first.
pub async fn list(connection: &mut PgConnection, before: i64, limit: i64) -> Result<Vec<DeadLetter>> {
    let sql = "SELECT d.id, d.at, d.kind, r.tenant, d.failure,
                      coalesce(r.state = 'failed' AND r.job_id::text = d.origin, false) AS open
               FROM tenant_purge.dead_letters d
               LEFT JOIN tenant_purge.jobs j ON j.id = d.job_id
               LEFT JOIN tenant_purge.requests r ON r.id = j.request_id
               WHERE NOT d.discarded AND d.id < $1 ORDER BY d.id DESC LIMIT $2";
    let mut letters: Vec<DeadLetter> = sqlx::query_as(sql).bind(before).bind(limit).fetch_all(connection).await?;
    for letter in &mut letters {
        letter.next = match letter.tenant.as_deref().filter(|_| letter.open) {
            Some(tenant) => command("retry", tenant),
            None => command("dlq discard", &letter.id.to_string()),
        };
    }
    Ok(letters)
}

/// It stays stored, so that a repeat of its message does not bring it back.
pub async fn discard(connection: &mut PgConnection, id: i64) -> Result<()> {
    sqlx::query("UPDATE tenant_purge.dead_letters SET discarded = true WHERE id = $1")
        .bind(id)
        .execute(connection)
        .await?;
    Ok(())
}
