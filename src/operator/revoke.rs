//! Lets a tenant live again that was deleted by mistake and is restored on purpose.

use sqlx::PgConnection;
use uuid::Uuid;

use super::standing::spell;
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::FingerprintMatch;
use crate::domain::request::{Decision, State};
use crate::domain::tenant::{Fingerprint, TenantKey};
use crate::purge::{Deployment, debts, decisions, recount, recovery, retention};
use crate::store::{entries, events, requests, settings, standings};

/// What revoking would do, for a person to confirm.
#[derive(PartialEq)]
pub struct Revocation {
    pub key: TenantKey,
    /// The row's label, or else the key.
    pub label: String,
    /// The tenant's row is there, and is more than what a purge leaves for retained records.
    pub is_back: bool,
    ends_retention: bool,
    cancels_request: bool,
    /// The deletions of the tenant that has this key now, or all under the key if none has. Also any request that
    /// waits for an operator.
    requests: Vec<(Option<Uuid>, Fingerprint)>,
}

impl Revocation {
    /// Reads the ledger first. Fails if there is nothing to revoke.
    pub async fn prepare(deployment: &Deployment, typed: &str) -> Result<Self> {
        let key = spell(deployment, &mut *deployment.begin().await?, typed).await?;
        recovery::align(deployment, &key.to_string()).await?;
        Self::read(deployment, &mut *deployment.begin().await?, key).await
    }

    /// The same, by what the database knows.
    pub async fn read(deployment: &Deployment, tx: &mut PgConnection, key: TenantKey) -> Result<Self> {
        let tenant = key.to_string();
        let latest = requests::latest(tx, &tenant).await?;
        if latest.as_ref().is_some_and(|request| request.state.is_under_way()) {
            return Err(Fault::blocked(format!(
                "tenant {tenant} is being deleted, and a purge only goes forward; `hold` stops it where it is"
            )));
        }
        let mut revoked = Vec::new();
        for deletion in entries::history(tx, &tenant).await?.deletions() {
            if deployment.tenants.compare_fingerprint(tx, &key, &deletion.fingerprint).await?
                != FingerprintMatch::Different
            {
                revoked.push((deletion.request, deletion.fingerprint.clone()));
            }
        }
        let scheduled = latest.as_ref().filter(|request| request.state == State::Scheduled);
        if let Some(waiting) = scheduled.filter(|request| request.unconfirmed.is_some())
            && revoked.iter().all(|(request, _)| *request != Some(waiting.id))
        {
            revoked.push((Some(waiting.id), waiting.fingerprint.clone()));
        }
        if revoked.is_empty() && scheduled.is_some() {
            return Err(Fault::blocked(format!(
                "the purge of tenant {tenant} has not started, so `cancel` takes it back"
            )));
        }
        if revoked.is_empty() {
            return Err(
                Fault::blocked(format!("the ledger holds no deletion of tenant {tenant} to revoke")).not_found()
            );
        }
        let row = deployment.tenants.find(tx, &key).await?;
        let is_stripped = requests::keeps_row(tx, &tenant).await?
            && deployment.home().1.has_stripped_row(&recount::subject(&key, latest.as_ref())).await?;
        Ok(Self {
            is_back: row.is_some() && !is_stripped,
            label: row.map_or(tenant, |row| row.label),
            ends_retention: latest.as_ref().is_some_and(|last| last.expires_at.or(last.retained_since).is_some()),
            cancels_request: scheduled.is_some_and(|open| open.unconfirmed.is_some() || open.follows.is_some()),
            requests: revoked,
            key,
        })
    }

    /// In sentences.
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
        effects.extend(self.cancels_request.then(|| "Its scheduled purge is cancelled.".to_owned()));
        effects.extend(self.ends_retention.then(|| "Its retained records no longer expire.".to_owned()));
        effects
    }

    /// Refused if anything has changed since `prepare`.
    pub async fn apply(&self, deployment: &Deployment, decision: &Decision) -> Result<Vec<Entry>> {
        let (tenant, mut tx) = (self.key.to_string(), deployment.begin().await?);
        standings::lock(&mut tx, &tenant).await?;
        if Self::read(deployment, &mut tx, self.key.clone()).await? != *self {
            return Err(Fault::blocked(format!("tenant {tenant} has changed in the meantime, so nothing was revoked")));
        }
        let mut revoked = Vec::new();
        for (request, fingerprint) in &self.requests {
            let now = settings::now(&mut tx).await?;
            let entry = decisions::entry(deployment, EntryKind::Revoked, &tenant, fingerprint, decision, now);
            let entry = Entry { request: *request, ..entry };
            decisions::record(&mut tx, entry.clone()).await?;
            revoked.push(entry);
        }
        retention::revoke(deployment, &mut tx, &tenant, decision).await?;
        if let Some(open) = requests::latest(&mut tx, &tenant).await?.filter(|open| open.state == State::Scheduled)
            && revoked.iter().any(|entry| entry.request == Some(open.id))
        {
            decisions::cancel(deployment, &mut tx, &open, decision).await?;
        }
        entries::set_restored(&mut tx, &tenant, false).await?;
        events::add_decision(&mut tx, Some(&tenant), None, EventKind::Revoked, decision).await?;
        tx.commit().await?;
        debts::pay_ledger(deployment, &tenant).await?;
        Ok(revoked)
    }
}
