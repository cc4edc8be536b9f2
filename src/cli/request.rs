//! `request`: schedules a purge for the workers.

use std::time::Duration;

use anyhow::Result;

use super::confirm::confirm_purge;
use super::decision::{Reason, warn_if_not_in_ledger};
use super::output::{Output, note};
use super::{Exit, follow};
use crate::domain::request::{RequestOptions, State};
use crate::domain::text::duration;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::request::{preflight_early, submit};
use crate::purge::Deployment;

/// Schedule a purge, which a running `serve` starts once the grace period is over
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    reason: Reason,
    /// The grace period, such as 30d, 12h or 0s [default: the setting `grace_period`, or 30d]
    #[arg(long, value_name = "SPAN", value_parser = duration)]
    after: Option<Duration>,
    /// Also remove the tenant's `parent`, such as its customer, if no other tenant shares it
    #[arg(long)]
    with_parent: bool,
    /// Proceed despite a blocker that offers this option. The waiver is recorded. May be repeated
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    /// Do not ask to confirm by typing the tenant's label
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    let decision = args.reason.decision(deployment).await?;
    let known = KnownTenant::of(deployment, &args.tenant).await?;
    let row = known.row.as_ref().ok_or_else(|| deployment.tenants.unknown_tenant(&known.key))?;
    deployment.control.require_ready().await?;
    let after = args.after.unwrap_or(deployment.limits().grace_period);
    if !args.yes {
        confirm_purge(row, &format!("after {}", humantime::format_duration(after)))?;
    }
    let terms = RequestOptions { after, with_parent: args.with_parent };
    let request = submit(deployment, row, &decision, terms, &args.waive).await?;
    if known.open_request().is_some() && !after.is_zero() {
        note("A purge of this tenant was requested earlier, and its date is unchanged.");
    }
    warn_if_not_in_ledger(deployment, &request.tenant).await?;
    let blockers = preflight_early(deployment, &request).await?;
    let mut status = follow::read_statuses(deployment, &[request.id]).await?.remove(0);
    if status.state == State::Scheduled && !blockers.is_empty() {
        note("The request is recorded, but the purge will not start until its blockers are resolved.");
        status.blockers = blockers;
    }
    out.print_status(&status);
    Ok(Exit::Success)
}
