//! Revokes a deletion, for a tenant that was deleted by mistake and has been restored on purpose.

use sqlx::PgConnection;
use uuid::Uuid;

use super::known_tenant::canonical_key;
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::{FingerprintMatch, History};
use crate::domain::request::{Decision, State};
use crate::domain::tenant::{Fingerprint, TenantKey};
use crate::purge::{Deployment, decisions, deliveries, recount, recovery, retention};
use crate::store::{entries, events, requests, settings, standings};

/// What revoking would do, for a person to confirm.
#[derive(PartialEq)]
pub struct Revocation {
    pub key: TenantKey,
    /// The row's label, or else the tenant key.
    pub label: String,
    /// True when the tenant's row is there, and is more than what a purge leaves for retained records.
    pub is_back: bool,
    ends_retention: bool,
    cancels_request: bool,
    /// The requests to revoke. These are the deletions of the tenant that has this key now, or all deletions under the
    /// key if no tenant has it. An unconfirmed request is included too.
    requests: Vec<(Option<Uuid>, Fingerprint)>,
}

impl Revocation {
    /// Reads the ledger, and then works out what revoking would do. Fails if there is nothing to revoke.
    pub async fn prepare(deployment: &Deployment, typed: &str) -> Result<Self> {
        let control = &deployment.control;
        let key = canonical_key(&deployment.tenants, &mut *control.begin_checked().await?, typed).await?;
        recovery::sync_with_ledger(deployment, &key.to_string()).await?;
        Self::read(deployment, &mut *control.begin_checked().await?, key).await
    }

    /// Works out what revoking would do from the database alone. Fails if there is nothing to revoke.
    pub async fn read(deployment: &Deployment, tx: &mut PgConnection, key: TenantKey) -> Result<Self> {
        let Deployment { tenants, participants, .. } = deployment;
        let tenant = key.to_string();
        let latest = requests::latest(tx, &tenant).await?;
        if latest.as_ref().is_some_and(|request| request.state.is_under_way()) {
            return Err(Fault::blocked(format!(
                "tenant {tenant} is being deleted, and a purge only goes forward; `hold` stops it where it is"
            )));
        }
        let mut revoked = Vec::new();
        for deletion in entries::history(tx, &tenant).await?.deletions() {
            if tenants.compare_fingerprint(tx, &key, &deletion.fingerprint).await? != FingerprintMatch::Different {
                revoked.push((deletion.request, deletion.fingerprint.clone()));
            }
        }
        let scheduled = latest.as_ref().filter(|request| request.state == State::Scheduled);
        if let Some(waiting) = scheduled.filter(|request| request.unconfirmed.is_some())
            && revoked.iter().all(|(request, _)| *request != Some(waiting.id))
        {
            revoked.push((Some(waiting.id), waiting.fingerprint.clone()));
        }
        if revoked.is_empty() {
            return Err(match scheduled {
                Some(_) => {
                    Fault::blocked(format!("the purge of tenant {tenant} has not started, so use `cancel` instead"))
                }
                None => {
                    Fault::blocked(format!("the ledger holds no deletion of tenant {tenant} to revoke")).not_found()
                }
            });
        }
        let row = tenants.find(tx, &key).await?;
        let is_stripped = requests::keeps_row(tx, &tenant).await?
            && participants.tenant_database.has_stripped_row(&recount::subject(&key, latest.as_ref())).await?;
        Ok(Self {
            is_back: row.is_some() && !is_stripped,
            label: row.map_or(tenant, |row| row.label),
            ends_retention: latest.as_ref().is_some_and(|last| last.expires_at.or(last.retained_since).is_some()),
            cancels_request: scheduled.is_some_and(|open| open.unconfirmed.is_some() || open.follows.is_some()),
            requests: revoked,
            key,
        })
    }

    /// Describes what revoking would do, in sentences.
    pub fn effects(&self) -> Vec<String> {
        let tenant = &self.key;
        let mut effects = vec![if self.is_back {
            format!("Tenant {tenant} lives on: the gate lets it in, and no restore has it purged again.")
        } else {
            format!(
                "Tenant {tenant} is NOT back, and revoking restores nothing. If a backup ever brings it back, the gate \
                 lets it in, and `reapply` does not purge it."
            )
        }];
        if self.cancels_request {
            effects.push("Its scheduled purge is cancelled.".to_owned());
        }
        if self.ends_retention {
            effects.push("Its retained records no longer expire.".to_owned());
        }
        effects
    }

    /// Revokes, and returns the new ledger entries. Fails if anything has changed since `prepare`.
    pub async fn apply(&self, deployment: &Deployment, decision: &Decision) -> Result<Vec<Entry>> {
        let tenant = self.key.to_string();
        let mut tx = deployment.control.begin_checked().await?;
        standings::lock(&mut tx, &tenant).await?;
        if Self::read(deployment, &mut tx, self.key.clone()).await? != *self {
            return Err(Fault::blocked(format!("tenant {tenant} has changed in the meantime, so nothing was revoked")));
        }
        let mut revocations = History::default();
        for (request, fingerprint) in &self.requests {
            let now = settings::now(&mut tx).await?;
            let entry = decisions::entry(deployment.name(), EntryKind::Revoked, &tenant, fingerprint, decision, now);
            let entry = Entry { request: *request, ..entry };
            decisions::record(&mut tx, entry.clone()).await?;
            revocations.0.push(entry);
        }
        retention::revoke(deployment, &mut tx, &tenant, decision).await?;
        if let Some(latest) = requests::latest(&mut tx, &tenant).await? {
            decisions::cancel_if_withdrawn(deployment, &mut tx, &latest, &revocations).await?;
        }
        entries::set_restored(&mut tx, &tenant, false).await?;
        events::add_decision(&mut tx, Some(&tenant), None, EventKind::Revoked, decision).await?;
        tx.commit().await?;
        deliveries::deliver_ledger_entries(deployment, &tenant).await?;
        Ok(revocations.0)
    }
}
