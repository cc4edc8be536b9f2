//! Schedules the recounts of completed requests, and the expiry of the saved keys that those recounts need.

use std::time::Duration;

use sqlx::PgConnection;
use uuid::Uuid;

use super::requests::Request;
use crate::domain::fault::Result;

/// Schedules the next recount that is still in the future. `after` lists the recounts' times, measured from completion.
///
/// If no recount is left, the saved keys expire now. Otherwise they are kept until a day after the last one is due, so
/// that they still expire if no watcher runs it.
pub async fn schedule_next(connection: &mut PgConnection, id: Uuid, after: &[Duration]) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests r SET (recount_at, keys_until) = (
                   SELECT min(at),
                          CASE WHEN r.keys_until IS NOT NULL THEN coalesce(max(at) + interval '1 day', now()) END
                   FROM unnest($2::float8[]) seconds,
                        LATERAL (SELECT finished_at + make_interval(secs => seconds)) due(at)
                   WHERE at > now())
               WHERE id = $1 AND recount_at IS NOT NULL";
    sqlx::query(sql).bind(id).bind(seconds(after)).execute(connection).await?;
    Ok(())
}

/// Schedules the first recount of a request that completes in this transaction. If `after` is empty, there is no
/// recount, and the saved keys are not kept.
pub async fn schedule_first(connection: &mut PgConnection, id: Uuid, after: &[Duration]) -> Result<Request> {
    let sql = "UPDATE tenant_purge.requests SET (recount_at, keys_until) = (
                   SELECT min(at), max(at) + interval '1 day'
                   FROM unnest($2::float8[]) seconds,
                        LATERAL (SELECT finished_at + make_interval(secs => seconds)) due(at))
               WHERE id = $1 RETURNING *";
    Ok(sqlx::query_as(sql).bind(id).bind(seconds(after)).fetch_one(connection).await?)
}

fn seconds(spans: &[Duration]) -> Vec<f64> {
    spans.iter().map(Duration::as_secs_f64).collect()
}

/// Takes a due recount, and hides it from other watchers for the time of `lease`.
pub async fn claim(connection: &mut PgConnection, lease: Duration) -> Result<Option<Request>> {
    let sql = "UPDATE tenant_purge.requests SET recount_at = now() + make_interval(secs => $1)
               WHERE id = (SELECT id FROM tenant_purge.requests
                           WHERE recount_at <= now() AND tenant_column = tenant_purge.tenant_column()
                           ORDER BY recount_at LIMIT 1 FOR UPDATE SKIP LOCKED)
               RETURNING *";
    Ok(sqlx::query_as(sql).bind(lease.as_secs_f64()).fetch_optional(connection).await?)
}

/// Marks expired saved keys as gone, and returns their requests. Saved keys that an open request is about to take over
/// do not expire.
pub async fn expire_keys(connection: &mut PgConnection) -> Result<Vec<Request>> {
    let sql = "UPDATE tenant_purge.requests r SET keys_until = NULL
               WHERE keys_until <= now() AND NOT EXISTS (
                   SELECT FROM tenant_purge.requests
                   WHERE tenant = r.tenant AND follows = r.id AND state IN ('scheduled', 'executing', 'failed'))
               RETURNING *";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}
