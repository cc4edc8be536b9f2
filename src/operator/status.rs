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
use crate::purge::Deployment;
use crate::purge::preflight::Preflight;
use crate::purge::recovery::{describe_unconfirmed, lost_request};
use crate::store::lanes::Progress;
use crate::store::requests::{self, Request};
use crate::store::{entries, jobs, lanes, pending_deliveries};

/// How long a person waits for the rows behind a blocker.
const LIVE_READ: Duration = Duration::from_secs(10);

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
    /// Rows or objects a second, in the latest batches.
    pub rate: Option<u64>,
    /// An estimate, for the participant that is being purged.
    pub seconds_left: Option<u64>,
    /// Why it rests between batches.
    pub slowed: Option<String>,
    pub held: bool,
    pub holds: Vec<Suspension>,
    /// A restore or an upgrade has left it in doubt, so it waits for `reapply` or `ledger revoke`.
    pub unconfirmed: bool,
    /// It is due, and something other than a pause keeps it from starting.
    #[serde(skip)]
    is_kept_back: bool,
    pub owed: Vec<Debt>,
    pub next: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, utoipa::ToSchema)]
pub struct Debt {
    pub what: String,
    pub last_fault: Option<String>,
}

impl Status {
    /// Such as "12,000 a second, about 3 minutes left".
    pub fn pace(&self) -> Option<String> {
        let left = self.seconds_left.map(|left| format!(", about {} left", HumanDuration(Duration::from_secs(left))));
        Some(format!("{} a second{}", HumanCount(self.rate?), left.unwrap_or_default()))
    }

    /// Nothing more will happen soon: it has ended and has tried to pay its debts, or cannot start.
    pub fn is_settled(&self) -> bool {
        match self.state {
            State::Scheduled => self.is_kept_back,
            State::Executing => false,
            State::Cancelled | State::Completed | State::Failed => {
                self.owed.iter().all(|debt| debt.last_fault.is_some())
            }
        }
    }
}

pub async fn of(connection: &mut PgConnection, requests: Vec<Request>) -> Result<Vec<Status>> {
    let running: Vec<Uuid> = requests
        .iter()
        .filter(|request| request.state == State::Executing)
        .filter_map(|request| request.job_id)
        .collect();
    let jobs: HashMap<Uuid, jobs::Job> =
        jobs::get_all(connection, &running).await?.into_iter().map(|job| (job.id, job)).collect();
    let mut progress: HashMap<Uuid, Vec<Progress>> = HashMap::new();
    for lane in lanes::of_jobs(connection, &running).await? {
        progress.entry(lane.job_id).or_default().push(lane.progress);
    }
    let tenants: Vec<&str> = requests.iter().map(|request| request.tenant.as_str()).collect();
    let debts = pending_deliveries::of_tenants(connection, &tenants).await?;
    let keys: Vec<String> = requests.iter().map(|request| request.tenant.clone()).collect();
    let histories = entries::histories(connection, &keys).await?;
    let paused = entries::history(connection, ALL_TENANTS).await?.suspended();
    let describe = |request: Request| {
        let job = request.job_id.and_then(|id| jobs.get(&id));
        let history = histories.get(&request.tenant);
        let holds = history.map(History::holds).unwrap_or_default();
        let brake = history.and_then(History::suspended).or(paused.clone()).filter(|_| request.state.is_open());
        let is_scheduled = request.state == State::Scheduled;
        let unconfirmed = request.unconfirmed.as_deref().filter(|_| is_scheduled).map(describe_unconfirmed);
        let dead_lettered = job
            .and_then(|job| job.failure.as_ref())
            .map(|failure| format!("for the failure worker, after: {}", failure.summary));
        let owed = debts.iter().filter(|owed| owed.request_id == Some(request.id));
        let lanes = job.and_then(|job| progress.get(&job.id)).map_or(&[][..], Vec::as_slice);
        let paces = || lanes.iter().map(|lane| &lane.pace).filter(|_| brake.is_none());
        let rate = Some(paces().map(|pace| pace.rate).sum::<f64>()).filter(|rate| *rate > 0.0);
        let left = paces().filter_map(|pace| pace.left).min();
        Status {
            rate: rate.map(|rate| rate.ceil() as u64),
            seconds_left: left.zip(rate).map(|(left, rate)| (left as f64 / rate).ceil() as u64),
            slowed: paces().find_map(|pace| pace.slowed.clone()),
            step: job.map(|job| job.position.step.clone()),
            round: job.map(|job| job.position.round),
            held: !holds.is_empty(),
            unconfirmed: unconfirmed.is_some(),
            is_kept_back: unconfirmed.is_some()
                || (request.waiting.is_some() && (!holds.is_empty() || paused.is_none())),
            waiting: unconfirmed
                .or(brake)
                .or(request.waiting)
                .or(dead_lettered)
                .or_else(|| lanes.iter().find_map(|lane| lane.waiting.clone())),
            owed: owed
                .map(|owed| Debt { what: owed.payload.to_string(), last_fault: owed.last_fault.clone() })
                .collect(),
            next: match request.state {
                State::Scheduled if request.unconfirmed.is_some() => {
                    Some(format!("tenant-purge reapply --apply --tenant {}", argument(&request.tenant)))
                }
                State::Scheduled if request.follows.is_some() => {
                    holds.is_empty().then(|| command("hold", &request.tenant))
                }
                State::Scheduled => Some(command("cancel", &request.tenant)),
                State::Failed => Some(command("retry", &request.tenant)),
                State::Executing if !holds.is_empty() => Some(command("release", &request.tenant)),
                State::Executing if paused.is_some() => Some("tenant-purge resume --reason REASON".to_owned()),
                State::Executing | State::Cancelled | State::Completed => None,
            },
            holds,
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
    };
    Ok(requests.into_iter().map(describe).collect())
}

/// What stands for a tenant that has no request.
pub struct Unrequested {
    pub holds: Vec<Suspension>,
    /// When a request is due that a restore has taken away, and that a watcher is yet to put back.
    pub lost_request_due_at: Option<DateTime<Utc>>,
}

impl Unrequested {
    /// Goes by the database alone if the ledger cannot be read.
    pub async fn of(deployment: &Deployment, tenant: &str) -> Result<Self> {
        let mut history = deployment.ledger.history(tenant).await.unwrap_or_default();
        let mut latest = None;
        if deployment.is_installed().await? {
            let mut tx = deployment.control.begin().await?;
            history.0.extend(entries::history(&mut tx, tenant).await?.0);
            latest = requests::latest(&mut tx, tenant).await?;
        }
        let (holds, lost) = (history.holds(), lost_request(&history, latest.as_ref()));
        Ok(Self { holds, lost_request_due_at: lost.and_then(|entry| entry.due_at) })
    }
}

pub async fn of_one(deployment: &Deployment, request: Request) -> Result<Status> {
    Ok(of(&mut *deployment.control.begin().await?, vec![request]).await?.remove(0))
}

/// The same, with any blockers read again, since the keys of their rows are never stored.
pub async fn with_live_blockers(deployment: &Deployment, request: Request) -> Result<Status> {
    let mut status = of_one(deployment, request.clone()).await?;
    if !status.blockers.is_empty() {
        let read = async { Preflight::start(deployment).await.blockers_of(&request).await };
        if let Ok(live) = tokio::time::timeout(LIVE_READ, read).await {
            status.blockers = live?;
        }
    }
    Ok(status)
}
