//! Pays what is owed to the ledger and the application. This never gives up, and never fails a request.

use std::time::Duration;

use futures_util::future::try_join_all;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Deployment, decisions, notices};
use crate::domain::counts::Totals;
use crate::domain::delay;
use crate::domain::entry::Kind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::request::State;
use crate::store::owed::{self, Debt, Owed};
use crate::store::requests::{self, Request};
use crate::store::{events, settings};

/// After this, another process may try too. Paying twice is harmless.
const LEASE: Duration = Duration::from_secs(15);

/// Tries the due debts of the requests in `only`, or of all. Returns whether there were any.
pub async fn pay_due(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<bool> {
    let mut tx = deployment.begin_lightly().await?;
    let due = owed::claim(&mut tx, only, LEASE).await?;
    tx.commit().await?;
    try_join_all(due.iter().map(|debt| try_to_pay(deployment, debt))).await?;
    Ok(!due.is_empty())
}

/// Tries a tenant's ledger entries at once, so that a decision is safe when its command returns.
pub async fn pay_ledger(deployment: &Deployment, tenant: &str) -> Result<()> {
    let mut tx = deployment.begin().await?;
    let debts = owed::claim_for_ledger(&mut tx, tenant, LEASE).await?;
    tx.commit().await?;
    try_join_all(debts.iter().map(|debt| try_to_pay(deployment, debt))).await.map(drop)
}

async fn try_to_pay(deployment: &Deployment, owed: &Owed) -> Result<()> {
    let paid = pay(deployment, owed).await;
    let mut tx = deployment.control.begin_lightly().await?;
    let event = match paid {
        Ok(event) if owed::settle(&mut tx, owed.id).await? => {
            follow_up(deployment, &mut tx, owed).await.map(|()| event)?
        }
        Ok(_) => None,
        Err(fault) => {
            tracing::warn!(tenant = owed.tenant, debt = %owed.debt, fault = fault.to_string(), "still owed");
            owed::postpone(
                &mut tx,
                owed.id,
                &fault.summary,
                delay::after(owed.attempts, deployment.limits().retry_delay).max(fault.retry_after.unwrap_or_default()),
            )
            .await?;
            (owed.last_fault.as_ref() != Some(&fault.summary))
                .then(|| ("owed", format!("{}: {}", owed.debt, fault.summary)))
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
async fn follow_up(deployment: &Deployment, tx: &mut PgConnection, owed: &Owed) -> Result<()> {
    let (Debt::Announcement | Debt::Cancellation(_), Some(id)) = (&owed.debt, owed.request_id) else { return Ok(()) };
    let request = requests::get(tx, id).await?;
    let Debt::Cancellation(decision) = &owed.debt else {
        if request.state == State::Scheduled {
            decisions::record_request(deployment, tx, &request).await?;
        }
        let as_it_was = Request { state: State::Scheduled, totals: Totals::default(), failure: None, ..request };
        return notices::announce(deployment, tx, &as_it_was).await;
    };
    let at = request.finished_at.unwrap_or(settings::now(tx).await?);
    decisions::record(tx, decisions::entry_about(deployment, Kind::Cancelled, &request, Some(decision), at)).await?;
    notices::announce(deployment, tx, &request).await
}

/// Returns the event to record, if any.
async fn pay(deployment: &Deployment, owed: &Owed) -> Result<Option<(&'static str, String)>> {
    let lacks = |section| Fault::blocked(format!("this worker's configuration has no url under {section}"));
    match &owed.debt {
        Debt::LedgerEntry { entry } => {
            deployment.ledger.append(entry).await?;
            Ok(Some(("ledger", format!("the ledger holds the {} entry", entry.kind))))
        }
        Debt::Notice { body } => {
            deployment.receivers.notices.as_ref().ok_or_else(|| lacks("[notices]"))?.deliver(owed.id, body).await?;
            Ok(Some(("notice", format!("the notice {} is delivered", body["type"].as_str().unwrap_or_default()))))
        }
        Debt::Flush { body } => {
            deployment.receivers.flush.as_ref().ok_or_else(|| lacks("[flush]"))?.deliver(owed.id, body).await?;
            Ok(Some(("flushed", "the flush is delivered".to_owned())))
        }
        Debt::Announcement | Debt::Cancellation(_) => Ok(None),
        Debt::Cleanup => {
            let Some(id) = owed.request_id else { return Ok(None) };
            let request = requests::get(&mut *deployment.begin().await?, id).await?;
            for (name, postgres) in &deployment.databases {
                postgres.clean_up(&request).await.within(name)?;
            }
            Ok(None)
        }
    }
}
