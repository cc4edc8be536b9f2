use std::sync::Arc;

use anyhow::Result;

use super::output::{Output, note};
use super::{Exit, Reason, follow};
use crate::operator::install;
use crate::operator::request::Lookup;
use crate::operator::retry::{retry, retry_all};
use crate::purge::Deployment;
use crate::worker::{Roles, Worker};

/// Start a failed purge again, under today's configuration and with its totals so far
///
/// With RabbitMQ, the running workers take it from here. Without, this works until it has settled.
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(required_unless_present = "all_failed", conflicts_with = "all_failed", allow_negative_numbers = true)]
    tenant: Option<String>,
    /// Retry every failed purge
    #[arg(long)]
    all_failed: bool,
    /// Accept, on the record, that a participant which has left the configuration is not purged, or a blocker
    /// that says it may be waived. May be repeated
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    let decision = args.reason.decision(&deployment).await?;
    let plan = deployment.full_plan().await?;
    install::migrate(&deployment).await?;
    let worker = Worker::connect(deployment.clone(), Roles::new(&[], &deployment)?).await?;
    let (mut ids, mut all_started) = (Vec::new(), true);
    if let Some(typed) = &args.tenant {
        ids.push(
            retry(&deployment, &Lookup::of(&deployment, typed).await?.key, &plan, &args.waive, &decision).await?.id,
        );
    } else {
        for (tenant, outcome) in retry_all(&deployment, &plan, &args.waive, &decision).await? {
            all_started &= outcome
                .map(|request| ids.push(request.id))
                .inspect_err(|fault| note(format!("error: tenant {tenant}: {fault}")))
                .is_ok();
        }
    }
    if worker.has_shared_broker() {
        follow::read(&deployment, &ids).await?.iter().for_each(|status| out.status(status));
        note("The running workers take it from here. If there are none, `tenant-purge delete` does the work.");
        return Ok(Exit::of(all_started));
    }
    let exit = follow::work(worker, &deployment, ids, out).await?;
    Ok(if all_started { exit } else { Exit::Failure })
}
