use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::output::Output;
use crate::operator::request::Lookup;
use crate::operator::status::standing;
use crate::purge::Deployment;

/// Say whether a tenant is active, scheduled, deleting or deleted
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let lookup = Lookup::of(deployment, &args.tenant).await?;
    let standing = standing(&lookup);
    out.print(&json!({ "tenant": lookup.key.to_string(), "standing": standing }), [standing.to_string()]);
    Ok(Exit::Success)
}
