//! Detects that the tenant table again has a row with the key of a deleted tenant.
//!
//! The row is either a restored tenant, which must be reported, or a new one, which must be let in. If only the
//! application's tables are restored, this row is the only sign of the restore.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use sqlx::PgConnection;
use uuid::Uuid;

use super::{ControlSchema, Deployment, gate, recount};
use crate::domain::event::EventKind;
use crate::domain::fault::{Result, Within};
use crate::domain::gate::History;
use crate::domain::request::{Standing, State};
use crate::domain::tenant::TenantKey;
use crate::participants::Participants;
use crate::store::requests::{self, Request};
use crate::store::tenant_table::TenantTable;
use crate::store::{entries, events};

const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// What the watcher remembers between its searches for reused tenant keys.
#[derive(Default)]
pub struct Scan {
    /// Each tenant key that has been examined, with the version that its row had then.
    examined: HashSet<(String, String)>,
    next_at: Option<Instant>,
}

impl Scan {
    /// Examines the deleted tenant keys whose row is new or has changed. The search gets slower as deletions add up, so
    /// the interval between searches is at least 100 times as long as the last one took.
    pub async fn examine_changed(&mut self, deployment: &Deployment) -> Result<()> {
        let started = Instant::now();
        if self.next_at.is_some_and(|at| started < at) {
            return Ok(());
        }
        let in_use = deployment.tenants.deleted_keys_in_use(&mut *deployment.control.begin_checked().await?).await?;
        self.next_at = Some(started + MIN_SCAN_INTERVAL.max(100 * started.elapsed()));
        let mut examined = HashSet::new();
        for row in in_use {
            let (tenant, _version) = &row;
            if self.examined.contains(&row) || examine_or_log(deployment, tenant).await {
                examined.insert(row);
            }
        }
        self.examined = examined;
        Ok(())
    }

    /// Examines the tenants that are recorded as restored. If row security hides rows from the search in
    /// `examine_changed`, examines every deleted tenant instead.
    pub async fn examine_known(&mut self, deployment: &Deployment) -> Result<()> {
        let mut tx = deployment.control.begin_checked().await?;
        let tenants = if deployment.tenants.is_filtered() {
            entries::deleted(&mut tx).await?
        } else {
            entries::restored(&mut tx, "", i64::MAX).await?.into_iter().map(|restored| restored.tenant).collect()
        };
        tx.commit().await?;
        for tenant in tenants {
            examine_or_log(deployment, &tenant).await;
        }
        self.next_at = None;
        Ok(())
    }
}

/// Returns whether the examination succeeded. A fault is only logged, so that it holds up no other tenant.
async fn examine_or_log(deployment: &Deployment, tenant: &str) -> bool {
    let examined = examine(deployment, tenant).await;
    if let Err(fault) = &examined {
        tracing::warn!(tenant, fault = fault.to_string(), "cannot examine a deleted tenant's key");
    }
    examined.is_ok()
}

/// Records whether a deleted tenant is back, and notifies the application when it first is. If the row instead belongs
/// to an active or scheduled tenant, opens the fences for that tenant.
pub async fn examine(deployment: &Deployment, tenant: &str) -> Result<()> {
    let tenants = &deployment.tenants;
    let Ok(key) = tenants.parse(tenant) else { return Ok(()) };
    let mut tx = deployment.control.begin_checked().await?;
    let history = entries::history(&mut tx, tenant).await?;
    let has_row = tenants.find(&mut tx, &key).await?.is_some();
    let latest = requests::latest(&mut tx, tenant).await?;
    let standing =
        if has_row { gate::standing(tenants, &mut tx, &key, &history, ControlSchema::Installed).await? } else { None };
    let is_live = matches!(standing, Some(Standing::Active | Standing::Scheduled));
    let sign_of_restore = match (standing, &latest) {
        (Some(Standing::Deleted), _) if !requests::keeps_row(&mut tx, tenant).await? => {
            Some("the tenant was deleted, and its row is back")
        }
        (Some(Standing::Deleted), Some(last)) if has_more_than_retained(deployment, &mut tx, &key, last).await? => {
            Some("the tenant was stripped down to its retained records, and more of it is back")
        }
        (_, Some(last)) if is_live && may_be_restored(tenants, &mut tx, last, &history).await? => {
            Some("the tenant table has been restored, and no fingerprint tells whether this is the deleted tenant")
        }
        _ => None,
    };
    let has_changed = entries::set_restored(&mut tx, tenant, sign_of_restore.is_some()).await?;
    if has_changed && let Some(sign) = sign_of_restore {
        tracing::warn!(tenant, "a deleted tenant is back; run `tenant-purge reapply`");
        let message = format!("{sign}; `reapply` purges it again");
        events::add_for_tenant(&mut tx, tenant, EventKind::Restored, &message).await?;
        deployment.receivers.announce_restored(&mut tx, tenant).await?;
    }
    tx.commit().await?;
    if is_live && sign_of_restore.is_none() {
        open_fences(&deployment.participants, tenant, &history).await?;
    }
    Ok(())
}

/// Whether the tenant database has more of a tenant than its `last` purge left there.
async fn has_more_than_retained(
    deployment: &Deployment,
    tx: &mut PgConnection,
    key: &TenantKey,
    last: &Request,
) -> Result<bool> {
    if last.state != State::Completed {
        return Ok(false);
    }
    let tenant_database = &deployment.participants.tenant_database;
    let name = &tenant_database.name;
    let subject = recount::subject(key, Some(last));
    if !tenant_database.has_stripped_row(&subject).await.within(name)? {
        return Ok(true);
    }
    // If the tenant table has not been replaced, more rows are late writes, which the next recount removes.
    if last.recount_at.is_some() && last.tenant_table_oid == Some(deployment.tenants.oid(tx).await?) {
        return Ok(false);
    }
    let inventory = deployment.participants.get(name)?.inventory(&subject).await.within(name)?;
    Ok(!inventory.left.is_empty())
}

/// Whether a row that has no fingerprint to compare may be the deleted tenant, restored. It is assumed to be a new
/// tenant's, unless the tenant table has been replaced (has a new oid) since the `last` purge. A new tenant is recorded
/// as such, so that a later restore of the table does not raise the doubt again.
async fn may_be_restored(
    tenants: &TenantTable,
    tx: &mut PgConnection,
    last: &Request,
    history: &History,
) -> Result<bool> {
    let is_unclear = last.fingerprint.columns.is_empty() && history.withdrawal(last.id).is_none();
    let Some(oid) = last.tenant_table_oid.filter(|_| is_unclear) else { return Ok(false) };
    if oid != tenants.oid(tx).await? {
        return Ok(true);
    }
    requests::note_successor(tx, last.id).await?;
    Ok(false)
}

/// Lets the other databases accept writes for this tenant key again. The tenant database needs no call, because its
/// fences can see the new row.
async fn open_fences(participants: &Participants, tenant: &str, history: &History) -> Result<()> {
    let requests = history.0.iter().filter_map(|entry| entry.request);
    let ended: Vec<Uuid> = requests.filter(|request| history.has_started(*request)).collect();
    for (name, bookkeeping) in participants.other_bookkeeping() {
        bookkeeping.open_fences(tenant, &ended).await.within(name)?;
    }
    Ok(())
}
