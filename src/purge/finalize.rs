//! The last step: one transaction removes the tenant's row and completes the request.

use super::steps::manifest;
use super::transition::{Outcome, Turn, lock_own_lane};
use super::{Deployment, decisions, notices, receipts, retention};
use crate::domain::counts::Removed;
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

pub async fn finalize(deployment: &Deployment, authority: &Authority, plan: &Plan, lane: &Lane) -> Result<Turn> {
    let (name, home) = deployment.home();
    let model = home.final_model(manifest(plan, name)?).await.within(name)?;
    let kept = retention::count(deployment, &authority.subject()).await?;
    let tenant = &authority.request().tenant;

    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, tenant).await?;
    if decisions::brake(&mut tx, tenant).await?.is_some() {
        return Ok(Outcome::Braked.into());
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
            return Ok(Outcome::Ended(Ending::LateRow { table }).into());
        }
        Finalized::LateRow { table } => {
            tx.rollback().await?;
            return Ok(Outcome::Ended(Ending::LateRow { table }).into());
        }
    };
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
    let entry = decisions::entry_about(deployment, &mut tx, Kind::Completed, &request, None).await?;
    let receipt = receipts::issue(deployment, &mut tx, &request, &job, plan).await?;
    decisions::record(&mut tx, Entry { receipt: Some(receipt), ..entry }).await?;
    owed::add(&mut tx, tenant, Some(request.id), &Debt::Cleanup).await?;
    requests::plan_recount(&mut tx, request.id, &deployment.limits().recounts).await?;
    notices::announce(deployment, &mut tx, &request).await?;
    tx.commit().await?;
    deployment.debt_added.notify_one();
    METRICS
        .removed
        .with_label_values(&[name])
        .inc_by(request.totals.sum().saturating_sub(authority.request().totals.sum()));
    METRICS.purges.with_label_values(&["completed"]).inc();
    Ok(Outcome::Settled.into())
}
