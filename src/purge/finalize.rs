//! The last step: one transaction removes the tenant's row and completes the request.

use super::steps::manifest;
use super::transition::{Outcome, Turn, lock_own_lane};
use super::{Deployment, decisions, notices};
use crate::domain::counts::Removed;
use crate::domain::entry::Kind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::plan::Plan;
use crate::domain::step::Ending;
use crate::metrics::METRICS;
use crate::participants::postgres::Finalized;
use crate::store::authority::Authority;
use crate::store::jobs::{self, JobState};
use crate::store::lanes::{self, Lane};
use crate::store::owed::{self, Debt};
use crate::store::{events, requests, standings};

pub async fn finalize(deployment: &Deployment, authority: &Authority, plan: &Plan, lane: &Lane) -> Result<Turn> {
    let (name, home) = deployment.home();
    let model = home.final_model(manifest(plan, name)?).await.within(name)?;
    let tenant = &authority.request().tenant;

    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, tenant).await?;
    if decisions::brake(&mut tx, tenant).await?.is_some() {
        return Ok(Outcome::Braked.into());
    }
    let (mut job, _) = lock_own_lane(&mut tx, lane).await?.ok_or_else(Fault::superseded)?;
    let authority = Authority::check(&mut tx, &deployment.tenants, &job).await?;
    let tally = match home.finalize(&mut tx, &authority, &model).await.within(name)? {
        Finalized::Removed(tally) => tally,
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
    standings::remove(&mut tx, tenant).await?;
    requests::record(&mut tx, job.request_id, name, &Removed::SoFar(tally)).await?;
    let request = requests::complete(&mut tx, job.request_id).await?;
    events::add(&mut tx, request.id, "completed", &format!("removed {} in all", request.totals.sum())).await?;
    let entry = decisions::entry_about(deployment, &mut tx, Kind::Completed, &request, None).await?;
    decisions::record(&mut tx, entry).await?;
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
