//! The last step: one transaction removes the tenant's row and completes the request.

use super::steps::manifest;
use super::transition::{Outcome, Turn, lock_own_lane, note_ending};
use super::{Deployment, decisions, notices, receipts, retention};
use crate::database::Commit;
use crate::domain::counts::{Removed, Totals};
use crate::domain::entry::{Entry, Kind};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::plan::Plan;
use crate::domain::step::Ending;
use crate::metrics::METRICS;
use crate::participants::postgres::Finalized;
use crate::store::authority::Authority;
use crate::store::jobs::{self, JobState};
use crate::store::lanes::{self, Lane};
use crate::store::owed::{self, Debt};
use crate::store::{events, requests, settings, standings};

/// Finalizes in the message whose verification has found nothing. After a fault that becomes a step of its own,
/// so that its attempts do not each count everything again.
pub async fn at_once(deployment: &Deployment, authority: &Authority, plan: &Plan, lane: &Lane, verified: Turn) -> Turn {
    if !matches!(&verified.outcome, Outcome::Ended(Ending::Verified { left }) if left.is_empty()) {
        return verified;
    }
    match finalize(deployment, authority, plan, lane, Some(&verified)).await {
        Ok(Outcome::Braked) => verified,
        Ok(outcome) => Turn { outcome, ..verified },
        Err(fault) => {
            tracing::info!(job = %lane.job_id, fault = fault.to_string(), "finalization will be a step of its own");
            verified
        }
    }
}

/// `verified` is a verification that is not on record yet.
pub async fn finalize(
    deployment: &Deployment,
    authority: &Authority,
    plan: &Plan,
    lane: &Lane,
    verified: Option<&Turn>,
) -> Result<Outcome> {
    let (name, home) = deployment.home();
    let model = home.final_model(manifest(plan, name)?).await.within(name)?;
    let kept = retention::count(deployment, &authority.subject()).await?;
    let tenant = &authority.request().tenant;

    let mut tx = deployment.begin_as(model.start(), Commit::Durably).await?;
    standings::lock(&mut tx, tenant).await?;
    if decisions::brake(&mut tx, tenant).await?.is_some() {
        return Ok(Outcome::Braked);
    }
    let (mut job, _) = lock_own_lane(&mut tx, lane).await?.ok_or_else(Fault::superseded)?;
    let authority = Authority::check(&mut tx, &deployment.tenants, &job).await?;
    let (tally, row_stays) = match home.finalize(&mut tx, &authority, &model).await.within(name)? {
        Finalized::Removed { row_stays: true, .. } if kept.is_empty() => {
            return Err(Fault::passing("a row that is to be retained came late"));
        }
        Finalized::Removed { tally, row_stays } => (tally, row_stays),
        Finalized::LateObjects { table } => {
            tx.commit().await?;
            return Ok(Outcome::Ended(Ending::LateRow { table }));
        }
        Finalized::LateRow { table } => {
            tx.rollback().await?;
            return Ok(Outcome::Ended(Ending::LateRow { table }));
        }
    };
    if let Some(verified) = verified {
        for (participant, removed) in verified.removed.iter().filter(|(participant, _)| participant != name) {
            requests::record(&mut tx, job.request_id, participant, removed).await?;
        }
        note_ending(&mut tx, &job, &lane.step, &Ending::Verified { left: Totals::default() }).await?;
    }
    job.state = JobState::Completed;
    jobs::save(&mut tx, &job).await?;
    lanes::end(&mut tx, job.id, None).await?;
    // While its row stays the tenant stays `deleting` here, which keeps the fences closed.
    if !row_stays {
        standings::remove(&mut tx, tenant).await?;
    }
    requests::record(&mut tx, job.request_id, name, &Removed::SoFar(tally)).await?;
    let (now, since) = (settings::now(&mut tx).await?, authority.request().retained_since);
    if since.is_some() {
        requests::end_retention(&mut tx, tenant).await?;
    }
    let retention = retention::dated(kept, since.unwrap_or(now), row_stays);
    let request = requests::complete(&mut tx, job.request_id, now, retention.as_ref()).await?;
    for record in retention.iter().flat_map(|retention| &retention.records) {
        events::add(&mut tx, request.id, "retained", &record.to_string()).await?;
    }
    events::add(&mut tx, request.id, "completed", &format!("removed {} in all", request.totals.sum())).await?;
    let entry = decisions::entry_about(deployment, Kind::Completed, &request, None, now);
    let receipt = receipts::issue(deployment, &mut tx, &request, &job, plan).await?;
    decisions::record(&mut tx, Entry { receipt: Some(receipt), ..entry }).await?;
    if deployment.databases.len() > 1 || !home.forget_unless_keys_are_saved(&mut tx, request.id).await? {
        owed::add(&mut tx, tenant, Some(request.id), &Debt::Cleanup).await?;
    }
    requests::plan_recount(&mut tx, request.id, &deployment.limits().recounts).await?;
    notices::announce(deployment, &mut tx, &request).await?;
    tx.commit().await?;
    deployment.debt_added.notify_one();
    METRICS
        .removed
        .with_label_values(&[name])
        .inc_by(request.totals.sum().saturating_sub(authority.request().totals.sum()));
    METRICS.purges.with_label_values(&["completed"]).inc();
    Ok(Outcome::Settled)
}
