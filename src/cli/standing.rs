//! `standing`: says whether the application should let a tenant in.

use anyhow::Result;

use super::Exit;
use super::output::Output;
use crate::operator::standing::standing;
use crate::purge::Deployment;

/// Say whether a tenant is active, scheduled, deleting or deleted, according to the database and the ledger
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    let gate = standing(deployment, &args.tenant).await?;
    out.print(&gate, [gate.standing.to_string()]);
    Ok(Exit::Success)
}
