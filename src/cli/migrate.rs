//! `migrate`: installs or upgrades the `tenant_purge` schema.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::decision::Reason;
use super::output::Output;
use crate::operator::install;
use crate::purge::Deployment;
use crate::purge::recovery::describe_unconfirmed;
use crate::store::requests;

/// Install or upgrade the tenant_purge schema in each database
///
/// The first run also marks the ledger as belonging to this deployment.
#[derive(clap::Args)]
pub struct Args {
    /// Record the configuration's tenant table and key column in the database, after renaming either
    #[arg(long, requires = "reason")]
    rebind: bool,
    /// Why you are rebinding. It is recorded with your name
    #[arg(long, value_name = "TEXT", requires = "rebind")]
    reason: Option<String>,
}

pub async fn run(args: Args, config: &Path, out: Output) -> Result<Exit> {
    let (deployment, changed) = match args.reason {
        Some(reason) if args.rebind => {
            // `Deployment::open` would refuse a tenant table other than the recorded one.
            let deployment = Deployment::open_for_rebinding(config).await?;
            let decision = Reason { reason }.decision(&deployment).await?;
            let changed = install::rebind(&deployment, &decision).await?;
            (deployment, changed)
        }
        _ => {
            let deployment = Deployment::open(config).await?;
            let changed = install::migrate(&deployment).await?;
            (deployment, changed)
        }
    };
    let mut lines = vec![format!("The tenant_purge schema is {}.", if changed { "installed" } else { "up to date" })];
    if args.rebind {
        lines.push(format!("This database's tenants are now identified by {}.", deployment.tenants.column()));
    }
    let mut unconfirmed = Vec::new();
    for request in requests::unconfirmed(&mut *deployment.control.begin_checked().await?).await? {
        let why = describe_unconfirmed(&request.unconfirmed.unwrap_or_default());
        lines.push(format!("The request for tenant {} waits {why}.", request.tenant));
        unconfirmed.push(request.tenant);
    }
    out.print(&json!({ "deployment": deployment.name(), "changed": changed, "unconfirmed": unconfirmed }), lines);
    Ok(Exit::Success)
}
