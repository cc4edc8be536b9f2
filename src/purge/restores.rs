//! The watcher's look at the ledger: it notices a restore by what the database has forgotten.

use std::time::Instant;

use futures_util::{StreamExt, stream};

use super::{Deployment, decisions, recovery, reused_keys};
use crate::domain::fault::Result;
use crate::metrics::METRICS;
use crate::store::{entries, requests};

#[derive(Default)]
pub struct Watch {
    compared_at: Option<Instant>,
    newest: Option<String>,
    reused_keys: reused_keys::Scan,
}

impl Watch {
    /// Compares the database with the ledger at the start, every so often, and at once if the
    /// database has lost an entry that it had.
    pub async fn once(&mut self, deployment: &Deployment) -> Result<bool> {
        let (newest, is_intact) = entries::newest(&mut *deployment.begin().await?, self.newest.as_deref()).await?;
        if !is_intact || self.compared_at.is_none_or(|at| at.elapsed() >= deployment.limits().ledger_check) {
            catch_up_on_running(deployment).await?;
            compare(deployment).await?;
            self.reused_keys.all(deployment).await?;
            self.compared_at = Some(Instant::now());
        }
        self.newest = newest;
        self.reused_keys.changed(deployment).await?;
        Ok(false)
    }
}

/// A restore may have taken away a pause, or the hold or the revocation of a purge that it has brought back. One tenant's
/// unreadable entry holds up no other.
pub async fn catch_up_on_running(deployment: &Deployment) -> Result<()> {
    if let Err(fault) = decisions::catch_up_on_pauses(deployment).await {
        tracing::warn!(fault = fault.to_string(), "cannot read the ledger's pauses");
    }
    let open = requests::under_way(&mut *deployment.begin().await?, i64::MAX).await?;
    for request in open {
        if let Err(fault) = decisions::catch_up(deployment, &request.tenant).await {
            tracing::warn!(
                tenant = request.tenant,
                fault = fault.to_string(),
                "cannot read the tenant's ledger entries"
            );
        }
    }
    Ok(())
}

async fn compare(deployment: &Deployment) -> Result<()> {
    // The database first, so that an entry which is written meanwhile is not taken for lost.
    let mut only_here = entries::paths(&mut *deployment.begin().await?).await?;
    let mut only_there = deployment.ledger.list_all().await?;
    only_there.retain(|path| !only_here.remove(path));
    let mut reads = stream::iter(only_there).map(|path| async move { deployment.ledger.read(&path).await }).buffered(8);
    let mut unreadable = 0;
    while let Some(read) = reads.next().await {
        match read {
            Ok(entry) => decisions::take_in(deployment, &entry.tenant.clone(), &[entry]).await?,
            Err(fault) => {
                unreadable += 1;
                tracing::warn!(fault = fault.to_string(), "cannot read a ledger entry");
            }
        }
    }
    METRICS.set("unreadable_ledger_entries", unreadable.into());
    for path in only_here {
        let entry = entries::get(&mut *deployment.begin().await?, &path).await?;
        deployment.ledger.append(&entry).await?;
    }
    let out_of_step = entries::tenants_with_rewound_requests(&mut *deployment.begin().await?).await?;
    for tenant in out_of_step {
        if let Err(fault) = recovery::align(deployment, &tenant).await {
            tracing::warn!(tenant, fault = fault.to_string(), "cannot recover the tenant's request");
        }
    }
    Ok(())
}
