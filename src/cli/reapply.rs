//! `reapply`: finds deleted tenants that a restore has brought back, and purges them again.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::StreamExt;
use indicatif::ProgressBar;
use uuid::Uuid;

use super::decision::Reason;
use super::output::{Output, note};
use super::{Exit, follow};
use crate::domain::text::list;
use crate::operator::reapply::{Outcome, Reapplication};
use crate::purge::Deployment;

/// How often progress is reported when standard error is not a terminal.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// Find deleted tenants that a restore has brought back, and with --apply purge them again
///
/// With RabbitMQ, the running workers do the purges. Without it, this command does them and waits for the result.
#[derive(clap::Args)]
pub struct Args {
    /// Purge the tenants that are back. Without this option, nothing is written
    #[arg(long)]
    apply: bool,
    /// Check only this tenant. May be repeated
    #[arg(long, value_name = "TENANT", allow_negative_numbers = true)]
    tenant: Vec<String>,
    /// Why you are doing this. It is recorded with your name
    #[arg(long, value_name = "TEXT", default_value = "reapplied after a restore")]
    reason: String,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: Output) -> Result<Exit> {
    let mut decision = None;
    let mut worker = None;
    if args.apply {
        decision = Some(Reason { reason: args.reason.clone() }.decision(&deployment).await?);
        worker = Some(follow::connect_worker(&deployment).await?);
    }
    let reapplication = Reapplication::prepare(&deployment, &args.tenant, decision).await?;
    let Summary { started, mut needs_operator } = print_reports(&reapplication, &args, out).await;
    if let Some(worker) = worker
        && !started.is_empty()
    {
        if worker.has_shared_broker() {
            note("The running workers will do the purges; `tenant-purge status --watch` follows them.");
        } else {
            // Standard output has one report for each tenant, so the purges' statuses go to standard error.
            let exit = follow::run_until_settled(worker, &deployment, started, Output::TextOnStderr).await?;
            needs_operator |= exit == Exit::Failure;
        }
    }
    Ok(Exit::success_if(!needs_operator))
}

/// What `run` needs to know from the reports about all tenants.
#[derive(Default)]
struct Summary {
    /// The requests that now purge the tenants that were back.
    started: Vec<Uuid>,
    needs_operator: bool,
}

/// Checks each tenant, which with `--apply` also starts its purge, and prints the report about it.
async fn print_reports(reapplication: &Reapplication<'_>, args: &Args, out: Output) -> Summary {
    let tenant_count = reapplication.folders.len();
    let bar = ProgressBar::new(tenant_count as u64);
    let mut progress_reported_at = Instant::now();
    let mut summary = Summary::default();
    let mut unlisted = 0;
    let mut uncounted = BTreeSet::new();
    let mut reports = std::pin::pin!(reapplication.reports());
    while let Some(report) = reports.next().await {
        // Nearly all tenants in the ledger are still deleted, so the text lists those only if `--tenant` names them.
        let is_unlisted = report.outcome == Outcome::StillDeleted && args.tenant.is_empty();
        if is_unlisted {
            unlisted += 1;
        }
        if out == Output::Json || !is_unlisted {
            let detail = report.detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
            bar.suspend(|| out.print(&report, [format!("tenant {}: {}{detail}", report.tenant, report.outcome)]));
        }
        summary.needs_operator |= report.needs_a_person();
        summary.started.extend(report.request);
        uncounted.extend(report.uncounted);
        bar.inc(1);
        if !std::io::stderr().is_terminal() && progress_reported_at.elapsed() > PROGRESS_INTERVAL {
            note(format!("{} of {tenant_count} tenants checked", bar.position()));
            progress_reported_at = Instant::now();
        }
    }
    bar.finish_and_clear();
    note(format!("Tenants checked: {tenant_count}. Still deleted, and not listed: {unlisted}."));
    if !uncounted.is_empty() {
        note(format!(
            "For some tenants, these participants could not be fully checked, because the saved keys are gone: {}.",
            list(uncounted)
        ));
    }
    summary
}
