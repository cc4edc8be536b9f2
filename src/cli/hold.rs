use anyhow::Result;

use super::output::{Output, note};
use super::{Exit, Reason};
use crate::operator::brakes;
use crate::operator::request::Lookup;
use crate::purge::Deployment;
use crate::store::owed;

#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    reason: Reason,
}

pub async fn run(args: Args, held: bool, deployment: &Deployment, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    let lookup = Lookup::of(deployment, &args.tenant).await?;
    let hold = brakes::set_hold(deployment, &lookup, held, &args.reason.decision(deployment).await?).await?;
    let tenant = &hold.tenant;
    let purge = hold.state.map(|state| format!(" Its purge is {state}.")).unwrap_or_default();
    let line = format!(
        "Tenant {tenant} is {}.{purge}",
        if held { "held: nothing more of it is removed until `release`" } else { "released" }
    );
    out.print(&hold, [line]);
    warn_if_owed(deployment, tenant).await?;
    Ok(Exit::Success)
}

pub async fn warn_if_owed(deployment: &Deployment, tenant: &str) -> Result<()> {
    let owed = owed::of_tenants(&mut *deployment.control.begin().await?, &[tenant]).await?;
    if let Some(fault) =
        owed.iter().filter(|owed| owed.debt.is_to_the_ledger()).find_map(|owed| owed.last_fault.as_ref())
    {
        note(format!(
            "This is in effect, but a restore could still undo it until `serve` has written it to the ledger: {fault}"
        ));
    }
    Ok(())
}
