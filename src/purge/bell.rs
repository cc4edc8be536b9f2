//! Spares the workers of other processes their wait for the next poll, which stands in for any call that is lost.

use super::Deployment;
use crate::domain::fault::Result;

const CHANNEL: &str = "tenant_purge_workers";

/// After a decision has committed, which an error here must not seem to undo.
pub async fn ring(deployment: &Deployment) {
    if let Err(fault) = deployment.control.run(format!("NOTIFY {CHANNEL}")).await {
        tracing::debug!(%fault, "cannot wake the workers");
    }
}

/// Returns only with an error.
pub async fn listen(deployment: &Deployment) -> Result<bool> {
    let Some(mut listener) = deployment.control.listen(CHANNEL).await? else { return std::future::pending().await };
    loop {
        deployment.request_made.notify_one();
        deployment.outbox_filled.notify_one();
        listener.recv().await?;
    }
}
