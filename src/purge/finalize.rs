//! The last step: a verification, and straight after it one transaction that removes the tenant's row and completes
//! the request.
//!
//! A verification goes stale, because the application may write at any time. So the transaction never waits for long,
//! and after any wait or transient fault the step begins again with a new verification.

use std::time::{Duration, Instant};

use sqlx::PgConnection;

use super::step_result::{Outcome, StepResult};
use super::steps::{check_plan, planned_manifest, save_ids};
use super::transition::{add_verified_event, lock_own_lane};
use super::verification::Verification;
use super::{Deployment, decisions, receipts, retention};
use crate::database::{self, Commit};
use crate::domain::counts::{Counts, Removed};
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, FaultKind, Result, Within};
use crate::domain::gate::History;
use crate::domain::plan::Plan;
use crate::domain::step::{Ending, Step};
use crate::metrics::METRICS;
use crate::participants::{Finalized, RetainedRows};
use crate::store::authority::Authority;
use crate::store::jobs::{self, Job, JobState};
use crate::store::lanes::{self, Lane};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, recounts, settings, sparing_purges, standings};

const SHORT_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '250ms'";
/// The longest time allowed between the last count and the removal of the last rows. It can be exceeded if a worker
/// freezes or has to wait for a connection.
const MAX_VERIFICATION_AGE: Duration = Duration::from_secs(5);

/// Runs the step `verify` or `finalize`: counts the tenant's data, and completes the request if nothing is left.
pub async fn verify_and_complete(
    deployment: &Deployment,
    authority: &Authority,
    plan: &Plan,
    lane: &Lane,
) -> Result<StepResult> {
    let participants = &deployment.participants;
    check_plan(participants, plan).await?;
    save_ids(participants, authority).await?;
    let sparing_purges_before = count_sparing_purges(deployment).await?;
    let verification = Verification::of(participants, &authority.subject()).await?;
    let removed = verification.tallies.clone();
    let verified = Outcome::Ended(Ending::Verified { left: verification.left.clone() });
    if !verification.left.is_empty() {
        return Ok(StepResult { removed, ..verified.into() });
    }
    let completion = Completion { deployment, plan, lane, verification, sparing_purges_before };
    let outcome = match completion.run(authority).await {
        Ok(outcome) => outcome,
        Err(fault) if lane.step == Step::Finalize => return Err(fault),
        // In the next two cases the job moves from `verify` to `finalize`, so that `status` shows that the finalization
        // failed and not the verification.
        Err(fault) if fault.kind == FaultKind::Blocked => Outcome::FinalizationBlocked(fault),
        Err(fault) => {
            tracing::info!(fault = fault.to_string(), "cannot complete; will verify again");
            verified
        }
    };
    Ok(StepResult { removed, ..outcome.into() })
}

/// Returns how many completed purges have spared something; see `must_verify_again`. Returns `None` if, in this
/// deployment, two purges can never spare the same row or object for each other.
async fn count_sparing_purges(deployment: &Deployment) -> Result<Option<i64>> {
    let tenant_database = &deployment.participants.tenant_database;
    // A bucket spares whatever is under the prefix of a tenant that still has a row.
    let has_other_stores = deployment.participants.iter().any(|(_, participant)| !participant.holds_rows());
    if !has_other_stores && !tenant_database.last_rows_may_share().await.within(&tenant_database.name)? {
        return Ok(None);
    }
    Ok(Some(sparing_purges::read(&mut *deployment.control.begin_unchecked().await?).await?))
}

/// The last transaction of a purge whose verification has found nothing.
struct Completion<'a> {
    deployment: &'a Deployment,
    plan: &'a Plan,
    lane: &'a Lane,
    verification: Verification,
    /// What `count_sparing_purges` returned before the verification.
    sparing_purges_before: Option<i64>,
}

/// The result of removing the tenant's own row and its pinned rows.
struct LastRemoval {
    /// All that the request has removed from the tenant database.
    tally: Counts,
    /// Whether the tenant's own row stays, stripped, because retained records refer to it.
    row_stays: bool,
    retained: Vec<(String, RetainedRows)>,
}

impl Completion<'_> {
    async fn run(&self, earlier_authority: &Authority) -> Result<Outcome> {
        let Deployment { control, participants, tenants, .. } = self.deployment;
        let name = &participants.tenant_database.name;
        let manifest = planned_manifest(self.plan, name)?;
        let finalization = participants.tenant_database.plan_finalization(manifest).await.within(name)?;
        let retained = retention::count(participants, &earlier_authority.subject()).await?;
        let counted_at = Instant::now();

        let tenant = &earlier_authority.request().tenant;
        let mut tx = control.begin_checked_as(finalization.start(), Commit::Synchronous).await?;
        database::run(&mut tx, SHORT_LOCK_TIMEOUT).await?;
        standings::lock(&mut tx, tenant).await?;
        let history = entries::history_with_pauses(&mut tx, tenant).await?;
        if history.suspended().is_some() {
            return Ok(Outcome::Suspended);
        }
        if self.must_verify_again(&mut tx).await? {
            return Ok(Outcome::Repeat);
        }
        let (mut job, _) = lock_own_lane(&mut tx, self.lane).await?.ok_or_else(Fault::superseded)?;
        let authority = Authority::check(&mut tx, tenants, &job).await?;
        if counted_at.elapsed() > MAX_VERIFICATION_AGE {
            return Err(Fault::transient("too much time has passed since the verification"));
        }
        let removal = match finalization.run(&mut tx, &authority).await.within(name)? {
            Finalized::Removed { row_stays: true, .. } if retained.is_empty() => {
                return Err(Fault::transient("a row that must be retained was written after the verification"));
            }
            Finalized::Removed { tally, row_stays } => LastRemoval { tally, row_stays, retained },
            Finalized::LateObjects { table } => {
                tx.commit().await?;
                return Ok(Outcome::Ended(Ending::LateRow { table }));
            }
            Finalized::LateRow { table } => {
                tx.rollback().await?;
                return Ok(Outcome::Ended(Ending::LateRow { table }));
            }
        };
        self.complete_job(&mut tx, &mut job).await?;
        let request = self.complete_request(&mut tx, authority.request(), removal).await?;
        self.queue_deliveries(&mut tx, &request, &job, &history).await?;
        tx.commit().await?;

        self.deployment.wakeups.delivery_queued.notify_one();
        let removed_now = request.totals.sum().saturating_sub(authority.request().totals.sum());
        METRICS.removed.with_label_values(&[name]).inc_by(removed_now);
        METRICS.purges.with_label_values(&["completed"]).inc();
        Ok(Outcome::Recorded)
    }

    /// Whether another purge has completed since the verification, so that what this purge has spared may no longer be
    /// shared.
    ///
    /// Two concurrent purges may each spare a row or an object because the other's tenant still uses it, and then
    /// neither would remove it. So purges that have spared something complete one at a time, by locking a counter, and
    /// the later one checks again. In the tenant database, the finalization itself makes that check. Any other
    /// participant needs a new verification.
    async fn must_verify_again(&self, tx: &mut PgConnection) -> Result<bool> {
        let spared = &self.verification.spared;
        let Some(before) = self.sparing_purges_before.filter(|_| !spared.is_empty()) else { return Ok(false) };
        let another_has_completed = sparing_purges::add_one(tx).await? != before;
        let tenant_database = &self.deployment.participants.tenant_database;
        Ok(another_has_completed && spared.iter().any(|(participant, _)| *participant != tenant_database.name))
    }

    async fn complete_job(&self, tx: &mut PgConnection, job: &mut Job) -> Result<()> {
        add_verified_event(tx, job, self.lane).await?;
        job.state = JobState::Completed;
        jobs::save(tx, job).await?;
        lanes::end(tx, job.id, None).await
    }

    /// Records the totals and what is retained, and returns the request as it then stands.
    async fn complete_request(
        &self,
        tx: &mut PgConnection,
        request: &Request,
        removal: LastRemoval,
    ) -> Result<Request> {
        let tenant_database = &self.deployment.participants.tenant_database.name;
        for (participant, removed) in self.verification.tallies.iter().filter(|(name, _)| name != tenant_database) {
            requests::record_removed(tx, request.id, participant, removed).await?;
        }
        requests::record_removed(tx, request.id, tenant_database, &Removed::SoFar(removal.tally)).await?;
        // A tenant whose row stays keeps the standing `deleting`, so that the fences go on refusing its writes.
        if !removal.row_stays {
            standings::remove(tx, &request.tenant).await?;
        }
        let now = settings::now(tx).await?;
        if request.retained_since.is_some() {
            requests::end_retention(tx, &request.tenant).await?;
        }
        let since = request.retained_since.unwrap_or(now);
        let retention = retention::with_end_dates(removal.retained, since, removal.row_stays);
        requests::complete(tx, request.id, now, retention.as_ref(), &self.verification.spared).await?;
        let completed = recounts::schedule_first(tx, request.id, &self.deployment.limits().recounts).await?;
        for record in retention.iter().flat_map(|retention| &retention.records) {
            events::add(tx, request.id, EventKind::Retained, &record.to_string()).await?;
        }
        events::add(tx, request.id, EventKind::Completed, &format!("removed {} in all", completed.totals.sum()))
            .await?;
        Ok(completed)
    }

    /// Queues the ledger's entry with the receipt, the clean-up, and the notice.
    async fn queue_deliveries(
        &self,
        tx: &mut PgConnection,
        request: &Request,
        job: &Job,
        history: &History,
    ) -> Result<()> {
        let deployment = self.deployment;
        let completed_at = request.finished_at.expect("a completed request has a time");
        let entry = Entry {
            receipt: Some(receipts::issue(deployment, request, job, self.plan, &self.verification)),
            // A restore can make one request complete twice.
            repeat: Some(history.completions(request.id)).filter(|earlier| *earlier > 0),
            ..decisions::entry_about(deployment.name(), EntryKind::Completed, request, None, completed_at)
        };
        decisions::record(tx, entry).await?;
        let participants = &deployment.participants;
        let others_need_clean_up = participants.other_bookkeeping().next().is_some();
        if others_need_clean_up || !participants.tenant_database.clean_up_at_once(tx, request).await? {
            pending_deliveries::add(tx, &request.tenant, Some(request.id), &Payload::Cleanup).await?;
        }
        deployment.receivers.announce(tx, request).await
    }
}
