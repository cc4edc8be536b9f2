//! The preflight: finds what would stop a purge part-way or make it wrong, while it can still be cancelled.
//!
//! It writes nothing. It does not replace the checks of each batch, since a blocker may also come later.

use std::time::Duration;

use super::Deployment;
use crate::domain::blocker::{self, Blocker, Waiver};
use crate::domain::delay;
use crate::domain::fault::{Fault, FaultKind, Result, Within};
use crate::domain::plan::Plan;
use crate::domain::tenant::{Subject, TenantKey};
use crate::domain::text::argument;
use crate::store::requests::Request;

/// For a store that has just answered, and then throttles a call or times out.
const TRIES: u32 = 4;
/// Not `retry_delay`, which may be minutes: a person or the watcher waits through these.
const FIRST_DELAY: Duration = Duration::from_millis(200);

/// The part of the preflight that is the same for every tenant: whether each store answers, and the rules fit it.
pub struct Preflight<'a> {
    deployment: &'a Deployment,
    /// Today's plan. A participant has its manifest there unless it is among the `unfit`.
    pub plan: Plan,
    unfit: Vec<Blocker>,
}

impl<'a> Preflight<'a> {
    pub async fn start(deployment: &'a Deployment) -> Self {
        let (mut plan, mut unfit) = (deployment.own_plan.clone(), Vec::new());
        for planned in &mut plan.participants {
            match deployment.manifest(&planned.name).await {
                Ok(manifest) => planned.manifest = Some(manifest),
                Err(fault) => unfit.push(from_fault(&planned.name, fault)),
            }
        }
        Self { deployment, plan, unfit }
    }

    /// Also demands that each further database is set up and is no copy. `delete` sets them up after its preflight.
    pub async fn with_databases_ready(mut self) -> Self {
        for (name, postgres) in self.deployment.databases.iter().filter(|(_, postgres)| !postgres.is_home) {
            if self.is_fit(name)
                && let Err(fault) = postgres.require_ready().await
            {
                self.unfit.push(from_fault(name, fault));
            }
        }
        self
    }

    fn is_fit(&self, participant: &str) -> bool {
        self.unfit.iter().all(|blocker| blocker.participant != participant)
    }

    /// Every blocker of one tenant that is not `waived`. The `leaving` tenants are purged before it.
    pub async fn blockers(&self, subject: &Subject, leaving: &[TenantKey], waived: &[String]) -> Vec<Blocker> {
        let mut all = self.unfit.clone();
        for (name, _) in self.deployment.participants.iter().filter(|(name, _)| self.is_fit(name)) {
            let mut found = unwaived(self.deployment, name, subject, leaving, waived).await;
            for failures in 1..TRIES {
                if found.as_ref().is_err_and(|fault| fault.kind == FaultKind::Transient) {
                    tokio::time::sleep(delay::after(failures, FIRST_DELAY)).await;
                    found = unwaived(self.deployment, name, subject, leaving, waived).await;
                }
            }
            match found {
                Ok(found) => all.extend(found),
                // A bucket asks the databases too, and then repeats what is wrong with one.
                Err(fault) if all.iter().any(|known| fault.summary.ends_with(&known.summary)) => {}
                Err(fault) => all.push(from_fault(name, fault)),
            }
        }
        all
    }

    pub async fn blockers_of(&self, request: &Request) -> Result<Vec<Blocker>> {
        let subject = request.subject(self.deployment.tenants.parse(&request.tenant)?);
        Ok(self.blockers(&subject, &[], &waived_by(request)).await)
    }
}

/// The preflight of a job whose plan check has passed. A passing fault stays one, so that the step is tried again.
pub async fn require_passed(deployment: &Deployment, request: &Request, subject: &Subject) -> Result<()> {
    let mut all = Vec::new();
    for (name, _) in &deployment.participants {
        all.extend(unwaived(deployment, name, subject, &[], &waived_by(request)).await.within(name)?);
    }
    if all.is_empty() {
        return Ok(());
    }
    let (found, tenant) = (blocker::describe(&all), argument(&request.tenant));
    Err(Fault::blocked(format!("{found}. `tenant-purge plan {tenant}` shows the rows")))
}

async fn unwaived(
    deployment: &Deployment,
    participant: &str,
    subject: &Subject,
    leaving: &[TenantKey],
    waived: &[String],
) -> Result<Vec<Blocker>> {
    let mut found = deployment.participant(participant)?.blockers(subject, leaving).await?;
    found.retain(|blocker| blocker.waiver.as_ref().is_none_or(|waiver| !waived.contains(waiver)));
    Ok(found.into_iter().map(|blocker| Blocker { participant: participant.to_owned(), ..blocker }).collect())
}

pub fn waived_by(request: &Request) -> Vec<String> {
    request.waivers.iter().map(Waiver::name).collect()
}

fn from_fault(participant: &str, fault: Fault) -> Blocker {
    if fault.diagnostics.is_some() {
        tracing::warn!(participant, fault = fault.to_string(), "the preflight has failed");
    }
    Blocker { participant: participant.to_owned(), ..Blocker::new(fault.summary) }
}
