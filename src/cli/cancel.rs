//! `cancel`: withdraws a scheduled purge.

use anyhow::Result;

use super::decision::{Reason, warn_if_not_in_ledger};
use super::output::{Output, note};
use super::{Exit, follow};
use crate::operator::known_tenant::KnownTenant;
use crate::operator::request::{cancel, require_cancelled};
use crate::purge::Deployment;

/// Cancel a scheduled purge
///
/// A purge that has started cannot be cancelled, unless a new tenant now has the same key.
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    deployment.control.require_ready().await?;
    let key = KnownTenant::of(deployment, &args.tenant).await?.key;
    let decision = args.reason.decision(deployment).await?;
    let request = cancel(deployment, &key, &decision).await?;
    for status in follow::read_statuses(deployment, &[request.id]).await? {
        out.print_status(&status);
    }
    warn_if_not_in_ledger(deployment, &request.tenant).await?;
    if let Err(fault) = require_cancelled(&request) {
        note(format!("error: {fault}"));
        return Ok(Exit::Failure);
    }
    Ok(Exit::Success)
}
