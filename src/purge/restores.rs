//! The watcher's look at the ledger: it notices a restore by what the database has forgotten.

use std::time::Instant;

use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{Deployment, decisions, gate, notices};
use crate::domain::entry::TENANTS;
use crate::domain::fault::Result;
use crate::domain::request::{Standing, State};
use crate::metrics::METRICS;
use crate::store::{entries, events, requests};

#[derive(Default)]
pub struct Watch {
    compared_at: Option<Instant>,
    newest: Option<String>,
}

impl Watch {
    /// Compares the database with the ledger at the start, every so often, and at once if the
    /// database has lost an entry that it had.
    pub async fn once(&mut self, deployment: &Deployment) -> Result<bool> {
        let (newest, is_intact) = entries::newest(&mut *deployment.begin().await?, self.newest.as_deref()).await?;
        if !is_intact || self.compared_at.is_none_or(|at| at.elapsed() >= deployment.limits().ledger_check) {
            catch_up_on_running(deployment).await?;
            compare(deployment).await?;
            self.compared_at = Some(Instant::now());
        }
        self.newest = newest;
        Ok(false)
    }
}

/// A restore may have taken away the hold of a purge that it has brought back. One tenant's
/// unreadable entry holds up no other.
pub async fn catch_up_on_running(deployment: &Deployment) -> Result<()> {
    let open = requests::under_way(&mut *deployment.begin().await?, i64::MAX).await?;
    for request in open.iter().filter(|request| request.state == State::Executing) {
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
    let mut only_there = deployment.ledger.list(TENANTS).await?;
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
    let suspects = entries::suspects(&mut *deployment.begin().await?).await?;
    for tenant in suspects {
        note_if_back(deployment, &tenant).await?;
    }
    Ok(())
}

/// Records whether a deleted tenant's row is back, and tells the application once.
pub async fn note_if_back(deployment: &Deployment, tenant: &str) -> Result<()> {
    let (Ok(key), mut tx) = (deployment.tenants.parse(tenant), deployment.begin().await?) else { return Ok(()) };
    let history = entries::history(&mut tx, tenant).await?;
    let is_back = deployment.tenants.find(&mut tx, &key).await?.is_some()
        && !requests::keeps_row(&mut tx, tenant).await?
        && gate::standing(deployment, &mut tx, &key, &history, true).await? == Some(Standing::Deleted);
    if entries::set_restored(&mut tx, tenant, is_back).await? && is_back {
        tracing::warn!(tenant, "a deleted tenant is back; run `tenant-purge reapply`");
        events::of(
            &mut tx,
            tenant,
            "restored",
            "the tenant was deleted, and its row is back; `reapply` purges it again",
        )
        .await?;
        notices::owe(deployment, &mut tx, "tenant.restored", tenant, None, json!({})).await?;
    }
    Ok(tx.commit().await?)
}
