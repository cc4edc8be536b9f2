//! What is happening to a tenant, why it waits, and what to do next.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;
use uuid::Uuid;

use super::request::Lookup;
use crate::domain::counts::Totals;
use crate::domain::fault::{Failure, Result};
use crate::domain::request::{Standing, State};
use crate::domain::step::Step;
use crate::domain::text::argument;
use crate::store::requests::Request;
use crate::store::{jobs, lanes, owed};

#[derive(Clone, PartialEq, Serialize)]
pub struct Status {
    pub tenant: String,
    pub state: State,
    pub removed: Totals,
    pub failure: Option<Failure>,
    pub request: Uuid,
    pub reason: String,
    pub requested_by: String,
    pub requested_at: DateTime<Utc>,
    pub due_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub step: Option<Step>,
    pub round: Option<u32>,
    pub waiting: Option<String>,
    pub owed: Vec<Debt>,
    pub next: Option<String>,
}

#[derive(Clone, PartialEq, Serialize)]
pub struct Debt {
    pub what: String,
    pub last_fault: Option<String>,
}

impl Status {
    /// Nothing more will happen soon: it has ended and has tried to pay its debts, or cannot start.
    pub fn is_settled(&self) -> bool {
        match self.state {
            State::Scheduled => self.waiting.is_some(),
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
    let lanes = lanes::of_jobs(connection, &running).await?.into_iter();
    let waits: HashMap<Uuid, String> = lanes.filter_map(|lane| Some((lane.job_id, lane.progress.waiting?))).collect();
    let debts = owed::of_requests(connection, &requests.iter().map(|request| request.id).collect::<Vec<_>>()).await?;
    let describe = |request: Request| {
        let (job, tenant) = (request.job_id.and_then(|id| jobs.get(&id)), argument(&request.tenant));
        let dead_lettered = job
            .and_then(|job| job.failure.as_ref())
            .map(|failure| format!("for the failure worker, after: {}", failure.summary));
        let owed = debts.iter().filter(|owed| owed.request_id == Some(request.id));
        Status {
            step: job.map(|job| job.position.step.clone()),
            round: job.map(|job| job.position.round),
            waiting: request.waiting.or(dead_lettered).or_else(|| waits.get(&job?.id).cloned()),
            owed: owed.map(|owed| Debt { what: owed.debt.to_string(), last_fault: owed.last_fault.clone() }).collect(),
            next: match request.state {
                State::Scheduled => Some(format!("tenant-purge cancel {tenant} --reason REASON")),
                State::Failed => Some(format!("tenant-purge retry {tenant} --reason REASON")),
                State::Executing | State::Cancelled | State::Completed => None,
            },
            tenant: request.tenant,
            state: request.state,
            removed: request.totals,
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

pub fn standing(lookup: &Lookup) -> Standing {
    match lookup.request.as_ref().map(|request| request.state) {
        Some(State::Scheduled) => Standing::Scheduled,
        Some(State::Executing | State::Failed) => Standing::Deleting,
        // Without a fingerprint, a row under a purged tenant's key is taken for a new tenant's.
        Some(State::Completed) if lookup.row.as_ref().is_none_or(|row| !row.fingerprint.columns.is_empty()) => {
            Standing::Deleted
        }
        _ if lookup.row.is_none() => Standing::Deleted,
        _ => Standing::Active,
    }
}
