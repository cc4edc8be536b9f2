//! The text form of a purge's status and of its blockers, which several commands print.

use indicatif::HumanCount;

use crate::domain::blocker::{Blocker, PREFLIGHT_FAILED};
use crate::domain::counts::Totals;
use crate::domain::request::State;
use crate::domain::text::time;
use crate::operator::status::Status;

/// Sums up a purge in one line, such as `tenant 7: executing at remove:app, 1,200 removed`.
pub fn headline(status: &Status) -> String {
    let removed = HumanCount(status.removed.sum());
    let failed_step = status.failure.as_ref().and_then(|failure| failure.step.as_ref());
    let summary = match (status.state, status.step.as_ref().or(failed_step)) {
        (State::Scheduled, _) => format!("scheduled for {}", time(&status.due_at)),
        (State::Cancelled, _) => "cancelled".to_owned(),
        (state, Some(step)) => {
            let pace = status.pace().map(|pace| format!(", {pace}")).unwrap_or_default();
            format!("{state} at {step}, {removed} removed{pace}")
        }
        (state, None) => format!("{state}, {removed} removed"),
    };
    format!("tenant {}: {summary}", status.tenant)
}

/// Describes a purge in full. What an operator must act on comes before the counts, which can fill a screen.
pub fn status(status: &Status) -> Vec<String> {
    let mut lines = vec![headline(status)];
    lines.extend(obstacles(status));
    lines.extend(next_command(status));
    // The counts need a heading only if they do not follow the headline directly.
    if lines.len() > 1 && !status.removed.is_empty() {
        lines.push("  removed:".to_owned());
    }
    lines.extend(counts(&status.removed));
    if !status.spared.is_empty() {
        lines.push(format!("  spared, because others use it too: {}", status.spared));
    }
    lines.extend(status.waived.iter().map(|waiver| format!("  waived: {}, by {}", waiver.name(), waiver.by)));
    lines.extend(status.retained.iter().map(|record| format!("  retained: {record}")));
    lines
}

/// Lists each blocker with a few of its rows, and with the query that finds all of them.
pub fn blockers(blockers: &[Blocker]) -> Vec<String> {
    let mut lines = Vec::new();
    for blocker in blockers {
        lines.push(format!("  blocker: {blocker}"));
        if !blocker.keys.is_empty() {
            lines.push(format!("    such as: {}", blocker.keys.join("; ")));
        }
        if let Some(query) = &blocker.query {
            lines.extend(query.lines().map(|line| format!("    {line}")));
        }
    }
    lines
}

/// Says why the purge has failed, is slow, or waits.
fn obstacles(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(failure) = &status.failure {
        lines.push(format!("  why: {}", failure.summary));
    }
    if let Some(why) = &status.slowed {
        lines.push(format!("  slowed by: {why}"));
    }
    if let Some(why) = &status.waiting {
        // After a failed preflight the reason quotes the blockers, which are listed below.
        let repeats_blockers = !status.blockers.is_empty() && why.starts_with(PREFLIGHT_FAILED);
        lines.push(format!("  waiting: {}", if repeats_blockers { PREFLIGHT_FAILED } else { why }));
    }
    // The holds of an open request are already in its reason for waiting.
    if !status.state.is_open() {
        lines.extend(status.holds.iter().map(|hold| format!("  held {hold}")));
    }
    lines.extend(blockers(&status.blockers));
    for delivery in &status.owed {
        let last_fault = delivery.last_fault.as_deref().unwrap_or("not tried yet");
        lines.push(format!("  pending delivery: {} ({last_fault})", delivery.what));
    }
    lines
}

/// Suggests the command to run next, after a few words that say what it is for.
fn next_command(status: &Status) -> Option<String> {
    let command = status.next.as_ref()?;
    let lead_in = match status.state {
        _ if status.unconfirmed => "to let it run",
        State::Scheduled => "to stop it",
        State::Executing => "to continue",
        _ => "after fixing the cause",
    };
    Some(format!("  {lead_in}: {command}"))
}

/// Gives each resource a line, with the numbers aligned on the right.
fn counts(totals: &Totals) -> Vec<String> {
    let mut rows = Vec::new();
    for (participant, counts) in totals.iter() {
        for (resource, count) in counts.iter() {
            rows.push((HumanCount(count).to_string(), format!("{participant}/{resource}")));
        }
    }
    let width = rows.iter().map(|(count, _)| count.len()).max().unwrap_or(0);
    rows.iter().map(|(count, name)| format!("  {count:>width$}  {name}")).collect()
}
