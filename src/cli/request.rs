use std::time::Duration;

use anyhow::Result;

use super::confirm::confirm;
use super::hold::warn_if_owed;
use super::output::{Output, note};
use super::{Exit, Reason, follow};
use crate::domain::request::{State, Terms};
use crate::domain::text::duration;
use crate::operator::request::{Lookup, preflight_early, submit};
use crate::purge::Deployment;

/// Schedule a purge, which a running `serve` starts once the grace period is over
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key
    #[arg(allow_negative_numbers = true)]
    tenant: String,
    #[command(flatten)]
    reason: Reason,
    /// The grace period, such as 30d, 12h or 0s [default: `grace_period`, which is 30d unless set]
    #[arg(long, value_name = "SPAN", value_parser = duration)]
    after: Option<Duration>,
    /// Remove the tenant's `parent` too, such as its customer, if no other tenant has it
    #[arg(long)]
    with_parent: bool,
    /// Accept, on the record, a blocker that says it may be waived. May be repeated
    #[arg(long, value_name = "NAME")]
    waive: Vec<String>,
    /// Do not ask for the tenant's label
    #[arg(long, short)]
    yes: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let decision = args.reason.decision(deployment).await?;
    let lookup = Lookup::of(deployment, &args.tenant).await?;
    let tenant = lookup.row.as_ref().ok_or_else(|| deployment.tenants.unknown_tenant(&lookup.key))?;
    deployment.require_ready().await?;
    let after = args.after.unwrap_or(deployment.limits().grace_period);
    if !args.yes {
        confirm(tenant, &format!("after {}", humantime::format_duration(after)))?;
    }
    let terms = Terms { after, with_parent: args.with_parent };
    let request = submit(deployment, tenant, &decision, terms, &args.waive).await?;
    if lookup.open_request().is_some() && !after.is_zero() {
        note("This tenant has an open request already, whose date is unchanged.");
    }
    warn_if_owed(deployment, &request.tenant).await?;
    let blockers = preflight_early(deployment, &request).await?;
    let mut status = follow::read(deployment, &[request.id]).await?.remove(0);
    if status.state == State::Scheduled && !blockers.is_empty() {
        note("The request is recorded, but the purge will not start until its blockers are put right.");
        status.blockers = blockers;
    }
    out.status(&status);
    Ok(Exit::Success)
}
