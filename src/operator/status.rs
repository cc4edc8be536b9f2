//! What is happening to a tenant, why it waits, and what to do next.

use std::collections::HashMap;
use std::time::Duration;

use chrono::{DateTime, Utc};
use indicatif::{HumanCount, HumanDuration};
use serde::Serialize;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::blocker::{Blocker, Waiver};
use crate::domain::counts::Totals;
use crate::domain::entry::{ALL_TENANTS, Suspension};
use crate::domain::fault::{Failure, Result};
use crate::domain::gate::History;
use crate::domain::request::State;
use crate::domain::retention::Retained;
use crate::domain::step::Step;
use crate::domain::text::{argument, command};
use crate::purge::preflight::Preflight;
use crate::purge::recovery::{describe_unconfirmed, lost_request};
use crate::purge::{ControlDatabase, Deployment};
use crate::store::jobs::Job;
use crate::store::lanes::Progress;
use crate::store::pending_deliveries::PendingDelivery;
use crate::store::requests::Request;
use crate::store::{entries, jobs, lanes, pending_deliveries};

/// How long `status` may take to read the rows behind a blocker.
const LIVE_BLOCKERS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Status {
    pub tenant: String,
    pub state: State,
    pub removed: Totals,
    /// What stays because others use it too, once the purge has completed.
    pub spared: Totals,
    pub retained: Vec<Retained>,
    pub failure: Option<Failure>,
    pub request: Uuid,
    pub reason: String,
    pub requested_by: String,
    pub requested_at: DateTime<Utc>,
    pub due_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    #[schema(value_type = Option<String>)]
    pub step: Option<Step>,
    pub round: Option<u32>,
    pub waiting: Option<String>,
    /// What keeps a scheduled purge from starting, as of its last preflight.
    pub blockers: Vec<Blocker>,
    pub waived: Vec<Waiver>,
    /// The rows or objects removed each second, in the latest batches.
    pub rate: Option<u64>,
    /// An estimate of the time left for the participant that is being purged.
    pub seconds_left: Option<u64>,
    /// Why the purge waits between batches.
    pub slowed: Option<String>,
    pub held: bool,
    pub holds: Vec<Suspension>,
    /// True when a restore or an upgrade has left the request in doubt, so that it waits for `reapply` or `ledger
    /// revoke`.
    pub unconfirmed: bool,
    /// True when the request is due, and something other than a pause keeps it from starting.
    #[serde(skip)]
    cannot_start: bool,
    /// The ledger entries, notices and clean-ups that are still pending.
    pub owed: Vec<Pending>,
    /// The command that an operator is most likely to need next.
    pub next: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, utoipa::ToSchema)]
#[schema(as = Debt)]
pub struct Pending {
    pub what: String,
    pub last_fault: Option<String>,
}

impl Status {
    /// Describes the rate and the time left, such as "12,000 a second, about 3 minutes left".
    pub fn pace(&self) -> Option<String> {
        let left = self.seconds_left.map(|left| format!(", about {} left", HumanDuration(Duration::from_secs(left))));
        Some(format!("{} a second{}", HumanCount(self.rate?), left.unwrap_or_default()))
    }

    /// Whether nothing more will happen soon: the purge cannot start, or it has ended and each of its deliveries has
    /// been attempted.
    pub fn is_settled(&self) -> bool {
        match self.state {
            State::Scheduled => self.cannot_start,
            State::Executing => false,
            State::Cancelled | State::Completed | State::Failed => {
                self.owed.iter().all(|pending| pending.last_fault.is_some())
            }
        }
    }
}

/// Returns the status of each request. The number of queries does not grow with the number of requests.
pub async fn of(connection: &mut PgConnection, requests: Vec<Request>) -> Result<Vec<Status>> {
    let records = Records::read(connection, &requests).await?;
    Ok(requests.into_iter().map(|request| records.status(request)).collect())
}

pub async fn of_one(control: &ControlDatabase, request: Request) -> Result<Status> {
    Ok(of(&mut *control.begin_unchecked().await?, vec![request]).await?.remove(0))
}

/// Returns a request's status with its blockers read again from the stores, because their rows' keys are never stored.
pub async fn with_live_blockers(deployment: &Deployment, request: Request) -> Result<Status> {
    let mut status = of_one(&deployment.control, request.clone()).await?;
    if !status.blockers.is_empty() {
        let read = async { Preflight::start(deployment).await.blockers_of(&request).await };
        if let Ok(live) = tokio::time::timeout(LIVE_BLOCKERS_TIMEOUT, read).await {
            status.blockers = live?;
        }
    }
    Ok(status)
}

/// The records from which the status of some requests is built, apart from the requests themselves.
struct Records {
    /// The jobs of the executing requests, by their ids.
    jobs: HashMap<Uuid, Job>,
    /// The progress of each lane, by the id of its job.
    lanes: HashMap<Uuid, Vec<Progress>>,
    deliveries: Vec<PendingDelivery>,
    histories: HashMap<String, History>,
    /// A description of the pauses, if any is in force.
    paused: Option<String>,
}

impl Records {
    async fn read(connection: &mut PgConnection, requests: &[Request]) -> Result<Self> {
        let executing = requests.iter().filter(|request| request.state == State::Executing);
        let job_ids: Vec<Uuid> = executing.filter_map(|request| request.job_id).collect();
        let jobs = jobs::get_all(connection, &job_ids).await?.into_iter().map(|job| (job.id, job)).collect();
        let mut lanes: HashMap<Uuid, Vec<Progress>> = HashMap::new();
        for lane in lanes::of_jobs(connection, &job_ids).await? {
            lanes.entry(lane.job_id).or_default().push(lane.progress);
        }
        let tenants: Vec<String> = requests.iter().map(|request| request.tenant.clone()).collect();
        let borrowed: Vec<&str> = tenants.iter().map(String::as_str).collect();
        Ok(Self {
            jobs,
            lanes,
            deliveries: pending_deliveries::of_tenants(connection, &borrowed).await?,
            histories: entries::histories(connection, &tenants).await?,
            paused: entries::history(connection, ALL_TENANTS).await?.suspended(),
        })
    }

    fn status(&self, request: Request) -> Status {
        let job = request.job_id.and_then(|id| self.jobs.get(&id));
        let lanes = job.and_then(|job| self.lanes.get(&job.id)).map_or(&[][..], Vec::as_slice);
        let history = self.histories.get(&request.tenant);
        let holds = history.map(History::holds).unwrap_or_default();
        let is_held = !holds.is_empty();
        let is_scheduled = request.state == State::Scheduled;

        let suspended =
            history.and_then(History::suspended).or(self.paused.clone()).filter(|_| request.state.is_open());
        let unconfirmed = request.unconfirmed.as_deref().filter(|_| is_scheduled).map(describe_unconfirmed);
        let dead_lettered = job
            .and_then(|job| job.failure.as_ref())
            .map(|failure| format!("for the failure worker, after: {}", failure.summary));
        let is_only_paused = self.paused.is_some() && !is_held;

        // A suspended purge has no rate, whatever its last batches had.
        let running_lanes = if suspended.is_some() { &[] } else { lanes };
        let paces = || running_lanes.iter().map(|lane| &lane.pace);
        let rate = Some(paces().map(|pace| pace.rate).sum::<f64>()).filter(|rate| *rate > 0.0);
        let left = paces().filter_map(|pace| pace.left).min();
        Status {
            rate: rate.map(|rate| rate.ceil() as u64),
            seconds_left: left.zip(rate).map(|(left, rate)| (left as f64 / rate).ceil() as u64),
            slowed: paces().find_map(|pace| pace.slowed.clone()),
            step: job.map(|job| job.position.step.clone()),
            round: job.map(|job| job.position.round),
            next: self.next_command(&request, &holds),
            owed: self.pending_for(&request),
            held: is_held,
            holds,
            unconfirmed: unconfirmed.is_some(),
            cannot_start: unconfirmed.is_some() || (request.waiting.is_some() && !is_only_paused),
            waiting: unconfirmed
                .or(suspended)
                .or(request.waiting)
                .or(dead_lettered)
                .or_else(|| lanes.iter().find_map(|lane| lane.waiting.clone())),
            blockers: if is_scheduled { request.blockers } else { Vec::new() },
            waived: request.waivers,
            spared: request.spared,
            tenant: request.tenant,
            state: request.state,
            removed: request.totals,
            retained: request.retention.map(|retention| retention.records).unwrap_or_default(),
            failure: request.failure,
            request: request.id,
            reason: request.reason,
            requested_by: request.requested_by,
            requested_at: request.requested_at,
            due_at: request.due_at,
            started_at: request.started_at,
            finished_at: request.finished_at,
        }
    }

    fn pending_for(&self, request: &Request) -> Vec<Pending> {
        let own = self.deliveries.iter().filter(|pending| pending.request_id == Some(request.id));
        own.map(|pending| Pending { what: pending.payload.to_string(), last_fault: pending.last_fault.clone() })
            .collect()
    }

    fn next_command(&self, request: &Request, holds: &[Suspension]) -> Option<String> {
        let tenant = &request.tenant;
        match request.state {
            State::Scheduled if request.unconfirmed.is_some() => {
                Some(format!("tenant-purge reapply --apply --tenant {}", argument(tenant)))
            }
            // A purge that follows another cannot be cancelled, only held.
            State::Scheduled if request.follows.is_some() => holds.is_empty().then(|| command("hold", tenant)),
            State::Scheduled => Some(command("cancel", tenant)),
            State::Failed => Some(command("retry", tenant)),
            State::Executing if !holds.is_empty() => Some(command("release", tenant)),
            State::Executing if self.paused.is_some() => Some("tenant-purge resume --reason REASON".to_owned()),
            State::Executing | State::Cancelled | State::Completed => None,
        }
    }
}

/// What `status` shows for a tenant that has no request.
pub struct Unrequested {
    pub holds: Vec<Suspension>,
    /// The due time of a request that a restore has lost, and that no watcher has recovered yet.
    pub lost_request_due_at: Option<DateTime<Utc>>,
}

impl Unrequested {
    /// Reads the database and the ledger, or the database alone if the ledger cannot be read.
    pub async fn of(deployment: &Deployment, tenant: &str) -> Result<Self> {
        let from_ledger = deployment.ledger.history(tenant).await.unwrap_or_default();
        let schema = deployment.control.schema().await?;
        let mut tx = deployment.control.begin_unchecked().await?;
        let history = schema.merged_history(&mut tx, tenant, from_ledger).await?;
        let latest = schema.latest_request(&mut tx, tenant).await?;
        let lost = lost_request(&history, latest.as_ref());
        Ok(Self { holds: history.holds(), lost_request_due_at: lost.and_then(|entry| entry.due_at) })
    }
}
