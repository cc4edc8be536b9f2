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
use crate::purge::{Deployment, start_job, wakeups};
use crate::store::jobs::{self, Job};
use crate::store::requests::{self, Request};
use crate::store::{events, standings};

/// Retries a tenant's failed purge under `plan`, which is the current configuration's.
///
/// `waived` must name each participant that the plan no longer has, and each rule whose saved keys it abandons. It may
/// also name blockers.
pub async fn retry(
    deployment: &Deployment,
    key: &TenantKey,
    plan: &Plan,
    waived: &[String],
    decision: &Decision,
) -> Result<Request> {
    let Deployment { control, participants, .. } = deployment;
    if let Some(name) = waived.iter().find(|name| plan.participant(name).is_some()) {
        return Err(Fault::blocked(format!("{name} is still in the configuration; take it out to waive it")));
    }
    let tenant = key.to_string();
    let mut tx = control.begin_checked().await?;
    let request = requests::latest(&mut tx, &tenant).await?.ok_or_else(|| no_request(key))?;
    let job = jobs::get(&mut tx, failed_job(&request)?).await?.ok_or_else(Fault::superseded)?;
    deployment.tenants.require_same_table(&request)?;
    let old_plan = jobs::plan(&mut tx, &job.plan).await?;
    tx.commit().await?;

    // The stores are asked with no lock held.
    let subject = request.subject(key.clone());
    let dropped: Vec<&Planned> =
        old_plan.participants.iter().filter(|old| plan.participant(&old.name).is_none()).collect();
    let dropped_names: Vec<String> = dropped.iter().map(|old| old.name.clone()).collect();
    let abandoned = waivers::abandoned_rules(deployment, &subject, &old_plan, plan).await?;
    require_waived(&dropped_names, &abandoned, &[waived, &waived_by(&request)].concat())?;
    let waived_blockers = waivers::needed(participants, &subject, waived).await?;

    let mut tx = control.begin_checked().await?;
    standings::lock(&mut tx, &tenant).await?;
    if failed_job(&requests::get(&mut tx, request.id).await?)? != job.id {
        return Err(Fault::blocked(format!("the purge of tenant {key} has just been retried, and has failed again")));
    }
    for old in dropped {
        // A renamed participant reports its whole count again under the new name, which must not count twice.
        if participants.bookkeeping().any(|(_, bookkeeping)| bookkeeping.has_the_count_of(&old.rules)) {
            requests::forget_totals(&mut tx, request.id, &old.name).await?;
        }
    }
    waivers::record(&mut tx, request.id, &[dropped_names, abandoned, waived_blockers].concat(), decision).await?;
    start_job(deployment.limits(), &mut tx, request.id, plan, participants_to_skip(&job, &old_plan, plan)).await?;
    events::add_decision(&mut tx, None, Some(request.id), EventKind::Retried, decision).await?;
    let request = requests::get(&mut tx, request.id).await?;
    tx.commit().await?;
    deployment.wakeups.message_queued.notify_one();
    wakeups::notify_all_workers(control).await;
    Ok(request)
}

/// Returns the id of the request's job. Fails unless the request has failed.
fn failed_job(request: &Request) -> Result<Uuid> {
    request.job_id.filter(|_| request.state == State::Failed).ok_or_else(|| {
        let Request { tenant, state, .. } = request;
        Fault::blocked(format!("only a failed purge can be retried, and that of tenant {tenant} is {state}"))
    })
}

/// Fails unless each `dropped` participant and each `abandoned` rule is waived.
fn require_waived(dropped: &[String], abandoned: &[String], waived: &[String]) -> Result<()> {
    let unwaived = |names: &[String]| names.iter().filter(|name| !waived.contains(name)).cloned().collect::<Vec<_>>();
    let dropped = unwaived(dropped);
    if let Some(first) = dropped.first() {
        return Err(Fault::blocked(format!(
            "the configuration no longer has {}, which may still hold this tenant's data; put it back, or add --waive {first}",
            list(&dropped)
        )));
    }
    let abandoned = unwaived(abandoned);
    if let Some(first) = abandoned.first() {
        return Err(Fault::blocked(format!(
            "the rule for {} has been dropped or changed after this purge had saved keys by it and removed their \
             rows, so the data that those keys name may stay. Put the rule back, or remove that data yourself and add \
             --waive {}",
            list(&abandoned),
            argument(first)
        )));
    }
    Ok(())
}

/// Returns the participants that the new job may skip. One that had finished is skipped only if its rules and manifest
/// are unchanged, and all participants before it are skipped too.
fn participants_to_skip(failed: &Job, old: &Plan, new: &Plan) -> BTreeSet<String> {
    let may_skip =
        |name: &&str| failed.position.finished.contains(*name) && old.participant(name) == new.participant(name);
    new.order().into_iter().take_while(may_skip).map(String::from).collect()
}

/// Retries every failed purge, and returns each tenant's result. A refusal for one tenant stops no other.
pub async fn retry_all(
    deployment: &Deployment,
    plan: &Plan,
    waived: &[String],
    decision: &Decision,
) -> Result<Vec<(String, Result<Request>)>> {
    let under_way = requests::under_way(&mut *deployment.control.begin_checked().await?, i64::MAX).await?;
    let mut outcomes = Vec::new();
    for request in under_way.into_iter().filter(|request| request.state == State::Failed) {
        let outcome = retry(deployment, &deployment.tenants.parse(&request.tenant)?, plan, waived, decision).await;
        outcomes.push((request.tenant, outcome));
    }
    Ok(outcomes)
}
