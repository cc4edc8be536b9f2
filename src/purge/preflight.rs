//! The preflight: finds what would stop a purge part-way or make it wrong, while it can still be cancelled.
//!
//! It writes nothing. It does not replace the checks of each batch, since a blocker may also come later.

use std::time::Duration;

use super::{Deployment, plans};
use crate::domain::blocker::{self, Blocker, Waiver};
use crate::domain::delay;
use crate::domain::fault::{Fault, FaultKind, Result, Within};
use crate::domain::plan::Plan;
use crate::domain::tenant::{Subject, TenantKey};
use crate::domain::text::argument;
use crate::participants::{Participant, Participants};
use crate::store::requests::Request;

/// How many times a participant is asked for its blockers, if the faults are transient. Even a store that has just
/// answered the probe may throttle the next call.
const ATTEMPTS: u32 = 4;
/// The delay before the second attempt. The setting `retry_delay` is not used, because it may be minutes and a person
/// may be waiting.
const FIRST_DELAY: Duration = Duration::from_millis(200);

/// The part of the preflight that is the same for every tenant: whether each store answers, and the rules fit it.
pub struct Preflight<'a> {
    deployment: &'a Deployment,
    /// The current configuration's plan, with the manifest of each participant that has answered.
    pub plan: Plan,
    /// One blocker for each participant that cannot be used for any tenant.
    unusable: Vec<Blocker>,
}

impl<'a> Preflight<'a> {
    pub async fn start(deployment: &'a Deployment) -> Self {
        let mut plan = deployment.own_plan.clone();
        let mut unusable = Vec::new();
        for (planned, (name, participant)) in plan.participants.iter_mut().zip(&deployment.participants) {
            match plans::probe_and_read_manifest(&**participant).await {
                Ok(manifest) => planned.manifest = Some(manifest),
                Err(fault) => unusable.push(blocker_from_fault(name, fault)),
            }
        }
        Self { deployment, plan, unusable }
    }

    /// For a caller that has the result of `Deployment::full_plan`, which shows that every participant is usable.
    pub fn with_full_plan(deployment: &'a Deployment, plan: Plan) -> Self {
        Self { deployment, plan, unusable: Vec::new() }
    }

    /// Also checks that `migrate` has set up each other database, and that none is a copy. `delete` leaves this out,
    /// because it runs `migrate` after its preflight.
    pub async fn with_bookkeeping_ready(mut self) -> Self {
        let deployment = self.deployment;
        for (name, bookkeeping) in deployment.participants.other_bookkeeping() {
            if self.is_usable(name)
                && let Err(fault) = bookkeeping.require_ready().await
            {
                self.unusable.push(blocker_from_fault(name, fault));
            }
        }
        self
    }

    fn is_usable(&self, participant: &str) -> bool {
        self.unusable.iter().all(|blocker| blocker.participant != participant)
    }

    /// Returns every blocker of one tenant that is not `waived`. The `leaving` tenants are purged before this one.
    pub async fn blockers(&self, subject: &Subject, leaving: &[TenantKey], waived: &[String]) -> Vec<Blocker> {
        let mut all = self.unusable.clone();
        for (name, participant) in self.deployment.participants.iter().filter(|(name, _)| self.is_usable(name)) {
            let ask = || unwaived_blockers(name, &**participant, subject, leaving, waived);
            let mut found = ask().await;
            for failures in 1..ATTEMPTS {
                if found.as_ref().is_err_and(|fault| fault.kind == FaultKind::Transient) {
                    tokio::time::sleep(delay::after(failures, FIRST_DELAY)).await;
                    found = ask().await;
                }
            }
            match found {
                Ok(found) => all.extend(found),
                // A bucket's check also queries the databases, so its fault may repeat a blocker that is already
                // listed.
                Err(fault) if all.iter().any(|known| fault.summary.ends_with(&known.summary)) => {}
                Err(fault) => all.push(blocker_from_fault(name, fault)),
            }
        }
        all
    }

    pub async fn blockers_of(&self, request: &Request) -> Result<Vec<Blocker>> {
        let subject = request.subject(self.deployment.tenants.parse(&request.tenant)?);
        Ok(self.blockers(&subject, &[], &waived_by(request)).await)
    }
}

/// Runs the preflight inside a job, after its plan check, and fails if there is a blocker. A transient fault stays
/// transient instead of becoming a blocker, so that the step is retried.
pub async fn require_passed(participants: &Participants, request: &Request, subject: &Subject) -> Result<()> {
    let mut all = Vec::new();
    for (name, participant) in participants {
        all.extend(unwaived_blockers(name, &**participant, subject, &[], &waived_by(request)).await.within(name)?);
    }
    if all.is_empty() {
        return Ok(());
    }
    let tenant = argument(&request.tenant);
    Err(Fault::blocked(format!("{}. `tenant-purge plan {tenant}` shows the rows", blocker::describe(&all))))
}

async fn unwaived_blockers(
    name: &str,
    participant: &dyn Participant,
    subject: &Subject,
    leaving: &[TenantKey],
    waived: &[String],
) -> Result<Vec<Blocker>> {
    let mut found = participant.blockers(subject, leaving).await?;
    found.retain(|blocker| blocker.waiver.as_ref().is_none_or(|waiver| !waived.contains(waiver)));
    Ok(found.into_iter().map(|blocker| Blocker { participant: name.to_owned(), ..blocker }).collect())
}

/// Returns the names that an operator has waived for this request.
pub fn waived_by(request: &Request) -> Vec<String> {
    request.waivers.iter().map(Waiver::name).collect()
}

fn blocker_from_fault(participant: &str, fault: Fault) -> Blocker {
    // The blocker has only the summary, because it is stored. The diagnostics may quote data, so they are only logged.
    if fault.diagnostics.is_some() {
        tracing::warn!(participant, fault = fault.to_string(), "the preflight has failed");
    }
    Blocker { participant: participant.to_owned(), ..Blocker::new(fault.summary) }
}
