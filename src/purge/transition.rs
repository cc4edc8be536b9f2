//! Records what a message's work came to, and its next message, in one transaction.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Deployment, notices};
use crate::config::Limits;
use crate::domain::counts::Removed;
use crate::domain::delay;
use crate::domain::event::EventKind;
use crate::domain::fault::{Failure, Fault, FaultKind, Result};
use crate::domain::message::Queue;
use crate::domain::plan::Plan;
use crate::domain::step::{Ending, Position, Step};
use crate::metrics::METRICS;
use crate::store::jobs::{self, Job, JobState};
use crate::store::lanes::{self, Lane, LaneState, Pace, Progress};
use crate::store::{events, outbox, requests};

const BRAKED_DELAY: Duration = Duration::from_secs(1);
const HAND_BACK_DELAY: Duration = Duration::from_millis(500);

pub enum Outcome {
    More {
        cursor: Value,
        /// Instead of the cursor, if the job has a lane to spare.
        halves: Option<[Value; 2]>,
        progressed: bool,
        wait: Duration,
        pace: Pace,
    },
    Split {
        lanes: Vec<Value>,
        then: Value,
    },
    /// One of the lanes of a split is done. It may have the split go on elsewhere.
    Joined {
        instead: Option<Value>,
    },
    Ended(Ending),
    Failed {
        fault: Fault,
        progressed: bool,
        /// Replaces the lane's.
        cursor: Option<Value>,
    },
    /// This worker's configuration differs from the plan, in the named part.
    HandedBack(String),
    /// The tenant is held, or all is paused.
    Braked,
    /// The step must be done once more, through no fault.
    Again,
    /// The work has recorded itself.
    Settled,
}

pub struct Turn {
    pub outcome: Outcome,
    pub removed: Vec<(String, Removed)>,
    /// Replaces the job's plan, once the plan check has completed it.
    pub plan: Option<Plan>,
}

impl From<Outcome> for Turn {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, removed: Vec::new(), plan: None }
    }
}

impl From<Fault> for Turn {
    fn from(fault: Fault) -> Self {
        Outcome::Failed { fault, progressed: false, cursor: None }.into()
    }
}

/// Makes a job, has the request name it, and records its first message.
pub async fn start_job(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: Uuid,
    plan: &Plan,
    finished: BTreeSet<String>,
) -> Result<()> {
    let digest = jobs::store_plan(tx, plan).await?;
    let job = jobs::insert(tx, request, &digest, &Position::start(finished)).await?;
    requests::execute(tx, request, job).await?;
    send(tx, deployment.limits(), &Lane::new(job, 0, Step::Prepare, None), Duration::ZERO).await
}

pub(super) async fn send(tx: &mut PgConnection, limits: &Limits, lane: &Lane, delay: Duration) -> Result<()> {
    // Doubling, so that a long queue is not taken for a lost message again and again.
    let patience = limits.lost_after * 2u32.pow(lane.progress.revivals.min(8));
    let queued = lanes::queue(tx, lane, delay, patience).await?;
    outbox::put(tx, &Queue::of(&lane.step), &queued).await
}

/// Locks the job, and returns it with all its lanes if this one is still this worker's.
pub(super) async fn lock_own_lane(tx: &mut PgConnection, lane: &Lane) -> Result<Option<(Job, Vec<Lane>)>> {
    let Some(job) = jobs::lock_running(tx, lane.job_id).await? else { return Ok(None) };
    let all = lanes::of_jobs(tx, &[job.id]).await?;
    Ok(all
        .iter()
        .any(|live| live.lane == lane.lane && live.seq == lane.seq && live.state == LaneState::Taken)
        .then_some((job, all)))
}

pub(super) async fn settle(deployment: &Deployment, lane: &Lane, turn: Turn) -> Result<()> {
    if matches!(turn.outcome, Outcome::Settled) {
        return Ok(());
    }
    let may_owe = matches!(turn.outcome, Outcome::Ended(Ending::Prepared)) && deployment.receivers.flush.is_some();
    let rest = if let Outcome::More { wait, .. } = turn.outcome { wait } else { Duration::ZERO };
    // If a crash loses this commit the work is done again, so it must not be all that knows what was removed.
    let is_repeatable = turn.removed.iter().all(|(_, removed)| matches!(removed, Removed::SoFar(_)))
        && match &turn.outcome {
            Outcome::More { .. } | Outcome::Split { .. } | Outcome::Joined { .. } => true,
            Outcome::Ended(Ending::Prepared | Ending::Removed) => true,
            Outcome::Ended(Ending::Verified { left }) => left.is_empty(),
            _ => false,
        };
    let mut tx =
        if is_repeatable { deployment.control.begin_lightly().await? } else { deployment.control.begin().await? };
    let own = lock_own_lane(&mut tx, lane).await?;
    // What was removed is gone whether or not the lane is still ours.
    for (participant, removed) in &turn.removed {
        requests::record_removed(&mut tx, lane.request_id, participant, removed).await?;
    }
    if let Some((mut job, all)) = own {
        if let Some(plan) = &turn.plan {
            job.plan = jobs::store_plan(&mut tx, plan).await?;
        }
        Settling { deployment, tx: &mut tx, job, lane }.apply(turn.outcome, all).await?;
    }
    deployment.commit(tx).await?;
    if !rest.is_zero() {
        let relay = deployment.outbox_filled.clone();
        tokio::spawn(tokio::time::sleep(rest).map(move |()| relay.notify_one()));
    }
    if may_owe {
        deployment.debt_added.notify_one();
    }
    Ok(())
}

pub(super) async fn note_ending(tx: &mut PgConnection, job: &Job, step: &Step, ending: &Ending) -> Result<()> {
    let round = job.position.round;
    let (kind, message) = match ending {
        Ending::Prepared => {
            (EventKind::Prepared, "the plan fits every store, and the ledger holds the intent".to_owned())
        }
        Ending::Removed => (EventKind::Removed, format!("{step} is done")),
        Ending::NotApplicable => (EventKind::Removed, format!("{step} does not apply to this tenant")),
        Ending::RowsRemain => {
            (EventKind::Removed, format!("{step} is done, but new rows have come; what they may name stays for now"))
        }
        Ending::Verified { left } if left.is_empty() => {
            (EventKind::Verified, format!("round {round}: nothing is left"))
        }
        Ending::Verified { left } => (EventKind::Verified, format!("round {round}: still there are {left}")),
        Ending::LateRow { table } => (EventKind::LateRow, format!("a row came late in {table}; verifying again")),
    };
    events::add(tx, job.request_id, kind, &message).await
}

struct Settling<'a> {
    deployment: &'a Deployment,
    tx: &'a mut PgConnection,
    job: Job,
    lane: &'a Lane,
}

impl Settling<'_> {
    async fn apply(mut self, outcome: Outcome, all: Vec<Lane>) -> Result<()> {
        let (lane, limits) = (self.lane, self.deployment.limits());
        let going_on = |number, cursor| Lane::new(lane.job_id, number, lane.step.clone(), Some(cursor));
        match outcome {
            Outcome::More { cursor, halves, progressed, wait, pace } => {
                let mut next = going_on(lane.lane, cursor);
                next.progress.pace = pace;
                if progressed {
                    let spare =
                        (1..=limits.lanes.get() as i32).find(|number| all.iter().all(|live| live.lane != *number));
                    if let Some(([own, other], spare)) = halves.zip(spare) {
                        next.progress.cursor = Some(own);
                        self.send(&going_on(spare, other), wait).await?;
                    }
                    return self.send(&next, wait).await;
                }
                next.progress.idle = lane.progress.idle + 1;
                if next.progress.idle >= limits.idle_batches.get() {
                    let summary =
                        format!("{} batches in a row made no progress, though more is left", next.progress.idle);
                    return self
                        .fail(JobState::Exhausted, Failure::new(summary, Some(lane.step.clone()), next.progress.idle))
                        .await;
                }
                self.send(&next, delay::after(1, limits.retry_delay).max(wait)).await
            }
            Outcome::Split { lanes: cursors, then } => {
                lanes::park(self.tx, &going_on(lane.lane, then)).await?;
                for (number, cursor) in (1..).zip(cursors) {
                    self.send(&going_on(number, cursor), Duration::ZERO).await?;
                }
                Ok(())
            }
            Outcome::Joined { instead } => {
                lanes::end(self.tx, lane.job_id, Some(lane.lane)).await?;
                let parked = instead.map(|cursor| going_on(0, cursor));
                match (all.as_slice(), &parked) {
                    // The last to end, under the job's lock, wakes the lane that they were split from.
                    ([as_it_was, _], _) => self.send(parked.as_ref().unwrap_or(as_it_was), Duration::ZERO).await,
                    (_, Some(parked)) => lanes::park(self.tx, parked).await,
                    (_, None) => Ok(()),
                }
            }
            Outcome::Ended(ending) => self.end_step(ending).await,
            Outcome::Failed { fault, progressed, cursor } => {
                self.retry_or_fail(fault, if progressed { 1 } else { lane.attempts }, cursor).await
            }
            Outcome::HandedBack(difference) => self.hand_back(&difference).await,
            Outcome::Braked => self.repeat(BRAKED_DELAY).await,
            Outcome::Again => self.repeat(Duration::ZERO).await,
            Outcome::Settled => Ok(()),
        }
    }

    /// Spends no attempt.
    async fn repeat(&mut self, delay: Duration) -> Result<()> {
        let progress = Progress { revivals: 0, handed_back_since: None, ..self.lane.progress.clone() };
        self.send(&Lane { attempts: self.lane.attempts - 1, progress, ..self.lane.clone() }, delay).await
    }

    async fn end_step(&mut self, ending: Ending) -> Result<()> {
        note_ending(self.tx, &self.job, &self.lane.step, &ending).await?;
        if matches!(ending, Ending::Prepared) {
            notices::submit_flush(self.deployment, self.tx, self.job.request_id).await?;
        }
        let rounds = self.deployment.limits().rounds.get();
        if let Err(failure) = self.job.position.advance(ending, &self.deployment.own_plan.order(), rounds) {
            return self.fail(JobState::Exhausted, failure).await;
        }
        jobs::save(self.tx, &self.job).await?;
        self.send(&Lane::new(self.job.id, 0, self.job.position.step.clone(), None), Duration::ZERO).await
    }

    async fn retry_or_fail(&mut self, fault: Fault, attempts: u32, cursor: Option<Value>) -> Result<()> {
        let (lane, limits) = (self.lane, self.deployment.limits());
        if fault.kind != FaultKind::Superseded {
            tracing::warn!(job = %lane.job_id, step = %lane.step, attempts, fault = fault.to_string(), "a step failed");
        }
        let failure = |summary| Failure::new(summary, Some(lane.step.clone()), attempts);
        match fault.kind {
            // The lane is still ours, so it is a participant's database that disagrees.
            FaultKind::Superseded => {
                self.fail(
                    JobState::Blocked,
                    failure(
                        "a participant's database has closed this job's authority, as after a restore; retry".into(),
                    ),
                )
                .await
            }
            FaultKind::Blocked => self.fail(JobState::Blocked, failure(fault.summary)).await,
            FaultKind::Transient if attempts >= limits.attempts.get() => {
                self.fail(JobState::Exhausted, failure(format!("{}; gave up after {attempts} attempts", fault.summary)))
                    .await
            }
            FaultKind::Transient => {
                METRICS.retries.inc();
                events::add(
                    self.tx,
                    self.job.request_id,
                    EventKind::Retrying,
                    &format!("attempt {attempts} failed: {}", fault.summary),
                )
                .await?;
                let progress = Progress {
                    cursor: cursor.or(lane.progress.cursor.clone()),
                    waiting: Some(fault.summary),
                    revivals: 0,
                    handed_back_since: None,
                    ..lane.progress.clone()
                };
                let delay = delay::after(attempts, limits.retry_delay).max(fault.retry_after.unwrap_or_default());
                self.send(&Lane { attempts, progress, ..lane.clone() }, delay).await
            }
        }
    }

    /// Spends no attempt: during a rollout, another worker has the right configuration.
    async fn hand_back(&mut self, difference: &str) -> Result<()> {
        let lane = self.lane;
        let why = format!("the worker's configuration differs from the job's plan in {difference}");
        let since = lane.progress.handed_back_since.unwrap_or(lane.taken_at);
        if (lane.taken_at - since).to_std().unwrap_or_default() >= self.deployment.limits().rollout {
            let summary = format!("{why}, and no other worker took it. A retry takes today's plan");
            return self
                .fail(JobState::Blocked, Failure::new(summary, Some(lane.step.clone()), lane.attempts - 1))
                .await;
        }
        if lane.progress.handed_back_since.is_none() {
            tracing::warn!(job = %lane.job_id, why, "handing a message back");
        }
        let progress =
            Progress { waiting: Some(why), revivals: 0, handed_back_since: Some(since), ..lane.progress.clone() };
        self.send(&Lane { attempts: lane.attempts - 1, progress, ..lane.clone() }, delay::after(1, HAND_BACK_DELAY))
            .await
    }

    async fn fail(&mut self, state: JobState, failure: Failure) -> Result<()> {
        let kind = if state == JobState::Exhausted { EventKind::Exhausted } else { EventKind::Blocked };
        events::add(self.tx, self.job.request_id, kind, &failure.summary).await?;
        (self.job.state, self.job.failure) = (state, Some(failure));
        jobs::save(self.tx, &self.job).await?;
        lanes::end(self.tx, self.job.id, None).await?;
        outbox::put(self.tx, &Queue::DeadLetter, self.lane).await
    }

    async fn send(&mut self, lane: &Lane, delay: Duration) -> Result<()> {
        send(self.tx, self.deployment.limits(), lane, delay).await
    }
}
