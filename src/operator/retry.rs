//! Gives a failed request a new job.

use std::collections::BTreeSet;

use super::request::no_request;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::{Plan, Planned};
use crate::domain::request::{Decision, State};
use crate::domain::tenant::TenantKey;
use crate::domain::text::list;
use crate::purge::{Deployment, bell, start_job};
use crate::store::requests::{self, Request};
use crate::store::{events, jobs, standings};

/// `plan` is today's. `waived` must name each participant that it no longer has.
pub async fn retry(
    deployment: &Deployment,
    key: &TenantKey,
    plan: &Plan,
    waived: &[String],
    decision: &Decision,
) -> Result<Request> {
    if let Some(name) = waived.iter().find(|name| plan.participant(name).is_some()) {
        return Err(Fault::blocked(format!("{name} is still in the configuration; take it out to waive it")));
    }
    let (tenant, mut tx) = (key.to_string(), deployment.begin().await?);
    standings::lock(&mut tx, &tenant).await?;
    let request = requests::latest(&mut tx, &tenant).await?.ok_or_else(|| no_request(key))?;
    let job = match (request.state, request.job_id) {
        (State::Failed, Some(job)) => jobs::get(&mut tx, job).await?.ok_or_else(Fault::superseded)?,
        (state, _) => {
            return Err(Fault::blocked(format!(
                "only a failed purge can be retried, and that of tenant {key} is {state}"
            )));
        }
    };
    let old = jobs::plan(&mut tx, &job.plan).await?;
    let about_tenants =
        |plan: &Plan| ["table", "key"].map(|name| plan.sections.get("tenants").map(|tenants| tenants[name].clone()));
    if about_tenants(&old) != about_tenants(plan) && request.fingerprint.columns.is_empty() {
        return Err(Fault::blocked(
            "the tenant table or its key has changed, and no fingerprint shows that this is the same tenant",
        ));
    }
    let (waivers, unwaived): (Vec<&str>, Vec<&str>) = old
        .order()
        .into_iter()
        .filter(|name| plan.participant(name).is_none())
        .partition(|name| waived.iter().any(|waived| waived == name));
    if let Some(first) = unwaived.first() {
        return Err(Fault::blocked(format!(
            "the configuration no longer has {}, which may still hold this tenant's data; put it back, or add --waive {first}",
            list(&unwaived)
        )));
    }
    for name in waivers {
        // A database under a new name brings its own count along.
        let address =
            |planned: &Planned| Some(planned.rules["address"].clone()).filter(|_| planned.rules["kind"] == "postgres");
        if old
            .participant(name)
            .and_then(address)
            .is_some_and(|old| plan.participants.iter().filter_map(address).any(|new| new == old))
        {
            requests::forget_totals(&mut tx, request.id, name).await?;
        }
        let waiver = decision.about(name);
        events::decided(&mut tx, None, Some(request.id), "waived", &waiver).await?;
    }
    // Done stays done only under the same rules, and while all before it is done too.
    let unchanged =
        |name: &&str| job.position.finished.contains(*name) && old.participant(name) == plan.participant(name);
    let finished: BTreeSet<String> = plan.order().into_iter().take_while(unchanged).map(String::from).collect();
    start_job(deployment, &mut tx, request.id, plan, finished).await?;
    events::decided(&mut tx, None, Some(request.id), "retried", decision).await?;
    let request = requests::get(&mut tx, request.id).await?;
    deployment.commit(tx).await?;
    bell::ring(deployment).await;
    Ok(request)
}

/// One tenant's refusal stops no other.
pub async fn retry_all(
    deployment: &Deployment,
    plan: &Plan,
    waived: &[String],
    decision: &Decision,
) -> Result<Vec<(String, Result<Request>)>> {
    let (open, mut outcomes) = (requests::under_way(&mut *deployment.begin().await?, i64::MAX).await?, Vec::new());
    for request in open.into_iter().filter(|request| request.state == State::Failed) {
        let outcome = retry(deployment, &deployment.tenants.parse(&request.tenant)?, plan, waived, decision).await;
        outcomes.push((request.tenant, outcome));
    }
    Ok(outcomes)
}
