//! If a blocker exists before the boundary, the request stays scheduled and shows why, and no row is removed.

use std::collections::BTreeSet;

use super::super::task::Task;
use super::{Step, Verdict};
use crate::domain::blocker::PREFLIGHT_FAILED;
use crate::domain::request::State;

/// The tables that have had a blocker at every step observed so far. It is `None` before the first step.
#[derive(Clone, Default)]
pub struct LastingBlockers(Option<BTreeSet<&'static str>>);

impl LastingBlockers {
    pub fn observe(&mut self, step: &Step) {
        let present = step.before.blockers();
        self.0.get_or_insert_with(|| present.clone()).retain(|table| present.contains(table));
    }

    pub fn first(&self) -> Option<&'static str> {
        self.0.iter().flatten().next().copied()
    }
}

/// Checks that the watcher starts no purge despite a `lasting` blocker, which is one that has existed since the handler
/// started. A later blocker may have appeared after the preflight, and so does not count.
pub fn boundary_waits_for_blockers(step: &Step, lasting: &LastingBlockers) -> Verdict {
    if let (Task::Watch, true, Some(table)) = (step.task, step.crosses_the_boundary(), lasting.first()) {
        return Err(format!("a request crossed the boundary with a blocker in {table}"));
    }
    Ok(())
}

pub fn blocked_request_shows_why(step: &Step) -> Verdict {
    let before = step.before;
    let blockers = step.before.blockers();
    let Some(due) = before.in_state(State::Scheduled).filter(|request| request.due_in <= 0.0) else { return Ok(()) };
    let has_another_reason = before.is_suspended()
        || before.is_ledger_down
        || before.is_withdrawn(due.id)
        || before.has_started(due.id)
        || due.is_unconfirmed;
    if !matches!(step.task, Task::Watch) || !step.is_undisturbed() || blockers.is_empty() || has_another_reason {
        return Ok(());
    }
    let request = step.after.request(due.id).ok_or("a request has vanished")?;
    let why = request.waiting.as_deref().unwrap_or_default();
    ensure!(
        why.starts_with(PREFLIGHT_FAILED) && blockers.iter().any(|table| why.contains(table)) && request.shows_blockers,
        "a request with blockers in {blockers:?} gives this reason for waiting: {why:?}"
    );
    ensure!(request.due_in > 0.0, "a failed preflight is tried again with no delay");
    Ok(())
}
