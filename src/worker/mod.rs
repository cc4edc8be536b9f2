//! A worker: the loops that a long-running process has for its roles.
//!
//! `consume` has a loop for each queue. `duties` has the loops that poll the control database.

mod consume;
mod duties;
mod relay;
mod roles;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub use self::roles::{Role, Roles};
use crate::broker::{self, Broker};
use crate::config::Queues;
use crate::domain::delay;
use crate::domain::fault::{Fault, Result};
use crate::purge::{Deployment, reconcile, restores};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How long a worker that is stopping waits for its batches. Supervisors usually allow 30 seconds before SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Worker {
    deployment: Arc<Deployment>,
    broker: Arc<dyn Broker>,
    queues: Queues,
    roles: Roles,
    /// The requests that this process works on, if it is a command such as `delete`. A server works on all.
    only: Option<Vec<Uuid>>,
    stop: CancellationToken,
}

/// A worker whose loops have started.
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

    /// Starts the loops. If `only` is given, they work only on those requests.
    pub async fn start(mut self, only: Option<Vec<Uuid>>) -> Result<Running> {
        self.only = only;
        if !self.broker.is_shared() || self.only.is_some() {
            reconcile::resend(&self.deployment, self.only.as_deref()).await?;
        }
        if self.roles.uses_ledger() {
            restores::catch_up_on_running(&self.deployment).await?;
        }
        if self.roles.watches && self.only.is_none() {
            self.deployment.publish().await?;
        }
        let worker = Arc::new(self);
        let mut loops = JoinSet::new();
        for queue in &worker.roles.queues {
            loops.spawn(consume::run(worker.clone(), queue.clone()));
        }
        for duty in duties::of(&worker) {
            loops.spawn(duties::repeat(worker.clone(), duty));
        }
        Ok(Running { worker, loops })
    }

    /// Counts and logs a failure of a loop, and waits longer the more `failures` it has had in a row.
    async fn back_off(&self, failures: &mut u32, fault: &Fault) {
        *failures += 1;
        tracing::warn!(fault = fault.to_string(), failures, "will try again");
        let delay = delay::after(*failures, FIRST_BACKOFF).min(MAX_BACKOFF);
        self.stop.run_until_cancelled(tokio::time::sleep(delay)).await;
    }
}

impl Running {
    /// Waits until a loop panics, and returns the fault to report.
    pub async fn crashed(&mut self) -> Fault {
        self.loops.join_next().await;
        Fault::blocked("a worker stopped unexpectedly; this is a bug, and running the command again is safe")
    }

    /// Takes no more messages, and lets the batches that are running commit.
    pub async fn stop(mut self) {
        self.worker.stop.cancel();
        tracing::info!("stopping");
        let all_ended = async { while self.loops.join_next().await.is_some() {} };
        if tokio::time::timeout(STOP_TIMEOUT, all_ended).await.is_err() {
            tracing::warn!("leaving unfinished work, which another worker will take over");
            self.loops.shutdown().await;
        }
        self.worker.broker.close().await;
    }
}
