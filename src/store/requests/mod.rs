//! Requests, each of which is the decision to delete one tenant.
//!
//! A caller must hold the tenant's lock to record a decision, and the job's lock to record progress.

mod scheduled;

use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection, Row};
use uuid::Uuid;

pub use self::scheduled::*;
use super::tenant_table::TenantTable;
use crate::domain::blocker::{Blocker, Waiver};
use crate::domain::counts::{Removed, Totals};
use crate::domain::entry::Entry;
use crate::domain::fault::{Failure, Result};
use crate::domain::request::{Decision, RequestOptions, Standing, State};
use crate::domain::retention::Retention;
use crate::domain::tenant::{Fingerprint, Subject, TenantKey};

#[derive(Clone, sqlx::FromRow)]
pub struct Request {
    pub id: Uuid,
    pub number: i64,
    pub tenant: String,
    /// The tenant table and key column that the request is about. It is `None` for a request from before this was
    /// recorded, if the upgrade could not tell which table was meant.
    pub tenant_column: Option<String>,
    #[sqlx(json)]
    pub fingerprint: Fingerprint,
    pub state: State,
    pub with_parent: bool,
    pub reason: String,
    pub requested_by: String,
    pub requested_at: DateTime<Utc>,
    pub due_at: DateTime<Utc>,
    /// Why the request has not started although it is due.
    pub waiting: Option<String>,
    /// Why the request must not start until an operator has confirmed it.
    pub unconfirmed: Option<String>,
    /// What the last preflight found.
    #[sqlx(json)]
    pub blockers: Vec<Blocker>,
    #[sqlx(try_from = "i32")]
    pub failed_preflights: u32,
    #[sqlx(json)]
    pub waivers: Vec<Waiver>,
    /// The earlier purge of the same tenant. This is the request's own id if a restore has made it run twice.
    pub follows: Option<Uuid>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub job_id: Option<Uuid>,
    /// What the request has removed so far, over all its jobs.
    #[sqlx(json)]
    pub totals: Totals,
    /// The counts of rows and objects that the last verification left in place, because other tenants use them too.
    #[sqlx(json)]
    pub spared: Totals,
    #[sqlx(json(nullable))]
    pub failure: Option<Failure>,
    /// When retention began, if an earlier purge of this tenant has retained records.
    pub retained_since: Option<DateTime<Utc>>,
    #[sqlx(json(nullable))]
    pub retention: Option<Retention>,
    /// When the earliest retention period ends. It is cleared once a later request for the tenant has completed.
    pub expires_at: Option<DateTime<Utc>>,
    /// Until when the completed request's saved keys are kept. It is cleared when they expire.
    pub keys_until: Option<DateTime<Utc>>,
    /// When the completed purge is next counted again.
    pub recount_at: Option<DateTime<Utc>>,
    /// The tenant table's oid when the request completed. Another oid means that the table has been restored since.
    pub tenant_table_oid: Option<i64>,
}

impl Request {
    /// Describes the tenant to the participants. For a request that has not started, it assumes that the purge starts
    /// now.
    pub fn subject(&self, key: TenantKey) -> Subject {
        Subject {
            request: self.job_id.map(|_| self.id),
            with_parent: self.with_parent,
            // Retention is measured up to the purge's start, so that no period ends in the middle of a purge.
            retained_for: self.retained_for_at(self.started_at.unwrap_or_else(Utc::now)),
            was_purged: self.follows.is_some(),
            ..Subject::of(key)
        }
    }

    /// Returns how long the tenant's records will have been retained at the time `at`.
    pub fn retained_for_at(&self, at: DateTime<Utc>) -> Duration {
        let since = self.retention.as_ref().map(|retention| retention.since).or(self.retained_since);
        since.and_then(|since| (at - since).to_std().ok()).unwrap_or_default()
    }

    /// Whether this request has left the tenant's row in place for retained records, and they are still retained.
    pub fn keeps_row(&self) -> bool {
        self.expires_at.is_some() && self.retention.as_ref().is_some_and(|retention| retention.row_stays)
    }
}

pub async fn insert(
    connection: &mut PgConnection,
    tenants: &TenantTable,
    tenant: &str,
    fingerprint: &Fingerprint,
    decision: &Decision,
    terms: RequestOptions,
) -> Result<Request> {
    let sql = "INSERT INTO tenant_purge.requests
                   (id, tenant, tenant_column, fingerprint, reason, requested_by, requested_at, due_at, with_parent)
               VALUES ($1, $2, $3, $4, $5, $6, clock_timestamp(), now() + make_interval(secs => $7), $8) RETURNING *";
    let query = sqlx::query_as(sql).bind(Uuid::now_v7()).bind(tenant).bind(tenants.column()).bind(Json(fingerprint));
    let query = query.bind(&decision.reason).bind(&decision.by).bind(terms.after.as_secs_f64()).bind(terms.with_parent);
    Ok(query.fetch_one(connection).await?)
}

/// Recreates a scheduled request from its ledger entry, after a restore has lost it.
pub async fn insert_from_ledger(connection: &mut PgConnection, entry: &Entry) -> Result<Request> {
    let sql = "INSERT INTO tenant_purge.requests
                   (id, tenant, fingerprint, reason, requested_by, requested_at, due_at, with_parent)
               VALUES ($1, $2, $3, $4, $5, $6, $7, $8) RETURNING *";
    let query = sqlx::query_as(sql).bind(entry.request).bind(&entry.tenant).bind(Json(&entry.fingerprint));
    let query = query.bind(&entry.decision.reason).bind(&entry.decision.by).bind(entry.at);
    Ok(query.bind(entry.due_at.unwrap_or(entry.at)).bind(entry.with_parent).fetch_one(connection).await?)
}

pub async fn get(connection: &mut PgConnection, id: Uuid) -> Result<Request> {
    Ok(sqlx::query_as("SELECT * FROM tenant_purge.requests WHERE id = $1").bind(id).fetch_one(connection).await?)
}

pub async fn with_standing(connection: &mut PgConnection, id: Uuid) -> Result<(Request, Option<Standing>)> {
    let sql = "SELECT * FROM tenant_purge.requests LEFT JOIN tenant_purge.tenants USING (tenant) WHERE id = $1";
    let row = sqlx::query(sql).bind(id).fetch_one(connection).await?;
    Ok((Request::from_row(&row)?, row.try_get("standing")?))
}

/// Returns the requests that exist among `ids`, in the same order.
pub async fn get_all(connection: &mut PgConnection, ids: &[Uuid]) -> Result<Vec<Request>> {
    let sql =
        "SELECT r.* FROM unnest($1) WITH ORDINALITY given(id, at) JOIN tenant_purge.requests r USING (id) ORDER BY at";
    Ok(sqlx::query_as(sql).bind(ids).fetch_all(connection).await?)
}

/// Returns the latest request for a tenant key, which is the open one if there is any. Closed requests about another
/// tenant table are ignored.
pub async fn latest(connection: &mut PgConnection, tenant: &str) -> Result<Option<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests
               WHERE tenant = $1 AND (state IN ('scheduled', 'executing', 'failed')
                                      OR coalesce(tenant_column = tenant_purge.tenant_column(), true))
               ORDER BY number DESC LIMIT 1";
    Ok(sqlx::query_as(sql).bind(tenant).fetch_optional(connection).await?)
}

/// Returns all open requests and the last `closed` closed ones, oldest first.
pub async fn recent(connection: &mut PgConnection, closed: i64) -> Result<Vec<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests WHERE state IN ('scheduled', 'executing', 'failed')
               UNION ALL (SELECT * FROM tenant_purge.requests WHERE state IN ('cancelled', 'completed')
                          ORDER BY number DESC LIMIT $1)
               ORDER BY number";
    Ok(sqlx::query_as(sql).bind(closed).fetch_all(connection).await?)
}

/// Returns the requests whose number is below `before`, newest first.
pub async fn page(connection: &mut PgConnection, before: i64, limit: i64) -> Result<Vec<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests WHERE number < $1 ORDER BY number DESC LIMIT $2";
    Ok(sqlx::query_as(sql).bind(before).bind(limit).fetch_all(connection).await?)
}

/// Returns the requests that have crossed the boundary and not completed, the failed ones first.
pub async fn under_way(connection: &mut PgConnection, limit: i64) -> Result<Vec<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests WHERE state IN ('executing', 'failed')
               ORDER BY state DESC, number LIMIT $1";
    Ok(sqlx::query_as(sql).bind(limit).fetch_all(connection).await?)
}

/// Records that the request `id` follows the purge `earlier`. It takes over that purge's saved keys, so the earlier
/// one's recounts are dropped.
pub async fn set_follows(connection: &mut PgConnection, id: Uuid, earlier: Uuid) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET follows = CASE id WHEN $1 THEN $2 ELSE follows END, recount_at = NULL
               WHERE id IN ($1, $2)";
    sqlx::query(sql).bind(id).bind(earlier).execute(connection).await?;
    Ok(())
}

pub async fn cancel(connection: &mut PgConnection, id: Uuid) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests
               SET state = 'cancelled', waiting = NULL, failure = NULL, finished_at = now()
               WHERE id = $1 AND state IN ('scheduled', 'executing', 'failed')";
    sqlx::query(sql).bind(id).execute(connection).await?;
    Ok(())
}

/// Marks a scheduled or failed request as executing this job.
pub async fn execute(connection: &mut PgConnection, id: Uuid, job: Uuid) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests
               SET state = 'executing', job_id = $2, failure = NULL, waiting = NULL, blockers = '[]',
                   finished_at = NULL, started_at = coalesce(started_at, now())
               WHERE id = $1 AND state IN ('scheduled', 'failed') RETURNING id";
    sqlx::query(sql).bind(id).bind(job).fetch_one(connection).await?;
    Ok(())
}

/// Adds a participant's removals to the request's totals, unless the request has completed.
pub async fn record_removed(
    connection: &mut PgConnection,
    id: Uuid,
    participant: &str,
    removed: &Removed,
) -> Result<()> {
    let sql = "SELECT totals FROM tenant_purge.requests WHERE id = $1 AND state <> 'completed' FOR NO KEY UPDATE";
    let stored: Option<Json<Totals>> = sqlx::query_scalar(sql).bind(id).fetch_optional(&mut *connection).await?;
    let Some(before) = stored else { return Ok(()) };
    let mut totals = before.clone();
    totals.record(participant, removed);
    if totals != before {
        let sql = "UPDATE tenant_purge.requests SET totals = $2 WHERE id = $1";
        sqlx::query(sql).bind(id).bind(totals).execute(connection).await?;
    }
    Ok(())
}

pub async fn forget_totals(connection: &mut PgConnection, id: Uuid, participant: &str) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET totals = totals - $2 WHERE id = $1";
    sqlx::query(sql).bind(id).bind(participant).execute(connection).await?;
    Ok(())
}

pub async fn complete(
    connection: &mut PgConnection,
    id: Uuid,
    at: DateTime<Utc>,
    retention: Option<&Retention>,
    spared: &Totals,
) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests
               SET state = 'completed', finished_at = $2, retention = $3, expires_at = $4, spared = $5,
                   tenant_table_oid = (SELECT to_regclass(tenant_table)::oid::int8 FROM tenant_purge.settings)
               WHERE id = $1 AND state = 'executing' RETURNING id";
    let query = sqlx::query(sql).bind(id).bind(at).bind(retention.map(Json));
    query.bind(retention.and_then(Retention::expires_at)).bind(Json(spared)).fetch_one(connection).await?;
    Ok(())
}

/// Records that a new tenant has the tenant key of this completed request. It clears `tenant_table_oid`, so that a
/// later change of the table's oid does not make the new tenant's row look like the deleted one, restored.
pub async fn note_successor(connection: &mut PgConnection, id: Uuid) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET tenant_table_oid = NULL WHERE id = $1";
    sqlx::query(sql).bind(id).execute(connection).await?;
    Ok(())
}

pub async fn set_retained_since(connection: &mut PgConnection, id: Uuid, since: DateTime<Utc>) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET retained_since = $2 WHERE id = $1";
    sqlx::query(sql).bind(id).bind(since).execute(connection).await?;
    Ok(())
}

/// Clears `expires_at` on all of the tenant's requests, so that the watcher starts no purge when their retention
/// periods end.
pub async fn end_retention(connection: &mut PgConnection, tenant: &str) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET expires_at = NULL WHERE tenant = $1 AND expires_at IS NOT NULL";
    sqlx::query(sql).bind(tenant).execute(connection).await?;
    Ok(())
}

/// Whether the row with this tenant key is one that a purge has left in place for retained records.
pub async fn keeps_row(connection: &mut PgConnection, tenant: &str) -> Result<bool> {
    let sql = "SELECT * FROM tenant_purge.requests
               WHERE tenant = $1 AND expires_at IS NOT NULL AND tenant_column = tenant_purge.tenant_column()";
    let retaining: Vec<Request> = sqlx::query_as(sql).bind(tenant).fetch_all(connection).await?;
    Ok(retaining.iter().any(Request::keeps_row))
}

/// Returns a completed request whose retention period has ended, and whose tenant key has no open request.
pub async fn expired(connection: &mut PgConnection, tenant: Option<&str>) -> Result<Option<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests r WHERE expires_at <= now() AND coalesce(tenant = $1, true)
                 AND tenant_column = tenant_purge.tenant_column()
                 AND NOT EXISTS (SELECT FROM tenant_purge.requests
                                 WHERE tenant = r.tenant AND state IN ('scheduled', 'executing', 'failed'))
               ORDER BY expires_at LIMIT 1";
    Ok(sqlx::query_as(sql).bind(tenant).fetch_optional(connection).await?)
}

/// Marks the job's request as failed, but only if the job has failed and the request is still executing that job.
pub async fn fail(connection: &mut PgConnection, job: Uuid) -> Result<Option<Request>> {
    let sql = "UPDATE tenant_purge.requests r SET state = 'failed', failure = j.failure, finished_at = now()
               FROM tenant_purge.jobs j
               WHERE j.id = $1 AND j.state IN ('blocked', 'exhausted')
                 AND r.id = j.request_id AND r.job_id = j.id AND r.state = 'executing'
               RETURNING r.*";
    Ok(sqlx::query_as(sql).bind(job).fetch_optional(connection).await?)
}

/// Ends all the work that a copy has inherited from its original. Returns the requests that were open.
pub async fn void_all(connection: &mut PgConnection) -> Result<Vec<Request>> {
    let clear = "DELETE FROM tenant_purge.tenants;
                 UPDATE tenant_purge.requests SET recount_at = NULL, expires_at = NULL, keys_until = NULL
                 WHERE coalesce(recount_at, expires_at, keys_until) IS NOT NULL;
                 UPDATE tenant_purge.jobs SET state = 'void', ended_at = now() WHERE state = 'running';
                 DELETE FROM tenant_purge.lanes; DELETE FROM tenant_purge.outbox; DELETE FROM tenant_purge.owed";
    crate::database::run(connection, clear).await?;
    let sql = "UPDATE tenant_purge.requests
               SET state = 'cancelled', failure = NULL, waiting = NULL, finished_at = now()
               WHERE state IN ('scheduled', 'executing', 'failed') RETURNING *";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}
