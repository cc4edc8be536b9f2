//! Pays what is owed to the ledger and the application. This never gives up, and never fails a request.

use std::time::Duration;

use futures_util::future::try_join_all;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Deployment, decisions, notices};
use crate::domain::counts::Totals;
use crate::domain::delay;
use crate::domain::entry::EntryKind;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::request::State;
use crate::store::pending_deliveries::{self, Payload, PendingDelivery};
use crate::store::requests::{self, Request};
use crate::store::{events, settings};

/// After this, another process may try too. Paying twice is harmless.
const LEASE: Duration = Duration::from_secs(15);

/// Tries the due debts of the requests in `only`, or of all. Returns whether there were any.
pub async fn pay_due(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<bool> {
    let mut tx = deployment.begin_lightly().await?;
    let due = pending_deliveries::claim(&mut tx, only, LEASE).await?;
    tx.commit().await?;
    try_join_all(due.iter().map(|debt| try_to_pay(deployment, debt))).await?;
    Ok(!due.is_empty())
}

/// Tries a tenant's ledger entries at once, so that a decision is safe when its command returns.
pub async fn pay_ledger(deployment: &Deployment, tenant: &str) -> Result<()> {
    let mut tx = deployment.begin().await?;
    let debts = pending_deliveries::claim_for_ledger(&mut tx, tenant, LEASE).await?;
    tx.commit().await?;
    try_join_all(debts.iter().map(|debt| try_to_pay(deployment, debt))).await.map(drop)
}

async fn try_to_pay(deployment: &Deployment, owed: &PendingDelivery) -> Result<()> {
    let paid = pay(deployment, owed).await;
    let mut tx = deployment.control.begin_lightly().await?;
    let event = match paid {
        Ok(event) if pending_deliveries::remove(&mut tx, owed.id).await? => {
            follow_up(deployment, &mut tx, owed).await.map(|()| event)?
        }
        Ok(_) => None,
        Err(fault) => {
            tracing::warn!(tenant = owed.tenant, debt = %owed.payload, fault = fault.to_string(), "still owed");
            pending_deliveries::postpone(
                &mut tx,
                owed.id,
                &fault.summary,
                delay::after(owed.attempts, deployment.limits().retry_delay).max(fault.retry_after.unwrap_or_default()),
            )
            .await?;
            (owed.last_fault.as_ref() != Some(&fault.summary))
                .then(|| (EventKind::Owed, format!("{}: {}", owed.payload, fault.summary)))
        }
    };
    if let Some((request, (kind, message))) = owed.request_id.zip(event) {
        events::add(&mut tx, request, kind, &message).await?;
    }
    tx.commit().await?;
    deployment.debt_tried.notify_one();
    Ok(())
}

/// Queues the ledger entry and the notice for a decision that was made through a SQL function.
async fn follow_up(deployment: &Deployment, tx: &mut PgConnection, owed: &PendingDelivery) -> Result<()> {
    let (Payload::Announcement | Payload::Cancellation(_), Some(id)) = (&owed.payload, owed.request_id) else {
        return Ok(());
    };
    let request = requests::get(tx, id).await?;
    let Payload::Cancellation(decision) = &owed.payload else {
        if request.state == State::Scheduled {
            decisions::record_request(deployment, tx, &request).await?;
        }
        let as_it_was = Request { state: State::Scheduled, totals: Totals::default(), failure: None, ..request };
        return notices::announce(deployment, tx, &as_it_was).await;
    };
    let at = request.finished_at.unwrap_or(settings::now(tx).await?);
    decisions::record(tx, decisions::entry_about(deployment, EntryKind::Cancelled, &request, Some(decision), at))
        .await?;
    notices::announce(deployment, tx, &request).await
}

/// Returns the event to record, if any.
async fn pay(deployment: &Deployment, owed: &PendingDelivery) -> Result<Option<(EventKind, String)>> {
    let lacks = |section| Fault::blocked(format!("this worker's configuration has no url under {section}"));
    match &owed.payload {
        Payload::LedgerEntry { entry } => {
            deployment.ledger.append(entry).await?;
            Ok(Some((EventKind::Ledger, format!("the ledger holds the {} entry", entry.kind))))
        }
        Payload::Notice { body } => {
            deployment.receivers.notices.as_ref().ok_or_else(|| lacks("[notices]"))?.deliver(owed.id, body).await?;
            Ok(Some((
                EventKind::Notice,
                format!("the notice {} is delivered", body["type"].as_str().unwrap_or_default()),
            )))
        }
        Payload::Flush { body } => {
            deployment.receivers.flush.as_ref().ok_or_else(|| lacks("[flush]"))?.deliver(owed.id, body).await?;
            Ok(Some((EventKind::Flushed, "the flush is delivered".to_owned())))
        }
        Payload::Announcement | Payload::Cancellation(_) => Ok(None),
        Payload::Cleanup => {
            let Some(id) = owed.request_id else { return Ok(None) };
            let request = requests::get(&mut *deployment.begin().await?, id).await?;
            for (name, postgres) in &deployment.databases {
                postgres.clean_up(&request).await.within(name)?;
            }
            Ok(None)
        }
    }
}
