//! Handles one message: takes its lane, checks the authority, does the step's work, and settles.

use std::sync::Arc;
use std::time::Instant;

use sqlx::PgConnection;

use super::transition::{self, Outcome, Turn};
use super::{Deployment, decisions, finalize, steps};
use crate::domain::fault::{Fault, Result};
use crate::domain::message::Message;
use crate::domain::plan::Plan;
use crate::domain::step::Step;
use crate::metrics::METRICS;
use crate::store::authority::Authority;
use crate::store::jobs;
use crate::store::lanes::{self, Lane};

/// Returns false for a message that is late, repeated or forged. An error means that PostgreSQL
/// could not record anything; calling again is safe.
pub async fn handle(deployment: &Deployment, message: &Message) -> Result<bool> {
    let Some((lane, situation)) = take(deployment, message).await? else { return Ok(false) };
    METRICS.queue_lag.observe((lane.taken_at - lane.due_at).as_seconds_f64());
    let started = Instant::now();
    let settled = async {
        let turn = work(deployment, &lane, situation).await.unwrap_or_else(Turn::from);
        transition::settle(deployment, &lane, turn).await
    };
    tokio::select! {
        settled = settled => settled?,
        () = keep_lease(deployment, &lane) => {}
    }
    METRICS.step_seconds.with_label_values(&[&lane.step.to_string()]).observe(started.elapsed().as_secs_f64());
    Ok(true)
}

/// What a worker finds when it takes a lane.
struct Situation {
    plan: Arc<Plan>,
    authority: Result<Authority>,
    is_braked: bool,
}

/// If a crash loses this commit, the lane is merely queued again.
async fn take(deployment: &Deployment, message: &Message) -> Result<Option<(Lane, Result<Situation>)>> {
    let (mut tx, lease) = (deployment.begin_lightly().await?, deployment.limits().lease);
    let Some(mut lane) = lanes::take(&mut tx, message, lease).await? else { return Ok(None) };
    let situation = look(deployment, &mut tx, &lane).await;
    if !situation.as_ref().is_ok_and(|situation| situation.authority.is_ok()) {
        // The error may have spoilt the transaction, and the attempt must count all the same.
        tx.rollback().await?;
        tx = deployment.begin_lightly().await?;
        let Some(again) = lanes::take(&mut tx, message, lease).await? else { return Ok(None) };
        lane = again;
    }
    tx.commit().await?;
    Ok(Some((lane, situation)))
}

async fn look(deployment: &Deployment, tx: &mut PgConnection, lane: &Lane) -> Result<Situation> {
    let job = jobs::get(tx, lane.job_id).await?.ok_or_else(Fault::superseded)?;
    let plan = deployment.stored_plan(tx, &job.plan).await?;
    let authority = Authority::check(tx, &deployment.tenants, &job).await;
    let is_braked = match &authority {
        Ok(authority) => decisions::is_suspended(tx, &authority.request().tenant).await?,
        Err(_) => false,
    };
    Ok(Situation { plan, authority, is_braked })
}

async fn work(deployment: &Deployment, lane: &Lane, situation: Result<Situation>) -> Result<Turn> {
    let Situation { plan, authority, is_braked } = situation?;
    if is_braked {
        return Ok(Outcome::Braked.into());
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
        Step::Remove(participant) => steps::remove(deployment, &authority, &plan, participant, lane).await,
        Step::Verify | Step::Finalize => finalize::verify_and_complete(deployment, &authority, &plan, lane).await,
    }
}

/// Never returns. If renewals fail, the lane is revived elsewhere and this worker cannot advance it.
async fn keep_lease(deployment: &Deployment, lane: &Lane) {
    let lease = deployment.limits().lease;
    loop {
        tokio::time::sleep(lease / 4).await;
        if let Err(fault) = lanes::renew(&deployment.control, lane, lease).await {
            tracing::warn!(%fault, "cannot renew a lane's lease");
        }
    }
}
