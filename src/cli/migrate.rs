use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::output::Output;
use crate::operator::install;
use crate::purge::Deployment;

pub async fn run(deployment: &Deployment, out: &Output) -> Result<Exit> {
    let changed = install::migrate(deployment).await?;
    let line = if changed { "The tenant_purge schema is installed." } else { "The tenant_purge schema is up to date." };
    out.print(&json!({ "deployment": deployment.name(), "changed": changed }), [line.to_owned()]);
    Ok(Exit::Success)
}
