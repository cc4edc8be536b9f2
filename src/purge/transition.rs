//! Records a step's result and queues the lane's next message, in one transaction.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::Value;
use sqlx::PgConnection;
use uuid::Uuid;

use super::Deployment;
use super::step_result::{FirstLane, NextBatch, Outcome, StepResult};
use crate::config::Limits;
use crate::domain::counts::Totals;
use crate::domain::delay;
use crate::domain::event::EventKind;
use crate::domain::fault::{Failure, Fault, FaultKind, Result};
use crate::domain::message::Queue;
use crate::domain::plan::Plan;
use crate::domain::step::{Ending, Position, Step};
use crate::metrics::METRICS;
use crate::store::jobs::{self, Job, JobState};
use crate::store::lanes::{self, Lane, LaneState, Progress};
use crate::store::{events, outbox, requests};

/// How often a held or paused job checks whether it may continue.
const SUSPENDED_DELAY: Duration = Duration::from_secs(1);
/// How long a message waits after a worker with a different configuration has handed it back.
const HAND_BACK_DELAY: Duration = Duration::from_millis(500);

/// Makes a job for a request, and queues its first message. The `finished` participants are skipped in the first round.
pub async fn start_job(
    limits: &Limits,
    tx: &mut PgConnection,
    request: Uuid,
    plan: &Plan,
    finished: BTreeSet<String>,
) -> Result<()> {
    let digest = jobs::store_plan(tx, plan).await?;
    let job = jobs::insert(tx, request, &digest, &Position::start(finished)).await?;
    requests::execute(tx, request, job).await?;
    queue_lane(tx, limits, &Lane::new(job, 0, Step::Prepare, None), Duration::ZERO).await
}

/// Stores a lane as queued, and puts its next message in the outbox.
pub(super) async fn queue_lane(tx: &mut PgConnection, limits: &Limits, lane: &Lane, delay: Duration) -> Result<()> {
    // The timeout doubles each time that the reconciler has queued the lane again, so that a message in a long queue is
    // not repeatedly mistaken for a lost one.
    let lost_after = limits.lost_after * 2u32.pow(lane.progress.revivals.min(8));
    let queued = lanes::queue(tx, lane, delay, lost_after).await?;
    outbox::put(tx, &Queue::of(&lane.step), &queued).await
}

/// Locks the lane's job, and returns it with all its lanes. Returns `None` if this worker has lost the lane.
pub(super) async fn lock_own_lane(tx: &mut PgConnection, lane: &Lane) -> Result<Option<(Job, Vec<Lane>)>> {
    let Some(job) = jobs::lock_running(tx, lane.job_id).await? else { return Ok(None) };
    let all = lanes::of_jobs(tx, &[job.id]).await?;
    let is_own = |stored: &Lane| stored.lane == lane.lane && stored.seq == lane.seq && stored.state == LaneState::Taken;
    Ok(all.iter().any(is_own).then_some((job, all)))
}

/// Records a step's result, and queues whatever comes next. If this worker has lost the lane, only the counts of what
/// it removed are recorded.
pub(super) async fn record(deployment: &Deployment, lane: &Lane, result: StepResult) -> Result<()> {
    let wait = match &result.outcome {
        Outcome::Recorded => return Ok(()),
        Outcome::More(next) => next.wait,
        _ => Duration::ZERO,
    };
    // The database was checked for being a copy when the lane was taken.
    let database = &deployment.control.database;
    let mut tx = if result.is_repeatable() { database.begin_asynchronous().await? } else { database.begin().await? };
    let own = lock_own_lane(&mut tx, lane).await?;
    // What was removed is gone, and counts even if this worker has lost the lane.
    for (participant, removed) in &result.removed {
        requests::record_removed(&mut tx, lane.request_id, participant, removed).await?;
    }
    let mut has_queued_delivery = false;
    if let Some((mut job, all_lanes)) = own {
        if let Some(plan) = &result.plan {
            job.plan = jobs::store_plan(&mut tx, plan).await?;
        }
        let is_prepared = matches!(result.outcome, Outcome::Ended(Ending::Prepared));
        Transition { deployment, tx: &mut tx, job, lane, all_lanes }.apply(result.outcome).await?;
        // The flush commits together with the message that starts the removal.
        if is_prepared {
            has_queued_delivery = deployment.receivers.submit_flush(&mut tx, lane.request_id).await?;
        }
    }
    tx.commit().await?;

    let wakeups = &deployment.wakeups;
    wakeups.message_queued.notify_one();
    if !wait.is_zero() {
        wakeups.notify_relay_after(wait);
    }
    if has_queued_delivery {
        wakeups.delivery_queued.notify_one();
    }
    Ok(())
}

async fn add_ending_event(tx: &mut PgConnection, job: &Job, step: &Step, ending: &Ending) -> Result<()> {
    let round = job.position.round;
    let (kind, message) = match ending {
        Ending::Prepared => {
            (EventKind::Prepared, "the plan fits every store, and the ledger holds the intent".to_owned())
        }
        Ending::Removed => (EventKind::Removed, format!("{step} is done")),
        Ending::NotApplicable => (EventKind::Removed, format!("{step} does not apply to this tenant")),
        Ending::RowsRemain => (
            EventKind::Removed,
            format!("{step} is done, but new rows have appeared; the later participants wait until they are gone"),
        ),
        Ending::Verified { left } if left.is_empty() => {
            (EventKind::Verified, format!("round {round}: nothing is left"))
        }
        Ending::Verified { left } => (EventKind::Verified, format!("round {round}: still there are {left}")),
        Ending::LateRow { table } => (EventKind::LateRow, format!("a row came late in {table}; verifying again")),
    };
    events::add(tx, job.request_id, kind, &message).await
}

/// Adds the `verified` event for the clean verification that preceded a finalization. A lane at `finalize` adds none,
/// because its job got that event when it left `verify`.
pub(super) async fn add_verified_event(tx: &mut PgConnection, job: &Job, lane: &Lane) -> Result<()> {
    if lane.step != Step::Verify {
        return Ok(());
    }
    add_ending_event(tx, job, &lane.step, &Ending::Verified { left: Totals::default() }).await
}

/// One change to a job whose lock this transaction holds.
struct Transition<'a> {
    deployment: &'a Deployment,
    tx: &'a mut PgConnection,
    job: Job,
    /// The lane whose message was handled, as it was when it was taken.
    lane: &'a Lane,
    /// All lanes of the job, in the order of their numbers.
    all_lanes: Vec<Lane>,
}

impl Transition<'_> {
    async fn apply(mut self, outcome: Outcome) -> Result<()> {
        match outcome {
            Outcome::More(next) => self.queue_next_batch(next).await,
            Outcome::Split { lanes, then } => self.split(lanes, then).await,
            Outcome::Joined(first_lane) => self.join(first_lane).await,
            Outcome::Ended(ending) => self.end_step(ending).await,
            Outcome::Failed { fault, progressed, cursor } => {
                let attempts = if progressed { 1 } else { self.lane.attempts };
                self.retry_or_fail(fault, attempts, cursor).await
            }
            Outcome::FinalizationBlocked(fault) => self.fail_finalization(fault).await,
            Outcome::HandedBack(difference) => self.hand_back(&difference).await,
            Outcome::Suspended => self.repeat(SUSPENDED_DELAY).await,
            Outcome::Repeat => self.repeat(Duration::ZERO).await,
            Outcome::Recorded => Ok(()),
        }
    }

    async fn queue_next_batch(&mut self, batch: NextBatch) -> Result<()> {
        let limits = self.deployment.limits();
        let mut next = self.lane_at(self.lane.lane, Some(batch.cursor));
        next.progress.pace = batch.pace;
        if batch.progressed {
            return self.queue(&next, batch.wait).await;
        }
        let idle = self.lane.progress.idle + 1;
        if idle >= limits.idle_batches.get() {
            let summary = format!("{idle} batches in a row made no progress, though more is left");
            return self.fail(JobState::Exhausted, self.failure(summary, idle)).await;
        }
        next.progress.idle = idle;
        self.queue(&next, delay::after(1, limits.retry_delay).max(batch.wait)).await
    }

    async fn split(&mut self, cursors: Vec<Value>, then: Value) -> Result<()> {
        let first = self.lane_at(0, Some(then));
        lanes::park(self.tx, &first).await?;
        for (number, cursor) in (1..).zip(cursors) {
            self.queue(&self.lane_at(number, Some(cursor)), Duration::ZERO).await?;
        }
        Ok(())
    }

    /// Ends one lane of a split. The last lane to end queues the parked first lane again. The job's lock ensures that
    /// exactly one lane sees itself as the last.
    async fn join(&mut self, first_lane: FirstLane) -> Result<()> {
        lanes::end(self.tx, self.job.id, Some(self.lane.lane)).await?;
        let restarted = match first_lane {
            FirstLane::Continues => None,
            FirstLane::RestartsAt(cursor) => Some(self.lane_at(0, Some(cursor))),
            FirstLane::StartsAgain => Some(self.lane_at(0, None)),
        };
        if let [parked, _this_lane] = self.all_lanes.as_slice() {
            let first = restarted.unwrap_or_else(|| parked.clone());
            self.queue(&first, Duration::ZERO).await?;
        } else if let Some(restarted) = restarted {
            lanes::park(self.tx, &restarted).await?;
        }
        Ok(())
    }

    async fn end_step(&mut self, ending: Ending) -> Result<()> {
        if matches!(ending, Ending::LateRow { .. }) {
            add_verified_event(self.tx, &self.job, self.lane).await?;
        }
        add_ending_event(self.tx, &self.job, &self.lane.step, &ending).await?;
        let rounds = self.deployment.limits().rounds.get();
        if let Err(failure) = self.job.position.advance(ending, &self.deployment.own_plan.order(), rounds) {
            return self.fail(JobState::Exhausted, failure).await;
        }
        jobs::save(self.tx, &self.job).await?;
        self.queue(&Lane::new(self.job.id, 0, self.job.position.step.clone(), None), Duration::ZERO).await
    }

    /// Queues the same work again, without spending an attempt.
    async fn repeat(&mut self, delay: Duration) -> Result<()> {
        self.queue_again(self.lane.attempts - 1, self.kept_progress(), delay).await
    }

    async fn retry_or_fail(&mut self, fault: Fault, attempts: u32, cursor: Option<Value>) -> Result<()> {
        let limits = self.deployment.limits();
        if fault.kind != FaultKind::Superseded {
            tracing::warn!(attempts, fault = fault.to_string(), "a step failed");
        }
        let (state, summary) = match fault.kind {
            FaultKind::Transient if attempts < limits.attempts.get() => {
                return self.retry(fault, attempts, cursor).await;
            }
            FaultKind::Transient => {
                (JobState::Exhausted, format!("{}; gave up after {attempts} attempts", fault.summary))
            }
            FaultKind::Blocked => (JobState::Blocked, fault.summary),
            // This worker still has the lane, so the fault comes from a participant's record of the authority.
            FaultKind::Superseded => {
                let summary = "a participant's database has closed this job's authority, as after a restore; retry";
                (JobState::Blocked, summary.to_owned())
            }
        };
        self.fail(state, self.failure(summary, attempts)).await
    }

    async fn retry(&mut self, fault: Fault, attempts: u32, cursor: Option<Value>) -> Result<()> {
        METRICS.retries.inc();
        let message = format!("attempt {attempts} failed: {}", fault.summary);
        events::add(self.tx, self.job.request_id, EventKind::Retrying, &message).await?;
        let mut progress = self.kept_progress();
        progress.cursor = cursor.or(progress.cursor);
        progress.waiting = Some(fault.summary);
        let backoff = delay::after(attempts, self.deployment.limits().retry_delay);
        self.queue_again(attempts, progress, backoff.max(fault.retry_after.unwrap_or_default())).await
    }

    /// Fails a job whose finalization was blocked during `verify`, and records the failure under the step `finalize`.
    /// That step is not run, because it would meet the same fault.
    async fn fail_finalization(&mut self, fault: Fault) -> Result<()> {
        tracing::warn!(fault = fault.to_string(), "finalization is blocked");
        add_verified_event(self.tx, &self.job, self.lane).await?;
        self.job.position.step = Step::Finalize;
        self.fail(JobState::Blocked, Failure::new(fault.summary, Some(Step::Finalize), 1)).await
    }

    /// Queues the message again without spending an attempt, because during a rollout another worker may have the
    /// plan's configuration. Fails the job if no such worker has taken the message within the limit `rollout`.
    async fn hand_back(&mut self, difference: &str) -> Result<()> {
        let lane = self.lane;
        let attempts = lane.attempts - 1;
        let why = format!("the worker's configuration differs from the job's plan in {difference}");
        let since = lane.progress.handed_back_since.unwrap_or(lane.taken_at);
        if (lane.taken_at - since).to_std().unwrap_or_default() >= self.deployment.limits().rollout {
            let summary = format!("{why}, and no other worker took it. A retry uses the current configuration");
            return self.fail(JobState::Blocked, self.failure(summary, attempts)).await;
        }
        if lane.progress.handed_back_since.is_none() {
            tracing::warn!(why, "handing a message back");
        }
        let progress = Progress { waiting: Some(why), handed_back_since: Some(since), ..self.kept_progress() };
        self.queue_again(attempts, progress, delay::after(1, HAND_BACK_DELAY)).await
    }

    /// Ends the job and sends its message to the dead-letter queue. The failure worker then fails the request.
    async fn fail(&mut self, state: JobState, failure: Failure) -> Result<()> {
        let kind = if state == JobState::Exhausted { EventKind::Exhausted } else { EventKind::Blocked };
        events::add(self.tx, self.job.request_id, kind, &failure.summary).await?;
        self.job.state = state;
        self.job.failure = Some(failure);
        jobs::save(self.tx, &self.job).await?;
        lanes::end(self.tx, self.job.id, None).await?;
        outbox::put(self.tx, &Queue::DeadLetter, self.lane).await
    }

    fn failure(&self, summary: String, attempts: u32) -> Failure {
        Failure::new(summary, Some(self.lane.step.clone()), attempts)
    }

    /// Makes a lane of the current step, with no attempts spent.
    fn lane_at(&self, number: i32, cursor: Option<Value>) -> Lane {
        Lane::new(self.job.id, number, self.lane.step.clone(), cursor)
    }

    /// Returns the progress to store when the same work is queued again. A worker has taken the lane's message, so the
    /// count of revivals and the time of the first hand-back are reset.
    fn kept_progress(&self) -> Progress {
        Progress { revivals: 0, handed_back_since: None, ..self.lane.progress.clone() }
    }

    async fn queue_again(&mut self, attempts: u32, progress: Progress, delay: Duration) -> Result<()> {
        self.queue(&Lane { attempts, progress, ..self.lane.clone() }, delay).await
    }

    async fn queue(&mut self, lane: &Lane, delay: Duration) -> Result<()> {
        queue_lane(self.tx, self.deployment.limits(), lane, delay).await
    }
}
