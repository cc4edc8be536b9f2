//! `pause` and `resume`: suspend removal for all tenants, and allow it again.

use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::decision::{Reason, warn_if_not_in_ledger};
use super::output::Output;
use crate::domain::entry::ALL_TENANTS;
use crate::operator::suspensions::{self, Change};
use crate::purge::Deployment;

#[derive(clap::Args)]
pub struct ResumeArgs {
    #[command(flatten)]
    reason: Reason,
    /// The id of the pause to lift, as `status` shows it. Required if there are several
    #[arg(long)]
    id: Option<String>,
}

pub async fn pause(reason: Reason, deployment: &Deployment, out: Output) -> Result<Exit> {
    run(reason, Change::Add, deployment, out).await
}

pub async fn resume(args: ResumeArgs, deployment: &Deployment, out: Output) -> Result<Exit> {
    run(args.reason, Change::Lift(args.id.as_deref()), deployment, out).await
}

async fn run(reason: Reason, change: Change<'_>, deployment: &Deployment, out: Output) -> Result<Exit> {
    deployment.control.require_ready().await?;
    let decision = reason.decision(deployment).await?;
    let pauses = suspensions::change_pause(deployment, change, &decision).await?;
    let summary = match change {
        Change::Add => "All removal stops once the running batches finish, and no purge starts until `resume`.",
        Change::Lift(_) if pauses.is_empty() => "Removal continues.",
        Change::Lift(_) => "All removal is still paused.",
    };
    let mut lines = vec![summary.to_owned()];
    lines.extend(pauses.iter().map(|pause| format!("  paused {pause}")));
    out.print(&json!({ "paused": !pauses.is_empty(), "pauses": pauses }), lines);
    warn_if_not_in_ledger(deployment, ALL_TENANTS).await?;
    Ok(Exit::Success)
}
