//! The long-running roles. Each is a loop around a function that does one pass.

mod consume;
mod relay;
mod roles;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use self::roles::{Role, Roles};
use crate::broker::{self, Broker};
use crate::config::Queues;
use crate::domain::delay;
use crate::domain::fault::{Fault, Result};
use crate::domain::message::Queue;
use crate::purge::{Deployment, bell, boundary, debts, reconcile, recount, restores, retention};

const POLL: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// Shorter than the time that supervisors usually allow before they kill.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Worker {
    deployment: Arc<Deployment>,
    broker: Arc<dyn Broker>,
    queues: Queues,
    roles: Roles,
    /// The requests that this process is for, if it is not for all.
    only: Option<Vec<Uuid>>,
    stop: CancellationToken,
}

pub struct Running {
    worker: Arc<Worker>,
    loops: JoinSet<()>,
}

impl Worker {
    /// Fails if the broker cannot be reached.
    pub async fn connect(deployment: Arc<Deployment>, roles: Roles) -> Result<Self> {
        let queues = Queues::load(&deployment.config.folder)?;
        let broker = broker::open(&deployment.config.deployment, &queues, &roles.all_queues).await?;
        Ok(Self { deployment, broker, queues, roles, only: None, stop: CancellationToken::new() })
    }

    pub fn has_shared_broker(&self) -> bool {
        self.broker.is_shared()
    }

    pub async fn start(mut self, only: Option<Vec<Uuid>>) -> Result<Running> {
        self.only = only;
        if !self.broker.is_shared() || self.only.is_some() {
            reconcile::resend(&self.deployment, self.only.as_deref()).await?;
        }
        if self.roles.pays_debts() {
            restores::catch_up_on_running(&self.deployment).await?;
        }
        let (worker, mut loops) = (Arc::new(self), JoinSet::new());
        for queue in &worker.roles.queues {
            loops.spawn(consume::run(worker.clone(), queue.clone()));
        }
        // Every process relays and reconciles, so that any that is left can carry on alone.
        let mut duties = vec![Duty::Relay, Duty::Reconcile];
        duties.extend(worker.roles.watches.then_some(Duty::Watch));
        if worker.roles.watches && worker.only.is_none() {
            worker.deployment.publish().await?;
            duties.extend([Duty::WatchLedger, Duty::Recount, Duty::Expire]);
        }
        duties.extend(worker.roles.pays_debts().then_some(Duty::PayDebts));
        duties.extend(worker.only.is_none().then_some(Duty::Listen));
        for (at, (name, _)) in worker.deployment.databases.iter().enumerate() {
            duties.extend(
                worker.roles.queues.contains(&Queue::Participant(name.clone())).then_some(Duty::WakeWalWriter(at)),
            );
        }
        for duty in duties {
            loops.spawn(worker.clone().repeat(duty));
        }
        Ok(Running { worker, loops })
    }

    async fn repeat(self: Arc<Self>, duty: Duty) {
        let (deployment, only, never) = (&*self.deployment, self.only.as_deref(), Notify::new());
        let (mut failures, mut ledger) = (0, restores::Watch::default());
        while !self.stop.is_cancelled() {
            let (pass, nudge) = match duty {
                Duty::Relay => (relay::once(&self).await, &*deployment.outbox_filled),
                Duty::Reconcile => (reconcile::once(deployment).await, &never),
                Duty::Watch => (boundary::cross_due(deployment, only).await, &deployment.request_made),
                Duty::WatchLedger => (ledger.once(deployment).await, &never),
                Duty::Recount => (recount::once(deployment).await, &never),
                Duty::Expire => (retention::expire_one(deployment).await, &never),
                Duty::PayDebts => (debts::pay_due(deployment, only).await, &deployment.debt_added),
                Duty::Listen => (self.until_stopped(bell::listen(deployment)).await, &never),
                Duty::WakeWalWriter(at) => {
                    (self.until_stopped(deployment.databases[at].1.wake_wal_writer()).await, &never)
                }
            };
            match pass {
                Ok(true) => failures = 0,
                Ok(false) => {
                    failures = 0;
                    self.stop.run_until_cancelled(tokio::time::timeout(POLL, nudge.notified())).await;
                }
                Err(fault) => self.back_off(&mut failures, &fault).await,
            }
        }
    }

    async fn until_stopped(&self, endless: impl Future<Output = Result<bool>>) -> Result<bool> {
        self.stop.run_until_cancelled(endless).await.unwrap_or(Ok(false))
    }

    async fn back_off(&self, failures: &mut u32, fault: &Fault) {
        *failures += 1;
        tracing::warn!(fault = fault.to_string(), failures, "will try again");
        self.stop.run_until_cancelled(tokio::time::sleep(delay::after(*failures, POLL).min(LONGEST_PAUSE))).await;
    }
}

#[derive(Clone, Copy)]
enum Duty {
    Relay,
    Reconcile,
    Watch,
    WatchLedger,
    Recount,
    Expire,
    PayDebts,
    Listen,
    /// Of the database at this position.
    WakeWalWriter(usize),
}

impl Running {
    /// Returns only if a loop has panicked.
    pub async fn crashed(&mut self) -> Fault {
        self.loops.join_next().await;
        Fault::blocked("a worker stopped unexpectedly; this is a bug, and running the command again is safe")
    }

    /// Takes no more messages, and lets the batches in hand commit.
    pub async fn stop(mut self) {
        self.worker.stop.cancel();
        tracing::info!("stopping");
        if tokio::time::timeout(STOP_TIMEOUT, async { while self.loops.join_next().await.is_some() {} }).await.is_err()
        {
            tracing::warn!("leaving unfinished work, which another worker will take over");
            self.loops.shutdown().await;
        }
        self.worker.broker.close().await;
    }
}
