use anyhow::Result;
use serde_json::json;

use super::Exit;
use super::output::{Output, note};
use crate::config::Queues;
use crate::domain::fault::{FaultKind, Within};
use crate::operator::install;
use crate::participants::Finding;
use crate::purge::Deployment;

/// Hold the configuration against the live stores. Made for CI; writes nothing
///
/// An error is something that would stop a purge. A warning would slow one down, or is worth a look.
#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 for warnings too
    #[arg(long)]
    strict: bool,
}

pub async fn run(args: Args, deployment: &Deployment, out: &Output) -> Result<Exit> {
    Queues::load(&deployment.config.folder)?;
    let mut findings: Vec<(&str, Finding)> = Vec::new();
    match install::inspect(deployment).await {
        Err(fault) if fault.kind == FaultKind::Blocked => {
            findings.push(("deployment", Finding::error("deployment", fault.summary)))
        }
        other => _ = other?,
    }
    for (name, participant) in &deployment.participants {
        findings.extend(participant.findings().await.within(name)?.into_iter().map(|finding| (name.as_str(), finding)));
    }
    findings.sort_by_key(|(_, finding)| !finding.error);
    for (participant, Finding { error, kind, message, fix }) in &findings {
        let severity = if *error { "error" } else { "warning" };
        let fixes = fix.iter().flat_map(|fix| fix.lines()).map(|line| format!("    {line}"));
        let value =
            json!({ "participant": participant, "severity": severity, "kind": kind, "message": message, "fix": fix });
        out.print(&value, [format!("{severity}: {participant}: {message}")].into_iter().chain(fixes));
    }
    let errors = findings.iter().filter(|(_, finding)| finding.error).count();
    note(format!("Errors: {errors}. Warnings: {}.", findings.len() - errors));
    Ok(Exit::of(errors == 0 && (findings.is_empty() || !args.strict)))
}
