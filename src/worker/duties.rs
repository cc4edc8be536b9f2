//! The loops that a worker runs besides its queue consumers. Each duty repeats a function that does one pass and
//! returns whether there may be more to do at once.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::{Worker, relay};
use crate::domain::fault::Result;
use crate::domain::message::Queue;
use crate::purge::wakeups::Wakeups;
use crate::purge::{boundary, deliveries, reconcile, recount, restores, retention};

/// How long a loop that has found nothing to do waits, unless it is notified.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub enum Duty {
    /// Publishes the outbox.
    Relay,
    /// Queues overdue lanes again.
    Reconcile,
    StartDueRequests,
    /// Compares the database with the ledger, to notice a restore.
    WatchLedger,
    Recount,
    ExpireRetention,
    /// Sends the pending ledger entries and notices.
    Deliver,
    /// Receives the notifications of other processes.
    Listen,
    /// Runs the background task of the participant with this index in `Participants`.
    Background(usize),
}

impl Duty {
    /// Returns the notification that ends this duty's wait for its next pass.
    fn wakeup(self, wakeups: &Wakeups) -> Option<&Notify> {
        match self {
            Self::Relay => Some(&wakeups.message_queued),
            Self::StartDueRequests => Some(&wakeups.request_made),
            Self::Deliver => Some(&wakeups.delivery_queued),
            _ => None,
        }
    }
}

/// Returns the duties that go with a worker's roles.
pub fn of(worker: &Worker) -> Vec<Duty> {
    let roles = &worker.roles;
    let is_server = worker.only.is_none();
    // Every process relays and reconciles, so that this work continues for as long as any process is running.
    let mut duties = vec![Duty::Relay, Duty::Reconcile];
    if roles.watches {
        duties.push(Duty::StartDueRequests);
    }
    if roles.watches && is_server {
        duties.extend([Duty::WatchLedger, Duty::Recount, Duty::ExpireRetention]);
    }
    if roles.uses_ledger() {
        duties.push(Duty::Deliver);
    }
    if is_server {
        duties.push(Duty::Listen);
    }
    for (index, (name, _)) in worker.deployment.participants.iter().enumerate() {
        if roles.queues.contains(&Queue::Participant(name.clone())) {
            duties.push(Duty::Background(index));
        }
    }
    duties
}

/// Runs one duty until the worker stops.
pub async fn repeat(worker: Arc<Worker>, duty: Duty) {
    let never = Notify::new();
    let wakeup = duty.wakeup(&worker.deployment.wakeups).unwrap_or(&never);
    let mut ledger_watch = restores::Watch::default();
    let mut failures = 0;
    while !worker.stop.is_cancelled() {
        match pass(&worker, duty, &mut ledger_watch).await {
            Ok(may_be_more) => {
                failures = 0;
                if !may_be_more {
                    worker.stop.run_until_cancelled(tokio::time::timeout(POLL_INTERVAL, wakeup.notified())).await;
                }
            }
            Err(fault) => worker.back_off(&mut failures, &fault).await,
        }
    }
}

async fn pass(worker: &Worker, duty: Duty, ledger_watch: &mut restores::Watch) -> Result<bool> {
    let deployment = &*worker.deployment;
    let only = worker.only.as_deref();
    match duty {
        Duty::Relay => relay::once(worker).await,
        Duty::Reconcile => reconcile::once(deployment).await,
        Duty::StartDueRequests => boundary::start_due(deployment, only).await,
        Duty::WatchLedger => ledger_watch.once(deployment).await,
        Duty::Recount => recount::once(deployment).await,
        Duty::ExpireRetention => retention::expire_one(deployment).await,
        Duty::Deliver => deliveries::deliver_due(deployment, only).await,
        Duty::Listen => until_stopped(worker, deployment.wakeups.listen(&deployment.control)).await,
        Duty::Background(index) => {
            let (_, participant) =
                deployment.participants.iter().nth(index).expect("`of` took the index from this list");
            until_stopped(worker, async { participant.run_in_background().await.map(|()| false) }).await
        }
    }
}

async fn until_stopped(worker: &Worker, endless: impl Future<Output = Result<bool>>) -> Result<bool> {
    worker.stop.run_until_cancelled(endless).await.unwrap_or(Ok(false))
}
