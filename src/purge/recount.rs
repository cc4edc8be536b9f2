//! Counts completed purges again, for writes that landed after their verification.

use std::time::Duration;

use super::{Deployment, restores, retention};
use crate::domain::counts::{Removed, Totals};
use crate::domain::fault::{Result, Within};
use crate::domain::request::Decision;
use crate::domain::tenant::Subject;
use crate::store::requests::{self, Request};
use crate::store::{entries, events, standings};

/// A recount that fails, or whose worker dies, is due again after this.
const LEASE: Duration = Duration::from_secs(300);

/// All that any participant holds of a tenant, other than what is retained and stripped.
pub async fn count(deployment: &Deployment, subject: &Subject) -> Result<Totals> {
    let mut left = Totals::default();
    for (name, participant) in &deployment.participants {
        left.record(name, &Removed::Now(participant.inventory(subject).await.within(name)?.left));
    }
    Ok(left)
}

/// Returns whether one was due.
pub async fn once(deployment: &Deployment) -> Result<bool> {
    let mut tx = deployment.begin().await?;
    let Some(request) = requests::claim_recount(&mut tx, LEASE).await? else { return Ok(false) };
    tx.commit().await?;
    recount(deployment, &request).await?;
    let mut tx = deployment.begin().await?;
    requests::plan_recount(&mut tx, request.id, &deployment.limits().recounts).await?;
    tx.commit().await?;
    Ok(true)
}

async fn recount(deployment: &Deployment, request: &Request) -> Result<()> {
    let (tenant, key) = (&request.tenant, deployment.tenants.parse(&request.tenant)?);
    // As of then: what has expired since gets a purge of its own.
    let served = request.finished_at.map(|at| request.served_by(at)).unwrap_or_default();
    let subject = Subject { served, ..Subject::of(key.clone()) };
    // With any other row there, whatever is counted is that tenant's, old or new.
    let has_row = deployment.tenants.find(&mut *deployment.begin().await?, &key).await?.is_some();
    if has_row && !request.keeps_row() {
        return restores::note_if_back(deployment, tenant).await;
    }
    deployment.full_plan().await?;
    let (left, mut tx) = (count(deployment, &subject).await?, deployment.begin().await?);
    if left.is_empty() {
        events::add(&mut tx, request.id, "recounted", "still nothing is left").await?;
        return Ok(tx.commit().await?);
    }
    standings::lock(&mut tx, tenant).await?;
    let is_latest = requests::latest(&mut tx, tenant).await?.is_some_and(|latest| latest.id == request.id);
    if !is_latest || entries::history(&mut tx, tenant).await?.withdrawal(request.id).is_some() {
        return Ok(());
    }
    let decision = Decision { by: "the watcher".into(), reason: format!("late writes after the purge: {left}") };
    retention::request_sequel(&mut tx, request, &decision).await?;
    Ok(tx.commit().await?)
}
