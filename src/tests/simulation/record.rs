//! What happened: each step of the current schedule, and counts over all schedules.

use std::collections::BTreeMap;

use super::situations::Situations;
use super::snapshot::Snapshot;

#[derive(Default)]
pub struct Record {
    pub trace: Vec<String>,
    pub counts: BTreeMap<String, u64>,
    /// How often each situation was reached. One that never was has a zero.
    pub situations: BTreeMap<&'static str, u64>,
    once: Vec<&'static str>,
}

impl Record {
    pub fn begin(&mut self, heading: String) {
        self.trace = vec![heading];
        self.once.clear();
    }

    pub fn note(&mut self, line: String, snapshot: &Snapshot) {
        self.trace.push(format!("{line:<100} {}", snapshot.summary()));
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    /// Counts something at most once in each schedule.
    pub fn count_once(&mut self, what: &'static str) {
        if !self.once.contains(&what) {
            self.once.push(what);
            self.count(what);
        }
    }

    pub fn count_situations(&mut self, situations: Situations) {
        for (name, is_reached) in situations {
            *self.situations.entry(name).or_default() += u64::from(is_reached);
        }
    }
}

impl Drop for Record {
    /// A handler that panics or hangs would otherwise leave no sign of its seed.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.trace.join("\n"));
        }
    }
}
