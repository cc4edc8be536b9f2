use anyhow::Result;
use serde_json::json;

use super::hold::warn_if_owed;
use super::output::Output;
use super::{Exit, Reason};
use crate::domain::entry::ALL_TENANTS;
use crate::operator::brakes::{self, Change};
use crate::purge::Deployment;

#[derive(clap::Args)]
pub struct ResumeArgs {
    #[command(flatten)]
    reason: Reason,
    /// The pause to lift, as `status` shows it. Needed if there are several
    #[arg(long)]
    id: Option<String>,
}

pub async fn pause(reason: Reason, deployment: &Deployment, out: &Output) -> Result<Exit> {
    run(reason, Change::Add, deployment, out).await
}

pub async fn resume(args: ResumeArgs, deployment: &Deployment, out: &Output) -> Result<Exit> {
    run(args.reason, Change::Lift(args.id.as_deref()), deployment, out).await
}

async fn run(reason: Reason, change: Change<'_>, deployment: &Deployment, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    let pauses = brakes::change_pause(deployment, change, &reason.decision(deployment).await?).await?;
    let line = match change {
        Change::Add => "All removal stops after the batches in hand, and no purge starts, until `resume`.",
        Change::Lift(_) if pauses.is_empty() => "Removal goes on.",
        Change::Lift(_) => "All removal is still paused.",
    };
    let each = pauses.iter().map(|pause| format!("  paused {pause}"));
    out.print(&json!({ "paused": !pauses.is_empty(), "pauses": pauses }), [line.to_owned()].into_iter().chain(each));
    warn_if_owed(deployment, ALL_TENANTS).await?;
    Ok(Exit::Success)
}
