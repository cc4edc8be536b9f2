//! `delete`: requests purges with no grace period, and runs them in this process.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use uuid::Uuid;

use super::confirm::confirm_purge;
use super::decision::Reason;
use super::output::{Output, note};
use super::{Exit, describe, follow};
use crate::domain::blocker::Blocker;
use crate::domain::fault;
use crate::domain::request::{Decision, RequestOptions, State};
use crate::domain::tenant::TenantKey;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::request;
use crate::operator::{install, waivers};
use crate::purge::preflight::{Preflight, waived_by};
use crate::purge::{Deployment, boundary, deliveries, recount, recovery, retention};

/// How many tenants are checked, or started, at the same time.
const CONCURRENT_TENANTS: usize = 4;

/// Purge tenants now, in this process, and wait for the result
///
/// Skips the grace period, and installs the tenant_purge schema if needed. If the preflight checks find a blocker,
/// nothing is requested. After an interruption, run the same command to resume. A failed purge needs `retry`.
#[derive(clap::Args)]
pub struct Args {
    /// The tenants' keys
    #[arg(required = true, value_name = "TENANT", allow_negative_numbers = true)]
    tenants: Vec<String>,
    #[command(flatten)]
    reason: Reason,
    /// Also remove the tenant's `parent`, such as its customer, if no other tenant shares it
    #[arg(long)]
    with_parent: bool,
    /// Proceed despite a blocker that offers this option. The waiver is recorded. May be repeated
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    /// Do not ask to confirm by typing each tenant's label
    #[arg(long, short)]
    yes: bool,
}

/// The tenants that a preflight has stopped, each with its blockers.
type Blocked<'a> = Vec<(&'a KnownTenant, Vec<Blocker>)>;

pub async fn run(args: Args, deployment: Arc<Deployment>, out: Output) -> Result<Exit> {
    // Everything that can be wrong with the call is checked before the first purge is requested.
    let decision = args.reason.decision(&deployment).await?;
    install::upgrade_if_older(&deployment).await?;
    let tenants = look_up(&deployment, &args.tenants).await?;
    let to_start: Vec<&KnownTenant> = tenants.iter().filter(|tenant| tenant.has_purge_to_start()).collect();
    let start_preflight =
        async { Ok(if to_start.is_empty() { None } else { Some(Preflight::start(&deployment).await) }) };
    let (preflight, worker) = tokio::try_join!(start_preflight, follow::connect_worker(&deployment))?;
    let keys: Vec<&TenantKey> = to_start.iter().map(|tenant| &tenant.key).collect();
    if let Some(obstacle) = request::obstacle(&deployment, &keys).await? {
        note(format!("error: {obstacle}; nothing was requested"));
        return Ok(Exit::Failure);
    }
    let deletion = Deletion { args: &args, deployment: &deployment, decision, preflight };
    let groups = match deletion.order_into_groups(&tenants).await {
        Ok(groups) => groups,
        Err(blocked) => return Ok(report_blocked(&blocked, out)),
    };
    // This refuses a copied database or another deployment's ledger, before the user is asked to confirm.
    install::inspect(&deployment).await?;
    if !args.yes {
        for row in to_start.iter().filter_map(|tenant| tenant.row.as_ref()) {
            confirm_purge(row, "starting now")?;
        }
    }
    install::migrate(&deployment).await?;
    drop_expired_saved_keys(&deployment).await?;

    let first_requests = deletion.start(&groups[0]).await?;
    let mut exit = follow::run_until_settled(worker, &deployment, first_requests, out).await?;
    for group in &groups[1..] {
        // This group's first preflight assumed that the earlier groups were gone, so repeat it without assuming that.
        let (_, mut blocked) = deletion.check(group, &[]).await;
        if exit == Exit::Failure && blocked.is_empty() {
            // The earlier purges removed this group's blockers, but then failed or were interrupted. Start no more.
            blocked = group.iter().map(|tenant| (*tenant, Vec::new())).collect();
        }
        exit = if blocked.is_empty() {
            let worker = follow::connect_worker(&deployment).await?;
            let requests = deletion.start(group).await?;
            follow::run_until_settled(worker, &deployment, requests, out).await?
        } else {
            report_blocked(&blocked, out)
        };
    }
    Ok(exit)
}

/// Looks up each distinct tenant. A scheduled request is first synchronised with the ledger, which may have entries
/// that a restore has removed from the database.
async fn look_up(deployment: &Deployment, typed_keys: &[String]) -> Result<Vec<KnownTenant>> {
    let mut tenants = KnownTenant::all(deployment, typed_keys).await?;
    let mut seen = HashSet::new();
    tenants.retain(|tenant| seen.insert(tenant.key.to_string()));
    for tenant in &mut tenants {
        if tenant.request.as_ref().is_some_and(|request| request.state == State::Scheduled) {
            let key = tenant.key.to_string();
            recovery::sync_with_ledger(deployment, &key).await?;
            *tenant = KnownTenant::of(deployment, &key).await?;
        }
    }
    if let Some(gone) = tenants.iter().find(|tenant| tenant.row.is_none() && tenant.request.is_none()) {
        bail!("tenant {} is deleted already; `tenant-purge reapply` checks whether any of its data is back", gone.key);
    }
    Ok(tenants)
}

/// Drops the saved keys of earlier purges once they have expired. That is usually a watcher's job, but a deployment
/// that only uses `delete` has no watcher running between purges.
async fn drop_expired_saved_keys(deployment: &Deployment) -> Result<()> {
    let mut tx = deployment.control.begin_checked().await?;
    let expired = recount::expire_saved_keys(&mut tx).await?;
    tx.commit().await?;
    let mut more_may_be_due = !expired.is_empty();
    while more_may_be_due {
        more_may_be_due = deliveries::deliver_due(deployment, Some(&expired)).await?;
    }
    Ok(())
}

fn report_blocked(blocked: &Blocked, out: Output) -> Exit {
    for (tenant, blockers) in blocked {
        let state = tenant.open_request().map_or("none".to_owned(), |request| request.state.to_string());
        let key = tenant.key.to_string();
        let mut lines = vec![format!("tenant {key}: not started")];
        lines.extend(describe::blockers(blockers));
        out.print(
            &json!({ "tenant": key, "state": state, "removed": {}, "failure": null, "blockers": blockers }),
            lines,
        );
    }
    if blocked.iter().all(|(_, blockers)| blockers.is_empty()) {
        note("error: an earlier purge did not complete, so no purge was started for these tenants");
    } else {
        note("error: the preflight has failed, so no purge was started for these tenants");
    }
    Exit::Failure
}

/// One run of `delete`, with what it needs to check and start each tenant's purge.
struct Deletion<'a> {
    args: &'a Args,
    deployment: &'a Deployment,
    decision: Decision,
    /// This is `None` if no tenant needs starting.
    preflight: Option<Preflight<'a>>,
}

impl Deletion<'_> {
    /// Sorts the tenants into groups that are purged one after the other. If tenant A's rows refer to tenant B's, they
    /// block B's purge until they are removed, so A goes into an earlier group than B. Otherwise there is one group.
    /// Fails with the tenants that are blocked in any order.
    async fn order_into_groups<'t>(
        &self,
        tenants: &'t [KnownTenant],
    ) -> Result<Vec<Vec<&'t KnownTenant>>, Blocked<'t>> {
        let mut groups = Vec::new();
        let mut purged_earlier = Vec::new();
        let mut remaining: Vec<&KnownTenant> = tenants.iter().collect();
        while !remaining.is_empty() {
            let (passed, blocked) = self.check(&remaining, &purged_earlier).await;
            if passed.is_empty() {
                return Err(blocked);
            }
            purged_earlier.extend(passed.iter().map(|tenant| tenant.key.clone()));
            remaining = blocked.into_iter().map(|(tenant, _)| tenant).collect();
            groups.push(passed);
        }
        Ok(groups)
    }

    /// Runs the preflight for each tenant as if those in `purged_earlier` were gone. Returns the tenants that pass,
    /// and those that are blocked.
    async fn check<'t>(
        &self,
        tenants: &[&'t KnownTenant],
        purged_earlier: &[TenantKey],
    ) -> (Vec<&'t KnownTenant>, Blocked<'t>) {
        let check_one = async |tenant: &'t KnownTenant| {
            let Some(preflight) = self.preflight.as_ref().filter(|_| tenant.has_purge_to_start()) else {
                return (tenant, Vec::new());
            };
            let mut waived = self.args.waive.clone();
            waived.extend(tenant.open_request().map(waived_by).unwrap_or_default());
            (tenant, preflight.blockers(&tenant.subject(self.args.with_parent), purged_earlier, &waived).await)
        };
        let checked: Vec<(&KnownTenant, Vec<Blocker>)> =
            stream::iter(tenants).map(|tenant| check_one(tenant)).buffered(CONCURRENT_TENANTS).collect().await;
        let (passed, blocked): (Vec<_>, Vec<_>) = checked.into_iter().partition(|(_, blockers)| blockers.is_empty());
        (passed.into_iter().map(|(tenant, _)| tenant).collect(), blocked)
    }

    /// Starts the purges that need starting, and returns the id of every tenant's request.
    async fn start(&self, tenants: &[&KnownTenant]) -> fault::Result<Vec<Uuid>> {
        stream::iter(tenants).map(|tenant| self.start_one(tenant)).buffered(CONCURRENT_TENANTS).try_collect().await
    }

    /// Requests the tenant's purge with no grace period, or makes its scheduled request due now. If there is nothing to
    /// start, it only returns the id of the tenant's latest request.
    async fn start_one(&self, tenant: &KnownTenant) -> fault::Result<Uuid> {
        let Self { args, deployment, decision, preflight } = self;
        let unknown = || deployment.tenants.unknown_tenant(&tenant.key);
        let Some(preflight) = preflight.as_ref().filter(|_| tenant.has_purge_to_start()) else {
            return tenant.request.as_ref().map(|request| request.id).ok_or_else(unknown);
        };
        let waived = waivers::needed(&deployment.participants, &tenant.subject(args.with_parent), &args.waive).await?;
        let terms = RequestOptions { with_parent: args.with_parent, ..RequestOptions::default() };
        // Retained records whose period has ended are removed by a purge of their own.
        let mut follow_up = None;
        if tenant.has_expired_records() {
            let key = tenant.key.to_string();
            follow_up = retention::expire(deployment, &key).await?;
            if follow_up.is_none() {
                // A watcher has requested the purge of the expired records meanwhile, or the deletion was revoked.
                let latest = KnownTenant::of(deployment, &key).await?.request;
                return latest.map(|request| request.id).ok_or_else(unknown);
            }
        }
        let existing_request = follow_up.as_ref().or(tenant.request.as_ref());
        let (tx, request) = match (&tenant.row, existing_request) {
            (Some(row), _) => request::schedule(deployment, row, decision, terms, &waived).await?,
            (None, Some(open)) => request::bring_forward_without_a_row(deployment, open, decision, &waived).await?,
            (None, None) => return Err(unknown()),
        };
        tx.commit().await?;
        // With --yes, the preflight has only just run, so the purge starts here. Without it, the prompt may have waited
        // for hours, so this process's watcher starts the purge instead, after repeating the preflight.
        if args.yes {
            boundary::start_checked(deployment, &request, &preflight.plan).await?;
        }
        Ok(request.id)
    }
}
