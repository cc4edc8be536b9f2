use anyhow::Result;

use super::hold::warn_if_owed;
use super::output::{Output, note};
use super::{Exit, Reason, follow};
use crate::operator::request::{Lookup, cancel, require_cancelled};
use crate::purge::Deployment;

/// Take back a scheduled purge. Once it has started this fails, unless a new tenant has taken its key
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    let key = Lookup::of(deployment, &args.tenant).await?.key;
    let request = cancel(deployment, &key, &args.reason.decision(deployment).await?).await?;
    follow::read(deployment, &[request.id]).await?.iter().for_each(|status| out.status(status));
    warn_if_owed(deployment, &request.tenant).await?;
    Ok(Exit::of(require_cancelled(&request).inspect_err(|fault| note(format!("error: {fault}"))).is_ok()))
}
