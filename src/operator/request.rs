//! Requests a purge, and cancels one.

use sqlx::PgConnection;

use super::known_tenant::rules_out_a_new_request;
use super::waivers;
use crate::database::Transaction;
use crate::domain::blocker::Blocker;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::FingerprintMatch;
use crate::domain::request::{Decision, RequestOptions, Standing, State};
use crate::domain::tenant::{Subject, TenantKey};
use crate::domain::text::argument;
use crate::purge::preflight::Preflight;
use crate::purge::{ControlSchema, Deployment, decisions, deliveries, recovery, wakeups};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::tenant_table::Tenant;
use crate::store::{entries, events, standings};

/// Schedules a purge for the workers of any process. When this returns, the request's entry is in the ledger, or its
/// delivery is pending.
pub async fn submit(
    deployment: &Deployment,
    tenant: &Tenant,
    decision: &Decision,
    terms: RequestOptions,
    waive: &[String],
) -> Result<Request> {
    let key = tenant.key.to_string();
    let subject = Subject { with_parent: terms.with_parent, ..Subject::of(tenant.key.clone()) };
    let waived = waivers::needed(&deployment.participants, &subject, waive).await?;
    if let Some(name) = waive.iter().find(|name| !waived.contains(name)) {
        return Err(Fault::blocked(format!(
            "`{name}` waives no blocker of this tenant, so nothing was requested; `plan` shows the name of each that may be waived"
        )));
    }
    let is_due_at_once = terms.after.is_zero();
    if is_due_at_once {
        // It does no harm if this fails, because the boundary reads the ledger too, and waits until it can.
        recovery::try_sync_with_ledger(deployment, &key).await;
    }
    let (mut tx, request) = schedule(deployment, tenant, decision, terms, &waived).await?;
    if request.state == State::Scheduled && request.unconfirmed.is_none() {
        decisions::record_request(deployment.name(), &mut tx, &request).await?;
    }
    tx.commit().await?;
    deployment.wakeups.request_made.notify_one();
    if is_due_at_once {
        wakeups::notify_all_workers(&deployment.control).await;
    }
    deliveries::deliver_ledger_entries(deployment, &key).await?;
    Ok(request)
}

/// Runs the preflight of a scheduled request ahead of time, and stores what it finds for `status`.
pub async fn preflight_early(deployment: &Deployment, request: &Request) -> Result<Vec<Blocker>> {
    if request.state != State::Scheduled {
        return Ok(Vec::new());
    }
    let blockers = Preflight::start(deployment).await.blockers_of(request).await?;
    let mut tx = deployment.control.begin_checked().await?;
    requests::set_blockers(&mut tx, request.id, &blockers).await?;
    tx.commit().await?;
    Ok(blockers)
}

/// Schedules a purge of the tenant as it was looked up, in a transaction that the caller commits.
///
/// If the tenant already has a request that rules out a new one, the existing request is returned. If that request is
/// scheduled and the `terms` have no grace period, it becomes due at once.
pub async fn schedule(
    deployment: &Deployment,
    tenant: &Tenant,
    decision: &Decision,
    terms: RequestOptions,
    waived: &[String],
) -> Result<(Transaction, Request)> {
    let tenants = &deployment.tenants;
    if terms.with_parent && tenants.config.parent.is_none() {
        return Err(Fault::blocked("to remove the parent too, the configuration needs `parent` under [tenants]"));
    }
    let key = tenant.key.to_string();
    let mut tx = deployment.control.begin_checked().await?;
    standings::lock(&mut tx, &key).await?;
    match tenants.has_fingerprint(&mut tx, &tenant.key, &tenant.fingerprint).await? {
        Some(true) => {}
        Some(false) => return Err(tenants.fingerprint_mismatch(&tenant.fingerprint)),
        None => return Err(tenants.unknown_tenant(&tenant.key)),
    }
    let mut request = match requests::latest(&mut tx, &key).await?.filter(rules_out_a_new_request) {
        Some(existing) => reuse(deployment, &mut tx, &tenant.key, existing, decision, terms).await?,
        None => create(deployment, &mut tx, tenant, decision, terms).await?,
    };
    if request.state == State::Scheduled && !waived.is_empty() {
        waivers::record(&mut tx, request.id, waived, decision).await?;
        request = requests::get(&mut tx, request.id).await?;
    }
    Ok((tx, request))
}

async fn create(
    deployment: &Deployment,
    tx: &mut PgConnection,
    tenant: &Tenant,
    decision: &Decision,
    terms: RequestOptions,
) -> Result<Request> {
    let tenants = &deployment.tenants;
    let Tenant { key, fingerprint, .. } = tenant;
    let request = requests::insert(tx, tenants, &key.to_string(), fingerprint, decision, terms).await?;
    standings::set(tx, &request.tenant, Standing::Scheduled).await?;
    tenants.run_hook(tx, "on_scheduled", tenants.config.on_scheduled.as_ref(), key, fingerprint).await?;
    events::add_decision(tx, None, Some(request.id), EventKind::Requested, decision).await?;
    deployment.receivers.announce(tx, &request).await?;
    Ok(request)
}

/// Returns the `existing` request in place of a new one. Fails if it is about another tenant, or if it would keep the
/// parent that the `terms` ask to remove.
async fn reuse(
    deployment: &Deployment,
    tx: &mut PgConnection,
    key: &TenantKey,
    existing: Request,
    decision: &Decision,
    terms: RequestOptions,
) -> Result<Request> {
    let tenants = &deployment.tenants;
    tenants.require_same_table(&existing)?;
    if tenants.compare_fingerprint(tx, key, &existing.fingerprint).await? == FingerprintMatch::Different {
        return Err(tenants.fingerprint_mismatch(&existing.fingerprint));
    }
    if existing.state.is_open() && terms.with_parent && !existing.with_parent {
        return Err(Fault::blocked(
            "the tenant's open request does not remove its parent; cancel that one first, or let the parent stay",
        ));
    }
    if existing.state == State::Scheduled && terms.after.is_zero() {
        bring_forward(deployment, tx, &existing, decision).await?;
        return requests::get(tx, existing.id).await;
    }
    Ok(existing)
}

/// Makes a scheduled request due at once although its tenant's row is gone, in a transaction that the caller commits.
pub async fn bring_forward_without_a_row(
    deployment: &Deployment,
    request: &Request,
    decision: &Decision,
    waived: &[String],
) -> Result<(Transaction, Request)> {
    let mut tx = deployment.control.begin_checked().await?;
    standings::lock(&mut tx, &request.tenant).await?;
    let request = requests::get(&mut tx, request.id).await?;
    if request.state == State::Scheduled {
        bring_forward(deployment, &mut tx, &request, decision).await?;
        waivers::record(&mut tx, request.id, waived, decision).await?;
    }
    Ok((tx, request))
}

async fn bring_forward(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<()> {
    // Whoever asks for a purge to start now has also confirmed it.
    if request.unconfirmed.is_some() {
        recovery::confirm(deployment, tx, request, decision).await?;
    }
    requests::make_due(tx, request.id).await?;
    events::add_decision(tx, None, Some(request.id), EventKind::BroughtForward, decision).await
}

/// Returns the reason why the purges of these tenants cannot all start now, if there is one: a hold, `refuse_if`, or
/// the rate limit.
pub async fn obstacle(deployment: &Deployment, keys: &[&TenantKey]) -> Result<Option<String>> {
    let schema = deployment.control.schema().await?;
    let mut tx = deployment.control.begin_unchecked().await?;
    for key in keys {
        if let Some(hold) = schema.history(&mut tx, &key.to_string()).await?.suspended() {
            return Ok(Some(format!("tenant {key} is {hold}")));
        }
        if let Some(refusal) = deployment.tenants.refusal(&mut tx, key).await? {
            return Ok(Some(format!("tenant {key} is {refusal}")));
        }
    }
    let limit = deployment.limits().purges_per_hour.get();
    let started = match schema {
        ControlSchema::Installed => requests::started_in_the_last_hour(&mut tx).await?,
        ControlSchema::Missing => 0,
    };
    let asked = keys.len();
    if asked <= limit.saturating_sub(started) as usize {
        return Ok(None);
    }
    Ok(Some(format!(
        "the rate limit allows {limit} purges an hour (`purges_per_hour`), {started} have started, and this \
         asks for {asked}"
    )))
}

/// Cancels a tenant's request, and returns it as it then stands. It is not cancelled if the boundary came first.
pub async fn cancel(deployment: &Deployment, key: &TenantKey, decision: &Decision) -> Result<Request> {
    let tenant = key.to_string();
    // A restore may have taken the request away.
    recovery::try_sync_with_ledger(deployment, &tenant).await;
    let mut tx = deployment.control.begin_checked().await?;
    standings::lock(&mut tx, &tenant).await?;
    let request = requests::latest(&mut tx, &tenant).await?.ok_or_else(|| no_request(key))?;
    let is_about_another = request.state.is_open() && deployment.tenants.is_about_another(&mut tx, &request).await?;
    let deleted_already = |advice| Fault::blocked(format!("tenant {tenant} is deleted already, and {advice}"));
    match request.state {
        // A purge that has started normally cannot be cancelled. But this one has failed and another tenant has its key
        // now, which it must not keep locked out.
        State::Failed if is_about_another => {
            pending_deliveries::add(&mut tx, &tenant, Some(request.id), &Payload::Cleanup).await?
        }
        State::Scheduled if request.retained_since.is_some() => {
            return Err(deleted_already("this purge is for records that it retained; `hold` keeps those"));
        }
        State::Scheduled if is_about_another => {}
        State::Scheduled if entries::history(&mut tx, &tenant).await?.has_started(request.id) => {
            return Err(deleted_already("a restore has brought its request back; `ledger revoke` lets it live"));
        }
        State::Scheduled if request.follows.is_some() => {
            return Err(deleted_already("this purge is for what was written since; `hold` keeps that"));
        }
        State::Scheduled => {}
        _ => return Ok(request),
    }
    let request = decisions::cancel_and_record(deployment, &mut tx, &request, decision).await?;
    tx.commit().await?;
    deliveries::deliver_ledger_entries(deployment, &tenant).await?;
    Ok(request)
}

/// Fails if the request that `cancel` has returned was past the boundary.
pub fn require_cancelled(request: &Request) -> Result<()> {
    match request.state {
        State::Cancelled => Ok(()),
        state => Err(Fault::blocked(format!(
            "too late to cancel: the purge of tenant {} has passed the boundary, and is {state}",
            request.tenant
        ))),
    }
}

pub fn no_request(key: &TenantKey) -> Fault {
    Fault::blocked(format!("no purge of tenant {} has been requested", argument(&key.to_string()))).not_found()
}
