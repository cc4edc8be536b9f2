//! Handles one message: takes its lane, checks the authority, runs the step, and records the result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sqlx::PgConnection;

use super::step_result::{Outcome, StepResult};
use super::{ControlDatabase, Deployment, finalize, steps, transition};
use crate::domain::fault::{Fault, Result};
use crate::domain::message::Message;
use crate::domain::plan::Plan;
use crate::domain::step::Step;
use crate::metrics::METRICS;
use crate::store::authority::Authority;
use crate::store::lanes::{self, Lane};
use crate::store::{entries, jobs};

/// Runs the step that a message names, and records the result. Returns false if the message is late, repeated or
/// forged. An error means that the control database could not record anything, and calling again is safe.
pub async fn handle(deployment: &Deployment, message: &Message) -> Result<bool> {
    let Some((lane, context)) = take(deployment, message).await? else { return Ok(false) };
    run_and_record(deployment, &lane, context).await?;
    Ok(true)
}

// The spans of this crate have the level `warn`, so that a warning names its purge even where only warnings are logged.
#[tracing::instrument(
    name = "job",
    level = "warn",
    skip_all,
    fields(request = %lane.request_id, job = %lane.job_id, step = %lane.step, lane = lane.lane)
)]
async fn run_and_record(deployment: &Deployment, lane: &Lane, context: Result<JobContext>) -> Result<()> {
    METRICS.queue_lag.observe((lane.taken_at - lane.due_at).as_seconds_f64());
    let started = Instant::now();
    let work = async {
        let result = run_step(deployment, lane, context).await.unwrap_or_else(StepResult::from);
        transition::record(deployment, lane, result).await
    };
    tokio::select! {
        recorded = work => recorded?,
        () = keep_lease(&deployment.control, lane, deployment.limits().lease) => {}
    }
    METRICS.step_seconds.with_label_values(&[&lane.step.to_string()]).observe(started.elapsed().as_secs_f64());
    Ok(())
}

/// What a worker reads about the job in the transaction that takes the lane.
struct JobContext {
    plan: Arc<Plan>,
    authority: Result<Authority>,
    /// Whether the tenant is held, or all removal is paused.
    is_suspended: bool,
}

/// Takes the message's lane and counts the attempt, unless the message is not the lane's current one.
async fn take(deployment: &Deployment, message: &Message) -> Result<Option<(Lane, Result<JobContext>)>> {
    let lease = deployment.limits().lease;
    // If a crash loses this commit, the reconciler queues the lane again.
    let mut tx = deployment.control.begin_checked_asynchronous().await?;
    let Some(mut lane) = lanes::take(&mut tx, message, lease).await? else { return Ok(None) };
    let context = read_context(deployment, &mut tx, &lane).await;
    if !context.as_ref().is_ok_and(|context| context.authority.is_ok()) {
        // The error may have aborted the transaction, and the attempt must still be counted.
        tx.rollback().await?;
        tx = deployment.control.begin_checked_asynchronous().await?;
        let Some(taken_again) = lanes::take(&mut tx, message, lease).await? else { return Ok(None) };
        lane = taken_again;
    }
    tx.commit().await?;
    Ok(Some((lane, context)))
}

async fn read_context(deployment: &Deployment, tx: &mut PgConnection, lane: &Lane) -> Result<JobContext> {
    let job = jobs::get(tx, lane.job_id).await?.ok_or_else(Fault::superseded)?;
    let plan = deployment.stored_plans.get(tx, &job.plan).await?;
    let authority = Authority::check(tx, &deployment.tenants, &job).await;
    let is_suspended = match &authority {
        Ok(authority) => entries::history_with_pauses(tx, &authority.request().tenant).await?.suspended().is_some(),
        Err(_) => false,
    };
    Ok(JobContext { plan, authority, is_suspended })
}

async fn run_step(deployment: &Deployment, lane: &Lane, context: Result<JobContext>) -> Result<StepResult> {
    let JobContext { plan, authority, is_suspended } = context?;
    if is_suspended {
        return Ok(Outcome::Suspended.into());
    }
    if let Some(difference) = plan.configuration_difference(&deployment.own_plan) {
        return Ok(Outcome::HandedBack(difference).into());
    }
    if lane.attempts > deployment.limits().attempts.get() {
        return Err(Fault::transient("each worker that took this step died or froze"));
    }
    let authority = authority?;
    match &lane.step {
        Step::Prepare => steps::prepare(deployment, &authority, &plan, lane).await,
        Step::Remove(name) => steps::remove(&deployment.participants, &authority, &plan, name, lane).await,
        Step::Verify | Step::Finalize => finalize::verify_and_complete(deployment, &authority, &plan, lane).await,
    }
}

/// Keeps renewing the lane's lease, and never returns. If the renewals fail, the reconciler gives the lane to another
/// worker, and this worker can no longer advance it.
async fn keep_lease(control: &ControlDatabase, lane: &Lane, lease: Duration) {
    loop {
        tokio::time::sleep(lease / 4).await;
        if let Err(fault) = lanes::renew(&control.database, lane, lease).await {
            tracing::warn!(%fault, "cannot renew a lane's lease");
        }
    }
}
