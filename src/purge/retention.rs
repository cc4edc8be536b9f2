//! Records that a purge retains, and the purge that follows when their period ends.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::PgConnection;

use super::{Deployment, decisions};
use crate::domain::event::EventKind;
use crate::domain::fault::{Result, Within};
use crate::domain::gate::History;
use crate::domain::request::{Decision, Terms};
use crate::domain::retention::{Retained, Retention};
use crate::domain::tenant::{Fingerprint, Subject};
use crate::participants::Kept;
use crate::store::requests::{self, Request};
use crate::store::{entries, events, standings};

/// By participant.
pub async fn count(deployment: &Deployment, subject: &Subject) -> Result<Vec<(String, Kept)>> {
    let mut all = Vec::new();
    for (name, postgres) in deployment.databases.iter().filter(|(_, postgres)| postgres.may_retain()) {
        all.extend(postgres.retained(subject).await.within(name)?.into_iter().map(|kept| (name.clone(), kept)));
    }
    Ok(all)
}

pub fn dated(kept: Vec<(String, Kept)>, since: DateTime<Utc>, row_stays: bool) -> Option<Retention> {
    let date = |(participant, Kept { resource, rows, objects, why, period })| Retained {
        participant,
        resource,
        rows,
        objects,
        why,
        until: since + period,
    };
    (!kept.is_empty()).then(|| Retention { since, row_stays, records: kept.into_iter().map(date).collect() })
}

/// For how long the records of the tenant with this fingerprint have been retained by now.
pub fn served(history: &History, fingerprint: &Fingerprint) -> Duration {
    history.retained_since(fingerprint).and_then(|since| (Utc::now() - since).to_std().ok()).unwrap_or_default()
}

/// Returns whether a period had ended.
pub async fn expire_one(deployment: &Deployment) -> Result<bool> {
    let Some(ended) = requests::expired(&mut *deployment.begin().await?, None).await? else { return Ok(false) };
    expire(deployment, &ended.tenant).await.map(|_| true)
}

/// Requests a purge of what is due. That waits for holds, `refuse_if` and the brake like any other.
pub async fn expire(deployment: &Deployment, tenant: &str) -> Result<Option<Request>> {
    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, tenant).await?;
    let Some(ended) = requests::expired(&mut tx, Some(tenant)).await? else { return Ok(None) };
    let request = if entries::history(&mut tx, tenant).await?.withdrawal(ended.id).is_some() {
        requests::end_retention(&mut tx, tenant).await?;
        None
    } else {
        let decision = Decision { by: "the watcher".into(), reason: "a period of retention has ended".into() };
        Some(request_sequel(deployment, &mut tx, &ended, &decision).await?)
    };
    tx.commit().await?;
    deployment.request_made.notify_one();
    Ok(request)
}

/// Another purge of a tenant that is deleted already. The caller holds its lock.
pub async fn request_sequel(
    deployment: &Deployment,
    tx: &mut PgConnection,
    earlier: &Request,
    decision: &Decision,
) -> Result<Request> {
    let (fingerprint, terms) = match earlier.keeps_row() {
        true => (earlier.fingerprint.clone(), Terms { with_parent: earlier.with_parent, ..Terms::default() }),
        false => (earlier.fingerprint.matching_no_row(), Terms::default()),
    };
    let request = requests::insert(tx, &deployment.tenants, &earlier.tenant, &fingerprint, decision, terms).await?;
    requests::set_follows(tx, request.id, earlier.id).await?;
    if let Some(retention) = &earlier.retention {
        requests::set_retained_since(tx, request.id, retention.since).await?;
    }
    events::add_decision(tx, None, Some(request.id), EventKind::Requested, decision).await?;
    requests::get(tx, request.id).await
}

/// The tenant lives on, so nothing of it expires. The caller holds its lock.
pub async fn revoke(deployment: &Deployment, tx: &mut PgConnection, tenant: &str, decision: &Decision) -> Result<()> {
    let Some(latest) = requests::latest(tx, tenant).await? else { return Ok(()) };
    if latest.state.is_open() && latest.follows.is_some() {
        decisions::cancel(deployment, tx, &latest, decision).await?;
    } else if latest.keeps_row() {
        standings::remove(tx, tenant).await?;
    }
    requests::end_retention(tx, tenant).await
}
