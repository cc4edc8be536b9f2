use std::sync::Arc;

use anyhow::{Result, bail};

use super::output::{Output, note};
use super::{Exit, Reason, follow};
use crate::domain::request::State;
use crate::operator::install;
use crate::operator::request::Lookup;
use crate::operator::retry::retry;
use crate::purge::Deployment;
use crate::store::requests;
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
    /// Accept, on the record, that a participant which has left the configuration is not purged
    #[arg(long, value_name = "PARTICIPANT")]
    waive: Vec<String>,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    let decision = args.reason.decision(&deployment).await?;
    if let Some(name) = args.waive.iter().find(|name| deployment.participant(name).is_ok()) {
        bail!("{name} is still in the configuration; take it out to waive it");
    }
    let keys = match &args.tenant {
        Some(typed) => vec![Lookup::of(&deployment, typed).await?.key],
        None => {
            let open = requests::recent(&mut *deployment.begin().await?, 0).await?;
            let failed = open.iter().filter(|request| request.state == State::Failed);
            failed.map(|request| deployment.tenants.parse(&request.tenant)).collect::<Result<_, _>>()?
        }
    };
    let plan = deployment.full_plan().await?;
    install::migrate(&deployment).await?;
    let worker = Worker::connect(deployment.clone(), Roles::new(&[], &deployment)?).await?;
    let mut ids = Vec::new();
    for key in &keys {
        match retry(&deployment, key, &plan, &args.waive, &decision).await {
            Ok(request) => ids.push(request.id),
            Err(fault) if args.all_failed => note(format!("error: tenant {key}: {fault}")),
            Err(fault) => return Err(fault.into()),
        }
    }
    let all_started = ids.len() == keys.len();
    if worker.has_shared_broker() {
        follow::read(&deployment, &ids).await?.iter().for_each(|status| out.status(status));
        note("The running workers take it from here. If there are none, `tenant-purge delete` does the work.");
        return Ok(Exit::of(all_started));
    }
    let exit = follow::work(worker, &deployment, ids, out).await?;
    Ok(if all_started { exit } else { Exit::Failure })
}
