//! Carries out the pending deliveries: ledger entries, notices, flushes and clean-ups.
//!
//! Each is queued in the transaction that makes it necessary. It is retried until it succeeds, and its failure never
//! fails a request.

use std::time::Duration;

use futures_util::future::try_join_all;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Deployment, decisions};
use crate::domain::counts::Totals;
use crate::domain::delay;
use crate::domain::entry::EntryKind;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::request::State;
use crate::store::pending_deliveries::{self, Payload, PendingDelivery};
use crate::store::requests::{self, Request};
use crate::store::{events, settings};

/// How long a claimed delivery is hidden from other processes. Delivering twice is harmless.
const LEASE: Duration = Duration::from_secs(15);

/// The kind and the message of an event about an attempt.
type AttemptEvent = (EventKind, String);

/// Attempts the deliveries that are due, limited to the requests in `only` if it is given. Returns whether any were
/// due.
pub async fn deliver_due(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<bool> {
    let mut tx = deployment.control.begin_checked_asynchronous().await?;
    let due = pending_deliveries::claim(&mut tx, only, LEASE).await?;
    tx.commit().await?;
    try_join_all(due.iter().map(|pending| attempt(deployment, pending))).await?;
    Ok(!due.is_empty())
}

/// Attempts a tenant's pending ledger entries now, so that a decision is safe from a restore when its command returns.
pub async fn deliver_ledger_entries(deployment: &Deployment, tenant: &str) -> Result<()> {
    let mut tx = deployment.control.begin_checked().await?;
    let entries = pending_deliveries::claim_for_ledger(&mut tx, tenant, LEASE).await?;
    tx.commit().await?;
    try_join_all(entries.iter().map(|pending| attempt(deployment, pending))).await?;
    Ok(())
}

/// Attempts one delivery, and records how that went.
#[tracing::instrument(
    name = "delivery",
    level = "warn",
    skip_all,
    fields(request = pending.request_id.map(tracing::field::display), kind = %pending.payload)
)]
async fn attempt(deployment: &Deployment, pending: &PendingDelivery) -> Result<()> {
    let delivered = deliver(deployment, pending).await;
    let mut tx = deployment.control.database.begin_asynchronous().await?;
    let event = match delivered {
        Ok(event) if pending_deliveries::remove(&mut tx, pending.id).await? => {
            queue_for_sql_decision(deployment, &mut tx, pending).await?;
            event
        }
        // Another process has delivered it too, and has recorded that.
        Ok(_) => None,
        Err(fault) => postpone(&mut tx, pending, &fault, deployment.limits().retry_delay).await?,
    };
    if let (Some(request), Some((kind, message))) = (pending.request_id, event) {
        events::add(&mut tx, request, kind, &message).await?;
    }
    tx.commit().await?;
    deployment.wakeups.delivery_attempted.notify_one();
    Ok(())
}

/// Schedules the next attempt of a failed delivery. Returns an event to record, unless the previous attempt failed in
/// the same way.
async fn postpone(
    tx: &mut PgConnection,
    pending: &PendingDelivery,
    fault: &Fault,
    retry_delay: Duration,
) -> Result<Option<AttemptEvent>> {
    tracing::warn!(tenant = pending.tenant, fault = fault.to_string(), "a delivery has failed, and is still pending");
    let delay = delay::after(pending.attempts, retry_delay).max(fault.retry_after.unwrap_or_default());
    pending_deliveries::postpone(tx, pending.id, &fault.summary, delay).await?;
    if pending.last_fault.as_ref() == Some(&fault.summary) {
        return Ok(None);
    }
    Ok(Some((EventKind::Owed, format!("{}: {}", pending.payload, fault.summary))))
}

/// Queues the ledger entry and the notice for a request or a cancellation that was made through a SQL function.
async fn queue_for_sql_decision(
    deployment: &Deployment,
    tx: &mut PgConnection,
    pending: &PendingDelivery,
) -> Result<()> {
    match (&pending.payload, pending.request_id) {
        (Payload::Announcement, Some(id)) => {
            let request = requests::get(tx, id).await?;
            if request.state == State::Scheduled {
                decisions::record_request(deployment.name(), tx, &request).await?;
            }
            // The request may have advanced since it was made, but this notice must describe it as it was then.
            let as_requested = Request { state: State::Scheduled, totals: Totals::default(), failure: None, ..request };
            deployment.receivers.announce(tx, &as_requested).await
        }
        (Payload::Cancellation(decision), Some(id)) => {
            let request = requests::get(tx, id).await?;
            let at = request.finished_at.unwrap_or(settings::now(tx).await?);
            let entry = decisions::entry_about(deployment.name(), EntryKind::Cancelled, &request, Some(decision), at);
            decisions::record(tx, entry).await?;
            deployment.receivers.announce(tx, &request).await
        }
        _ => Ok(()),
    }
}

async fn deliver(deployment: &Deployment, pending: &PendingDelivery) -> Result<Option<AttemptEvent>> {
    let not_configured = |section| Fault::blocked(format!("this worker's configuration has no url under {section}"));
    match &pending.payload {
        Payload::LedgerEntry { entry } => {
            deployment.ledger.append(entry).await?;
            Ok(Some((EventKind::Ledger, format!("the ledger holds the {} entry", entry.kind))))
        }
        Payload::Notice { body } => {
            let receiver = deployment.receivers.notices.as_ref().ok_or_else(|| not_configured("[notices]"))?;
            receiver.deliver(pending.id, body).await?;
            let notice = body["type"].as_str().unwrap_or_default();
            Ok(Some((EventKind::Notice, format!("the notice {notice} is delivered"))))
        }
        Payload::Flush { body } => {
            let receiver = deployment.receivers.flush.as_ref().ok_or_else(|| not_configured("[flush]"))?;
            receiver.deliver(pending.id, body).await?;
            Ok(Some((EventKind::Flushed, "the flush is delivered".to_owned())))
        }
        // These have no effect outside the database; see `queue_for_sql_decision`.
        Payload::Announcement | Payload::Cancellation(_) => Ok(None),
        Payload::Cleanup => {
            let Some(id) = pending.request_id else { return Ok(None) };
            let request = requests::get(&mut *deployment.control.begin_checked().await?, id).await?;
            for (name, bookkeeping) in deployment.participants.bookkeeping() {
                bookkeeping.clean_up(&request).await.within(name)?;
            }
            Ok(None)
        }
    }
}
