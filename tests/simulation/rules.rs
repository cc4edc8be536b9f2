//! The design's rules, as checks on the stores before and after each step.
//!
//! Only one handler moves in a step, so whatever has changed is that handler's doing.

use std::collections::{BTreeMap, BTreeSet};

use uuid::Uuid;

use super::errand::{Answer, Errand, Letter};
use super::sight::{Entry, Request, Rows, Sight, by_table};
use crate::domain::entry::Kind;
use crate::domain::request::{Standing, State};

/// The error names the rule that is broken.
pub type Verdict = Result<(), String>;

macro_rules! demand {
    ($condition:expr, $($words:tt)+) => {
        match $condition {
            true => {}
            false => return Err(format!($($words)+)),
        }
    };
}

/// What a handler has earned in its earlier steps.
#[derive(Default)]
pub struct Licence {
    /// It ran while no brake was on, so it may finish the one batch that it has in hand.
    has_batch_in_hand: bool,
    /// The sequence numbers under which it has taken lanes.
    lanes: BTreeSet<i64>,
}

pub struct Step<'a> {
    pub before: &'a Sight,
    pub after: &'a Sight,
    pub errand: &'a Errand,
    /// If the handler has ended well.
    pub answer: Option<&'a Answer>,
    /// It ran from start to end in this step.
    pub is_whole: bool,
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
}

impl Memory {
    pub fn judge(&mut self, step: &Step, licence: &mut Licence) -> Verdict {
        neighbour_is_whole(step)?;
        self.removal_has_authority(step, licence)?;
        for request in &step.after.requests {
            request_goes_forward(step, request, licence)?;
            self.totals_are_exact(step, request)?;
        }
        jobs_go_forward(step)?;
        self.each_lane_has_one_chain(step, licence)?;
        decisions_are_kept(step)?;
        answer_is_true(step)?;
        licence.has_batch_in_hand |= !step.before.is_held() && !step.before.is_paused;
        Ok(())
    }

    fn removal_has_authority(&mut self, step: &Step, licence: &mut Licence) -> Verdict {
        let (before, after) = (step.before, step.after);
        let lost = before.rows.iter().map(|(table, count)| (table, count.saturating_sub(after.rows[table])));
        let lost: Vec<(&String, u64)> = lost.filter(|(_, count)| *count > 0).collect();
        if lost.is_empty() {
            return Ok(());
        }
        let request = before.under_way().ok_or("rows were removed before the boundary, or after the purge")?.id;
        demand!(after.ledger_has(Kind::Intent, request), "rows were removed before the ledger held the intent");
        demand!(!before.has_entry(Kind::Cancelled, request), "rows were removed after a cancel");
        if before.is_held() || before.is_paused {
            demand!(std::mem::take(&mut licence.has_batch_in_hand), "a batch began during a hold or a pause");
        }
        for (table, count) in lost {
            *self.removed.entry(request).or_default().entry(table.clone()).or_default() += count;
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
        let is_completion = |entry: &&Entry| entry.kind == Kind::Completed && entry.request == Some(request.id);
        if let Some(entry) = step.after.ledger.iter().find(is_completion)
            && !step.before.ledger.contains(entry)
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
            let is_written = end.ledger.iter().any(|written| written.states_the_same(entry));
            demand!(is_written, "the {} entry never reached the ledger", entry.kind);
        }
        demand!(!end.is_doomed() || !end.has_rows(), "a deleted tenant is back for good");
        demand!(end.scraps == 0 || self.is_crm_ahead, "saved keys or tallies have outlived their purge");
        Ok(())
    }
}

fn neighbour_is_whole(&Step { before, after, errand, .. }: &Step) -> Verdict {
    demand!(before.neighbour == after.neighbour, "the neighbour's rows changed");
    let is_excused = matches!(errand, Errand::RemoveBlocker);
    demand!(before.has_blocker == after.has_blocker || is_excused, "a cascade took the neighbour's row");
    Ok(())
}

fn request_goes_forward(&Step { before, after, errand, .. }: &Step, request: &Request, licence: &Licence) -> Verdict {
    use State::{Cancelled, Completed, Executing, Failed, Scheduled};
    let (from, to) = (before.request(request.id).map(|old| old.state), request.state);
    match (from, to) {
        _ if from == Some(to) => {}
        (None, Scheduled) | (Some(Scheduled), Cancelled) => {}
        (None | Some(Scheduled), Executing) => {
            demand!(!before.is_withdrawn(request.id), "a request crossed the boundary after a decision against it");
            demand!(!before.is_held(), "a held tenant crossed the boundary");
            if matches!(errand, Errand::Reapply) {
                demand!(before.is_doomed(), "a deletion was reapplied that the ledger does not hold, or has revoked");
            } else {
                demand!(from.is_some() && request.grace_is_over, "a request crossed the boundary before it was due");
                demand!(!before.is_paused || licence.has_batch_in_hand, "a purge started during a pause");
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
        }
        _ => return Err(format!("a request went from {from:?} to {to:?}")),
    }
    match to {
        Completed => demand!(after.has_entry(Kind::Completed, request.id), "a completion has no entry"),
        Cancelled => demand!(after.is_withdrawn(request.id), "a cancel has no entry"),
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
    demand!(
        after.status.as_ref().is_none_or(|status| (status == "deleting") == is_under_way),
        "`on_deleting` did not commit together with the boundary"
    );
    Ok(())
}

fn decisions_are_kept(&Step { before, after, .. }: &Step) -> Verdict {
    demand!(before.ledger.iter().all(|entry| after.ledger.contains(entry)), "a ledger entry changed or vanished");
    let owed = || after.owed.iter().filter_map(|debt| debt.entry.as_ref());
    for entry in &after.entries {
        let is_safe = after.ledger.iter().chain(owed()).any(|kept| kept.states_the_same(entry));
        demand!(is_safe, "the {} entry is neither in the ledger nor owed to it", entry.kind);
    }
    Ok(())
}

fn answer_is_true(&Step { before, after, errand, answer, is_whole }: &Step) -> Verdict {
    let (Some(answer), true) = (answer, is_whole) else { return Ok(()) };
    let (latest, is_safe) = (after.requests.last(), |kind| {
        let entry = after.entries.iter().rfind(|entry| entry.kind == kind);
        entry.is_some_and(|entry| after.is_ledger_down || after.ledger.iter().any(|kept| kept.states_the_same(entry)))
    });
    let is_true = match (errand, answer) {
        (Errand::Hold, _) => after.is_held() && is_safe(Kind::Held),
        (Errand::Release, _) => !after.is_held() && is_safe(Kind::Released),
        (_, Answer::Cancelled) if before.in_state(State::Scheduled).is_some() => is_safe(Kind::Cancelled),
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
