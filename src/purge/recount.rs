//! Counts completed purges again, for writes that landed after their verification.

use std::time::Duration;

use uuid::Uuid;

use super::verification::Verification;
use super::{Deployment, retention, reused_keys};
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::request::Decision;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, recounts, standings};

/// A recount that fails, or whose worker dies, is due again after this.
const LEASE: Duration = Duration::from_secs(300);

/// A tenant that has been purged. `completed` is its last purge, if the database knows that.
pub fn subject(key: &TenantKey, completed: Option<&Request>) -> Subject {
    // As of then: what has expired since gets a purge of its own.
    let served = completed.and_then(|request| Some(request.served_by(request.finished_at?))).unwrap_or_default();
    let request = completed.filter(|request| request.keys_until.is_some()).map(|request| request.id);
    Subject { request, served, was_purged: true, is_recount: true, ..Subject::of(key.clone()) }
}

/// Returns whether one was due.
pub async fn once(deployment: &Deployment) -> Result<bool> {
    let mut tx = deployment.begin().await?;
    let Some(request) = recounts::claim(&mut tx, LEASE).await? else {
        expire_keys(&mut tx).await?;
        tx.commit().await?;
        return Ok(false);
    };
    tx.commit().await?;
    recount(deployment, &request).await?;
    let mut tx = deployment.begin().await?;
    recounts::plan_next(&mut tx, request.id, &deployment.limits().recounts).await?;
    tx.commit().await?;
    Ok(true)
}

/// Has the saved keys forgotten that no recount needs any more. Returns their requests, which then owe that.
pub async fn expire_keys(tx: &mut sqlx::PgConnection) -> Result<Vec<Uuid>> {
    let expired = recounts::expire_keys(tx).await?;
    for request in &expired {
        pending_deliveries::add(tx, &request.tenant, Some(request.id), &Payload::Cleanup).await?;
    }
    Ok(expired.iter().map(|request| request.id).collect())
}

async fn recount(deployment: &Deployment, request: &Request) -> Result<()> {
    let (tenant, key) = (&request.tenant, deployment.tenants.parse(&request.tenant)?);
    // With any other row there, whatever is counted is that tenant's, old or new.
    let has_row = deployment.tenants.find(&mut *deployment.begin().await?, &key).await?.is_some();
    if has_row && !request.keeps_row() {
        return reused_keys::examine(deployment, tenant).await;
    }
    deployment.full_plan().await?;
    let counted = Verification::of(deployment, &subject(&key, Some(request))).await?;
    let (left, mut tx) = (&counted.left, deployment.begin().await?);
    if left.is_empty() {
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
    let decision = Decision { by: "the watcher".into(), reason: format!("late writes after the purge: {left}") };
    retention::request_sequel(deployment, &mut tx, request, &decision).await?;
    Ok(tx.commit().await?)
}
