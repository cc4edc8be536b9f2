//! Handles one message: takes its lane, checks the authority, does the step's work, and settles.

use std::time::Instant;

use super::transition::{self, Outcome, Turn};
use super::{Deployment, decisions, finalize, steps};
use crate::database;
use crate::domain::fault::{Fault, Result};
use crate::domain::message::Message;
use crate::domain::step::Step;
use crate::metrics::METRICS;
use crate::store::authority::Authority;
use crate::store::jobs;
use crate::store::lanes::{self, Lane};

/// Returns false for a message that is late, repeated or forged. An error means that PostgreSQL
/// could not record anything; calling again is safe.
pub async fn handle(deployment: &Deployment, message: &Message) -> Result<bool> {
    let mut tx = deployment.begin().await?;
    // If a crash loses this commit, the lane is merely queued again.
    database::run(&mut tx, "SET LOCAL synchronous_commit = off").await?;
    let Some(lane) = lanes::take(&mut tx, message, deployment.limits().lease).await? else { return Ok(false) };
    tx.commit().await?;
    METRICS.queue_lag.observe((lane.taken_at - lane.due_at).as_seconds_f64());
    let started = Instant::now();
    let settled = async {
        let turn = work(deployment, &lane).await.unwrap_or_else(Turn::from);
        transition::settle(deployment, &lane, turn).await
    };
    tokio::select! {
        settled = settled => settled?,
        () = keep_lease(deployment, &lane) => {}
    }
    METRICS.step_seconds.with_label_values(&[&lane.step.to_string()]).observe(started.elapsed().as_secs_f64());
    Ok(true)
}

async fn work(deployment: &Deployment, lane: &Lane) -> Result<Turn> {
    let mut tx = deployment.control.begin().await?;
    let job = jobs::get(&mut tx, lane.job_id).await?.ok_or_else(Fault::superseded)?;
    let plan = deployment.stored_plan(&mut tx, &job.plan).await?;
    let authority = Authority::check(&mut tx, &deployment.tenants, &job).await;
    if let Ok(authority) = &authority
        && decisions::brake(&mut tx, &authority.request().tenant).await?.is_some()
    {
        return Ok(Outcome::Braked.into());
    }
    if let Some(difference) = plan.configuration_difference(&deployment.own_plan) {
        return Ok(Outcome::HandedBack(difference).into());
    }
    if lane.attempts > deployment.limits().attempts.get() {
        return Err(Fault::passing("each worker that took this step died or froze"));
    }
    let authority = authority?;
    tx.commit().await?;
    match &lane.step {
        Step::Prepare => steps::prepare(deployment, &authority, &plan).await,
        Step::Remove(participant) => steps::remove(deployment, &authority, &plan, participant, lane).await,
        Step::Verify => steps::verify(deployment, &authority, &plan).await,
        Step::Finalize => finalize::finalize(deployment, &authority, &plan, lane).await,
    }
}

/// Never returns. If renewals fail, the lane is revived elsewhere and this worker cannot advance it.
async fn keep_lease(deployment: &Deployment, lane: &Lane) {
    let lease = deployment.limits().lease;
    loop {
        tokio::time::sleep(lease / 4).await;
        if let Err(fault) = lanes::renew(deployment.control.pool(), lane, lease).await {
            tracing::warn!(%fault, "cannot renew a lane's lease");
        }
    }
}
