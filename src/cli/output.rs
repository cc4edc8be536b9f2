//! Results go to standard output, for people or as JSON Lines. All else goes to standard error.

use std::io::Write;

use indicatif::HumanCount;
use serde::Serialize;

use crate::domain::blocker::{Blocker, PREFLIGHT_FAILED};
use crate::domain::request::State;
use crate::domain::text::time;
use crate::operator::status::Status;

pub struct Output {
    pub json: bool,
    is_aside: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, is_aside: false }
    }

    /// Prints for people, on standard error.
    pub fn aside() -> Self {
        Self { json: false, is_aside: true }
    }

    /// Prints `value` as JSON, or else the lines.
    pub fn print(&self, value: &impl Serialize, lines: impl IntoIterator<Item = String>) {
        if self.is_aside {
            return lines.into_iter().for_each(note);
        }
        let text = match self.json {
            true => serde_json::to_string(value).expect("results are plain data") + "\n",
            false => lines.into_iter().map(|line| printable(&line) + "\n").collect(),
        };
        raw(&text);
    }

    pub fn status(&self, status: &Status) {
        let mut lines = vec![format!("tenant {}: {}", status.tenant, headline(status))];
        let width = status
            .removed
            .iter()
            .flat_map(|(_, counts)| counts.iter())
            .map(|(_, count)| HumanCount(count).to_string().len())
            .max();
        for (participant, counts) in status.removed.iter() {
            let line = |(resource, count)| {
                format!("  {:>1$}  {participant}/{resource}", HumanCount(count).to_string(), width.unwrap_or(0))
            };
            lines.extend(counts.iter().map(line));
        }
        lines.extend(
            (!status.spared.is_empty()).then(|| format!("  spared, because others use it too: {}", status.spared)),
        );
        lines.extend(status.waived.iter().map(|waiver| format!("  waived: {}, by {}", waiver.name(), waiver.by)));
        lines.extend(status.retained.iter().map(|record| format!("  retained: {record}")));
        lines.extend(status.failure.iter().map(|failure| format!("  why: {}", failure.summary)));
        lines.extend(status.slowed.iter().map(|why| format!("  slowed by: {why}")));
        // The reason repeats the blockers, unless it is a hold or a pause.
        let repeats_blockers = |why: &&String| !status.blockers.is_empty() && why.starts_with(PREFLIGHT_FAILED);
        let why = status.waiting.as_ref().map(|why| if repeats_blockers(&why) { PREFLIGHT_FAILED } else { why });
        lines.extend(why.map(|why| format!("  waiting: {why}")));
        // An open request has its holds as its reason to wait.
        lines.extend(status.holds.iter().filter(|_| !status.state.is_open()).map(|hold| format!("  held {hold}")));
        lines.extend(describe_blockers(&status.blockers));
        lines.extend(
            status.owed.iter().map(|debt| {
                format!("  owed: {} ({})", debt.what, debt.last_fault.as_deref().unwrap_or("not tried yet"))
            }),
        );
        match (&status.next, status.state) {
            (Some(command), _) if status.unconfirmed => lines.push(format!("  to let it run: {command}")),
            (Some(command), State::Scheduled) => lines.push(format!("  to stop it: {command}")),
            (Some(command), State::Executing) => lines.push(format!("  to go on: {command}")),
            (Some(command), _) => lines.push(format!("  once that is put right: {command}")),
            (None, _) => {}
        }
        self.print(status, lines);
    }
}

pub fn describe_blockers(blockers: &[Blocker]) -> Vec<String> {
    let mut lines = Vec::new();
    for blocker in blockers {
        lines.push(format!("  blocker: {blocker}"));
        lines.extend((!blocker.keys.is_empty()).then(|| format!("    such as: {}", blocker.keys.join("; "))));
        lines.extend(blocker.query.iter().flat_map(|query| query.lines()).map(|line| format!("    {line}")));
    }
    lines
}

pub fn headline(status: &Status) -> String {
    let removed = HumanCount(status.removed.sum());
    let failed_step = status.failure.as_ref().and_then(|failure| failure.step.as_ref());
    match (status.state, status.step.as_ref().or(failed_step)) {
        (State::Scheduled, _) => format!("scheduled for {}", time(&status.due_at)),
        (State::Cancelled, _) => "cancelled".to_owned(),
        (state, Some(step)) => {
            let pace = status.pace().map(|pace| format!(", {pace}")).unwrap_or_default();
            format!("{state} at {step}, {removed} removed{pace}")
        }
        (state, None) => format!("{state}, {removed} removed"),
    }
}

/// A reader that has gone away, such as `head`, must not end a purge.
pub fn raw(text: &str) {
    std::io::stdout().write_all(text.as_bytes()).ok();
}

pub fn note(line: impl AsRef<str>) {
    writeln!(std::io::stderr(), "{}", printable(line.as_ref())).ok();
}

/// One line, with no control characters that a name could bring into a terminal, and no password
/// from a URL that was typed in the wrong place.
pub fn printable(line: &str) -> String {
    let mask = |word: &str| match word.split_once("://") {
        Some((scheme, url)) if !url.starts_with("user:password@") => {
            url.rfind('@').map_or_else(|| word.to_owned(), |at| format!("{scheme}://***{}", &url[at..]))
        }
        _ => word.to_owned(),
    };
    let text: String = line.split_inclusive(char::is_whitespace).map(mask).collect();
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}
