use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::confirm::confirm;
use super::output::{Output, note};
use super::{Exit, Reason, follow};
use crate::domain::request::{State, Terms};
use crate::domain::tenant::Subject;
use crate::operator::install;
use crate::operator::request::{self, Lookup};
use crate::purge::{Deployment, retention};
use crate::store::requests::Request;
use crate::worker::{Roles, Worker};

const AT_ONCE: usize = 4;

/// Purge tenants now, and work in this process until that has settled
///
/// Installs the schema if needed, and skips the grace period. Run again, it resumes where it
/// stopped. A purge that has failed needs `retry`.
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
    /// Do not ask for each tenant's label
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: &Output) -> Result<Exit> {
    // All that can be wrong with the call is found before anything is requested.
    let decision = args.reason.decision(&deployment).await?;
    let (mut lookups, mut seen) = (Lookup::all(&deployment, &args.tenants).await?, HashSet::new());
    lookups.retain(|lookup| seen.insert(lookup.key.to_string()));
    for lookup in &mut lookups {
        if lookup.request.as_ref().is_some_and(|request| request.expires_at.is_some_and(|at| at <= chrono::Utc::now()))
        {
            lookup.request = retention::expire(&deployment, &lookup.key.to_string()).await?.or(lookup.request.take());
        }
    }
    let is_to_start = |lookup: &&Lookup| {
        lookup
            .open_request()
            .map_or(lookup.row.is_some() && !lookup.request.as_ref().is_some_and(Request::keeps_row), |open| {
                open.state == State::Scheduled
            })
    };
    let starting: Vec<&Lookup> = lookups.iter().filter(is_to_start).collect();
    if let Some(gone) = lookups.iter().find(|lookup| lookup.row.is_none() && lookup.request.is_none()) {
        bail!("tenant {} is deleted already; `tenant-purge reapply` looks for anything of it that is back", gone.key);
    }
    install::inspect(&deployment).await?;
    let check_plan = async { if starting.is_empty() { Ok(()) } else { deployment.full_plan().await.map(drop) } };
    let ((), worker) =
        tokio::try_join!(check_plan, Worker::connect(deployment.clone(), Roles::new(&[], &deployment)?))?;
    if let Some(obstacle) =
        request::obstacle(&deployment, &starting.iter().map(|lookup| &lookup.key).collect::<Vec<_>>()).await?
    {
        note(format!("error: {obstacle}; nothing was requested"));
        return Ok(Exit::Failure);
    }
    for tenant in starting.iter().filter_map(|lookup| lookup.row.as_ref()).filter(|_| !args.yes) {
        warn_of_blockers(&deployment, &Subject { with_parent: args.with_parent, ..Subject::of(tenant.key.clone()) })
            .await?;
        confirm(tenant, "starting now")?;
    }
    install::migrate(&deployment).await?;

    let terms = Terms { with_parent: args.with_parent, ..Terms::default() };
    let ask = async |lookup: &Lookup| match (&lookup.row, &lookup.request) {
        (Some(tenant), _) if is_to_start(&lookup) => {
            request::schedule(&deployment, tenant, &decision, terms).await.map(|request| request.id)
        }
        (_, Some(known)) => request::bring_forward_if_scheduled(&deployment, known, &decision).await,
        (_, None) => Err(deployment.tenants.unknown(&lookup.key)),
    };
    let ids = stream::iter(&lookups).map(|lookup| ask(lookup)).buffered(AT_ONCE).try_collect().await?;
    follow::work(worker, &deployment, ids, out).await
}

/// A purge that blocks has passed the boundary, so a person should hear of it first.
async fn warn_of_blockers(deployment: &Deployment, subject: &Subject) -> Result<()> {
    for (name, blocker) in deployment.blockers(subject).await? {
        note(format!("This will stop the purge part-way: {name}: {}", blocker.summary));
    }
    Ok(())
}
