//! Jobs, each of which is one run of a request, and the plans that they follow.

use std::time::Duration;

use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::domain::fault::{Failure, Result};
use crate::domain::plan::Plan;
use crate::domain::step::Position;

#[derive(Clone, Copy, Debug, PartialEq, sqlx::Type, strum::Display)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobState {
    Running,
    Completed,
    /// The job met a fault that needs an operator.
    Blocked,
    /// The job ran out of attempts or rounds, or stopped making progress.
    Exhausted,
    /// The job was ended from outside, as when its database was adopted as a copy.
    Void,
}

#[derive(sqlx::FromRow)]
pub struct Job {
    pub id: Uuid,
    pub request_id: Uuid,
    /// The job's number within its request, from 1. Each retry makes the next.
    pub number: i32,
    /// The digest of the job's plan.
    pub plan: String,
    pub state: JobState,
    #[sqlx(json)]
    pub position: Position,
    #[sqlx(json(nullable))]
    pub failure: Option<Failure>,
}

/// Stores a plan, unless an equal one is stored already, and returns its digest.
pub async fn store_plan(connection: &mut PgConnection, plan: &Plan) -> Result<String> {
    let digest = plan.digest();
    let sql = "INSERT INTO tenant_purge.plans VALUES ($1, $2) ON CONFLICT DO NOTHING";
    sqlx::query(sql).bind(&digest).bind(Json(plan)).execute(connection).await?;
    Ok(digest)
}

pub async fn plan(connection: &mut PgConnection, digest: &str) -> Result<Plan> {
    let sql = "SELECT body FROM tenant_purge.plans WHERE digest = $1";
    Ok(sqlx::query_scalar::<_, Json<Plan>>(sql).bind(digest).fetch_one(connection).await?.0)
}

pub async fn all_plans(connection: &mut PgConnection) -> Result<Vec<Plan>> {
    read_plans(connection, "SELECT body FROM tenant_purge.plans").await
}

/// Returns the plans that a copy has inherited from its original. They name the stores that it must never purge.
pub async fn inherited_plans(connection: &mut PgConnection) -> Result<Vec<Plan>> {
    read_plans(connection, "SELECT body FROM tenant_purge.plans WHERE inherited").await
}

async fn read_plans(connection: &mut PgConnection, sql: &'static str) -> Result<Vec<Plan>> {
    let plans: Vec<Json<Plan>> = sqlx::query_scalar(sql).fetch_all(connection).await?;
    Ok(plans.into_iter().map(|plan| plan.0).collect())
}

pub async fn mark_plans_inherited(connection: &mut PgConnection) -> Result<()> {
    sqlx::query("UPDATE tenant_purge.plans SET inherited = true").execute(connection).await?;
    Ok(())
}

pub async fn insert(connection: &mut PgConnection, request: Uuid, plan: &str, position: &Position) -> Result<Uuid> {
    let sql = "INSERT INTO tenant_purge.jobs (id, request_id, number, plan, position)
               SELECT $1, $2, count(*) + 1, $3, $4 FROM tenant_purge.jobs WHERE request_id = $2 RETURNING id";
    let query = sqlx::query_scalar(sql).bind(Uuid::now_v7()).bind(request).bind(plan).bind(Json(position));
    Ok(query.fetch_one(connection).await?)
}

pub async fn get(connection: &mut PgConnection, id: Uuid) -> Result<Option<Job>> {
    Ok(sqlx::query_as("SELECT * FROM tenant_purge.jobs WHERE id = $1").bind(id).fetch_optional(connection).await?)
}

pub async fn get_all(connection: &mut PgConnection, ids: &[Uuid]) -> Result<Vec<Job>> {
    Ok(sqlx::query_as("SELECT * FROM tenant_purge.jobs WHERE id = ANY ($1)").bind(ids).fetch_all(connection).await?)
}

/// Locks the job, if it is running. Every change to a job's lanes, other than taking one or renewing its lease, is made
/// under this lock.
pub async fn lock_running(connection: &mut PgConnection, id: Uuid) -> Result<Option<Job>> {
    let sql = "SELECT * FROM tenant_purge.jobs WHERE id = $1 AND state = 'running' FOR NO KEY UPDATE";
    Ok(sqlx::query_as(sql).bind(id).fetch_optional(connection).await?)
}

/// Locks one running job that has an overdue lane. A queued lane does not count while its message is still in the
/// outbox. Jobs that another process has locked are skipped.
pub async fn lock_overdue(connection: &mut PgConnection) -> Result<Option<Job>> {
    let sql = "SELECT * FROM tenant_purge.jobs
               WHERE state = 'running' AND id IN (
                   SELECT job_id FROM tenant_purge.lanes l WHERE state <> 'parked' AND overdue_at < now()
                   AND (state = 'taken' OR NOT EXISTS (SELECT FROM tenant_purge.outbox o WHERE o.seq = l.seq)))
               LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED";
    Ok(sqlx::query_as(sql).fetch_optional(connection).await?)
}

pub async fn save(connection: &mut PgConnection, job: &Job) -> Result<()> {
    let sql = "UPDATE tenant_purge.jobs SET plan = $2, position = $3, state = $4, failure = $5,
                   ended_at = CASE WHEN $4 <> 'running' THEN now() END
               WHERE id = $1";
    let query = sqlx::query(sql).bind(job.id).bind(&job.plan).bind(Json(&job.position)).bind(job.state);
    query.bind(job.failure.as_ref().map(Json)).execute(connection).await?;
    Ok(())
}

/// Returns the jobs that failed more than `ago` before now, and whose requests are still marked as executing. A request
/// is marked as failed when its job's dead letter arrives, so those dead letters have probably been lost.
pub async fn with_lost_dead_letter(connection: &mut PgConnection, ago: Duration) -> Result<Vec<Job>> {
    let sql = "SELECT j.* FROM tenant_purge.requests r JOIN tenant_purge.jobs j ON j.id = r.job_id
               WHERE r.state = 'executing' AND j.state IN ('blocked', 'exhausted')
                 AND j.ended_at < now() - make_interval(secs => $1)";
    Ok(sqlx::query_as(sql).bind(ago.as_secs_f64()).fetch_all(connection).await?)
}

/// Returns the tenant key of each executing or failed request, with the tenant table that its job's plan names. This
/// also works on the schema of an earlier release, whose requests do not record their table.
pub async fn tenant_tables_under_way(connection: &mut PgConnection) -> Result<Vec<(String, String)>> {
    let sql = "SELECT tenant, p.body #>> '{sections, tenants, table}' FROM tenant_purge.requests r
               JOIN tenant_purge.jobs j ON j.id = r.job_id JOIN tenant_purge.plans p ON p.digest = j.plan
               WHERE r.state IN ('executing', 'failed')";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}
