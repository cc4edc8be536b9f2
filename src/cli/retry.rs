//! `retry`: starts failed purges again.

use std::sync::Arc;

use anyhow::Result;

use super::decision::Reason;
use super::output::{Output, note};
use super::{Exit, follow};
use crate::operator::install;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::retry::{retry, retry_all};
use crate::purge::Deployment;

/// Start a failed purge again, with the current configuration
///
/// What was already removed stays in the purge's totals. With RabbitMQ, the running workers do the purge. Without it,
/// this command does it and waits for the result.
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(required_unless_present = "all_failed", conflicts_with = "all_failed", allow_negative_numbers = true)]
    tenant: Option<String>,
    /// Retry every failed purge
    #[arg(long)]
    all_failed: bool,
    /// Proceed without a participant that is no longer in the configuration, or despite a blocker that offers this
    /// option. The waiver is recorded. May be repeated
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: Output) -> Result<Exit> {
    deployment.control.require_ready().await?;
    let decision = args.reason.decision(&deployment).await?;
    let plan = deployment.full_plan().await?;
    install::migrate(&deployment).await?;
    let worker = follow::connect_worker(&deployment).await?;
    let mut ids = Vec::new();
    let mut all_started = true;
    if let Some(tenant) = &args.tenant {
        let key = KnownTenant::of(&deployment, tenant).await?.key;
        ids.push(retry(&deployment, &key, &plan, &args.waive, &decision).await?.id);
    } else {
        for (tenant, outcome) in retry_all(&deployment, &plan, &args.waive, &decision).await? {
            match outcome {
                Ok(request) => ids.push(request.id),
                Err(fault) => {
                    note(format!("error: tenant {tenant}: {fault}"));
                    all_started = false;
                }
            }
        }
    }
    if worker.has_shared_broker() {
        for status in follow::read_statuses(&deployment, &ids).await? {
            out.print_status(&status);
        }
        note("The running workers will continue from here. If none is running, `tenant-purge delete` does the work.");
        return Ok(Exit::success_if(all_started));
    }
    let exit = follow::run_until_settled(worker, &deployment, ids, out).await?;
    Ok(if all_started { exit } else { Exit::Failure })
}
