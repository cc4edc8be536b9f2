use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::output::Output;
use super::{Exit, Reason};
use crate::config::Config;
use crate::operator::install;
use crate::purge::recovery::describe_unconfirmed;
use crate::purge::{Deployment, control_database};
use crate::store::requests;

/// Install or upgrade the tenant_purge schema in each database, and mark the ledger
#[derive(clap::Args)]
pub struct Args {
    /// Make this file's tenant table and key the database's, as after renaming either
    #[arg(long, requires = "reason")]
    rebind: bool,
    /// Why it is rebound; recorded with who decided
    #[arg(long, value_name = "TEXT", requires = "rebind")]
    reason: Option<String>,
}

pub async fn run(args: Args, config: &Path, out: &Output) -> Result<Exit> {
    let config = Config::load(config)?;
    let (deployment, changed);
    if let Some(reason) = args.reason.filter(|_| args.rebind) {
        deployment = Deployment::connect(config, control_database().await?).await?;
        changed = install::rebind(&deployment, &Reason { reason }.decision(&deployment).await?).await?;
    } else {
        deployment = Deployment::open(config).await?;
        changed = install::migrate(&deployment).await?;
    }
    let line = if changed { "The tenant_purge schema is installed." } else { "The tenant_purge schema is up to date." };
    let mut lines = vec![line.to_owned()];
    lines.extend(args.rebind.then(|| format!("This database's tenants are {}.", deployment.tenants.column())));
    let mut unconfirmed = Vec::new();
    for request in requests::unconfirmed(&mut *deployment.begin().await?).await? {
        let why = describe_unconfirmed(&request.unconfirmed.unwrap_or_default());
        lines.push(format!("The request for tenant {} waits {why}.", request.tenant));
        unconfirmed.push(request.tenant);
    }
    out.print(&json!({ "deployment": deployment.name(), "changed": changed, "unconfirmed": unconfirmed }), lines);
    Ok(Exit::Success)
}
