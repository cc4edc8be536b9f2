//! Records that a purge retains, and the purge that follows when their period ends.

use std::time::Duration;

use chrono::{DateTime, Utc};
use sqlx::PgConnection;

use super::{Deployment, decisions};
use crate::domain::event::EventKind;
use crate::domain::fault::{Result, Within};
use crate::domain::gate::History;
use crate::domain::request::{Decision, RequestOptions};
use crate::domain::retention::{Retained, Retention};
use crate::domain::tenant::{Fingerprint, Subject};
use crate::participants::{Participants, RetainedRows};
use crate::store::requests::{self, Request};
use crate::store::tenant_table::TenantTable;
use crate::store::{entries, events, standings};

/// Counts the tenant's retained records. Each count comes with its participant's name.
pub async fn count(participants: &Participants, subject: &Subject) -> Result<Vec<(String, RetainedRows)>> {
    let mut all = Vec::new();
    for (name, participant) in participants.iter().filter(|(_, participant)| participant.may_retain()) {
        all.extend(participant.retained(subject).await.within(name)?.into_iter().map(|kept| (name.clone(), kept)));
    }
    Ok(all)
}

/// Adds to each count the date on which its retention period ends. Returns `None` if no record is retained.
pub fn with_end_dates(counts: Vec<(String, RetainedRows)>, since: DateTime<Utc>, row_stays: bool) -> Option<Retention> {
    if counts.is_empty() {
        return None;
    }
    let mut records = Vec::new();
    for (participant, RetainedRows { resource, rows, objects, why, period }) in counts {
        records.push(Retained { participant, resource, rows, objects, why, until: since + period });
    }
    Some(Retention { since, row_stays, records })
}

/// Returns for how long the records of the tenant with this fingerprint have been retained by now.
pub fn time_retained(history: &History, fingerprint: &Fingerprint) -> Duration {
    history.retained_since(fingerprint).and_then(|since| (Utc::now() - since).to_std().ok()).unwrap_or_default()
}

/// Requests the purge of one tenant's expired records, and returns whether there were any.
pub async fn expire_one(deployment: &Deployment) -> Result<bool> {
    let expired = requests::expired(&mut *deployment.control.begin_checked().await?, None).await?;
    let Some(expired) = expired else { return Ok(false) };
    expire(deployment, &expired.tenant).await?;
    Ok(true)
}

/// Requests the purge of a tenant's records whose period has ended, if it has any. Like any other request, that one
/// waits for holds, `refuse_if` and the rate limit.
#[tracing::instrument(name = "expiry", level = "warn", skip(deployment))]
pub async fn expire(deployment: &Deployment, tenant: &str) -> Result<Option<Request>> {
    let mut tx = deployment.control.begin_checked().await?;
    standings::lock(&mut tx, tenant).await?;
    let Some(expired) = requests::expired(&mut tx, Some(tenant)).await? else { return Ok(None) };
    let request = if entries::history(&mut tx, tenant).await?.withdrawal(expired.id).is_some() {
        requests::end_retention(&mut tx, tenant).await?;
        None
    } else {
        let reason = "a period of retention has ended".to_owned();
        Some(request_follow_up(&deployment.tenants, &mut tx, &expired, reason).await?)
    };
    tx.commit().await?;
    deployment.wakeups.request_made.notify_one();
    Ok(request)
}

/// Requests another purge of a tenant that is already deleted, with the watcher as the requester. The caller holds the
/// tenant's lock.
pub async fn request_follow_up(
    tenants: &TenantTable,
    tx: &mut PgConnection,
    earlier: &Request,
    reason: String,
) -> Result<Request> {
    let decision = Decision { by: "the watcher".into(), reason };
    // If the earlier purge left no row, any row with this tenant key is another tenant's, and must stop this purge.
    let fingerprint =
        if earlier.keeps_row() { earlier.fingerprint.clone() } else { earlier.fingerprint.matching_no_row() };
    let terms = RequestOptions { with_parent: follow_up_takes_parent(earlier), ..RequestOptions::default() };
    let request = requests::insert(tx, tenants, &earlier.tenant, &fingerprint, &decision, terms).await?;
    requests::set_follows(tx, request.id, earlier.id).await?;
    if let Some(retention) = &earlier.retention {
        requests::set_retained_since(tx, request.id, retention.since).await?;
    }
    events::add_decision(tx, None, Some(request.id), EventKind::Requested, &decision).await?;
    requests::get(tx, request.id).await
}

/// Whether the purge that follows `earlier` must remove the tenant's parent. The parent can only be removed together
/// with the tenant's row, so a purge that had to keep the row has kept the parent too.
pub fn follow_up_takes_parent(earlier: &Request) -> bool {
    earlier.with_parent && earlier.keeps_row()
}

/// Stops a tenant's retained records from expiring, because its deletion is revoked. The caller holds the tenant's
/// lock.
pub async fn revoke(deployment: &Deployment, tx: &mut PgConnection, tenant: &str, decision: &Decision) -> Result<()> {
    let Some(latest) = requests::latest(tx, tenant).await? else { return Ok(()) };
    if latest.state.is_open() && latest.follows.is_some() {
        decisions::cancel(deployment, tx, &latest, decision).await?;
    } else if latest.keeps_row() {
        standings::remove(tx, tenant).await?;
    }
    requests::end_retention(tx, tenant).await
}
