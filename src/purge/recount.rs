//! Counts completed purges again, to find writes that landed after their verification.

use std::time::Duration;

use sqlx::PgConnection;
use uuid::Uuid;

use super::verification::Verification;
use super::{Deployment, retention, reused_keys};
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, recounts, standings};

/// How long a claimed recount is hidden from other workers. If it fails or its worker dies, it is then due again.
const LEASE: Duration = Duration::from_secs(300);

/// Describes a purged tenant to the participants. `completed` is its last purge, if the database knows that.
pub fn subject(key: &TenantKey, completed: Option<&Request>) -> Subject {
    // Retention periods are measured up to the purge's completion, not up to now. Records that have expired since are
    // not late writes, and get a purge of their own.
    let retained_for =
        completed.and_then(|request| Some(request.retained_for_at(request.finished_at?))).unwrap_or_default();
    let request = completed.filter(|request| request.keys_until.is_some()).map(|request| request.id);
    Subject { request, retained_for, was_purged: true, is_recount: true, ..Subject::of(key.clone()) }
}

/// Runs one recount that is due, and returns whether there was one.
pub async fn once(deployment: &Deployment) -> Result<bool> {
    let mut tx = deployment.control.begin_checked().await?;
    let Some(request) = recounts::claim(&mut tx, LEASE).await? else {
        expire_saved_keys(&mut tx).await?;
        tx.commit().await?;
        return Ok(false);
    };
    tx.commit().await?;
    recount(deployment, &request).await?;
    let mut tx = deployment.control.begin_checked().await?;
    recounts::schedule_next(&mut tx, request.id, &deployment.limits().recounts).await?;
    tx.commit().await?;
    Ok(true)
}

/// Queues a clean-up for each request whose saved keys no recount needs any more. Returns those requests.
pub async fn expire_saved_keys(tx: &mut PgConnection) -> Result<Vec<Uuid>> {
    let expired = recounts::expire_keys(tx).await?;
    for request in &expired {
        pending_deliveries::add(tx, &request.tenant, Some(request.id), &Payload::Cleanup).await?;
    }
    Ok(expired.iter().map(|request| request.id).collect())
}

#[tracing::instrument(level = "warn", skip_all, fields(request = %request.id))]
async fn recount(deployment: &Deployment, request: &Request) -> Result<()> {
    let Deployment { control, tenants, participants, .. } = deployment;
    let tenant = &request.tenant;
    let key = tenants.parse(tenant)?;
    // A row that the purge did not leave belongs to a new or a restored tenant. That tenant's data must not be counted
    // as late writes.
    let has_row = tenants.find(&mut *control.begin_checked().await?, &key).await?.is_some();
    if has_row && !request.keeps_row() {
        return reused_keys::examine(deployment, tenant).await;
    }
    // A count means nothing unless the rules still fit every store.
    deployment.full_plan().await?;
    let counted = Verification::of(participants, &subject(&key, Some(request))).await?;
    let mut tx = control.begin_checked().await?;
    if counted.left.is_empty() {
        let message = match counted.describe_uncounted() {
            None => "still nothing is left".to_owned(),
            Some(uncounted) => format!("nothing was found; {uncounted}"),
        };
        events::add(&mut tx, request.id, EventKind::Recounted, &message).await?;
        return Ok(tx.commit().await?);
    }
    standings::lock(&mut tx, tenant).await?;
    let is_latest = requests::latest(&mut tx, tenant).await?.is_some_and(|latest| latest.id == request.id);
    if !is_latest || entries::history(&mut tx, tenant).await?.withdrawal(request.id).is_some() {
        return Ok(());
    }
    let reason = format!("late writes after the purge: {}", counted.left);
    retention::request_follow_up(tenants, &mut tx, request, reason).await?;
    Ok(tx.commit().await?)
}
