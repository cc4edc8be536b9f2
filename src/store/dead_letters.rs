//! The stored dead letters. Operators read them from this table rather than from RabbitMQ, because each read of a
//! message in a quorum queue counts toward that message's delivery limit.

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
    /// Its job ran out of attempts or rounds, or stopped making progress.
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
    /// Whether the request is still failed for this reason.
    pub open: bool,
    /// The command that an operator should run next.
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
                format!("The purge of tenant {tenant} gave up at {step}{attempts}")
            }
            (.., kind) => format!("A message was {kind}"),
        }
    }
}

/// Stores a dead letter, and returns whether it is new. `origin` is the failed job's id, or the hash of any other
/// message, so that a repeat is stored once.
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

/// Returns the dead letters whose id is below `before`, newest first.
pub async fn list(connection: &mut PgConnection, before: i64, limit: i64) -> Result<Vec<DeadLetter>> {
    let sql = "SELECT d.id, d.at, d.kind, r.tenant, d.failure,
                      coalesce(r.state = 'failed' AND r.job_id::text = d.origin, false) AS open
               FROM tenant_purge.dead_letters d
               LEFT JOIN tenant_purge.jobs j ON j.id = d.job_id
               LEFT JOIN tenant_purge.requests r ON r.id = j.request_id
               WHERE NOT d.discarded AND d.id < $1 ORDER BY d.id DESC LIMIT $2";
    let mut letters: Vec<DeadLetter> = sqlx::query_as(sql).bind(before).bind(limit).fetch_all(connection).await?;
    for letter in &mut letters {
        letter.next = match &letter.tenant {
            Some(tenant) if letter.open => command("retry", tenant),
            _ => command("dlq discard", &letter.id.to_string()),
        };
    }
    Ok(letters)
}

/// Hides a dead letter. Its row stays, so that a repeat of its message does not bring it back.
pub async fn discard(connection: &mut PgConnection, id: i64) -> Result<()> {
    sqlx::query("UPDATE tenant_purge.dead_letters SET discarded = true WHERE id = $1")
        .bind(id)
        .execute(connection)
        .await?;
    Ok(())
}
