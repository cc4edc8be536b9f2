//! Messages that have committed and are yet to be sent. Retry delays are spent here.

use sqlx::PgConnection;
use uuid::Uuid;

use super::lanes::Lane;
use crate::domain::fault::Result;
use crate::domain::message::Queue;

pub const CLAIM_LIMIT: usize = 200;

#[derive(sqlx::FromRow)]
pub struct Outgoing {
    pub queue: String,
    pub body: String,
}

pub async fn put(connection: &mut PgConnection, queue: &Queue, lane: &Lane) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.outbox (seq, job_id, queue, body, due_at) VALUES ($1, $2, $3, $4, $5)
               ON CONFLICT (seq) DO UPDATE SET queue = $3 WHERE $3 = 'dead-letter'";
    let query = sqlx::query(sql).bind(lane.seq).bind(lane.job_id).bind(queue.to_string());
    query.bind(lane.message().write()).bind(lane.due_at).execute(connection).await?;
    Ok(())
}

/// Removes due messages, which come back unless the caller commits. It may limit itself to some
/// `queues`, to all but some (`except`), and to the jobs of some requests (`only`).
pub async fn claim(
    connection: &mut PgConnection,
    queues: Option<&[String]>,
    except: &[String],
    only: Option<&[Uuid]>,
) -> Result<Vec<Outgoing>> {
    let sql = "WITH due AS MATERIALIZED (
                   SELECT seq FROM tenant_purge.outbox
                   WHERE due_at <= now() AND coalesce(queue = ANY ($1), true) AND queue <> ALL ($2)
                     AND ($3::uuid[] IS NULL OR job_id IN (SELECT id FROM tenant_purge.jobs WHERE request_id = ANY ($3)))
                   ORDER BY seq LIMIT $4 FOR UPDATE SKIP LOCKED)
               DELETE FROM tenant_purge.outbox o USING due WHERE o.seq = due.seq RETURNING queue, body";
    Ok(sqlx::query_as(sql).bind(queues).bind(except).bind(only).bind(CLAIM_LIMIT as i64).fetch_all(connection).await?)
}
