//! Repairs the scheduled requests after a restore. A request may have been lost, because it was made after the backup.
//! Or it may have been rewound to `scheduled`, because its purge started after the backup.
//!
//! Such a request starts without an operator only if it is certainly still wanted. A lost request may have been
//! cancelled just before the restore, and the cancellation lost too. A rewound request may be for a tenant that was
//! restored on purpose.

use std::time::Duration;

use sqlx::PgConnection;

use super::notices::Receivers;
use super::{Deployment, decisions};
use crate::domain::entry::Entry;
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::gate::{FingerprintMatch, History};
use crate::domain::request::{Decision, Standing, State};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, settings, standings};

const LEDGER_TIMEOUT: Duration = Duration::from_secs(5);

/// Makes a tenant's request agree with the ledger. Fails if any of the tenant's entries cannot be read.
pub async fn sync_with_ledger(deployment: &Deployment, tenant: &str) -> Result<()> {
    decisions::catch_up(deployment, tenant).await?;
    let mut tx = deployment.control.begin_checked().await?;
    standings::lock(&mut tx, tenant).await?;
    let history = entries::history(&mut tx, tenant).await?;
    let latest = requests::latest(&mut tx, tenant).await?;
    let has_changed = if let Some(entry) = lost_request(&history, latest.as_ref()) {
        recover(deployment, &mut tx, entry).await?
    } else if let Some(request) = &latest {
        stop_if_started_before(&deployment.receivers, &mut tx, request, &history).await?
    } else {
        false
    };
    if has_changed {
        tx.commit().await?;
    }
    Ok(())
}

/// Runs `sync_with_ledger` with a short timeout, and only logs a failure. Use it before a decision that must take
/// effect even while the ledger is unreachable.
pub async fn try_sync_with_ledger(deployment: &Deployment, tenant: &str) {
    match tokio::time::timeout(LEDGER_TIMEOUT, sync_with_ledger(deployment, tenant)).await {
        Ok(Ok(())) => {}
        Ok(Err(fault)) => tracing::info!(fault = fault.to_string(), "cannot read the ledger"),
        Err(_) => tracing::info!("the ledger has not answered in time"),
    }
}

/// Returns the ledger entry of a scheduled request that the database has lost. `latest` is the tenant's latest request
/// in the database.
pub fn lost_request<'a>(history: &'a History, latest: Option<&Request>) -> Option<&'a Entry> {
    let is_over = |latest: &Request| !latest.state.is_open() || history.withdrawal(latest.id).is_some();
    history.scheduled().filter(|entry| latest.is_none_or(|latest| is_over(latest) && latest.requested_at < entry.at))
}

/// Recreates a lost request from its ledger entry. Returns false if another tenant has the tenant key by now.
async fn recover(deployment: &Deployment, tx: &mut PgConnection, entry: &Entry) -> Result<bool> {
    let Deployment { tenants, receivers, .. } = deployment;
    let key = tenants.parse(&entry.tenant)?;
    let row_match = tenants.compare_fingerprint(tx, &key, &entry.fingerprint).await?;
    if row_match == FingerprintMatch::Different {
        return Ok(false);
    }
    let request = requests::insert_from_ledger(tx, entry).await?;
    standings::set(tx, &request.tenant, Standing::Scheduled).await?;
    // With no fingerprint the row may be a new tenant's, which the hook must not touch.
    if row_match == FingerprintMatch::Same {
        tenants.run_hook(tx, "on_scheduled", tenants.config.on_scheduled.as_ref(), &key, &request.fingerprint).await?;
    }
    events::add(tx, request.id, EventKind::Recovered, "a restore took this request away, and the ledger has it")
        .await?;
    receivers.announce(tx, &request).await?;
    if let Some(decision) = events::cancel_without_a_request(tx, &request.tenant, entry.at).await? {
        decisions::cancel_and_record(deployment, tx, &request, &decision).await?;
    } else if row_match == FingerprintMatch::Unclear || entry.fingerprint.columns.is_empty() {
        let why = "it was recovered from the ledger, and no fingerprint shows that it is about this tenant";
        ask_for_confirmation(receivers, tx, &request, why).await?;
    } else if request.due_at <= settings::now(tx).await? {
        let why = "it was recovered from the ledger and is already due, so a cancel may have been lost";
        ask_for_confirmation(receivers, tx, &request, why).await?;
    }
    Ok(true)
}

/// Makes a scheduled request wait for an operator if the ledger shows that its purge has started before. Returns
/// whether it did.
pub async fn stop_if_started_before(
    receivers: &Receivers,
    tx: &mut PgConnection,
    request: &Request,
    history: &History,
) -> Result<bool> {
    let would_start = request.state == State::Scheduled && request.unconfirmed.is_none();
    // `follows` is set if an operator has confirmed the request, or if its tenant is already deleted. Neither case
    // needs a confirmation.
    let must_stop = would_start && request.follows.is_none() && history.has_started(request.id);
    if must_stop {
        ask_for_confirmation(receivers, tx, request, "its purge had started before the database was restored").await?;
    }
    Ok(must_stop)
}

/// Keeps a scheduled request from starting until an operator confirms it, and announces why.
pub async fn ask_for_confirmation(
    receivers: &Receivers,
    tx: &mut PgConnection,
    request: &Request,
    why: &str,
) -> Result<()> {
    requests::set_unconfirmed(tx, request.id, why).await?;
    receivers.announce_wait(tx, request, &describe_unconfirmed(why), &[]).await
}

/// Returns the words that follow "waits" for an unconfirmed request.
pub fn describe_unconfirmed(why: &str) -> String {
    format!("for an operator, because {why}. `reapply --apply` lets it run, and `ledger revoke` cancels it")
}

/// Lets an unconfirmed request start once it is due. The caller holds the tenant's lock.
pub async fn confirm(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    decision: &Decision,
) -> Result<()> {
    requests::confirm(tx, &deployment.tenants, request.id).await?;
    // If the request has started before, its `follows` is set to its own id. That keeps `stop_if_started_before` from
    // stopping it again.
    if entries::history(tx, &request.tenant).await?.has_started(request.id) {
        requests::set_follows(tx, request.id, request.id).await?;
    }
    decisions::record_request(deployment.name(), tx, request).await?;
    events::add_decision(tx, None, Some(request.id), EventKind::Confirmed, decision).await
}
