//! Detects a restore of the control database by comparing it with the ledger, and repairs what the database has lost.

use std::time::Instant;

use futures_util::{StreamExt, stream};

use super::{Deployment, decisions, recovery, reused_keys};
use crate::domain::fault::Result;
use crate::metrics::METRICS;
use crate::store::{entries, requests};

const CONCURRENT_READS: usize = 8;

/// What the watcher remembers from one pass to the next.
#[derive(Default)]
pub struct Watch {
    compared_at: Option<Instant>,
    /// The path of the newest entry that the database had. If that entry disappears, there has been a restore.
    newest_entry: Option<String>,
    reused_keys: reused_keys::Scan,
}

impl Watch {
    /// Compares the database with the ledger on the first call, every `ledger_check`, and at once if the database has
    /// lost an entry. Always returns false, because no pass leaves work for the next.
    pub async fn once(&mut self, deployment: &Deployment) -> Result<bool> {
        let (newest_entry, is_intact) =
            entries::newest(&mut *deployment.control.begin_checked().await?, self.newest_entry.as_deref()).await?;
        let is_due = self.compared_at.is_none_or(|at| at.elapsed() >= deployment.limits().ledger_check);
        if is_due || !is_intact {
            catch_up_on_running(deployment).await?;
            compare_with_ledger(deployment).await?;
            self.reused_keys.examine_known(deployment).await?;
            self.compared_at = Some(Instant::now());
        }
        self.newest_entry = newest_entry;
        self.reused_keys.examine_changed(deployment).await?;
        Ok(false)
    }
}

/// Imports the ledger entries that could stop a purge under way. A restore may have brought the purge back, and lost a
/// later pause, hold or revocation. An unreadable entry is only logged, so that it holds up no other tenant.
pub async fn catch_up_on_running(deployment: &Deployment) -> Result<()> {
    if let Err(fault) = decisions::catch_up_on_pauses(deployment).await {
        tracing::warn!(fault = fault.to_string(), "cannot read the ledger's pauses");
    }
    let under_way = requests::under_way(&mut *deployment.control.begin_checked().await?, i64::MAX).await?;
    for tenant in under_way.into_iter().map(|request| request.tenant) {
        if let Err(fault) = decisions::catch_up(deployment, &tenant).await {
            tracing::warn!(tenant, fault = fault.to_string(), "cannot read the tenant's ledger entries");
        }
    }
    Ok(())
}

/// Copies missing entries from the ledger to the database and from the database to the ledger, and then repairs the
/// requests.
#[tracing::instrument(name = "ledger_check", level = "warn", skip_all)]
async fn compare_with_ledger(deployment: &Deployment) -> Result<()> {
    let Deployment { control, ledger, .. } = deployment;
    // The database is read first. Otherwise an entry written between the two reads would seem to be missing from the
    // ledger.
    let mut only_in_database = entries::paths(&mut *control.begin_checked().await?).await?;
    let mut only_in_ledger = ledger.list_all().await?;
    only_in_ledger.retain(|path| !only_in_database.remove(path));

    let read = |path: String| async move { ledger.read(&path).await };
    let mut reads = stream::iter(only_in_ledger).map(read).buffered(CONCURRENT_READS);
    let mut unreadable = 0;
    while let Some(read) = reads.next().await {
        match read {
            Ok(entry) => decisions::import(deployment, &entry.tenant, std::slice::from_ref(&entry)).await?,
            Err(fault) => {
                unreadable += 1;
                tracing::warn!(fault = fault.to_string(), "cannot read a ledger entry");
            }
        }
    }
    METRICS.set("unreadable_ledger_entries", unreadable.into());
    for path in only_in_database {
        let entry = entries::get(&mut *control.begin_checked().await?, &path).await?;
        ledger.append(&entry).await?;
    }
    let rewound = entries::tenants_with_rewound_requests(&mut *control.begin_checked().await?).await?;
    for tenant in rewound {
        if let Err(fault) = recovery::sync_with_ledger(deployment, &tenant).await {
            tracing::warn!(tenant, fault = fault.to_string(), "cannot recover the tenant's request");
        }
    }
    Ok(())
}
