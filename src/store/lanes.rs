//! Lanes. A lane is one chain of messages, and a step runs in one lane or several.
//!
//! A worker holds a lane by a short lease that it keeps renewing. A database lock would free the lane sooner when the
//! worker dies. But it would never free it when the worker freezes, and it would need a transaction that stays open for
//! the whole batch.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::database::Database;
use crate::domain::fault::Result;
use crate::domain::message::{self, Message};
use crate::domain::step::Step;

/// What a lane carries from one message to the next. It is stored as JSON.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Where the participant's next batch starts, in a format of the participant's own.
    pub cursor: Option<Value>,
    /// The number of batches in a row that made no progress.
    pub idle: u32,
    /// The number of messages in a row that no worker took, so that the lane was queued again.
    pub revivals: u32,
    /// When a worker first handed the lane back because its configuration differs from the job's plan, if no worker has
    /// run the lane since.
    pub handed_back_since: Option<DateTime<Utc>>,
    /// Why the lane is waiting, for `status`.
    pub waiting: Option<String>,
    pub pace: Pace,
}

/// How fast a lane is going, as of its last batch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pace {
    /// The rows or objects removed per second.
    pub rate: f64,
    /// An estimate of what the whole participant still has to remove.
    pub left: Option<u64>,
    /// Why the participant has asked for a pause between batches.
    pub slowed: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum LaneState {
    /// The lane's current message is in the outbox or in a queue.
    Queued,
    /// A worker has the lease, and is running the lane's step.
    Taken,
    /// The lane has split its work among other lanes, and waits for the last of them to end.
    Parked,
}

#[derive(Clone, sqlx::FromRow)]
pub struct Lane {
    pub job_id: Uuid,
    pub lane: i32,
    #[sqlx(try_from = "String")]
    pub step: Step,
    /// The sequence number of the lane's current message. Any other message for the lane is ignored.
    pub seq: i64,
    pub state: LaneState,
    #[sqlx(json)]
    pub progress: Progress,
    #[sqlx(try_from = "i32")]
    pub attempts: u32,
    pub due_at: DateTime<Utc>,
    /// When the lane was taken, by the database's clock. Only `take` fills this in.
    #[sqlx(default)]
    pub taken_at: DateTime<Utc>,
    /// The job's request. Only `take` fills this in.
    #[sqlx(default)]
    pub request_id: Uuid,
}

impl Lane {
    pub fn new(job_id: Uuid, lane: i32, step: Step, cursor: Option<Value>) -> Self {
        let progress = Progress { cursor, ..Progress::default() };
        Self {
            job_id,
            lane,
            step,
            seq: 0,
            state: LaneState::Queued,
            progress,
            attempts: 0,
            due_at: DateTime::UNIX_EPOCH,
            taken_at: DateTime::UNIX_EPOCH,
            request_id: Uuid::nil(),
        }
    }

    pub fn message(&self) -> Message {
        Message { version: message::VERSION, job: self.job_id, step: self.step.clone(), lane: self.lane, seq: self.seq }
    }
}

/// Queues the lane under a new sequence number, so that every earlier message for it is ignored. The lane is due after
/// `delay`, and overdue if no worker takes it within `lost_after` of that.
pub async fn queue(connection: &mut PgConnection, lane: &Lane, delay: Duration, lost_after: Duration) -> Result<Lane> {
    let sql = "INSERT INTO tenant_purge.lanes (job_id, lane, step, seq, state, progress, attempts, due_at, overdue_at)
               VALUES ($1, $2, $3, nextval('tenant_purge.message_numbers'), 'queued', $4, $5,
                       now() + make_interval(secs => $6), now() + make_interval(secs => $7))
               ON CONFLICT (job_id, lane) DO UPDATE SET (step, seq, state, progress, attempts, due_at, overdue_at) =
                   ($3, excluded.seq, 'queued', $4, $5, excluded.due_at, excluded.overdue_at)
               RETURNING *";
    let query = sqlx::query_as(sql).bind(lane.job_id).bind(lane.lane).bind(lane.step.to_string());
    let query = query.bind(Json(&lane.progress)).bind(lane.attempts as i32);
    Ok(query.bind(delay.as_secs_f64()).bind((delay + lost_after).as_secs_f64()).fetch_one(connection).await?)
}

/// Takes the lane and counts the attempt. Returns `None` if this is not the lane's current message, or if another
/// worker has taken it first.
pub async fn take(connection: &mut PgConnection, message: &Message, lease: Duration) -> Result<Option<Lane>> {
    let sql = "UPDATE tenant_purge.lanes
               SET state = 'taken', attempts = attempts + 1, overdue_at = now() + make_interval(secs => $5)
               WHERE (job_id, lane, step, seq) = ($1, $2, $3, $4) AND state = 'queued' AND due_at <= now()
               RETURNING *, now() AS taken_at, (SELECT request_id FROM tenant_purge.jobs WHERE id = $1)";
    let query = sqlx::query_as(sql).bind(message.job).bind(message.lane).bind(message.step.to_string());
    Ok(query.bind(message.seq).bind(lease.as_secs_f64()).fetch_optional(connection).await?)
}

/// Extends the lease. This runs outside a transaction, so that a worker which freezes here holds no lock.
pub async fn renew(database: &Database, lane: &Lane, lease: Duration) -> Result<()> {
    let Lane { job_id, lane, seq, .. } = lane;
    let seconds = lease.as_secs_f64();
    let sql = format!(
        "UPDATE tenant_purge.lanes SET overdue_at = now() + make_interval(secs => {seconds})
         WHERE (job_id, lane, seq) = ('{job_id}', {lane}, {seq})"
    );
    database.run(sql).await
}

pub async fn of_jobs(connection: &mut PgConnection, jobs: &[Uuid]) -> Result<Vec<Lane>> {
    let sql = "SELECT * FROM tenant_purge.lanes WHERE job_id = ANY ($1) ORDER BY lane";
    Ok(sqlx::query_as(sql).bind(jobs).fetch_all(connection).await?)
}

/// Locks the job's lanes whose lease has run out, or whose message was never taken.
pub async fn lock_overdue(connection: &mut PgConnection, job: Uuid) -> Result<Vec<Lane>> {
    let sql =
        "SELECT * FROM tenant_purge.lanes WHERE job_id = $1 AND state <> 'parked' AND overdue_at < now() FOR UPDATE";
    Ok(sqlx::query_as(sql).bind(job).fetch_all(connection).await?)
}

/// Returns the queued lanes of the requests in `only`, or of all requests.
pub async fn queued(connection: &mut PgConnection, only: Option<&[Uuid]>) -> Result<Vec<Lane>> {
    let sql = "SELECT l.* FROM tenant_purge.lanes l JOIN tenant_purge.jobs j ON j.id = l.job_id
               WHERE l.state = 'queued' AND ($1::uuid[] IS NULL OR j.request_id = ANY ($1))";
    Ok(sqlx::query_as(sql).bind(only).fetch_all(connection).await?)
}

pub async fn park(connection: &mut PgConnection, lane: &Lane) -> Result<()> {
    let sql =
        "UPDATE tenant_purge.lanes SET state = 'parked', progress = $3, attempts = 0 WHERE (job_id, lane) = ($1, $2)";
    sqlx::query(sql).bind(lane.job_id).bind(lane.lane).bind(Json(&lane.progress)).execute(connection).await?;
    Ok(())
}

/// Deletes one lane of the job, or all its lanes if `lane` is `None`.
pub async fn end(connection: &mut PgConnection, job: Uuid, lane: Option<i32>) -> Result<()> {
    let sql = "DELETE FROM tenant_purge.lanes WHERE job_id = $1 AND coalesce(lane = $2, true)";
    sqlx::query(sql).bind(job).bind(lane).execute(connection).await?;
    Ok(())
}
