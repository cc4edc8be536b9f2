//! The workflow's invariants, as checks on the stores before and after each step.
//!
//! Only one handler runs in a step, so that handler has caused every change. The invariants about requests, jobs, lanes
//! and totals are here, and each submodule has those of one other subject.

macro_rules! ensure {
    ($condition:expr, $($words:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($words)+));
        }
    }};
}

mod late_rows;
mod preflight;
mod restores;
mod suspensions;

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use self::late_rows::LateRows;
use self::preflight::LastingBlockers;
use self::restores::RecoveredLate;
use super::schema::TABLE_WITHOUT_RULE;
use super::snapshot::{Request, Rows, Scope, Snapshot, by_table, is_among};
use super::task::{Answer, Envelope, Task};
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::request::{Standing, State};

/// The result of checking invariants. An error describes the one that is broken.
pub type Verdict = Result<(), String>;

/// What the rules remember of one handler's earlier steps.
#[derive(Default)]
pub struct HandlerMemory {
    /// True once the handler has run while there was no hold or pause. It may then finish the one batch that it began.
    may_finish_a_batch: bool,
    /// The sequence numbers under which the handler has taken lanes.
    lanes: BTreeSet<i64>,
    /// The blockers that have lasted since the handler started.
    blockers: LastingBlockers,
}

pub struct Step<'a> {
    pub before: &'a Snapshot,
    pub after: &'a Snapshot,
    pub task: &'a Task,
    /// The handler's answer, if it has ended without an error.
    pub answer: Option<&'a Answer>,
    /// True when the handler started in this step. If it has an answer, all of its work was then done in this step.
    pub started_in_this_step: bool,
    /// True when a fault was injected in this step.
    pub has_fault: bool,
}

impl Step<'_> {
    /// Whether the handler ran from start to end with no fault, so that it must have done all of its work.
    fn is_undisturbed(&self) -> bool {
        self.started_in_this_step && !self.has_fault && self.answer.is_some()
    }

    pub fn crosses_the_boundary(&self) -> bool {
        self.before.under_way().is_none() && self.after.under_way().is_some()
    }

    /// Whether this step has put a request into the database that the ledger already had.
    pub fn has_recovered(&self, request: &Request) -> bool {
        self.before.request(request.id).is_none() && self.before.ledger_has(EntryKind::Requested, request.id)
    }

    pub fn removed(&self) -> Rows {
        let left = |table| self.after.rows.get(table).copied().unwrap_or_default();
        let lost = self.before.rows.iter().map(|(table, count)| (table.clone(), count.saturating_sub(left(table))));
        lost.filter(|(_, count)| *count > 0).collect()
    }
}

/// What the invariants remember of earlier steps. A restore rewinds it together with the database.
#[derive(Clone, Default)]
pub struct Memory {
    /// The rows that disappeared while each request was under way.
    removed: BTreeMap<Uuid, Rows>,
    /// The sequence numbers that were seen in the outbox.
    sent: BTreeSet<i64>,
    /// The sequence numbers whose message a worker has acted on.
    handled: BTreeSet<i64>,
    /// True when `app` was restored without `crm`, so that the totals of `crm` cannot be known.
    pub is_crm_ahead: bool,
    pub late_rows: LateRows,
    recovered_late: RecoveredLate,
    /// The blockers that have lasted since the start of the handler that took the request across the boundary.
    blockers: LastingBlockers,
}

impl Memory {
    pub fn check(&mut self, step: &Step, handler_memory: &mut HandlerMemory) -> Verdict {
        handler_memory.blockers.observe(step);
        if step.crosses_the_boundary() {
            self.blockers = handler_memory.blockers.clone();
        }
        self.blockers.observe(step);

        neighbour_is_untouched(step)?;
        self.removal_has_authority(step, handler_memory)?;
        for request in &step.after.requests {
            request_goes_forward(step, request, handler_memory)?;
            self.totals_are_exact(step, request)?;
            self.recovered_late.doubtful_request_waits_for_an_operator(step, request)?;
        }
        jobs_go_forward(step)?;
        self.only_the_current_message_moves_a_lane(step, handler_memory)?;
        decisions_are_kept(step)?;
        preflight::boundary_waits_for_blockers(step, &handler_memory.blockers)?;
        preflight::blocked_request_shows_why(step)?;
        suspensions::each_is_added_and_lifted_alone(step, Scope::Hold)?;
        suspensions::each_is_added_and_lifted_alone(step, Scope::Pause)?;
        restores::what_was_lost_is_recovered(step)?;
        restores::revocation_cancels_the_restored_request(step)?;
        self.late_rows.only_late_rows_outlast_the_last_round(step)?;
        late_rows::recount_finds_what_came_after_completion(step)?;
        answer_is_true(step)?;
        handler_memory.may_finish_a_batch |= !step.before.is_suspended();
        Ok(())
    }

    fn removal_has_authority(&mut self, step: &Step, handler_memory: &mut HandlerMemory) -> Verdict {
        let before = step.before;
        let after = step.after;
        let lost = step.removed();
        if lost.is_empty() {
            return Ok(());
        }
        let request = before.under_way().ok_or("rows were removed before the boundary, or after the purge")?.id;
        ensure!(after.ledger_has(EntryKind::Intent, request), "rows were removed before the ledger held the intent");
        ensure!(!before.has_entry(EntryKind::Cancelled, request), "rows were removed after a cancel");
        ensure!(!lost.contains_key(&format!("app/{TABLE_WITHOUT_RULE}")), "rows were removed that no rule covers");
        if let Some(table) = self.blockers.first() {
            return Err(format!("rows were removed, though {table} has had a blocker since before the boundary"));
        }
        if before.is_suspended() {
            ensure!(std::mem::take(&mut handler_memory.may_finish_a_batch), "a batch began during a hold or a pause");
        }
        for (table, count) in lost {
            *self.removed.entry(request).or_default().entry(table).or_default() += count;
        }
        Ok(())
    }

    fn totals_are_exact(&self, step: &Step, request: &Request) -> Verdict {
        let known = |mut rows: Rows| {
            rows.retain(|table, _| !(self.is_crm_ahead && table.starts_with("crm/")));
            rows
        };
        let stated = known(by_table(&request.totals));
        let real = known(self.removed.get(&request.id).cloned().unwrap_or_default());
        let is_right = match request.state {
            State::Completed => stated == real,
            _ => stated.iter().all(|(table, count)| real.get(table) >= Some(count)),
        };
        ensure!(is_right, "the totals are {stated:?}, but {real:?} were removed");
        let is_completion = |entry: &&Entry| entry.kind == EntryKind::Completed && entry.request == Some(request.id);
        let new_entries = step.after.ledger.iter().filter(|entry| !step.before.ledger.contains(entry));
        for entry in new_entries.filter(is_completion) {
            ensure!(request.state == State::Completed, "the ledger says that a {} request is complete", request.state);
            ensure!(entry.removed == request.totals, "the ledger's totals differ from the request's");
        }
        Ok(())
    }

    fn only_the_current_message_moves_a_lane(&mut self, step: &Step, handler_memory: &mut HandlerMemory) -> Verdict {
        let before = step.before;
        let after = step.after;
        self.sent.extend(after.outbox.iter().map(|message| message.seq));
        let running: Vec<Uuid> = after.jobs.iter().filter(|job| job.state == "running").map(|job| job.id).collect();
        let named = after.in_state(State::Executing).and_then(|request| request.job);
        ensure!(running.iter().all(|job| Some(*job) == named), "a running job belongs to no executing request");
        ensure!(running.is_empty() == after.lanes.is_empty(), "lanes must exist exactly while a job is running");
        for lane in &after.lanes {
            ensure!(running.contains(&lane.job), "a lane has outlived its job");
            let should_be_parked = lane.number == 0 && after.lanes.len() > 1;
            ensure!(
                (lane.state == "parked") == should_be_parked,
                "lane 0 must be parked exactly while other lanes run"
            );
            ensure!(lane.state != "queued" || self.sent.contains(&lane.seq), "a lane was queued with no message");
            let earlier = before.lanes.iter().find(|old| (old.job, old.number) == (lane.job, lane.number));
            ensure!(earlier.is_none_or(|old| old.seq <= lane.seq), "a lane went back to an earlier message");
        }
        let Task::Deliver(Envelope { message, is_dead }) = step.task else { return Ok(()) };
        let is_current_message = before.lanes.iter().any(|lane| match lane.state.as_str() {
            "queued" => (lane.job, lane.number, lane.seq) == (message.job, message.lane, message.seq),
            "taken" => handler_memory.lanes.contains(&lane.seq),
            _ => false,
        });
        if before.job_progress() != after.job_progress() {
            ensure!(is_current_message && !is_dead, "a late or repeated message, or a replaced worker, moved a lane");
            if handler_memory.lanes.insert(message.seq) {
                ensure!(self.handled.insert(message.seq), "two workers acted on one message");
            }
            let is_new = |seq: &i64| before.lanes.iter().all(|old| old.seq != *seq);
            let taken = after.lanes.iter().filter(|lane| lane.state == "taken").map(|lane| lane.seq);
            handler_memory.lanes.extend(taken.filter(is_new));
        }
        Ok(())
    }

    /// Checks the stores once nothing is left to do.
    pub fn check_end(&self, end: &Snapshot) -> Verdict {
        for request in &end.requests {
            ensure!(!request.state.is_open(), "a request is left {}", request.state);
        }
        for entry in &end.entries {
            ensure!(is_among(entry, &end.ledger), "the {} entry never reached the ledger", entry.kind);
        }
        ensure!(!end.has_unrevoked_deletion() || !end.has_rows(), "a deleted tenant still has rows at the end");
        ensure!(end.leftovers == 0 || self.is_crm_ahead, "saved keys or tallies have outlived their purge");
        Ok(())
    }
}

fn neighbour_is_untouched(&Step { before, after, task, .. }: &Step) -> Verdict {
    ensure!(before.neighbour == after.neighbour, "the neighbour's rows changed");
    let is_lost = before.has_blocker && !after.has_blocker;
    ensure!(!is_lost || matches!(task, Task::RemoveBlocker), "a cascade deleted the neighbour's row");
    Ok(())
}

fn request_goes_forward(step: &Step, request: &Request, handler_memory: &HandlerMemory) -> Verdict {
    use State::{Cancelled, Completed, Executing, Failed, Scheduled};
    let &Step { before, after, task, .. } = step;
    let from = before.request(request.id).map(|old| old.state);
    let to = request.state;
    match (from, to) {
        _ if from == Some(to) => {}
        (None, Scheduled) if matches!(task, Task::Request { .. } | Task::Recount) => {}
        (None, Scheduled | Cancelled) if step.has_recovered(request) => {
            ensure!(!before.has_started(request.id), "a request that has run was recovered as a scheduled one");
        }
        (Some(Scheduled), Cancelled) => {}
        (None | Some(Scheduled), Executing) => {
            ensure!(!before.is_withdrawn(request.id), "a request crossed the boundary after a decision against it");
            ensure!(!before.is_held(), "a held tenant crossed the boundary");
            if matches!(task, Task::Reapply) {
                ensure!(
                    before.has_unrevoked_deletion(),
                    "a deletion was reapplied that the ledger does not hold, or has revoked"
                );
            } else {
                ensure!(from.is_some() && request.grace_is_over, "a request crossed the boundary before it was due");
                ensure!(!before.is_paused() || handler_memory.may_finish_a_batch, "a purge started during a pause");
            }
        }
        (Some(Executing), Failed) => {
            let has_failed = after.jobs.iter().any(|job| Some(job.id) == request.job && job.failure.is_some());
            ensure!(has_failed, "a request failed though its job has not");
        }
        (Some(Failed), Executing) if matches!(task, Task::Retry) => {}
        (Some(Executing), Completed) => {
            ensure!(!before.is_held(), "a held tenant's purge was completed");
            ensure!(!after.has_rows(), "the purge is complete, but {:?} are left", after.rows);
            let earlier = before.completions(request.id);
            let now = after.completions(request.id);
            ensure!(now == earlier + 1, "a request with {earlier} completed entries completed, and has {now}");
        }
        _ => return Err(format!("a request went from {from:?} to {to:?}")),
    }
    match to {
        Completed => ensure!(after.has_entry(EntryKind::Completed, request.id), "a completion has no entry"),
        Cancelled if !request.follows_another => ensure!(after.is_withdrawn(request.id), "a cancel has no entry"),
        Scheduled if !request.follows_another => {
            ensure!(after.has_entry(EntryKind::Requested, request.id), "a scheduled request has no entry")
        }
        _ => {}
    }
    Ok(())
}

fn jobs_go_forward(&Step { before, after, .. }: &Step) -> Verdict {
    ensure!(before.requests.iter().all(|old| after.request(old.id).is_some()), "a request has vanished");
    for old in &before.jobs {
        let job = after.jobs.iter().find(|job| job.id == old.id).ok_or("a job has vanished")?;
        ensure!(job == old || (old.state == "running" && job.round >= old.round), "a job went back, or was reopened");
    }
    let is_under_way = after.under_way().is_some();
    ensure!(after.is_deleting == is_under_way, "a tenant must be `deleting` exactly while its purge is under way");
    let status = match after.open_request() {
        Some(_) if is_under_way => "deleting",
        Some(_) => "scheduled",
        None => "active",
    };
    ensure!(
        after.status.as_ref().is_none_or(|own| own == status),
        "the hook for `{status}` did not commit with the request's change of state"
    );
    Ok(())
}

fn decisions_are_kept(&Step { before, after, .. }: &Step) -> Verdict {
    ensure!(before.ledger.iter().all(|entry| after.ledger.contains(entry)), "a ledger entry changed or vanished");
    let deliveries = || after.deliveries.iter().filter_map(|pending| pending.entry.as_ref());
    for entry in &after.entries {
        let is_durable = is_among(entry, after.ledger.iter().chain(deliveries()));
        ensure!(is_durable, "the {} entry is neither in the ledger nor pending", entry.kind);
    }
    Ok(())
}

fn answer_is_true(step: &Step) -> Verdict {
    let &Step { before, after, task, answer, started_in_this_step, .. } = step;
    let Some(answer) = answer.filter(|_| started_in_this_step) else { return Ok(()) };
    let latest = after.requests.last();
    // Whether the new entries of this kind are in the ledger, unless the ledger is down.
    let is_durable = |kind| {
        let mut new = after.entries.iter().filter(|entry| entry.kind == kind && !is_among(entry, &before.entries));
        after.is_ledger_down || new.all(|entry| is_among(entry, &after.ledger))
    };
    let is_cancellable = |request: &Request| !request.follows_another && !before.has_started(request.id);
    let is_true = match (task, answer) {
        (Task::Suspend(scope, _), _) => suspensions::answer_is_true(step, answer) && is_durable(scope.kinds().0),
        (Task::Lift(scope, _), _) => suspensions::answer_is_true(step, answer) && is_durable(scope.kinds().1),
        (Task::Request { .. }, _) => after.open_request().is_some() && is_durable(EntryKind::Requested),
        (Task::Cancel, Answer::Refused) => !before.in_state(State::Scheduled).is_some_and(is_cancellable),
        (_, Answer::Cancelled) if before.in_state(State::Scheduled).is_some() => is_durable(EntryKind::Cancelled),
        (_, Answer::Cancelled) => latest.is_some_and(|request| request.state == State::Cancelled),
        (_, Answer::TooLate) => latest.is_some_and(|request| request.job.is_some()),
        (_, Answer::Ignored) => before.job_progress() == after.job_progress() && before.rows == after.rows,
        (_, Answer::Standing(Standing::Active | Standing::Scheduled)) => {
            !after.has_unrevoked_deletion() && !after.is_deleting
        }
        (_, Answer::Standing(Standing::Deleting)) => after.is_deleting,
        (_, Answer::Standing(Standing::Deleted)) => after.has_unrevoked_deletion() || after.status.is_none(),
        _ => true,
    };
    ensure!(is_true, "`{task}` answered {answer:?}, which the snapshot contradicts");
    Ok(())
}
