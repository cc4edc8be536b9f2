use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::output::{Output, headline, note};
use super::{Exit, follow};
use crate::domain::request::State;
use crate::domain::text::time;
use crate::operator::request::Lookup;
use crate::operator::status::{Unrequested, with_live_blockers};
use crate::purge::Deployment;
use crate::store::{entries, requests};

const CLOSED_SHOWN: i64 = 20;

/// Show what is happening, why it waits, and the next command
#[derive(clap::Args)]
pub struct Args {
    /// The tenant's key [default: all open purges, and the last 20 others]
    #[arg(allow_negative_numbers = true)]
    tenant: Option<String>,
    /// Keep showing changes until these purges have ended. Exits with 1 if one has failed
    #[arg(long, short)]
    watch: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    let requests = match &args.tenant {
        Some(typed) => {
            let lookup = Lookup::of(deployment, typed).await?;
            if lookup.request.is_none() {
                show_unrequested(deployment, &lookup.key.to_string(), out).await?;
            }
            lookup.request.into_iter().collect()
        }
        None if !deployment.is_installed().await? => Vec::new(),
        None => requests::recent(&mut *deployment.control.begin().await?, CLOSED_SHOWN).await?,
    };
    if args.tenant.is_none() && deployment.is_installed().await? {
        for pause in entries::pauses(&mut *deployment.control.begin().await?).await? {
            note(format!("All removal is paused {pause}"));
        }
        for (tenant, hold) in entries::holds(&mut *deployment.control.begin().await?).await? {
            note(format!("Tenant {tenant} is held {hold}"));
        }
    }
    if requests.is_empty() {
        args.tenant.is_none().then(|| note("No purge has been requested."));
        return Ok(Exit::Success);
    }
    let ids: Vec<_> = requests.iter().map(|request| request.id).collect();
    let mut shown = follow::read(deployment, &ids).await?;
    let live = match &requests[..] {
        [request] if args.tenant.is_some() => Some(with_live_blockers(deployment, request.clone()).await?),
        _ => None,
    };
    for status in live.as_ref().map_or(&shown[..], std::slice::from_ref) {
        match args.tenant.is_none() && !status.state.is_open() && status.owed.is_empty() {
            true => out.print(status, [format!("tenant {}: {}", status.tenant, headline(status))]),
            false => out.status(status),
        }
    }
    while args.watch && shown.iter().any(|status| status.state == State::Scheduled || !status.is_settled()) {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let now = follow::read(deployment, &ids).await?;
        for (status, _) in now.iter().zip(&shown).filter(|(now, before)| now != before) {
            match status.is_settled() || status.waiting.is_some() {
                true => out.status(status),
                false => out.print(status, [format!("tenant {}: {}", status.tenant, headline(status))]),
            }
        }
        shown = now;
    }
    Ok(Exit::of(!args.watch || shown.iter().all(|status| status.state != State::Failed)))
}

async fn show_unrequested(deployment: &Deployment, tenant: &str, out: &Output) -> Result<()> {
    let Unrequested { holds, lost_request_due_at } = Unrequested::of(deployment, tenant).await?;
    let mut lines = vec![match lost_request_due_at {
        None => format!("tenant {tenant}: no purge has been requested"),
        Some(at) => {
            format!("tenant {tenant}: a restore took away its request for {}; a watcher puts it back", time(&at))
        }
    }];
    lines.extend(holds.iter().map(|hold| format!("  held {hold}")));
    let value = json!({ "tenant": tenant, "state": "none", "removed": {}, "failure": null, "held": !holds.is_empty(), "holds": holds });
    out.print(&value, lines);
    Ok(())
}
