//! The transactional outbox: messages that have been committed and are not yet published. A message that is retried
//! after a delay waits here until it is due.

use sqlx::PgConnection;
use uuid::Uuid;

use super::lanes::Lane;
use crate::domain::fault::Result;
use crate::domain::message::Queue;

/// The most messages that one call of `claim` returns.
pub const CLAIM_LIMIT: usize = 200;

#[derive(sqlx::FromRow)]
pub struct Outgoing {
    pub queue: String,
    pub body: String,
}

/// Adds the lane's current message. If the outbox has it already, nothing changes, unless `queue` is the dead-letter
/// queue: the message is then redirected there.
pub async fn put(connection: &mut PgConnection, queue: &Queue, lane: &Lane) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.outbox (seq, job_id, queue, body, due_at) VALUES ($1, $2, $3, $4, $5)
               ON CONFLICT (seq) DO UPDATE SET queue = $3 WHERE $3 = 'dead-letter'";
    let query = sqlx::query(sql).bind(lane.seq).bind(lane.job_id).bind(queue.to_string());
    query.bind(lane.message().write()).bind(lane.due_at).execute(connection).await?;
    Ok(())
}

/// Deletes and returns messages that are due. They stay in the outbox unless the caller commits.
///
/// Only messages for `queues` and of the requests in `only` are claimed, where `None` means all. Messages for the
/// queues in `except` are left.
pub async fn claim(
    connection: &mut PgConnection,
    queues: Option<&[String]>,
    except: &[String],
    only: Option<&[Uuid]>,
) -> Result<Vec<Outgoing>> {
    let sql = "WITH due AS MATERIALIZED (
                   SELECT seq FROM tenant_purge.outbox
                   WHERE due_at <= now() AND coalesce(queue = ANY ($1), true) AND queue <> ALL ($2)
                     AND ($3::uuid[] IS NULL
                          OR job_id IN (SELECT id FROM tenant_purge.jobs WHERE request_id = ANY ($3)))
                   ORDER BY seq LIMIT $4 FOR UPDATE SKIP LOCKED)
               DELETE FROM tenant_purge.outbox o USING due WHERE o.seq = due.seq RETURNING queue, body";
    Ok(sqlx::query_as(sql).bind(queues).bind(except).bind(only).bind(CLAIM_LIMIT as i64).fetch_all(connection).await?)
}
