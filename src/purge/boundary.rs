//! Starts the requests that are due. The boundary is the commit that marks a tenant `deleting` and makes its first job.
//! Until then a request can be cancelled, and afterwards there is no way back.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sqlx::PgConnection;
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::preflight::Preflight;
use super::{Deployment, decisions, recovery, start_job};
use crate::config::Limits;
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

const CONCURRENT_REQUESTS: usize = 4;
/// How long until a due request is checked again, if anything other than a failed preflight has kept it from starting.
const RECHECK_DELAY: Duration = Duration::from_secs(5);
/// How long a request waits after its first failed preflight. The delay doubles with each failure, because a preflight
/// may read all of a large tenant.
const FIRST_PREFLIGHT_DELAY: Duration = Duration::from_secs(1);

/// Why a due request does not start.
enum Wait {
    Blocked(Vec<Blocker>),
    /// A hold, a pause, `refuse_if`, the rate limit, or an error.
    Other(Fault),
}

impl<E: Into<Fault>> From<E> for Wait {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

/// Starts the requests that are due, limited to those in `only` if it is given. Returns whether any were due.
pub async fn start_due(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<bool> {
    let due = requests::due(&mut *deployment.control.begin_checked().await?, only).await?;
    if due.is_empty() {
        return Ok(false);
    }
    // The preflight contacts every store, so it is started only once a request needs it. A held request is checked
    // again every few seconds, and never gets that far.
    let preflight = OnceCell::new();
    let crossings: Vec<_> = due
        .iter()
        .map(|request| cross_or_wait(deployment, request, check_and_cross(deployment, request, &preflight)))
        .collect();
    stream::iter(crossings).buffer_unordered(CONCURRENT_REQUESTS).try_collect::<()>().await?;
    Ok(true)
}

/// Starts a due request that has just passed its preflight under this `plan`, or records why it waits.
pub async fn start_checked(deployment: &Deployment, request: &Request, plan: &Plan) -> Result<()> {
    let crossing = async {
        import_from_ledger(deployment, request).await?;
        Ok(cross(deployment, request, plan).await?)
    };
    cross_or_wait(deployment, request, crossing).await
}

/// Runs `crossing`. If it fails, the error is recorded as the request's reason to wait and is not returned, so that one
/// request cannot hold up the others.
#[tracing::instrument(name = "boundary", level = "warn", skip_all, fields(request = %request.id))]
async fn cross_or_wait(
    deployment: &Deployment,
    request: &Request,
    crossing: impl Future<Output = Result<(), Wait>>,
) -> Result<()> {
    match crossing.await {
        Ok(()) => Ok(()),
        Err(wait) => record_wait(deployment, request, wait).await,
    }
}

async fn check_and_cross<'a>(
    deployment: &'a Deployment,
    request: &Request,
    preflight: &OnceCell<Preflight<'a>>,
) -> Result<(), Wait> {
    import_from_ledger(deployment, request).await?;
    // The cheap checks come first. `cross` repeats them, because no lock may be held during the preflight.
    let Some((mut tx, request)) = lock_if_it_may_start(deployment, request).await? else { return Ok(()) };
    require_within_rate_limit(deployment.limits(), &mut tx, 1).await?;
    tx.rollback().await?;

    let start_preflight = || async { Preflight::start(deployment).await.with_bookkeeping_ready().await };
    let preflight = preflight.get_or_init(start_preflight).await;
    let blockers = preflight.blockers_of(&request).await?;
    if !blockers.is_empty() {
        return Err(Wait::Blocked(blockers));
    }
    Ok(cross(deployment, &request, &preflight.plan).await?)
}

/// Imports any cancellation, hold or pause that the ledger has and that a restore has removed from the database.
async fn import_from_ledger(deployment: &Deployment, request: &Request) -> Result<()> {
    decisions::catch_up(deployment, &request.tenant).await?;
    decisions::catch_up_on_pauses(deployment).await
}

/// Stores why a due request has not started, and when to check it again.
async fn record_wait(deployment: &Deployment, request: &Request, wait: Wait) -> Result<()> {
    let (fault, blockers, recheck) = match wait {
        Wait::Other(fault) => (fault, Vec::new(), RECHECK_DELAY),
        Wait::Blocked(blockers) => {
            let fault = Fault::blocked(format!("{PREFLIGHT_FAILED}: {}", blocker::describe(&blockers)));
            (fault, blockers, delay::after(request.failed_preflights + 1, FIRST_PREFLIGHT_DELAY))
        }
    };
    let mut tx = deployment.control.begin_checked().await?;
    let Some(earlier) = requests::set_waiting(&mut tx, request.id, &fault.summary, &blockers, recheck).await? else {
        return Ok(());
    };
    // Only a new reason is announced. Digits are ignored in the comparison, because the row counts in a reason keep
    // changing while the tenant is in use.
    let without_counts = |why: &str| why.replace(|c: char| c.is_ascii_digit(), "");
    let is_new_reason = earlier.as_deref().map(without_counts) != Some(without_counts(&fault.summary));
    if is_new_reason {
        tracing::warn!(tenant = request.tenant, why = fault.to_string(), "a due request waits");
        deployment.receivers.announce_wait(&mut tx, request, &fault.summary, &blockers).await?;
        decisions::record_request(deployment.name(), &mut tx, request).await?;
    }
    tx.commit().await?;
    deployment.wakeups.delivery_queued.notify_one();
    Ok(())
}

/// Locks the tenant and reads its request again. Fails if a hold, a pause or `refuse_if` keeps the request from
/// starting. Returns `None` if it has started, has been cancelled, or waits for an operator.
async fn lock_if_it_may_start(deployment: &Deployment, seen: &Request) -> Result<Option<(Transaction, Request)>> {
    let tenants = &deployment.tenants;
    let mut tx = deployment.control.begin_checked().await?;
    // If the application keeps this tenant's row locked, the watcher must give up and go on to other tenants.
    crate::database::run(&mut tx, "SET LOCAL lock_timeout = '5s'").await?;
    standings::lock(&mut tx, &seen.tenant).await?;
    // A request is never postponed, so one that was due and is still scheduled is still due.
    let request = requests::get(&mut tx, seen.id).await?;
    if request.state != State::Scheduled || request.unconfirmed.is_some() {
        return Ok(None);
    }
    tenants.require_same_table(&request)?;
    let history = entries::history_with_pauses(&mut tx, &request.tenant).await?;
    if decisions::cancel_if_withdrawn(deployment, &mut tx, &request, &history).await?
        || recovery::stop_if_started_before(&deployment.receivers, &mut tx, &request, &history).await?
    {
        tx.commit().await?;
        return Ok(None);
    }
    if let Some(why) = history.suspended() {
        return Err(Fault::blocked(why));
    }
    if let Some(refusal) = tenants.refusal(&mut tx, &tenants.parse(&request.tenant)?).await? {
        return Err(Fault::blocked(refusal));
    }
    Ok(Some((tx, request)))
}

/// Fails if starting `additional` more purges would exceed `purges_per_hour`.
async fn require_within_rate_limit(limits: &Limits, tx: &mut PgConnection, additional: u32) -> Result<()> {
    let limit = limits.purges_per_hour.get();
    if requests::started_in_the_last_hour(tx).await? + additional > limit {
        return Err(Fault::blocked(format!(
            "the rate limit is reached: {limit} purges have started in the last hour (`purges_per_hour`)"
        )));
    }
    Ok(())
}

/// Commits the boundary for a request that has passed its preflight, after checking again that it may start.
async fn cross(deployment: &Deployment, seen: &Request, plan: &Plan) -> Result<()> {
    let Some((mut tx, request)) = lock_if_it_may_start(deployment, seen).await? else { return Ok(()) };
    start(deployment, &mut tx, &request, plan).await?;
    // The rate limit is checked last, because the check takes a lock that all watchers share. `start` has already added
    // this request to the count, hence the 0.
    require_within_rate_limit(deployment.limits(), &mut tx, 0).await?;
    events::add(&mut tx, request.id, EventKind::Boundary, "the tenant is deleting; there is no way back").await?;
    tx.commit().await?;
    deployment.wakeups.message_queued.notify_one();
    METRICS.purges.with_label_values(&["started"]).inc();
    Ok(())
}

/// Marks the tenant `deleting` and makes its job. The caller holds the tenant's lock, and commits.
pub async fn start(deployment: &Deployment, tx: &mut PgConnection, request: &Request, plan: &Plan) -> Result<()> {
    let tenants = &deployment.tenants;
    let key = tenants.parse(&request.tenant)?;
    tenants.require_same_table(request)?;
    if tenants.has_fingerprint(tx, &key, &request.fingerprint).await? == Some(false) {
        return Err(tenants.fingerprint_mismatch(&request.fingerprint));
    }
    if deployment.participants.may_retain()
        && let Some(since) = entries::history(tx, &request.tenant).await?.retained_since(&request.fingerprint)
    {
        requests::set_retained_since(tx, request.id, since).await?;
    }
    standings::set(tx, &request.tenant, Standing::Deleting).await?;
    tenants.run_hook(tx, "on_deleting", tenants.config.on_deleting.as_ref(), &key, &request.fingerprint).await?;
    start_job(deployment.limits(), tx, request.id, plan, BTreeSet::new()).await
}
