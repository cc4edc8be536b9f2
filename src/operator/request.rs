//! Asking for a purge, and taking that back.

use sqlx::PgConnection;

use super::waivers;
use crate::database::Transaction;
use crate::domain::blocker::Blocker;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::FingerprintMatch;
use crate::domain::request::{Decision, Standing, State, Terms};
use crate::domain::tenant::{Subject, TenantKey};
use crate::domain::text::argument;
use crate::purge::preflight::Preflight;
use crate::purge::{Deployment, bell, debts, decisions, notices, recovery};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::tenant_table::{Tenant, TenantTable};
use crate::store::{entries, events, standings};

/// What is known under a key that someone typed.
pub struct Lookup {
    pub key: TenantKey,
    pub row: Option<Tenant>,
    /// The latest request, unless it is closed and was for an earlier tenant with this key.
    pub request: Option<Request>,
}

impl Lookup {
    /// Fails for a key that has no row, no request and no entry. Works before `migrate`, too.
    pub async fn of(deployment: &Deployment, typed: &str) -> Result<Self> {
        Ok(Self::all(deployment, &[typed]).await?.remove(0))
    }

    pub async fn all(deployment: &Deployment, typed: &[impl AsRef<str>]) -> Result<Vec<Self>> {
        let is_installed = deployment.is_installed().await?;
        let (mut tx, mut all) = (deployment.control.begin().await?, Vec::new());
        for typed in typed {
            all.push(Self::read(&deployment.tenants, &mut tx, typed.as_ref(), is_installed).await?);
        }
        Ok(all)
    }

    async fn read(tenants: &TenantTable, tx: &mut PgConnection, typed: &str, is_installed: bool) -> Result<Self> {
        let key = tenants.parse(typed)?;
        let row = tenants.find(tx, &key).await?;
        let key = row.as_ref().map_or(key, |row| row.key.clone());
        let mut request = if is_installed { requests::latest(tx, &key.to_string()).await? } else { None };
        if let Some(closed) = request.as_ref().filter(|request| !request.state.is_open())
            && tenants.is_about_another(tx, closed).await?
        {
            request = None;
        }
        let is_known = row.is_some()
            || request.is_some()
            || (is_installed && !entries::history(tx, &key.to_string()).await?.0.is_empty());
        match is_known {
            true => Ok(Self { key, row, request }),
            false => Err(tenants.unknown_tenant(&key)),
        }
    }

    /// What a person types to confirm.
    pub fn label(&self) -> String {
        self.row.as_ref().map_or_else(|| self.key.to_string(), |row| row.label.clone())
    }

    pub fn open_request(&self) -> Option<&Request> {
        self.request.as_ref().filter(|request| request.state.is_open())
    }

    /// The tenant as a purge would see it now. One that is under way also owns what its saved keys name.
    pub fn subject(&self, with_parent: bool) -> Subject {
        match (self.open_request(), &self.request) {
            (Some(open), _) => {
                Subject { with_parent: with_parent || open.with_parent, ..open.subject(self.key.clone()) }
            }
            (None, closed) => {
                let served = closed.as_ref().map(|closed| closed.served_by(chrono::Utc::now())).unwrap_or_default();
                let was_purged = closed.as_ref().is_some_and(|closed| closed.state == State::Completed);
                Subject { with_parent, served, was_purged, ..Subject::of(self.key.clone()) }
            }
        }
    }
}

/// Schedules a purge for the workers of any process. A request is in the ledger when this returns, or owed to it.
pub async fn submit(
    deployment: &Deployment,
    tenant: &Tenant,
    decision: &Decision,
    terms: Terms,
    waive: &[String],
) -> Result<Request> {
    let key = tenant.key.to_string();
    let subject = Subject { with_parent: terms.with_parent, ..Subject::of(tenant.key.clone()) };
    let waived = waivers::needed(deployment, &subject, waive).await?;
    if let Some(name) = waive.iter().find(|name| !waived.contains(name)) {
        return Err(Fault::blocked(format!(
            "`{name}` waives no blocker of this tenant, so nothing was requested; `plan` shows the name of each that may be waived"
        )));
    }
    // If the ledger is out of reach, the boundary waits for it.
    if terms.after.is_zero() {
        recovery::align_or_log(deployment, &key).await;
    }
    let (mut tx, request) = schedule(deployment, tenant, decision, terms, &waived).await?;
    if request.state == State::Scheduled && request.unconfirmed.is_none() {
        decisions::record_request(deployment, &mut tx, &request).await?;
    }
    tx.commit().await?;
    deployment.request_made.notify_one();
    if terms.after.is_zero() {
        bell::ring(deployment).await;
    }
    debts::pay_ledger(deployment, &key).await?;
    Ok(request)
}

/// Runs the preflight of a scheduled request ahead of time, and keeps what it finds for `status`.
pub async fn preflight_early(deployment: &Deployment, request: &Request) -> Result<Vec<Blocker>> {
    if request.state != State::Scheduled {
        return Ok(Vec::new());
    }
    let blockers = Preflight::start(deployment).await.blockers_of(request).await?;
    let mut tx = deployment.begin().await?;
    requests::set_blockers(&mut tx, request.id, &blockers).await?;
    tx.commit().await?;
    Ok(blockers)
}

/// Schedules a purge of the tenant as it was looked up, in a transaction that the caller commits. If one is open,
/// that one is returned; a request with no grace period brings it forward.
pub async fn schedule(
    deployment: &Deployment,
    tenant: &Tenant,
    decision: &Decision,
    terms: Terms,
    waived: &[String],
) -> Result<(Transaction, Request)> {
    if terms.with_parent && deployment.tenants.config.parent.is_none() {
        return Err(Fault::blocked("to remove the parent too, the configuration needs `parent` under [tenants]"));
    }
    let (tenants, key, mut tx) = (&deployment.tenants, tenant.key.to_string(), deployment.begin().await?);
    standings::lock(&mut tx, &key).await?;
    match tenants.has_fingerprint(&mut tx, &tenant.key, &tenant.fingerprint).await? {
        Some(true) => {}
        Some(false) => return Err(tenants.fingerprint_mismatch(&tenant.fingerprint)),
        None => return Err(tenants.unknown_tenant(&tenant.key)),
    }
    let open = requests::latest(&mut tx, &key).await?.filter(|request| request.state.is_open() || request.keeps_row());
    open.iter().try_for_each(|open| tenants.require_same_table(open))?;
    let mut request = match open {
        Some(open)
            if tenants.compare_fingerprint(&mut tx, &tenant.key, &open.fingerprint).await?
                == FingerprintMatch::Different =>
        {
            return Err(tenants.fingerprint_mismatch(&open.fingerprint));
        }
        Some(open) if open.state.is_open() && terms.with_parent && !open.with_parent => {
            return Err(Fault::blocked(
                "the tenant's open request leaves its parent; cancel that one first, or let the parent stay",
            ));
        }
        Some(open) if open.state == State::Scheduled && terms.after.is_zero() => {
            bring_forward(deployment, &mut tx, &open, decision).await?;
            requests::get(&mut tx, open.id).await?
        }
        Some(open) => open,
        None => {
            let request = requests::insert(&mut tx, tenants, &key, &tenant.fingerprint, decision, terms).await?;
            standings::set(&mut tx, &key, Standing::Scheduled).await?;
            tenants
                .run_hook(
                    &mut tx,
                    "on_scheduled",
                    tenants.config.on_scheduled.as_ref(),
                    &tenant.key,
                    &tenant.fingerprint,
                )
                .await?;
            events::add_decision(&mut tx, None, Some(request.id), EventKind::Requested, decision).await?;
            notices::announce(deployment, &mut tx, &request).await?;
            request
        }
    };
    if request.state == State::Scheduled && !waived.is_empty() {
        waivers::record(&mut tx, request.id, waived, decision).await?;
        request = requests::get(&mut tx, request.id).await?;
    }
    Ok((tx, request))
}

/// For a scheduled request whose tenant's row is gone already.
pub async fn bring_forward_without_a_row(
    deployment: &Deployment,
    request: &Request,
    decision: &Decision,
    waived: &[String],
) -> Result<(Transaction, Request)> {
    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, &request.tenant).await?;
    let request = requests::get(&mut tx, request.id).await?;
    if request.state == State::Scheduled {
        bring_forward(deployment, &mut tx, &request, decision).await?;
        waivers::record(&mut tx, request.id, waived, decision).await?;
    }
    Ok((tx, request))
}

/// Whoever asks for a purge to start now has also confirmed it.
async fn bring_forward(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<()> {
    if request.unconfirmed.is_some() {
        recovery::confirm(deployment, tx, request, decision).await?;
    }
    requests::make_due(tx, request.id).await?;
    events::add_decision(tx, None, Some(request.id), EventKind::BroughtForward, decision).await
}

/// Why these tenants cannot all start now, if they cannot.
pub async fn obstacle(deployment: &Deployment, keys: &[&TenantKey]) -> Result<Option<String>> {
    let is_installed = deployment.is_installed().await?;
    let mut tx = deployment.control.begin().await?;
    for key in keys {
        let history =
            if is_installed { entries::history(&mut tx, &key.to_string()).await? } else { Default::default() };
        if let Some(hold) = history.suspended() {
            return Ok(Some(format!("tenant {key} is {hold}")));
        }
        if let Some(refusal) = deployment.tenants.refusal(&mut tx, key).await? {
            return Ok(Some(format!("tenant {key} is {refusal}")));
        }
    }
    let (most, started) = (
        deployment.limits().purges_per_hour.get(),
        if is_installed { requests::started_in_the_last_hour(&mut tx).await? } else { 0 },
    );
    Ok((keys.len() > most.saturating_sub(started) as usize).then(|| {
        format!(
            "the brake allows {most} purges an hour (`purges_per_hour`), {started} have started, and this asks for {}",
            keys.len()
        )
    }))
}

/// Returns the request as it then stands, which is not cancelled if the boundary came first.
pub async fn cancel(deployment: &Deployment, key: &TenantKey, decision: &Decision) -> Result<Request> {
    let tenant = key.to_string();
    // A restore may have taken the request away.
    recovery::align_or_log(deployment, &tenant).await;
    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, &tenant).await?;
    let request = requests::latest(&mut tx, &tenant).await?.ok_or_else(|| no_request(key))?;
    let is_about_another = request.state.is_open() && deployment.tenants.is_about_another(&mut tx, &request).await?;
    let deleted_already = |advice| Fault::blocked(format!("tenant {tenant} is deleted already, and {advice}"));
    match request.state {
        // A purge only goes forward, but it must not keep a new tenant with the same key locked out.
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
    let request = decisions::cancel_on_record(deployment, &mut tx, &request, decision).await?;
    tx.commit().await?;
    debts::pay_ledger(deployment, &tenant).await?;
    Ok(request)
}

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
