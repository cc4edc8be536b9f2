//! Decisions that must outlive a restore: how they get into the ledger, and back out of it.

use std::collections::HashSet;

use chrono::{DateTime, Utc};
use futures_util::future::try_join_all;
use sqlx::PgConnection;

use super::{Deployment, notices};
use crate::domain::counts::Totals;
use crate::domain::entry::{self, Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::request::{Decision, Standing};
use crate::domain::tenant::Fingerprint;
use crate::store::jobs::{self, Job, JobState};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, lanes, settings, standings};

/// `at` must be by the database's clock.
pub fn entry(
    deployment: &Deployment,
    kind: EntryKind,
    tenant: &str,
    fingerprint: &Fingerprint,
    decision: &Decision,
    at: DateTime<Utc>,
) -> Entry {
    Entry {
        version: entry::VERSION,
        kind,
        deployment: deployment.name().to_owned(),
        tenant: tenant.to_owned(),
        fingerprint: fingerprint.clone(),
        request: None,
        decision: decision.clone(),
        with_parent: false,
        requested_at: None,
        due_at: None,
        lifts: None,
        repeat: None,
        at,
        removed: Totals::default(),
        retention: None,
        receipt: None,
    }
}

/// By whoever made the request, unless `decision` is someone else's.
pub fn entry_about(
    deployment: &Deployment,
    kind: EntryKind,
    request: &Request,
    decision: Option<&Decision>,
    at: DateTime<Utc>,
) -> Entry {
    let own = Decision { by: request.requested_by.clone(), reason: request.reason.clone() };
    let entry = entry(deployment, kind, &request.tenant, &request.fingerprint, decision.unwrap_or(&own), at);
    let Request { id, with_parent, requested_at, totals, retention, .. } = request.clone();
    Entry { request: Some(id), with_parent, requested_at: Some(requested_at), removed: totals, retention, ..entry }
}

/// Takes effect with the caller's commit, and is owed to the ledger from then on. A repeat changes nothing.
pub async fn record(tx: &mut PgConnection, entry: Entry) -> Result<()> {
    if !entries::add(tx, &entry).await? {
        return Ok(());
    }
    pending_deliveries::add(tx, &entry.tenant.clone(), entry.request, &Payload::LedgerEntry { entry: entry.into() })
        .await
}

/// Records a scheduled request, unless that has been done. One that follows another purge is made again by the
/// watcher after a restore, and needs no entry.
pub async fn record_request(deployment: &Deployment, tx: &mut PgConnection, request: &Request) -> Result<()> {
    let entry = entry_about(deployment, EntryKind::Requested, request, None, request.requested_at);
    match request.follows {
        None => record(tx, Entry { due_at: Some(request.due_at), ..entry }).await,
        Some(_) => Ok(()),
    }
}

/// The caller holds the tenant's lock, and has seen that the request may be cancelled.
pub async fn cancel(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<Request> {
    let (tenants, key) = (&deployment.tenants, deployment.tenants.parse(&request.tenant)?);
    requests::cancel(tx, request.id).await?;
    standings::set(tx, &request.tenant, Standing::Active).await?;
    if !tenants.is_about_another(tx, request).await? {
        tenants.run_hook(tx, "on_cancelled", tenants.config.on_cancelled.as_ref(), &key, &request.fingerprint).await?;
    }
    events::add_decision(tx, None, Some(request.id), EventKind::Cancelled, decision).await?;
    let cancelled = requests::get(tx, request.id).await?;
    notices::announce(deployment, tx, &cancelled).await?;
    Ok(cancelled)
}

/// `cancel`, for a decision that the ledger does not have yet.
pub async fn cancel_on_record(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<Request> {
    let cancelled = cancel(deployment, tx, request, decision).await?;
    let now = settings::now(tx).await?;
    record(tx, entry_about(deployment, EntryKind::Cancelled, &cancelled, Some(decision), now)).await?;
    Ok(cancelled)
}

/// Reads a tenant's entries from the ledger, and takes in those that a restore has taken away.
pub async fn catch_up(deployment: &Deployment, tenant: &str) -> Result<()> {
    take_in(deployment, tenant, &deployment.ledger.history(tenant).await?.0).await
}

/// The same for pauses.
pub async fn catch_up_on_pauses(deployment: &Deployment) -> Result<()> {
    let paths = deployment.ledger.list(entry::PAUSES).await?;
    if paths.is_empty() {
        return Ok(());
    }
    let known = entries::history(&mut *deployment.begin().await?, entry::ALL_TENANTS).await?;
    let known: HashSet<String> = known.0.iter().map(Entry::path).collect();
    let reads = paths.iter().filter(|path| !known.contains(*path)).map(|path| deployment.ledger.read(path));
    take_in(deployment, entry::ALL_TENANTS, &try_join_all(reads).await?).await
}

pub async fn take_in(deployment: &Deployment, tenant: &str, found: &[Entry]) -> Result<()> {
    if found.is_empty() {
        return Ok(());
    }
    // What a crash loses here is still in the ledger.
    let mut tx = deployment.begin_lightly().await?;
    for entry in found {
        let is_new = entries::add(&mut tx, entry).await?;
        if is_new && entry.request.is_none() {
            let tenant = Some(tenant).filter(|_| !entry.is_about_a_pause());
            events::add_decision(&mut tx, tenant, None, entry.kind.into(), &entry.decision).await?;
        }
    }
    tx.commit().await?;
    match found.iter().any(|entry| matches!(entry.kind, EntryKind::Cancelled | EntryKind::Revoked)) {
        true => withdraw(deployment, tenant).await,
        false => Ok(()),
    }
}

/// Ends an open request that the ledger says was cancelled or revoked. It is under way if the database has been
/// restored to the middle of a purge that was revoked later.
pub async fn withdraw(deployment: &Deployment, tenant: &str) -> Result<()> {
    let mut tx = deployment.begin().await?;
    let Some(seen) = requests::latest(&mut tx, tenant).await?.filter(|seen| seen.state.is_open()) else {
        return Ok(());
    };
    let history = entries::history(&mut tx, tenant).await?;
    let Some(entry) = history.withdrawal(seen.id) else { return Ok(()) };
    standings::lock(&mut tx, tenant).await?;
    let request = requests::get(&mut tx, seen.id).await?;
    if let Some(job) = request.job_id.filter(|_| request.state.is_under_way()) {
        if let Some(running) = jobs::lock_running(&mut tx, job).await? {
            jobs::save(&mut tx, &Job { state: JobState::Void, ..running }).await?;
            lanes::end(&mut tx, job, None).await?;
        }
        pending_deliveries::add(&mut tx, tenant, Some(request.id), &Payload::Cleanup).await?;
    }
    if request.state.is_open() {
        cancel(deployment, &mut tx, &request, &entry.decision).await?;
    }
    Ok(tx.commit().await?)
}

/// Whether a hold or a pause keeps anything more of this tenant from being removed.
pub async fn is_suspended(tx: &mut PgConnection, tenant: &str) -> Result<bool> {
    Ok(entries::history_with_pauses(tx, tenant).await?.suspended().is_some())
}
