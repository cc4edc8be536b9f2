//! `check`: compares the configuration with the live stores, and prints what it finds.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::output::{Output, note};
use crate::config::Queues;
use crate::domain::fault::{FaultKind, Within};
use crate::operator::install;
use crate::participants::{Finding, FindingKind};
use crate::purge::Deployment;

/// Compare the configuration with the live stores. Writes nothing, and is meant for CI
///
/// An error is something that would stop a purge. A warning is something that would slow one down, or that may be a
/// mistake.
#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 for warnings too
    #[arg(long)]
    strict: bool,
    /// With --strict, do not exit with 1 for missing indexes. They are still reported
    #[arg(long, requires = "strict")]
    ignore_index_advice: bool,
}

impl Args {
    /// Whether this finding makes the command exit with 1.
    fn fails_on(&self, finding: &Finding) -> bool {
        let is_ignored = self.ignore_index_advice && finding.unindexed_table.is_some();
        finding.error || (self.strict && !is_ignored)
    }
}

pub async fn run(args: Args, deployment: &Deployment, out: Output) -> Result<Exit> {
    // A wrong `queues.toml` would otherwise go unnoticed until a worker starts.
    Queues::load(&deployment.config.folder)?;
    let mut findings: Vec<(&str, Finding)> = Vec::new();
    if let Err(fault) = install::inspect(deployment).await {
        if fault.kind != FaultKind::Blocked {
            return Err(fault.into());
        }
        findings.push(("deployment", Finding::error(FindingKind::Deployment, fault.summary)));
    }
    for (name, participant) in &deployment.participants {
        let mut found = participant.findings().await.within(name)?;
        if out != Output::Json {
            found = merge_index_advice(found);
        }
        findings.extend(found.into_iter().map(|finding| (name.as_str(), finding)));
    }
    // Errors come first.
    findings.sort_by_key(|(_, finding)| !finding.error);
    for (participant, finding) in &findings {
        print(participant, finding, out);
    }
    let errors = findings.iter().filter(|(_, finding)| finding.error).count();
    note(format!("Errors: {errors}. Warnings: {}.", findings.len() - errors));
    Ok(Exit::success_if(!findings.iter().any(|(_, finding)| args.fails_on(finding))))
}

/// Merges one participant's warnings about missing indexes into one, which comes last. A schema often has dozens of
/// them, and they would bury the other findings.
fn merge_index_advice(findings: Vec<Finding>) -> Vec<Finding> {
    let (mut advice, mut others): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.unindexed_table.is_some());
    if advice.len() > 1 {
        let tables: BTreeSet<&str> = advice.iter().filter_map(|finding| finding.unindexed_table.as_deref()).collect();
        let table_list = Vec::from_iter(tables).join(", ");
        let message = format!("indexes are missing, so a purge scans these tables in full: {table_list}");
        let statements: Vec<&str> = advice.iter().filter_map(|finding| finding.fix.as_deref()).collect();
        let fix = Some(statements.join("\n"));
        advice = vec![Finding { message, fix, ..advice.swap_remove(0) }];
    }
    others.extend(advice);
    others
}

fn print(participant: &str, finding: &Finding, out: Output) {
    let Finding { error, kind, message, fix, .. } = finding;
    let severity = if *error { "error" } else { "warning" };
    let mut lines = vec![format!("{severity}: {participant}: {message}")];
    if let Some(fix) = fix {
        lines.extend(fix.lines().map(|line| format!("    {line}")));
    }
    out.print(
        &json!({ "participant": participant, "severity": severity, "kind": kind, "message": message, "fix": fix }),
        lines,
    );
}
