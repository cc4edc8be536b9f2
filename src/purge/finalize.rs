//! The last step: a verification, and straight after it one transaction that removes the tenant's row and
//! completes the request.
//!
//! A verification is good only for that moment. So the transaction never waits for long, and after any wait or
//! fault the step begins again with a new verification.

use std::time::{Duration, Instant};

use sqlx::PgConnection;

use super::steps::{check_plan, manifest, save_ids};
use super::transition::{Outcome, Turn, lock_own_lane, note_ending};
use super::verification::Verification;
use super::{Deployment, decisions, notices, receipts, retention};
use crate::database::{self, Commit};
use crate::domain::counts::{Removed, Totals};
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::plan::Plan;
use crate::domain::step::{Ending, Step};
use crate::metrics::METRICS;
use crate::participants::postgres::Finalized;
use crate::store::authority::Authority;
use crate::store::jobs::{self, JobState};
use crate::store::lanes::{self, Lane};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::{entries, events, recounts, requests, settings, sparing_purges, standings};

const SHORT_WAITS: &str = "SET LOCAL lock_timeout = '250ms'";
/// From the end of the verification to the first removal, for a worker that was frozen or had no connection.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// A verification that has found nothing.
struct Verified {
    counts: Verification,
    /// What `sparing_purges` had counted before it, where two purges could each leave something to the other.
    sparing_purges: Option<i64>,
}

pub async fn verify_and_complete(
    deployment: &Deployment,
    authority: &Authority,
    plan: &Plan,
    lane: &Lane,
) -> Result<Turn> {
    check_plan(deployment, plan).await?;
    save_ids(deployment, authority).await?;
    let (name, home) = deployment.home();
    // In a bucket, the tenant's row alone makes other purges spare what is under its prefix.
    let has_other_stores = deployment.participants.len() > deployment.databases.len();
    let mut sparing_purges = None;
    if has_other_stores || home.last_rows_may_share().await.within(name)? {
        sparing_purges = Some(sparing_purges::read(&mut *deployment.control.begin().await?).await?);
    }
    let counts = Verification::of(deployment, &authority.subject()).await?;
    let (removed, counted) = (counts.tallies.clone(), Ending::Verified { left: counts.left.clone() });
    if !counts.left.is_empty() {
        return Ok(Turn { removed, ..Outcome::Ended(counted).into() });
    }
    let outcome = match complete(deployment, authority, plan, lane, &Verified { counts, sparing_purges }).await {
        // The job moves on to `finalize`, so that `status` and a failure show which half of the step is at fault.
        Err(fault) if lane.step == Step::Verify => {
            tracing::info!(job = %lane.job_id, fault = fault.to_string(), "cannot complete; will verify again");
            Outcome::Ended(counted)
        }
        other => other?,
    };
    Ok(Turn { removed, ..outcome.into() })
}

/// Two purges may each spare what the other's last rows refer to or name. So such completions take turns, and
/// the later one looks again: for rows in its own transaction, and for objects with another verification.
async fn must_verify_again(deployment: &Deployment, tx: &mut PgConnection, verified: &Verified) -> Result<bool> {
    let spared = &verified.counts.spared;
    let Some(before) = verified.sparing_purges.filter(|_| !spared.is_empty()) else { return Ok(false) };
    let has_spared_elsewhere = spared.iter().any(|(participant, _)| participant != deployment.home().0);
    Ok(sparing_purges::add_one(tx).await? != before && has_spared_elsewhere)
}

async fn complete(
    deployment: &Deployment,
    authority: &Authority,
    plan: &Plan,
    lane: &Lane,
    verified: &Verified,
) -> Result<Outcome> {
    let (name, home) = deployment.home();
    let model = home.final_model(manifest(plan, name)?).await.within(name)?;
    let kept = retention::count(deployment, &authority.subject()).await?;
    let (tenant, counted_at) = (&authority.request().tenant, Instant::now());

    let mut tx = deployment.begin_as(model.start(), Commit::Durably).await?;
    database::run(&mut tx, SHORT_WAITS).await?;
    standings::lock(&mut tx, tenant).await?;
    let history = entries::history_with_pauses(&mut tx, tenant).await?;
    if history.suspended().is_some() {
        return Ok(Outcome::Braked);
    }
    if must_verify_again(deployment, &mut tx, verified).await? {
        return Ok(Outcome::Again);
    }
    let (mut job, _) = lock_own_lane(&mut tx, lane).await?.ok_or_else(Fault::superseded)?;
    let authority = Authority::check(&mut tx, &deployment.tenants, &job).await?;
    if counted_at.elapsed() > LONGEST_GAP {
        return Err(Fault::transient("too much time has passed since the verification"));
    }
    let (tally, row_stays) = match home.finalize(&mut tx, &authority, &model).await.within(name)? {
        Finalized::Removed { row_stays: true, .. } if kept.is_empty() => {
            return Err(Fault::transient("a row that is to be retained came late"));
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
    for (participant, removed) in verified.counts.tallies.iter().filter(|(participant, _)| participant != name) {
        requests::record_removed(&mut tx, job.request_id, participant, removed).await?;
    }
    if lane.step == Step::Verify {
        note_ending(&mut tx, &job, &lane.step, &Ending::Verified { left: Totals::default() }).await?;
    }
    job.state = JobState::Completed;
    jobs::save(&mut tx, &job).await?;
    lanes::end(&mut tx, job.id, None).await?;
    // While its row stays the tenant stays `deleting` here, which keeps the fences closed.
    if !row_stays {
        standings::remove(&mut tx, tenant).await?;
    }
    requests::record_removed(&mut tx, job.request_id, name, &Removed::SoFar(tally)).await?;
    let (now, since) = (settings::now(&mut tx).await?, authority.request().retained_since);
    if since.is_some() {
        requests::end_retention(&mut tx, tenant).await?;
    }
    let retention = retention::dated(kept, since.unwrap_or(now), row_stays);
    requests::complete(&mut tx, job.request_id, now, retention.as_ref(), &verified.counts.spared).await?;
    let request = recounts::plan_first(&mut tx, job.request_id, &deployment.limits().recounts).await?;
    for record in retention.iter().flat_map(|retention| &retention.records) {
        events::add(&mut tx, request.id, EventKind::Retained, &record.to_string()).await?;
    }
    events::add(&mut tx, request.id, EventKind::Completed, &format!("removed {} in all", request.totals.sum())).await?;
    let entry = decisions::entry_about(deployment, EntryKind::Completed, &request, None, now);
    let receipt = receipts::issue(deployment, &request, &job, plan, &verified.counts);
    let repeat = Some(history.completions(request.id)).filter(|before| *before > 0);
    decisions::record(&mut tx, Entry { receipt: Some(receipt), repeat, ..entry }).await?;
    if deployment.databases.len() > 1 || !home.clean_up_at_once(&mut tx, &request).await? {
        pending_deliveries::add(&mut tx, tenant, Some(request.id), &Payload::Cleanup).await?;
    }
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
