//! Deleted tenants' keys that have a row again. That is a restored tenant, who must be reported, or a new one, who
//! must be let in. A restore of the application's tables alone leaves no other sign.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde_json::json;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Deployment, gate, notices, recount};
use crate::domain::event::EventKind;
use crate::domain::fault::{Result, Within};
use crate::domain::gate::History;
use crate::domain::request::{Standing, State};
use crate::domain::tenant::TenantKey;
use crate::participants::Participant;
use crate::store::requests::{self, Request};
use crate::store::{entries, events};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Scan {
    /// Each key with its row's version, as last examined.
    seen: HashSet<(String, String)>,
    next_at: Option<Instant>,
}

impl Scan {
    /// Examines the keys whose row is new or has changed. With a long history it looks less often, so that the
    /// search takes a hundredth of the time.
    pub async fn changed(&mut self, deployment: &Deployment) -> Result<()> {
        let started = Instant::now();
        if self.next_at.is_some_and(|at| started < at) {
            return Ok(());
        }
        let in_use = deployment.tenants.deleted_keys_in_use(&mut *deployment.begin().await?).await?;
        self.next_at = Some(started + SHORTEST_INTERVAL.max(100 * started.elapsed()));
        let mut examined = HashSet::new();
        for key in in_use {
            if self.seen.contains(&key) || examine_or_log(deployment, &key.0).await {
                examined.insert(key);
            }
        }
        self.seen = examined;
        Ok(())
    }

    /// Also examines the tenants that were back, and every deleted key if row security keeps a search from seeing them.
    pub async fn all(&mut self, deployment: &Deployment) -> Result<()> {
        let mut tx = deployment.begin().await?;
        let tenants = match deployment.tenants.is_filtered() {
            true => entries::deleted(&mut tx).await?,
            false => entries::restored(&mut tx, "", i64::MAX).await?.into_iter().map(|back| back.tenant).collect(),
        };
        tx.commit().await?;
        for tenant in tenants {
            examine_or_log(deployment, &tenant).await;
        }
        self.next_at = None;
        Ok(())
    }
}

/// One tenant's trouble holds up no other. Returns whether it went well.
async fn examine_or_log(deployment: &Deployment, tenant: &str) -> bool {
    let examined = examine(deployment, tenant).await;
    examined.inspect_err(|fault| tracing::warn!(tenant, fault = fault.to_string(), "cannot examine a key")).is_ok()
}

/// Records whether a deleted tenant is back, and tells the application once. For a living tenant, opens the fences.
pub async fn examine(deployment: &Deployment, tenant: &str) -> Result<()> {
    let (Ok(key), mut tx) = (deployment.tenants.parse(tenant), deployment.begin().await?) else { return Ok(()) };
    let history = entries::history(&mut tx, tenant).await?;
    let has_row = deployment.tenants.find(&mut tx, &key).await?.is_some();
    let latest = requests::latest(&mut tx, tenant).await?;
    let standing = gate::standing(deployment, &mut tx, &key, &history, true).await?.filter(|_| has_row);
    let is_living = matches!(standing, Some(Standing::Active | Standing::Scheduled));
    let sign = match (standing, &latest) {
        (Some(Standing::Deleted), _) if !requests::keeps_row(&mut tx, tenant).await? => {
            Some("the tenant was deleted, and its row is back")
        }
        (Some(Standing::Deleted), Some(retaining)) if is_unstripped(deployment, &mut tx, &key, retaining).await? => {
            Some("the tenant was stripped down to its retained records, and more of it is back")
        }
        (_, Some(earlier)) if is_living && may_be_back(deployment, &mut tx, earlier, &history).await? => {
            Some("the tenant table has been restored, and no fingerprint tells whether this is the deleted tenant")
        }
        _ => None,
    };
    if entries::set_restored(&mut tx, tenant, sign.is_some()).await?
        && let Some(sign) = sign
    {
        tracing::warn!(tenant, "a deleted tenant is back; run `tenant-purge reapply`");
        events::add_for_tenant(&mut tx, tenant, EventKind::Restored, &format!("{sign}; `reapply` purges it again"))
            .await?;
        notices::owe(deployment, &mut tx, "tenant.restored", tenant, None, json!({})).await?;
    }
    tx.commit().await?;
    if is_living && sign.is_none() {
        open_fences(deployment, tenant, &history).await?;
    }
    Ok(())
}

/// Whether the tenant table's database has more of a tenant than its last purge left there.
async fn is_unstripped(
    deployment: &Deployment,
    tx: &mut PgConnection,
    key: &TenantKey,
    last: &Request,
) -> Result<bool> {
    if last.state != State::Completed {
        return Ok(false);
    }
    let ((name, home), subject) = (deployment.home(), recount::subject(key, Some(last)));
    if !home.has_stripped_row(&subject).await.within(name)? {
        return Ok(true);
    }
    // Without a sign of a restore, more rows are a late write, which a recount that is still to come removes.
    if last.recount_at.is_some() && last.tenant_table_oid == Some(deployment.tenants.oid(tx).await?) {
        return Ok(false);
    }
    Ok(!home.inventory(&subject).await.within(name)?.left.is_empty())
}

/// Without a fingerprint, a row is taken for a new tenant's unless its table has been replaced since the purge.
async fn may_be_back(
    deployment: &Deployment,
    tx: &mut PgConnection,
    earlier: &Request,
    history: &History,
) -> Result<bool> {
    let is_unclear = earlier.fingerprint.columns.is_empty() && history.withdrawal(earlier.id).is_none();
    let Some(oid) = earlier.tenant_table_oid.filter(|_| is_unclear) else { return Ok(false) };
    if oid != deployment.tenants.oid(tx).await? {
        return Ok(true);
    }
    requests::note_successor(tx, earlier.id).await?;
    Ok(false)
}

/// The fences beside the tenant table see the new row for themselves.
async fn open_fences(deployment: &Deployment, tenant: &str, history: &History) -> Result<()> {
    let requests = history.0.iter().filter_map(|entry| entry.request);
    let ended: Vec<Uuid> = requests.filter(|request| history.has_started(*request)).collect();
    for (name, postgres) in deployment.databases.iter().filter(|(_, postgres)| !postgres.is_home) {
        postgres.open_fences(tenant, &ended).await.within(name)?;
    }
    Ok(())
}
