//! `adopt`: declares what a restored, moved or copied database is.

use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::decision::Reason;
use super::output::Output;
use crate::operator::adopt::{Adoption, adopt};
use crate::purge::Deployment;

/// Declare whether a restored, moved or copied database is the original or a copy
///
/// Nothing is removed from such a database until it has been adopted.
#[derive(clap::Args)]
pub struct Args {
    /// What the database is
    #[arg(long = "as", value_name = "KIND")]
    adoption: Adoption,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    let decision = args.reason.decision(deployment).await?;
    let voided = adopt(deployment, args.adoption, &decision).await?;
    let name = deployment.name();
    let address = deployment.control.address();
    let mut lines = vec![format!("{address} now serves the deployment `{name}`.")];
    if voided > 0 {
        lines.push(format!("Inherited requests voided: {voided}."));
    }
    out.print(
        &json!({ "deployment": name, "address": address, "adopted_as": args.adoption.to_string(), "voided": voided }),
        lines,
    );
    Ok(Exit::Success)
}
