use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::StreamExt;
use indicatif::ProgressBar;

use super::output::{Output, note};
use super::{Exit, Reason, follow};
use crate::domain::text::list;
use crate::operator::reapply::{Outcome, Reapplication};
use crate::purge::Deployment;
use crate::worker::{Roles, Worker};

/// After a restore: find the deleted tenants that are back, and with --apply purge them again
///
/// With RabbitMQ, the running workers do the purges. Without, this works until they have settled.
#[derive(clap::Args)]
pub struct Args {
    /// Purge them. Without this, nothing is written
    #[arg(long)]
    apply: bool,
    /// Only this tenant. May be repeated
    #[arg(long, value_name = "TENANT", allow_negative_numbers = true)]
    tenant: Vec<String>,
    /// Why; recorded with who decided
    #[arg(long, value_name = "TEXT", default_value = "reapplied after a restore")]
    reason: String,
}

pub async fn run(args: Args, deployment: Arc<Deployment>, out: &Output) -> Result<Exit> {
    let (mut decision, mut worker) = (None, None);
    if args.apply {
        decision = Some(Reason { reason: args.reason }.decision(&deployment).await?);
        worker = Some(Worker::connect(deployment.clone(), Roles::new(&[], &deployment)?).await?);
    }
    let reapplication = Reapplication::prepare(&deployment, &args.tenant, decision).await?;
    let (bar, mut reported_at) = (ProgressBar::new(reapplication.folders.len() as u64), Instant::now());
    let (mut reports, mut all_well, mut quiet, mut started) =
        (std::pin::pin!(reapplication.reports()), true, 0, Vec::new());
    let mut uncounted = BTreeSet::new();
    while let Some(report) = reports.next().await {
        let is_quiet = report.outcome == Outcome::StillDeleted && args.tenant.is_empty();
        let detail = report.detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
        let line = (!is_quiet).then(|| format!("tenant {}: {}{detail}", report.tenant, report.outcome));
        if out.json || !is_quiet {
            bar.suspend(|| out.print(&report, line));
        }
        uncounted.extend(report.uncounted.iter().cloned());
        (all_well, quiet) = (all_well && !report.needs_a_person(), quiet + u64::from(is_quiet));
        started.extend(report.request);
        bar.inc(1);
        if !std::io::stderr().is_terminal() && reported_at.elapsed() > Duration::from_secs(5) {
            note(format!("{} of {} tenants looked at", bar.position(), reapplication.folders.len()));
            reported_at = Instant::now();
        }
    }
    bar.finish_and_clear();
    note(format!("Tenants looked at: {}. Still deleted, and not listed: {quiet}.", reapplication.folders.len()));
    if !uncounted.is_empty() {
        note(format!("Uncounted for some of them, since their saved keys are gone: {}.", list(uncounted)));
    }
    match worker.filter(|_| !started.is_empty()) {
        Some(worker) if worker.has_shared_broker() => {
            note("The running workers take it from here; `tenant-purge status --watch` follows them.")
        }
        // The outcomes are this command's JSON, so how the purges end is told on standard error.
        Some(worker) => {
            all_well &= follow::work(worker, &deployment, started, &Output::aside()).await? == Exit::Success
        }
        None => {}
    }
    Ok(Exit::of(all_well))
}
