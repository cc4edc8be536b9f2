//! Writes to the ledger the decisions that must survive a restore, and reads them back from it.

use std::collections::HashSet;

use chrono::{DateTime, Utc};
use futures_util::future::try_join_all;
use sqlx::PgConnection;

use super::Deployment;
use crate::domain::counts::Totals;
use crate::domain::entry::{self, Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::gate::History;
use crate::domain::request::{Decision, Standing, State};
use crate::domain::tenant::Fingerprint;
use crate::store::jobs::{self, Job, JobState};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, lanes, settings, standings};

/// Makes a ledger entry that belongs to no request, such as a hold. `at` must come from the database's clock.
pub fn entry(
    deployment: &str,
    kind: EntryKind,
    tenant: &str,
    fingerprint: &Fingerprint,
    decision: &Decision,
    at: DateTime<Utc>,
) -> Entry {
    Entry {
        version: entry::VERSION,
        kind,
        deployment: deployment.to_owned(),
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

/// Makes a ledger entry about a request. Without a `decision`, it names whoever made the request, and their reason.
pub fn entry_about(
    deployment: &str,
    kind: EntryKind,
    request: &Request,
    decision: Option<&Decision>,
    at: DateTime<Utc>,
) -> Entry {
    let original = Decision { by: request.requested_by.clone(), reason: request.reason.clone() };
    Entry {
        request: Some(request.id),
        with_parent: request.with_parent,
        requested_at: Some(request.requested_at),
        removed: request.totals.clone(),
        retention: request.retention.clone(),
        ..entry(deployment, kind, &request.tenant, &request.fingerprint, decision.unwrap_or(&original), at)
    }
}

/// Stores an entry in the database, where it takes effect with the caller's commit, and queues its delivery to the
/// ledger. Recording the same entry again changes nothing.
pub async fn record(tx: &mut PgConnection, entry: Entry) -> Result<()> {
    if !entries::add(tx, &entry).await? {
        return Ok(());
    }
    let tenant = entry.tenant.clone();
    pending_deliveries::add(tx, &tenant, entry.request, &Payload::LedgerEntry { entry: entry.into() }).await
}

/// Records the ledger entry of a scheduled request, unless that has been done.
pub async fn record_request(deployment: &str, tx: &mut PgConnection, request: &Request) -> Result<()> {
    // A request that follows another purge needs no entry. If a restore loses it, the watcher creates it again.
    if request.follows.is_some() {
        return Ok(());
    }
    let entry = entry_about(deployment, EntryKind::Requested, request, None, request.requested_at);
    record(tx, Entry { due_at: Some(request.due_at), ..entry }).await
}

/// Cancels a request, and writes no ledger entry. The caller holds the tenant's lock, and has checked that the request
/// may be cancelled.
pub async fn cancel(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<Request> {
    let tenants = &deployment.tenants;
    let key = tenants.parse(&request.tenant)?;
    requests::cancel(tx, request.id).await?;
    standings::set(tx, &request.tenant, Standing::Active).await?;
    if !tenants.is_about_another(tx, request).await? {
        tenants.run_hook(tx, "on_cancelled", tenants.config.on_cancelled.as_ref(), &key, &request.fingerprint).await?;
    }
    events::add_decision(tx, None, Some(request.id), EventKind::Cancelled, decision).await?;
    let cancelled = requests::get(tx, request.id).await?;
    deployment.receivers.announce(tx, &cancelled).await?;
    Ok(cancelled)
}

/// Cancels a request, and queues the ledger entry for that. The caller holds the tenant's lock, and has checked that
/// the request may be cancelled.
pub async fn cancel_and_record(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<Request> {
    let cancelled = cancel(deployment, tx, request, decision).await?;
    let now = settings::now(tx).await?;
    record(tx, entry_about(deployment.name(), EntryKind::Cancelled, &cancelled, Some(decision), now)).await?;
    Ok(cancelled)
}

/// Cancels an open request if the `history` shows that it was cancelled or revoked. Returns whether it did. The caller
/// holds the tenant's lock.
pub async fn cancel_if_withdrawn(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    history: &History,
) -> Result<bool> {
    // Revoking a deletion also withdraws a follow-up that has not started, which a restore may have brought back.
    let followed = request.follows.filter(|_| request.state == State::Scheduled);
    let withdrawal = [request.id].into_iter().chain(followed).find_map(|id| history.withdrawal(id));
    let Some(withdrawal) = withdrawal.filter(|_| request.state.is_open()) else { return Ok(false) };
    // The request is under way if the database has been restored to the middle of a purge that was revoked later.
    if let Some(job) = request.job_id.filter(|_| request.state.is_under_way()) {
        if let Some(running) = jobs::lock_running(tx, job).await? {
            jobs::save(tx, &Job { state: JobState::Void, ..running }).await?;
            lanes::end(tx, job, None).await?;
        }
        pending_deliveries::add(tx, &request.tenant, Some(request.id), &Payload::Cleanup).await?;
    }
    cancel(deployment, tx, request, &withdrawal.decision).await?;
    Ok(true)
}

/// Reads a tenant's entries from the ledger, and imports those that a restore has removed from the database.
pub async fn catch_up(deployment: &Deployment, tenant: &str) -> Result<()> {
    import(deployment, tenant, &deployment.ledger.history(tenant).await?.0).await
}

/// Reads the pauses and resumptions from the ledger, and imports those that a restore has removed from the database.
pub async fn catch_up_on_pauses(deployment: &Deployment) -> Result<()> {
    let paths = deployment.ledger.list(entry::PAUSES).await?;
    if paths.is_empty() {
        return Ok(());
    }
    let known = entries::history(&mut *deployment.control.begin_checked().await?, entry::ALL_TENANTS).await?;
    let known: HashSet<String> = known.0.iter().map(Entry::path).collect();
    let reads = paths.iter().filter(|path| !known.contains(*path)).map(|path| deployment.ledger.read(path));
    import(deployment, entry::ALL_TENANTS, &try_join_all(reads).await?).await
}

/// Stores a tenant's entries that were `found` in the ledger. If one of them cancels or revokes the tenant's open
/// request, that request is cancelled.
pub async fn import(deployment: &Deployment, tenant: &str, found: &[Entry]) -> Result<()> {
    if found.is_empty() {
        return Ok(());
    }
    // If a crash loses this commit, the entries are still in the ledger.
    let mut tx = deployment.control.begin_checked_asynchronous().await?;
    for entry in found {
        let is_new = entries::add(&mut tx, entry).await?;
        if is_new && entry.request.is_none() {
            add_event_for(&mut tx, entry).await?;
        }
    }
    tx.commit().await?;
    if found.iter().any(|entry| matches!(entry.kind, EntryKind::Cancelled | EntryKind::Revoked)) {
        cancel_latest_if_withdrawn(deployment, tenant).await?;
    }
    Ok(())
}

/// Adds the event for an entry that belongs to no request, such as a hold or a pause.
pub async fn add_event_for(tx: &mut PgConnection, entry: &Entry) -> Result<()> {
    let tenant = if entry.is_about_a_pause() { None } else { Some(entry.tenant.as_str()) };
    events::add_decision(tx, tenant, None, entry.kind.into(), &entry.decision).await
}

async fn cancel_latest_if_withdrawn(deployment: &Deployment, tenant: &str) -> Result<()> {
    let mut tx = deployment.control.begin_checked().await?;
    let Some(seen) = requests::latest(&mut tx, tenant).await?.filter(|seen| seen.state.is_open()) else {
        return Ok(());
    };
    let history = entries::history(&mut tx, tenant).await?;
    // Most withdrawals are of earlier requests, and need no lock.
    if history.withdrawal(seen.id).is_none() {
        return Ok(());
    }
    standings::lock(&mut tx, tenant).await?;
    let request = requests::get(&mut tx, seen.id).await?;
    cancel_if_withdrawn(deployment, &mut tx, &request, &history).await?;
    Ok(tx.commit().await?)
}
