//! Asking for a purge, and taking that back.

use sqlx::PgConnection;

use crate::domain::entry::Kind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::Likeness;
use crate::domain::request::{Decision, Standing, State, Terms};
use crate::domain::tenant::TenantKey;
use crate::domain::text::argument;
use crate::purge::{Deployment, bell, debts, decisions, notices};
use crate::store::owed::{self, Debt};
use crate::store::requests::{self, Request};
use crate::store::tenant_table::{Tenant, TenantTable};
use crate::store::{entries, events, settings, standings};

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
            && tenants.likeness(tx, &key, &closed.fingerprint).await? == Likeness::Different
        {
            request = None;
        }
        let is_known = row.is_some()
            || request.is_some()
            || (is_installed && !entries::history(tx, &key.to_string()).await?.0.is_empty());
        match is_known {
            true => Ok(Self { key, row, request }),
            false => Err(tenants.unknown(&key)),
        }
    }

    /// What a person types to confirm.
    pub fn label(&self) -> String {
        self.row.as_ref().map_or_else(|| self.key.to_string(), |row| row.label.clone())
    }

    pub fn open_request(&self) -> Option<&Request> {
        self.request.as_ref().filter(|request| request.state.is_open())
    }
}

/// `schedule`, for the workers of any process.
pub async fn submit(deployment: &Deployment, tenant: &Tenant, decision: &Decision, terms: Terms) -> Result<Request> {
    let request = schedule(deployment, tenant, decision, terms).await?;
    if terms.after.is_zero() {
        bell::ring(deployment).await;
    }
    Ok(request)
}

/// Schedules a purge of the tenant as it was looked up. If one is open, that one is returned; a
/// request with no grace period brings it forward.
pub async fn schedule(deployment: &Deployment, tenant: &Tenant, decision: &Decision, terms: Terms) -> Result<Request> {
    if terms.with_parent && deployment.tenants.config.parent.is_none() {
        return Err(Fault::blocked("to remove the parent too, the configuration needs `parent` under [tenants]"));
    }
    let (tenants, key, mut tx) = (&deployment.tenants, tenant.key.to_string(), deployment.begin().await?);
    standings::lock(&mut tx, &key).await?;
    match tenants.recognises(&mut tx, &tenant.key, &tenant.fingerprint).await? {
        Some(true) => {}
        Some(false) => return Err(tenants.stranger(&tenant.fingerprint)),
        None => return Err(tenants.unknown(&tenant.key)),
    }
    let request = match requests::latest(&mut tx, &key)
        .await?
        .filter(|request| request.state.is_open() || request.keeps_row())
    {
        Some(open) if tenants.likeness(&mut tx, &tenant.key, &open.fingerprint).await? == Likeness::Different => {
            return Err(tenants.stranger(&open.fingerprint));
        }
        Some(open) if open.state.is_open() && terms.with_parent && !open.with_parent => {
            return Err(Fault::blocked(
                "the tenant's open request leaves its parent; cancel that one first, or let the parent stay",
            ));
        }
        Some(open) if open.state == State::Scheduled && terms.after.is_zero() => {
            bring_forward(&mut tx, &open, decision).await?;
            requests::get(&mut tx, open.id).await?
        }
        Some(open) => open,
        None => {
            let request = requests::insert(&mut tx, &key, &tenant.fingerprint, decision, terms).await?;
            standings::set(&mut tx, &key, Standing::Scheduled).await?;
            tenants
                .hook(&mut tx, "on_scheduled", tenants.config.on_scheduled.as_ref(), &tenant.key, &tenant.fingerprint)
                .await?;
            events::decided(&mut tx, None, Some(request.id), "requested", decision).await?;
            notices::announce(deployment, &mut tx, &request).await?;
            request
        }
    };
    tx.commit().await?;
    deployment.request_made.notify_one();
    Ok(request)
}

/// For a request whose tenant's row is gone already, or that has started.
pub async fn bring_forward_if_scheduled(
    deployment: &Deployment,
    request: &Request,
    decision: &Decision,
) -> Result<uuid::Uuid> {
    if request.state == State::Scheduled {
        let mut tx = deployment.begin().await?;
        bring_forward(&mut tx, request, decision).await?;
        tx.commit().await?;
    }
    Ok(request.id)
}

async fn bring_forward(tx: &mut PgConnection, request: &Request, decision: &Decision) -> Result<()> {
    requests::make_due(tx, request.id).await?;
    events::decided(tx, None, Some(request.id), "brought_forward", decision).await
}

/// Why these tenants cannot all start now, if they cannot.
pub async fn obstacle(deployment: &Deployment, keys: &[&TenantKey]) -> Result<Option<String>> {
    let is_installed = deployment.is_installed().await?;
    let mut tx = deployment.control.begin().await?;
    for key in keys {
        let history =
            if is_installed { entries::history(&mut tx, &key.to_string()).await? } else { Default::default() };
        if let Some(hold) = decisions::describe_brake(history.hold().map(|entry| &entry.decision), None) {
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
    let (tenant, mut tx) = (key.to_string(), deployment.begin().await?);
    standings::lock(&mut tx, &tenant).await?;
    let request = requests::latest(&mut tx, &tenant).await?.ok_or_else(|| no_request(key))?;
    // A purge only goes forward, but it must not keep a new tenant with the same key locked out.
    if request.state == State::Failed
        && deployment.tenants.likeness(&mut tx, key, &request.fingerprint).await? == Likeness::Different
    {
        owed::add(&mut tx, &tenant, Some(request.id), &Debt::Cleanup).await?;
    } else if request.state != State::Scheduled {
        return Ok(request);
    } else if request.retained_since.is_some() {
        return Err(Fault::blocked(format!(
            "tenant {tenant} is deleted already, and this purge is for records that it retained; `hold` keeps those"
        )));
    }
    let request = decisions::cancel(deployment, &mut tx, &request, decision).await?;
    let entry =
        decisions::entry_about(deployment, Kind::Cancelled, &request, Some(decision), settings::now(&mut tx).await?);
    decisions::record(&mut tx, entry).await?;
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
