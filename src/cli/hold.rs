use anyhow::Result;

use super::output::{Output, note};
use super::{Exit, Reason};
use crate::operator::brakes::{self, Change};
use crate::operator::request::Lookup;
use crate::purge::Deployment;
use crate::store::pending_deliveries;

#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    reason: Reason,
}

#[derive(clap::Args)]
pub struct ReleaseArgs {
    #[command(flatten)]
    common: Args,
    /// The hold to lift, as `status` shows it. Needed if there are several
    #[arg(long)]
    id: Option<String>,
}

pub async fn hold(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    run(args, Change::Add, deployment, out).await
}

pub async fn release(args: ReleaseArgs, deployment: &Deployment, out: &Output) -> Result<Exit> {
    run(args.common, Change::Lift(args.id.as_deref()), deployment, out).await
}

async fn run(args: Args, change: Change<'_>, deployment: &Deployment, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    let lookup = Lookup::of(deployment, &args.tenant).await?;
    let hold = brakes::change_hold(deployment, &lookup, change, &args.reason.decision(deployment).await?).await?;
    let tenant = &hold.tenant;
    let purge = hold.state.map(|state| format!(" Its purge is {state}.")).unwrap_or_default();
    let state = match (hold.held, change) {
        (false, _) => "released",
        (true, Change::Add) => "held: nothing more of it is removed until `release`",
        (true, Change::Lift(_)) => "still held",
    };
    let each = hold.holds.iter().map(|hold| format!("  held {hold}"));
    out.print(&hold, [format!("Tenant {tenant} is {state}.{purge}")].into_iter().chain(each));
    warn_if_owed(deployment, tenant).await?;
    Ok(Exit::Success)
}

pub async fn warn_if_owed(deployment: &Deployment, tenant: &str) -> Result<()> {
    let owed = pending_deliveries::of_tenants(&mut *deployment.control.begin().await?, &[tenant]).await?;
    if let Some(fault) =
        owed.iter().filter(|owed| owed.payload.is_for_the_ledger()).find_map(|owed| owed.last_fault.as_ref())
    {
        note(format!(
            "This is in effect, but a restore could still undo it until `serve` has written it to the ledger: {fault}"
        ));
    }
    Ok(())
}
