//! The design's rules, as checks on the stores before and after each step.
//!
//! Only one handler moves in a step, so whatever has changed is that handler's doing. The rules for
//! requests, jobs, lanes and totals are here, and each submodule has those of one further subject.

macro_rules! demand {
    ($condition:expr, $($words:tt)+) => {
        match $condition {
            true => {}
            false => return Err(format!($($words)+)),
        }
    };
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
use super::errand::{Answer, Errand, Letter};
use super::schema::TABLE_WITHOUT_RULE;
use super::sight::{Request, Rows, Scope, Sight, by_table, is_among};
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::request::{Standing, State};

/// The error names the rule that is broken.
pub type Verdict = Result<(), String>;

/// What a handler has earned in its earlier steps.
#[derive(Default)]
pub struct Licence {
    /// It ran while no brake was on, so it may finish the one batch that it has in hand.
    has_batch_in_hand: bool,
    /// The sequence numbers under which it has taken lanes.
    lanes: BTreeSet<i64>,
    /// Since it started.
    blockers: LastingBlockers,
}

pub struct Step<'a> {
    pub before: &'a Sight,
    pub after: &'a Sight,
    pub errand: &'a Errand,
    /// If the handler has ended well.
    pub answer: Option<&'a Answer>,
    /// It ran from start to end in this step.
    pub is_whole: bool,
    /// A fault struck it in this step.
    pub is_struck: bool,
}

impl Step<'_> {
    /// The handler ran from start to end with no fault, so it must have done all of its work.
    fn is_undisturbed(&self) -> bool {
        self.is_whole && !self.is_struck && self.answer.is_some()
    }

    pub fn crosses_the_boundary(&self) -> bool {
        self.before.under_way().is_none() && self.after.under_way().is_some()
    }

    /// The request is new to the database, and not to the ledger.
    pub fn has_recovered(&self, request: &Request) -> bool {
        self.before.request(request.id).is_none() && self.before.ledger_has(EntryKind::Requested, request.id)
    }

    pub fn removed(&self) -> Rows {
        let left = |table| self.after.rows.get(table).copied().unwrap_or_default();
        let lost = self.before.rows.iter().map(|(table, count)| (table.clone(), count.saturating_sub(left(table))));
        lost.filter(|(_, count)| *count > 0).collect()
    }
}

/// What the rules know of the past. A restore rewinds it together with the database.
#[derive(Clone, Default)]
pub struct Memory {
    /// The rows that were seen to go under each request.
    removed: BTreeMap<Uuid, Rows>,
    /// The sequence numbers that were seen in the outbox.
    sent: BTreeSet<i64>,
    /// Those whose message a worker has acted on.
    spent: BTreeSet<i64>,
    /// The second database was not restored with the first, so nobody can know its totals.
    pub is_crm_ahead: bool,
    pub late_rows: LateRows,
    recovered_late: RecoveredLate,
    /// Since the handler started that took the request across the boundary.
    blockers: LastingBlockers,
}

impl Memory {
    pub fn judge(&mut self, step: &Step, licence: &mut Licence) -> Verdict {
        licence.blockers.observe(step);
        if step.crosses_the_boundary() {
            self.blockers = licence.blockers.clone();
        }
        self.blockers.observe(step);

        neighbour_is_whole(step)?;
        self.removal_has_authority(step, licence)?;
        for request in &step.after.requests {
            request_goes_forward(step, request, licence)?;
            self.totals_are_exact(step, request)?;
            self.recovered_late.doubtful_request_waits_for_an_operator(step, request)?;
        }
        jobs_go_forward(step)?;
        self.each_lane_has_one_chain(step, licence)?;
        decisions_are_kept(step)?;
        preflight::boundary_waits_for_blockers(step, &licence.blockers)?;
        preflight::blocked_request_shows_why(step)?;
        suspensions::each_is_added_and_lifted_alone(step, Scope::Hold)?;
        suspensions::each_is_added_and_lifted_alone(step, Scope::Pause)?;
        restores::what_was_lost_is_recovered(step)?;
        restores::revocation_cancels_the_restored_request(step)?;
        self.late_rows.only_they_outlast_the_last_round(step)?;
        late_rows::recount_finds_what_came_after_completion(step)?;
        answer_is_true(step)?;
        licence.has_batch_in_hand |= !step.before.is_suspended();
        Ok(())
    }

    fn removal_has_authority(&mut self, step: &Step, licence: &mut Licence) -> Verdict {
        let (before, after, lost) = (step.before, step.after, step.removed());
        if lost.is_empty() {
            return Ok(());
        }
        let request = before.under_way().ok_or("rows were removed before the boundary, or after the purge")?.id;
        demand!(after.ledger_has(EntryKind::Intent, request), "rows were removed before the ledger held the intent");
        demand!(!before.has_entry(EntryKind::Cancelled, request), "rows were removed after a cancel");
        demand!(!lost.contains_key(&format!("app/{TABLE_WITHOUT_RULE}")), "rows were removed that no rule covers");
        if let Some(table) = self.blockers.first() {
            return Err(format!("rows were removed, though {table} has had a blocker since before the boundary"));
        }
        if before.is_suspended() {
            demand!(std::mem::take(&mut licence.has_batch_in_hand), "a batch began during a hold or a pause");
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
        let (stated, real) =
            (known(by_table(&request.totals)), known(self.removed.get(&request.id).cloned().unwrap_or_default()));
        let is_right = match request.state {
            State::Completed => stated == real,
            _ => stated.iter().all(|(table, count)| real.get(table) >= Some(count)),
        };
        demand!(is_right, "the totals are {stated:?}, but {real:?} were removed");
        let is_completion = |entry: &&Entry| entry.kind == EntryKind::Completed && entry.request == Some(request.id);
        for entry in step.after.ledger.iter().filter(is_completion).filter(|entry| !step.before.ledger.contains(entry))
        {
            demand!(request.state == State::Completed, "the ledger says that a {} request is complete", request.state);
            demand!(entry.removed == request.totals, "the ledger's totals differ from the request's");
        }
        Ok(())
    }

    fn each_lane_has_one_chain(&mut self, step: &Step, licence: &mut Licence) -> Verdict {
        let (before, after) = (step.before, step.after);
        self.sent.extend(after.outbox.iter().map(|message| message.seq));
        let running: Vec<Uuid> = after.jobs.iter().filter(|job| job.state == "running").map(|job| job.id).collect();
        let named = after.in_state(State::Executing).and_then(|request| request.job);
        demand!(running.iter().all(|job| Some(*job) == named), "a job runs that no executing request names");
        demand!(running.is_empty() == after.lanes.is_empty(), "a running job has no lane, or an ended one has");
        for lane in &after.lanes {
            demand!(running.contains(&lane.job), "a lane has outlived its job");
            let is_to_park = lane.number == 0 && after.lanes.len() > 1;
            demand!((lane.state == "parked") == is_to_park, "lane 0 must be parked just while others run");
            demand!(lane.state != "queued" || self.sent.contains(&lane.seq), "a lane was queued with no message");
            let earlier = before.lanes.iter().find(|old| (old.job, old.number) == (lane.job, lane.number));
            demand!(earlier.is_none_or(|old| old.seq <= lane.seq), "a lane went back to an earlier message");
        }
        let Errand::Deliver(Letter { message, is_dead }) = step.errand else { return Ok(()) };
        let is_its_turn = before.lanes.iter().any(|lane| match lane.state.as_str() {
            "queued" => (lane.job, lane.number, lane.seq) == (message.job, message.lane, message.seq),
            "taken" => licence.lanes.contains(&lane.seq),
            _ => false,
        });
        if before.chains() != after.chains() {
            demand!(is_its_turn && !is_dead, "a late or repeated message, or a replaced worker, moved a lane");
            if licence.lanes.insert(message.seq) {
                demand!(self.spent.insert(message.seq), "two workers acted on one message");
            }
            let is_new = |seq: &i64| before.lanes.iter().all(|old| old.seq != *seq);
            licence.lanes.extend(after.lanes.iter().filter(|l| l.state == "taken").map(|l| l.seq).filter(is_new));
        }
        Ok(())
    }

    /// Once nothing is left to do.
    pub fn judge_end(&self, end: &Sight) -> Verdict {
        for request in &end.requests {
            demand!(!request.state.is_open(), "a request is left {}", request.state);
        }
        for entry in &end.entries {
            demand!(is_among(entry, &end.ledger), "the {} entry never reached the ledger", entry.kind);
        }
        demand!(!end.is_doomed() || !end.has_rows(), "a deleted tenant is back for good");
        demand!(end.scraps == 0 || self.is_crm_ahead, "saved keys or tallies have outlived their purge");
        Ok(())
    }
}

fn neighbour_is_whole(&Step { before, after, errand, .. }: &Step) -> Verdict {
    demand!(before.neighbour == after.neighbour, "the neighbour's rows changed");
    let is_lost = before.has_blocker && !after.has_blocker;
    demand!(!is_lost || matches!(errand, Errand::RemoveBlocker), "a cascade took the neighbour's row");
    Ok(())
}

fn request_goes_forward(step: &Step, request: &Request, licence: &Licence) -> Verdict {
    use State::{Cancelled, Completed, Executing, Failed, Scheduled};
    let &Step { before, after, errand, .. } = step;
    let (from, to) = (before.request(request.id).map(|old| old.state), request.state);
    match (from, to) {
        _ if from == Some(to) => {}
        (None, Scheduled) if matches!(errand, Errand::Request { .. } | Errand::Recount) => {}
        (None, Scheduled | Cancelled) if step.has_recovered(request) => {
            demand!(!before.has_started(request.id), "a request that has run was recovered as a scheduled one");
        }
        (Some(Scheduled), Cancelled) => {}
        (None | Some(Scheduled), Executing) => {
            demand!(!before.is_withdrawn(request.id), "a request crossed the boundary after a decision against it");
            demand!(!before.is_held(), "a held tenant crossed the boundary");
            if matches!(errand, Errand::Reapply) {
                demand!(before.is_doomed(), "a deletion was reapplied that the ledger does not hold, or has revoked");
            } else {
                demand!(from.is_some() && request.grace_is_over, "a request crossed the boundary before it was due");
                demand!(!before.is_paused() || licence.has_batch_in_hand, "a purge started during a pause");
            }
        }
        (Some(Executing), Failed) => {
            let has_failed = after.jobs.iter().any(|job| Some(job.id) == request.job && job.failure.is_some());
            demand!(has_failed, "a request failed though its job has not");
        }
        (Some(Failed), Executing) if matches!(errand, Errand::Retry) => {}
        (Some(Executing), Completed) => {
            demand!(!before.is_held(), "a held tenant's purge was completed");
            demand!(!after.has_rows(), "the purge is complete, but {:?} are left", after.rows);
            let (earlier, now) = (before.completions(request.id), after.completions(request.id));
            demand!(now == earlier + 1, "a request with {earlier} completed entries completed, and has {now}");
        }
        _ => return Err(format!("a request went from {from:?} to {to:?}")),
    }
    match to {
        Completed => demand!(after.has_entry(EntryKind::Completed, request.id), "a completion has no entry"),
        Cancelled if !request.follows_another => demand!(after.is_withdrawn(request.id), "a cancel has no entry"),
        Scheduled if !request.follows_another => {
            demand!(after.has_entry(EntryKind::Requested, request.id), "a scheduled request has no entry")
        }
        _ => {}
    }
    Ok(())
}

fn jobs_go_forward(&Step { before, after, .. }: &Step) -> Verdict {
    demand!(before.requests.iter().all(|old| after.request(old.id).is_some()), "a request has vanished");
    for old in &before.jobs {
        let job = after.jobs.iter().find(|job| job.id == old.id).ok_or("a job has vanished")?;
        demand!(job == old || (old.state == "running" && job.round >= old.round), "a job went back, or was reopened");
    }
    let is_under_way = after.under_way().is_some();
    demand!(after.is_deleting == is_under_way, "a tenant must be `deleting` just while its purge is under way");
    let status = match after.open_request() {
        Some(_) if is_under_way => "deleting",
        Some(_) => "scheduled",
        None => "active",
    };
    demand!(after.status.as_ref().is_none_or(|own| own == status), "the hook for `{status}` did not commit with it");
    Ok(())
}

fn decisions_are_kept(&Step { before, after, .. }: &Step) -> Verdict {
    demand!(before.ledger.iter().all(|entry| after.ledger.contains(entry)), "a ledger entry changed or vanished");
    let owed = || after.owed.iter().filter_map(|debt| debt.entry.as_ref());
    for entry in &after.entries {
        let is_safe = is_among(entry, after.ledger.iter().chain(owed()));
        demand!(is_safe, "the {} entry is neither in the ledger nor owed to it", entry.kind);
    }
    Ok(())
}

fn answer_is_true(step: &Step) -> Verdict {
    let &Step { before, after, errand, answer, is_whole, .. } = step;
    let (Some(answer), true) = (answer, is_whole) else { return Ok(()) };
    let latest = after.requests.last();
    let is_safe = |kind| {
        let mut new = after.entries.iter().filter(|entry| entry.kind == kind && !is_among(entry, &before.entries));
        after.is_ledger_down || new.all(|entry| is_among(entry, &after.ledger))
    };
    let is_cancellable = |request: &Request| !request.follows_another && !before.has_started(request.id);
    let is_true = match (errand, answer) {
        (Errand::Suspend(scope, _), _) => suspensions::answer_is_true(step, answer) && is_safe(scope.kinds().0),
        (Errand::Lift(scope, _), _) => suspensions::answer_is_true(step, answer) && is_safe(scope.kinds().1),
        (Errand::Request { .. }, _) => after.open_request().is_some() && is_safe(EntryKind::Requested),
        (Errand::Cancel, Answer::Refused) => !before.in_state(State::Scheduled).is_some_and(is_cancellable),
        (_, Answer::Cancelled) if before.in_state(State::Scheduled).is_some() => is_safe(EntryKind::Cancelled),
        (_, Answer::Cancelled) => latest.is_some_and(|request| request.state == State::Cancelled),
        (_, Answer::TooLate) => latest.is_some_and(|request| request.job.is_some()),
        (_, Answer::Ignored) => before.chains() == after.chains() && before.rows == after.rows,
        (_, Answer::Standing(Standing::Active | Standing::Scheduled)) => !after.is_doomed() && !after.is_deleting,
        (_, Answer::Standing(Standing::Deleting)) => after.is_deleting,
        (_, Answer::Standing(Standing::Deleted)) => after.is_doomed() || after.status.is_none(),
        _ => true,
    };
    demand!(is_true, "`{errand}` answered {answer:?}, which the stores do not bear out");
    Ok(())
}
