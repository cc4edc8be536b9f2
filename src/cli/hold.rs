//! `hold` and `release`: suspend the removal of one tenant's data, and allow it again.

use anyhow::Result;

use super::Exit;
use super::decision::{Reason, warn_if_not_in_ledger};
use super::output::Output;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::suspensions::{self, Change};
use crate::purge::Deployment;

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
    /// The id of the hold to lift, as `status` shows it. Required if the tenant has several
    #[arg(long)]
    id: Option<String>,
}

pub async fn hold(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    run(args, Change::Add, deployment, out).await
}

pub async fn release(args: ReleaseArgs, deployment: &Deployment, out: Output) -> Result<Exit> {
    run(args.common, Change::Lift(args.id.as_deref()), deployment, out).await
}

async fn run(args: Args, change: Change<'_>, deployment: &Deployment, out: Output) -> Result<Exit> {
    deployment.control.require_ready().await?;
    let known = KnownTenant::of(deployment, &args.tenant).await?;
    let decision = args.reason.decision(deployment).await?;
    let outcome = suspensions::change_hold(deployment, &known, change, &decision).await?;
    let hold_state = match change {
        _ if !outcome.held => "released",
        Change::Add => "held: no more of its data is removed until `release`",
        Change::Lift(_) => "still held",
    };
    let purge_sentence = outcome.state.map(|state| format!(" Its purge is {state}.")).unwrap_or_default();
    let mut lines = vec![format!("Tenant {} is {hold_state}.{purge_sentence}", outcome.tenant)];
    lines.extend(outcome.holds.iter().map(|hold| format!("  held {hold}")));
    out.print(&outcome, lines);
    warn_if_not_in_ledger(deployment, &outcome.tenant).await?;
    Ok(Exit::Success)
}
