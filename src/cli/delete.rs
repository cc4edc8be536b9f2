use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use uuid::Uuid;

use super::confirm::confirm;
use super::output::{Output, describe_blockers, note};
use super::{Exit, Reason, follow};
use crate::domain::blocker::Blocker;
use crate::domain::fault;
use crate::domain::request::{Decision, State, Terms};
use crate::domain::tenant::TenantKey;
use crate::operator::request::{self, Lookup};
use crate::operator::{install, waivers};
use crate::purge::preflight::{Preflight, waived_by};
use crate::purge::{Deployment, boundary, debts, recount, recovery, retention};
use crate::store::requests::Request;
use crate::worker::{Roles, Worker};

const AT_ONCE: usize = 4;

/// Purge tenants now, and work in this process until that has settled
///
/// Installs the schema if needed, and skips the grace period. If the preflight finds a blocker,
/// nothing is requested. Run again, it resumes where it stopped. A purge that has failed needs `retry`.
#[derive(clap::Args)]
pub struct Args {
    /// The tenants' keys
    #[arg(required = true, value_name = "TENANT", allow_negative_numbers = true)]
    tenants: Vec<String>,
    #[command(flatten)]
    reason: Reason,
    /// Remove the tenant's `parent` too, such as its customer, if no other tenant has it
    #[arg(long)]
    with_parent: bool,
    /// Accept, on the record, a blocker that says it may be waived. May be repeated
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    /// Do not ask for each tenant's label
    #[arg(long, short)]
    yes: bool,
}

/// The tenants that a preflight has stopped, each with its blockers.
type Blocked<'a> = Vec<(&'a Lookup, Vec<Blocker>)>;

pub async fn run(args: Args, deployment: Arc<Deployment>, out: &Output) -> Result<Exit> {
    // All that can be wrong with the call is found before anything is requested.
    let decision = args.reason.decision(&deployment).await?;
    install::upgrade_if_older(&deployment).await?;
    let lookups = look_up(&deployment, &args.tenants).await?;
    let starting: Vec<&Lookup> = lookups.iter().filter(|lookup| is_to_start(lookup)).collect();
    let connect = async || Worker::connect(deployment.clone(), Roles::new(&[], &deployment)?).await;
    let check_stores = async { Ok(if starting.is_empty() { None } else { Some(Preflight::start(&deployment).await) }) };
    let (preflight, worker) = tokio::try_join!(check_stores, connect())?;
    let keys: Vec<&TenantKey> = starting.iter().map(|lookup| &lookup.key).collect();
    if let Some(obstacle) = request::obstacle(&deployment, &keys).await? {
        note(format!("error: {obstacle}; nothing was requested"));
        return Ok(Exit::Failure);
    }
    let deletion = Deletion { args: &args, deployment: &deployment, decision, preflight };
    let groups = match deletion.order(&lookups).await {
        Ok(groups) => groups,
        Err(blocked) => return Ok(report(&blocked, out)),
    };
    install::inspect(&deployment).await?;
    for tenant in starting.iter().filter_map(|lookup| lookup.row.as_ref()).filter(|_| !args.yes) {
        confirm(tenant, "starting now")?;
    }
    install::migrate(&deployment).await?;
    forget_expired_keys(&deployment).await?;

    let mut exit = follow::work(worker, &deployment, deletion.start(&groups[0]).await?, out).await?;
    for group in &groups[1..] {
        let (_, mut blocked) = deletion.check(group, &[]).await;
        if exit == Exit::Failure && blocked.is_empty() {
            // The earlier purges were interrupted, or have failed after removing what was in the way.
            blocked = group.iter().map(|lookup| (*lookup, Vec::new())).collect();
        }
        exit = if blocked.is_empty() {
            follow::work(connect().await?, &deployment, deletion.start(group).await?, out).await?
        } else {
            report(&blocked, out)
        };
    }
    Ok(exit)
}

/// Each tenant once, with its request as the ledger and the calendar would have it.
async fn look_up(deployment: &Deployment, typed: &[String]) -> Result<Vec<Lookup>> {
    let (mut lookups, mut seen) = (Lookup::all(deployment, typed).await?, HashSet::new());
    lookups.retain(|lookup| seen.insert(lookup.key.to_string()));
    for lookup in &mut lookups {
        let (tenant, Some(request)) = (lookup.key.to_string(), &lookup.request) else { continue };
        if request.expires_at.is_some_and(|at| at <= chrono::Utc::now()) {
            lookup.request = retention::expire(deployment, &tenant).await?.or(lookup.request.take());
        } else if request.state == State::Scheduled {
            recovery::align(deployment, &tenant).await?;
            *lookup = Lookup::of(deployment, &tenant).await?;
        }
    }
    if let Some(gone) = lookups.iter().find(|lookup| lookup.row.is_none() && lookup.request.is_none()) {
        bail!("tenant {} is deleted already; `tenant-purge reapply` looks for anything of it that is back", gone.key);
    }
    Ok(lookups)
}

fn is_to_start(lookup: &Lookup) -> bool {
    match lookup.open_request() {
        Some(open) => open.state == State::Scheduled,
        None => lookup.row.is_some() && !lookup.request.as_ref().is_some_and(Request::keeps_row),
    }
}

/// Where no watcher runs, nothing else would.
async fn forget_expired_keys(deployment: &Deployment) -> Result<()> {
    let mut tx = deployment.begin().await?;
    let expired = recount::expire_keys(&mut tx).await?;
    tx.commit().await?;
    while !expired.is_empty() && debts::pay_due(deployment, Some(&expired)).await? {}
    Ok(())
}

fn report(blocked: &Blocked, out: &Output) -> Exit {
    for (lookup, blockers) in blocked {
        let state = lookup.open_request().map_or("none".to_owned(), |request| request.state.to_string());
        let tenant = lookup.key.to_string();
        out.print(
            &json!({ "tenant": tenant, "state": state, "removed": {}, "failure": null, "blockers": blockers }),
            [format!("tenant {tenant}: not started")].into_iter().chain(describe_blockers(blockers)),
        );
    }
    note("error: the preflight has failed, so no purge was started for these tenants");
    Exit::Failure
}

struct Deletion<'a> {
    args: &'a Args,
    deployment: &'a Deployment,
    decision: Decision,
    /// Unless every purge has started already.
    preflight: Option<Preflight<'a>>,
}

impl Deletion<'_> {
    /// Puts the tenants into groups that are purged in turn, each removing what blocks a later one. There is one
    /// group unless a tenant's rows refer to another's.
    async fn order<'l>(&self, lookups: &'l [Lookup]) -> Result<Vec<Vec<&'l Lookup>>, Blocked<'l>> {
        let (mut groups, mut leaving) = (Vec::new(), Vec::new());
        let mut open: Vec<&Lookup> = lookups.iter().collect();
        while !open.is_empty() {
            let (passed, blocked) = self.check(&open, &leaving).await;
            if passed.is_empty() {
                return Err(blocked);
            }
            leaving.extend(passed.iter().map(|lookup| lookup.key.clone()));
            open = blocked.into_iter().map(|(lookup, _)| lookup).collect();
            groups.push(passed);
        }
        Ok(groups)
    }

    /// Returns the tenants that pass the preflight once the `leaving` ones are gone, and the others.
    async fn check<'l>(&self, lookups: &[&'l Lookup], leaving: &[TenantKey]) -> (Vec<&'l Lookup>, Blocked<'l>) {
        let check_one = async |lookup: &'l Lookup| {
            let Some(preflight) = self.preflight.as_ref().filter(|_| is_to_start(lookup)) else {
                return (lookup, Vec::new());
            };
            let waived = [self.args.waive.clone(), lookup.open_request().map(waived_by).unwrap_or_default()].concat();
            (lookup, preflight.blockers(&lookup.subject(self.args.with_parent), leaving, &waived).await)
        };
        let all: Blocked = stream::iter(lookups).map(|lookup| check_one(lookup)).buffered(AT_ONCE).collect().await;
        let (passed, blocked): (Blocked, Blocked) = all.into_iter().partition(|(_, blockers)| blockers.is_empty());
        (passed.into_iter().map(|(lookup, _)| lookup).collect(), blocked)
    }

    /// Returns each tenant's request.
    async fn start(&self, lookups: &[&Lookup]) -> fault::Result<Vec<Uuid>> {
        stream::iter(lookups).map(|lookup| self.start_one(lookup)).buffered(AT_ONCE).try_collect().await
    }

    async fn start_one(&self, lookup: &Lookup) -> fault::Result<Uuid> {
        let Self { args, deployment, decision, preflight } = self;
        let unknown = || deployment.tenants.unknown_tenant(&lookup.key);
        let Some(preflight) = preflight.as_ref().filter(|_| is_to_start(lookup)) else {
            return lookup.request.as_ref().map(|request| request.id).ok_or_else(unknown);
        };
        let waived = waivers::needed(deployment, &lookup.subject(args.with_parent), &args.waive).await?;
        let terms = Terms { with_parent: args.with_parent, ..Terms::default() };
        let (tx, request) = match (&lookup.row, &lookup.request) {
            (Some(tenant), _) => request::schedule(deployment, tenant, decision, terms, &waived).await?,
            (None, Some(open)) => request::bring_forward_without_a_row(deployment, open, decision, &waived).await?,
            (None, None) => return Err(unknown()),
        };
        tx.commit().await?;
        // After a question, the preflight may be any number of hours old. This process's watcher then repeats it.
        if args.yes {
            boundary::cross_checked(deployment, &request, &preflight.plan).await?;
        }
        Ok(request.id)
    }
}
