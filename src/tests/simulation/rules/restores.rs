//! A restore loses no request and no pause, and starts no purge that an operator should decide on.

use std::collections::BTreeSet;

use uuid::Uuid;

use super::super::snapshot::{Request, Scope};
use super::super::task::Task;
use super::{Step, Verdict};
use crate::domain::request::State;

/// The requests that were already due when they were recovered from the ledger.
#[derive(Clone, Default)]
pub struct RecoveredLate(BTreeSet<Uuid>);

impl RecoveredLate {
    pub fn doubtful_request_waits_for_an_operator(&mut self, step: &Step, request: &Request) -> Verdict {
        let before = step.before;
        let id = request.id;
        // Only a handler that has just started counts. A frozen one may have read the request before it was due.
        if step.has_recovered(request) && step.started_in_this_step && request.grace_is_over {
            self.0.insert(id);
        }
        let was_confirmed = before.request(id).is_some_and(|old| old.is_confirmed);
        let was_scheduled = before.request(id).is_some_and(|old| old.state == State::Scheduled);
        let may_confirm = matches!(step.task, Task::Reapply | Task::Request { has_grace: false });
        ensure!(request.is_confirmed == was_confirmed || may_confirm, "`{}` confirmed a request", step.task);

        let has_run = before.has_started(id) && !request.follows_another;
        let is_doubtful = has_run || self.0.contains(&id);
        if was_scheduled && request.state == State::Executing && !matches!(step.task, Task::Reapply) {
            ensure!(!is_doubtful || was_confirmed, "a restored request started without an operator's confirmation");
        }
        let is_explained = is_doubtful || before.request(id).is_none_or(|old| old.is_unconfirmed);
        ensure!(!request.is_unconfirmed || is_explained, "a request waits for an operator with no cause");
        Ok(())
    }
}

pub fn what_was_lost_is_recovered(step: &Step) -> Verdict {
    let after = step.after;
    if !step.is_undisturbed() || after.is_ledger_down {
        return Ok(());
    }
    if matches!(step.task, Task::StartUp | Task::CompareLedger) {
        ensure!(after.known(Scope::Pause) == after.in_force(Scope::Pause), "the ledger's pauses were not recovered");
    }
    if matches!(step.task, Task::CompareLedger) {
        ensure!(!after.is_behind_the_ledger(), "an entry or a scheduled request was not recovered from the ledger");
    }
    Ok(())
}

pub fn revocation_cancels_the_restored_request(step: &Step) -> Verdict {
    if !matches!(step.task, Task::Revoke) || !step.is_undisturbed() {
        return Ok(());
    }
    let is_restored = |request: &Request| request.is_unconfirmed || step.after.has_started(request.id);
    ensure!(!step.after.in_state(State::Scheduled).is_some_and(is_restored), "a revoked request is still scheduled");
    ensure!(!step.after.has_unrevoked_deletion(), "a deletion is still in force after its revocation");
    Ok(())
}
