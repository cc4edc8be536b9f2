//! The commit after which there is no way back.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Deployment, decisions, start_job};
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Plan;
use crate::domain::request::{Standing, State};
use crate::metrics::METRICS;
use crate::store::requests::{self, Request};
use crate::store::{entries, events, standings};

const AT_ONCE: usize = 4;
const RECHECK: Duration = Duration::from_secs(5);

/// Starts the due requests among `only`, or among all. Returns whether there were any.
pub async fn cross_due(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<bool> {
    let due = requests::due(&mut *deployment.begin().await?, only).await?;
    if due.is_empty() {
        return Ok(false);
    }
    let plan = deployment.best_plan().await;
    let crossings: Vec<_> = due.iter().map(|request| cross_or_wait(deployment, request, &plan)).collect();
    stream::iter(crossings).buffered(AT_ONCE).try_collect::<()>().await?;
    Ok(true)
}

/// Whatever stops one request is its own reason to wait, and holds up no other.
async fn cross_or_wait(deployment: &Deployment, request: &Request, plan: &Plan) -> Result<()> {
    let Err(fault) = cross(deployment, request, plan).await else { return Ok(()) };
    let mut tx = deployment.begin().await?;
    requests::wait(&mut tx, request.id, &fault.summary, RECHECK).await?;
    if request.waiting.as_ref() != Some(&fault.summary) {
        tracing::warn!(tenant = request.tenant, why = fault.to_string(), "a due request waits");
        events::add(&mut tx, request.id, "waiting", &fault.summary).await?;
    }
    Ok(tx.commit().await?)
}

async fn cross(deployment: &Deployment, seen: &Request, plan: &Plan) -> Result<()> {
    // The ledger may know of a cancel or a hold that a restore has taken away.
    decisions::catch_up(deployment, &seen.tenant).await?;
    let mut tx = deployment.begin().await?;
    // A row that the application keeps locked must not keep the watcher from other tenants.
    crate::database::run(&mut tx, "SET LOCAL lock_timeout = '5s'").await?;
    standings::lock(&mut tx, &seen.tenant).await?;
    // A request is never put off, so one that was due and is still scheduled is still due.
    let request = requests::get(&mut tx, seen.id).await?;
    if request.state != State::Scheduled {
        return Ok(());
    }
    if let Some(why) = decisions::brake(&mut tx, &request.tenant).await? {
        return Err(Fault::blocked(why));
    }
    if let Some(refusal) = deployment.tenants.refusal(&mut tx, &deployment.tenants.parse(&request.tenant)?).await? {
        return Err(Fault::blocked(refusal));
    }
    start(deployment, &mut tx, &request, plan).await?;
    // Last, since its lock is every watcher's. This request is among those that it counts.
    let most = deployment.limits().purges_per_hour.get();
    if requests::started_in_the_last_hour(&mut tx).await? > most {
        return Err(Fault::blocked(format!(
            "the brake: {most} purges have started in the last hour (`purges_per_hour`)"
        )));
    }
    events::add(&mut tx, request.id, "boundary", "the tenant is deleting; there is no way back").await?;
    deployment.commit(tx).await?;
    METRICS.purges.with_label_values(&["started"]).inc();
    Ok(())
}

/// Marks the tenant `deleting` and makes its job. The caller holds the tenant's lock, and commits.
pub async fn start(deployment: &Deployment, tx: &mut PgConnection, request: &Request, plan: &Plan) -> Result<()> {
    let (tenants, key) = (&deployment.tenants, deployment.tenants.parse(&request.tenant)?);
    if tenants.recognises(tx, &key, &request.fingerprint).await? == Some(false) {
        return Err(tenants.stranger(&request.fingerprint));
    }
    if deployment.may_retain()
        && let Some(since) = entries::history(tx, &request.tenant).await?.retained_since(&request.fingerprint)
    {
        requests::set_retained_since(tx, request.id, since).await?;
    }
    standings::set(tx, &request.tenant, Standing::Deleting).await?;
    tenants.hook(tx, "on_deleting", tenants.config.on_deleting.as_ref(), &key, &request.fingerprint).await?;
    start_job(deployment, tx, request.id, plan, BTreeSet::new()).await
}
