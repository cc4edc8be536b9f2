//! What happened: each step of the schedule in hand, and counts over all schedules.

use std::collections::BTreeMap;

use super::errand::Errand;
use super::sight::Sight;
use crate::domain::request::State;

#[derive(Default)]
pub struct Record {
    pub trace: Vec<String>,
    pub counts: BTreeMap<String, u64>,
    once: Vec<&'static str>,
}

impl Record {
    pub fn begin(&mut self, heading: String) {
        self.trace = vec![heading];
        self.once.clear();
    }

    pub fn note(&mut self, line: String, sight: &Sight) {
        self.trace.push(format!("{line:<100} {}", sight.summary()));
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    /// At most once for each schedule.
    pub fn count_once(&mut self, what: &'static str) {
        if !self.once.contains(&what) {
            self.once.push(what);
            self.count(what);
        }
    }

    pub fn count_changes(&mut self, before: &Sight, after: &Sight, errand: &Errand) {
        let newly = |test: &dyn Fn(&Sight) -> bool| !test(before) && test(after);
        let has_job = |sight: &Sight, state: &str| sight.jobs.last().is_some_and(|job| job.state == state);
        let has_removed = after.rows.values().sum::<u64>() < before.rows.values().sum();
        let changes = [
            ("met: a split into lanes", newly(&|sight| sight.lanes.len() > 1)),
            ("met: a blocked job", newly(&|sight| has_job(sight, "blocked"))),
            ("met: an exhausted job", newly(&|sight| has_job(sight, "exhausted"))),
            ("met: a second round", newly(&|sight| sight.jobs.last().is_some_and(|job| job.round > 1))),
            ("met: a hold during a purge", after.is_deleting && newly(&Sight::is_held)),
            ("met: a batch in hand that ended under a brake", has_removed && (before.is_held() || before.is_paused)),
            ("met: a revived lane", matches!(errand, Errand::Reconcile) && before.chains() != after.chains()),
            ("met: a retry", matches!(errand, Errand::Retry) && before.jobs.len() < after.jobs.len()),
            ("met: a reapplied deletion", matches!(errand, Errand::Reapply) && before.jobs.len() < after.jobs.len()),
        ];
        changes.into_iter().filter(|(_, happened)| *happened).for_each(|(what, _)| self.count(what));
    }

    pub fn count_restore(&mut self, before: &Sight, after: &Sight) {
        let losses = [
            ("met: a restore of a deleted tenant", !before.has_rows() && after.has_rows()),
            ("met: a restore into the middle of a purge", after.is_deleting),
            ("met: a restore that lost a hold", after.is_held() && !after.seems_held()),
            (
                "met: a restore that lost a cancel or a revocation",
                after.in_state(State::Scheduled).is_some_and(|request| after.is_withdrawn(request.id)),
            ),
        ];
        losses.into_iter().filter(|(_, happened)| *happened).for_each(|(what, _)| self.count(what));
    }
}
