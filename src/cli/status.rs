//! `status`: shows one tenant's purge or the recent ones, and can watch them until they end.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use uuid::Uuid;

use super::follow::read_statuses;
use super::output::{Output, note};
use super::{Exit, describe};
use crate::domain::request::State;
use crate::domain::text::time;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::status::{Status, Unrequested, with_live_blockers};
use crate::purge::Deployment;
use crate::store::{entries, requests};

/// How many completed or cancelled purges are listed beside the open ones.
const CLOSED_PURGES_SHOWN: i64 = 20;
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

/// Show how far a purge is, why it waits or has failed, and which command to run next
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key [default: all scheduled, executing and failed purges, and the last 20 others]
    #[arg(allow_negative_numbers = true)]
    tenant: Option<String>,
    /// Keep showing changes until these purges have ended. Exits with 1 if one has failed
    #[arg(long, short)]
    watch: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    let statuses = match &args.tenant {
        Some(tenant) => show_tenant(deployment, tenant, out).await?,
        None => show_recent(deployment, out).await?,
    };
    if args.watch { watch(deployment, statuses, out).await } else { Ok(Exit::Success) }
}

/// Prints the tenant's latest purge, with its blockers as they are now. Returns the status as it is stored, which is
/// what `watch` compares later reads with, or an empty list if no purge has been requested.
async fn show_tenant(deployment: &Deployment, tenant: &str, out: Output) -> Result<Vec<Status>> {
    let known = KnownTenant::of(deployment, tenant).await?;
    let Some(request) = known.request else {
        show_unrequested(deployment, &known.key.to_string(), out).await?;
        return Ok(Vec::new());
    };
    let stored = read_statuses(deployment, &[request.id]).await?;
    out.print_status(&with_live_blockers(deployment, request).await?);
    Ok(stored)
}

async fn show_unrequested(deployment: &Deployment, tenant: &str, out: Output) -> Result<()> {
    let Unrequested { holds, lost_request_due_at } = Unrequested::of(deployment, tenant).await?;
    let summary = match lost_request_due_at {
        None => "no purge has been requested".to_owned(),
        Some(at) => {
            format!("a restore lost its request, which is due {}; a watcher will recover it from the ledger", time(&at))
        }
    };
    let mut lines = vec![format!("tenant {tenant}: {summary}")];
    lines.extend(holds.iter().map(|hold| format!("  held {hold}")));
    let value = json!({
        "tenant": tenant,
        "state": "none",
        "removed": {},
        "failure": null,
        "held": !holds.is_empty(),
        "holds": holds,
    });
    out.print(&value, lines);
    Ok(())
}

/// Prints every pause and hold, and then the open purges and the latest closed ones. Returns their statuses.
async fn show_recent(deployment: &Deployment, out: Output) -> Result<Vec<Status>> {
    let mut ids: Vec<Uuid> = Vec::new();
    if deployment.control.is_installed().await? {
        let mut tx = deployment.control.begin_unchecked().await?;
        ids = requests::recent(&mut tx, CLOSED_PURGES_SHOWN).await?.iter().map(|request| request.id).collect();
        for pause in entries::pauses(&mut tx).await? {
            note(format!("All removal is paused {pause}"));
        }
        for (tenant, hold) in entries::holds(&mut tx).await? {
            note(format!("Tenant {tenant} is held {hold}"));
        }
    }
    if ids.is_empty() {
        note("No purge has been requested.");
        return Ok(Vec::new());
    }
    let statuses = read_statuses(deployment, &ids).await?;
    let mut listed: Vec<&Status> = statuses.iter().collect();
    // A person should see failures first. The order of the JSON is left alone, because scripts may rely on it.
    if out != Output::Json {
        listed.sort_by_key(|status| status.state != State::Failed);
    }
    for status in listed {
        if status.state.is_open() || !status.owed.is_empty() {
            out.print_status(status);
        } else {
            out.print(status, [describe::headline(status)]);
        }
    }
    Ok(statuses)
}

/// Prints each change to the purges in `shown`, until all of them have ended.
async fn watch(deployment: &Deployment, mut shown: Vec<Status>, out: Output) -> Result<Exit> {
    let ids: Vec<Uuid> = shown.iter().map(|status| status.request).collect();
    while shown.iter().any(|status| status.state == State::Scheduled || !status.is_settled()) {
        tokio::time::sleep(WATCH_INTERVAL).await;
        let latest = read_statuses(deployment, &ids).await?;
        for (status, before) in latest.iter().zip(&shown) {
            if status == before {
                continue;
            }
            if status.is_settled() || status.waiting.is_some() {
                out.print_status(status);
            } else {
                out.print(status, [describe::headline(status)]);
            }
        }
        shown = latest;
    }
    Ok(Exit::success_if(shown.iter().all(|status| status.state != State::Failed)))
}
