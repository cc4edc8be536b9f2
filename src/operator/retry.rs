//! Gives a failed request a new job.

use std::collections::BTreeSet;

use uuid::Uuid;

use super::request::no_request;
use super::waivers;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::{Plan, Planned};
use crate::domain::request::{Decision, State};
use crate::domain::tenant::TenantKey;
use crate::domain::text::{argument, list};
use crate::purge::preflight::waived_by;
use crate::purge::{Deployment, bell, start_job};
use crate::store::requests::{self, Request};
use crate::store::{events, jobs, standings};

/// `plan` is today's. `waived` must name each participant that it no longer has, and each rule whose saved keys it
/// abandons. It may also name blockers.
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
    let request = requests::latest(&mut tx, &tenant).await?.ok_or_else(|| no_request(key))?;
    let job = jobs::get(&mut tx, failed_job(&request)?).await?.ok_or_else(Fault::superseded)?;
    deployment.tenants.require_same_table(&request)?;
    let old = jobs::plan(&mut tx, &job.plan).await?;
    tx.commit().await?;

    let subject = request.subject(key.clone());
    let dropped: Vec<String> =
        old.order().into_iter().filter(|name| plan.participant(name).is_none()).map(String::from).collect();
    let abandoned = waivers::abandoned_rules(deployment, &subject, &old, plan).await?;
    let unwaived = |names: &[String]| -> Vec<String> {
        let is_waived = |name: &&String| waived.contains(name) || waived_by(&request).contains(name);
        names.iter().filter(|name| !is_waived(name)).cloned().collect()
    };
    if let names @ [first, ..] = &unwaived(&dropped)[..] {
        return Err(Fault::blocked(format!(
            "the configuration no longer has {}, which may still hold this tenant's data; put it back, or add --waive {first}",
            list(names)
        )));
    }
    if let names @ [first, ..] = &unwaived(&abandoned)[..] {
        return Err(Fault::blocked(format!(
            "the rule behind {} has been dropped or changed after this purge had saved keys by it and removed their \
             rows, so what those named may stay. Put the rule back, or see to that yourself and add --waive {}",
            list(names),
            argument(first)
        )));
    }
    let of_blockers = waivers::needed(deployment, &subject, waived).await?;

    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, &tenant).await?;
    if failed_job(&requests::get(&mut tx, request.id).await?)? != job.id {
        return Err(Fault::blocked(format!("the purge of tenant {key} has just been retried, and has failed again")));
    }
    for name in &dropped {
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
    }
    waivers::record(&mut tx, request.id, &[dropped, abandoned, of_blockers].concat(), decision).await?;
    // Done stays done only under the same rules, and while all before it is done too.
    let unchanged =
        |name: &&str| job.position.finished.contains(*name) && old.participant(name) == plan.participant(name);
    let finished: BTreeSet<String> = plan.order().into_iter().take_while(unchanged).map(String::from).collect();
    start_job(deployment, &mut tx, request.id, plan, finished).await?;
    events::add_decision(&mut tx, None, Some(request.id), EventKind::Retried, decision).await?;
    let request = requests::get(&mut tx, request.id).await?;
    deployment.commit(tx).await?;
    bell::ring(deployment).await;
    Ok(request)
}

fn failed_job(request: &Request) -> Result<Uuid> {
    request.job_id.filter(|_| request.state == State::Failed).ok_or_else(|| {
        let Request { tenant, state, .. } = request;
        Fault::blocked(format!("only a failed purge can be retried, and that of tenant {tenant} is {state}"))
    })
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
