use anyhow::Result;
use serde_json::json;

use super::output::Output;
use super::{Exit, Reason};
use crate::operator::install::{Adoption, adopt};
use crate::purge::Deployment;

/// Say what a database is that was restored, moved or copied. Until then nothing is removed from it
#[derive(clap::Args)]
pub struct Args {
    /// What it is
    #[arg(long = "as", value_name = "KIND")]
    adoption: Adoption,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let voided = adopt(deployment, args.adoption, &args.reason.decision(deployment).await?).await?;
    let (name, address) = (deployment.name(), &deployment.control.address);
    let mut lines = vec![format!("{address} now serves the deployment `{name}`.")];
    lines.extend((voided > 0).then(|| format!("Inherited requests voided: {voided}.")));
    out.print(
        &json!({ "deployment": name, "address": address, "adopted_as": args.adoption.to_string(), "voided": voided }),
        lines,
    );
    Ok(Exit::Success)
}
