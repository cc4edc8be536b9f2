//! Notifies the workers' loops that there is new work, so that it need not wait for their next poll.
//!
//! Nothing depends on a notification: if one is lost, the poll finds the work.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::ControlDatabase;
use crate::domain::fault::Result;

/// The channel of the PostgreSQL `NOTIFY` that reaches other processes.
const CHANNEL: &str = "tenant_purge_workers";

/// The notifications inside one process. Each is sent after the commit that it is about.
#[derive(Default)]
pub struct Wakeups {
    /// Wakes the relay, because the outbox has a new message.
    pub message_queued: Arc<Notify>,
    /// Wakes the watcher, because a request may be due.
    pub request_made: Notify,
    /// Wakes the loop that delivers ledger entries and notices.
    pub delivery_queued: Notify,
    /// Wakes a command that follows a purge, because a delivery is the last thing that happens to one.
    pub delivery_attempted: Notify,
}

impl Wakeups {
    /// Wakes the relay when a delayed message becomes due.
    pub fn notify_relay_after(&self, delay: Duration) {
        let message_queued = self.message_queued.clone();
        tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            message_queued.notify_one();
        });
    }

    /// Passes the notifications from other processes on to this process's loops. It runs until an error occurs.
    pub async fn listen(&self, control: &ControlDatabase) -> Result<bool> {
        let Some(mut listener) = control.database.listen(CHANNEL).await? else { return std::future::pending().await };
        loop {
            self.request_made.notify_one();
            self.message_queued.notify_one();
            listener.recv().await?;
        }
    }
}

/// Wakes the workers of all processes. A failure is only logged, because the caller's decision has committed.
pub async fn notify_all_workers(control: &ControlDatabase) {
    if let Err(fault) = control.database.run(format!("NOTIFY {CHANNEL}")).await {
        tracing::debug!(%fault, "cannot notify the workers");
    }
}
