//! The commit after which there is no way back.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sqlx::PgConnection;
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::preflight::Preflight;
use super::{Deployment, decisions, notices, recovery, start_job};
use crate::database::Transaction;
use crate::domain::blocker::{self, Blocker, PREFLIGHT_FAILED};
use crate::domain::delay;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Plan;
use crate::domain::request::{Standing, State};
use crate::metrics::METRICS;
use crate::store::requests::{self, Request};
use crate::store::{entries, events, standings};

const AT_ONCE: usize = 4;
const RECHECK: Duration = Duration::from_secs(5);
/// It doubles with each failure, since a preflight may read all of a large tenant.
const FIRST_PREFLIGHT_DELAY: Duration = Duration::from_secs(1);

/// Why a due request does not start.
enum Wait {
    Blocked(Vec<Blocker>),
    /// A hold, a pause, `refuse_if`, the hourly brake, or an error.
    Other(Fault),
}

impl<E: Into<Fault>> From<E> for Wait {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

/// Starts the due requests among `only`, or among all. Returns whether there were any.
pub async fn cross_due(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<bool> {
    let due = requests::due(&mut *deployment.begin().await?, only).await?;
    if due.is_empty() {
        return Ok(false);
    }
    // Held requests come up every few seconds, and must not have every store asked each time.
    let preflight = OnceCell::new();
    let crossings: Vec<_> = due.iter().map(|request| check_and_cross(deployment, request, &preflight)).collect();
    stream::iter(crossings).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
    Ok(true)
}

async fn check_and_cross<'a>(
    deployment: &'a Deployment,
    request: &Request,
    preflight: &OnceCell<Preflight<'a>>,
) -> Result<()> {
    let crossed = async {
        read_ledger(deployment, request).await?;
        let Some((mut tx, request)) = lock_if_it_may_start(deployment, request).await? else { return Ok(()) };
        require_room(deployment, &mut tx, 1).await?;
        tx.rollback().await?;
        let start = || async { Preflight::start(deployment).await.with_databases_ready().await };
        let preflight = preflight.get_or_init(start).await;
        let blockers = preflight.blockers_of(&request).await?;
        if !blockers.is_empty() {
            return Err(Wait::Blocked(blockers));
        }
        Ok(cross(deployment, &request, &preflight.plan).await?)
    };
    wait_unless(deployment, request, crossed.await).await
}

/// Starts a due request that has just passed its preflight under this `plan`, or records why it waits.
pub async fn cross_checked(deployment: &Deployment, request: &Request, plan: &Plan) -> Result<()> {
    let crossed = async {
        read_ledger(deployment, request).await?;
        Ok(cross(deployment, request, plan).await?)
    };
    wait_unless(deployment, request, crossed.await).await
}

/// The ledger may know of a cancel, a hold or a pause that a restore has taken away.
async fn read_ledger(deployment: &Deployment, request: &Request) -> Result<()> {
    decisions::catch_up(deployment, &request.tenant).await?;
    decisions::catch_up_on_pauses(deployment).await
}

/// Whatever stops one request is its own reason to wait, and holds up no other.
async fn wait_unless(deployment: &Deployment, request: &Request, crossed: Result<(), Wait>) -> Result<()> {
    let (fault, blockers, recheck) = match crossed {
        Ok(()) => return Ok(()),
        Err(Wait::Other(fault)) => (fault, Vec::new(), RECHECK),
        Err(Wait::Blocked(blockers)) => {
            let fault = Fault::blocked(format!("{PREFLIGHT_FAILED}: {}", blocker::describe(&blockers)));
            (fault, blockers, delay::after(request.failed_preflights + 1, FIRST_PREFLIGHT_DELAY))
        }
    };
    let mut tx = deployment.begin().await?;
    let Some(earlier) = requests::set_waiting(&mut tx, request.id, &fault.summary, &blockers, recheck).await? else {
        return Ok(());
    };
    // A tenant that is in use changes the counts in its blockers all the time, which is no news.
    let without_counts = |why: &str| why.replace(|c: char| c.is_ascii_digit(), "");
    if earlier.as_deref().map(without_counts) != Some(without_counts(&fault.summary)) {
        tracing::warn!(tenant = request.tenant, why = fault.to_string(), "a due request waits");
        notices::announce_wait(deployment, &mut tx, request, &fault.summary, &blockers).await?;
        decisions::record_request(deployment, &mut tx, request).await?;
    }
    tx.commit().await?;
    deployment.debt_added.notify_one();
    Ok(())
}

/// Locks the tenant, and fails if a decision keeps the request from starting. Returns nothing if the request is
/// no longer the watcher's to start.
async fn lock_if_it_may_start(deployment: &Deployment, seen: &Request) -> Result<Option<(Transaction, Request)>> {
    let mut tx = deployment.begin().await?;
    // A row that the application keeps locked must not keep the watcher from other tenants.
    crate::database::run(&mut tx, "SET LOCAL lock_timeout = '5s'").await?;
    standings::lock(&mut tx, &seen.tenant).await?;
    // A request is never put off, so one that was due and is still scheduled is still due.
    let request = requests::get(&mut tx, seen.id).await?;
    if request.state != State::Scheduled || request.unconfirmed.is_some() {
        return Ok(None);
    }
    deployment.tenants.require_same_table(&request)?;
    let history = entries::history_with_pauses(&mut tx, &request.tenant).await?;
    if let Some(withdrawal) = history.withdrawal(request.id) {
        decisions::cancel(deployment, &mut tx, &request, &withdrawal.decision).await?;
        tx.commit().await?;
        return Ok(None);
    }
    if recovery::stop_if_started_before(deployment, &mut tx, &request, &history).await? {
        tx.commit().await?;
        return Ok(None);
    }
    if let Some(why) = history.suspended() {
        return Err(Fault::blocked(why));
    }
    if let Some(refusal) = deployment.tenants.refusal(&mut tx, &deployment.tenants.parse(&request.tenant)?).await? {
        return Err(Fault::blocked(refusal));
    }
    Ok(Some((tx, request)))
}

/// Fails if the hourly brake does not allow so many `more` purges.
async fn require_room(deployment: &Deployment, tx: &mut PgConnection, more: u32) -> Result<()> {
    let most = deployment.limits().purges_per_hour.get();
    if requests::started_in_the_last_hour(tx).await? + more > most {
        return Err(Fault::blocked(format!(
            "the brake: {most} purges have started in the last hour (`purges_per_hour`)"
        )));
    }
    Ok(())
}

async fn cross(deployment: &Deployment, seen: &Request, plan: &Plan) -> Result<()> {
    let Some((mut tx, request)) = lock_if_it_may_start(deployment, seen).await? else { return Ok(()) };
    start(deployment, &mut tx, &request, plan).await?;
    // Last, since its lock is every watcher's. This request is now among those that it counts.
    require_room(deployment, &mut tx, 0).await?;
    events::add(&mut tx, request.id, EventKind::Boundary, "the tenant is deleting; there is no way back").await?;
    deployment.commit(tx).await?;
    METRICS.purges.with_label_values(&["started"]).inc();
    Ok(())
}

/// Marks the tenant `deleting` and makes its job. The caller holds the tenant's lock, and commits.
pub async fn start(deployment: &Deployment, tx: &mut PgConnection, request: &Request, plan: &Plan) -> Result<()> {
    let (tenants, key) = (&deployment.tenants, deployment.tenants.parse(&request.tenant)?);
    tenants.require_same_table(request)?;
    if tenants.has_fingerprint(tx, &key, &request.fingerprint).await? == Some(false) {
        return Err(tenants.fingerprint_mismatch(&request.fingerprint));
    }
    if deployment.may_retain()
        && let Some(since) = entries::history(tx, &request.tenant).await?.retained_since(&request.fingerprint)
    {
        requests::set_retained_since(tx, request.id, since).await?;
    }
    standings::set(tx, &request.tenant, Standing::Deleting).await?;
    tenants.run_hook(tx, "on_deleting", tenants.config.on_deleting.as_ref(), &key, &request.fingerprint).await?;
    start_job(deployment, tx, request.id, plan, BTreeSet::new()).await
}
