//! What happened: each step of the current schedule, and counts over all schedules.

use std::collections::BTreeMap;

use super::situations::Situations;
use super::snapshot::Snapshot;

#[derive(Default)]
pub struct Record {
    pub trace: Vec<String>,
    pub counts: BTreeMap<String, u64>,
    /// How often each situation was reached, including those with a count of zero.
    pub situations: BTreeMap<&'static str, u64>,
    counted_once: Vec<&'static str>,
}

impl Record {
    pub fn begin(&mut self, heading: String) {
        self.trace = vec![heading];
        self.counted_once.clear();
    }

    pub fn note(&mut self, line: String, snapshot: &Snapshot) {
        self.trace.push(format!("{line:<100} {}", snapshot.summary()));
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    /// Counts something at most once in each schedule.
    pub fn count_once(&mut self, what: &'static str) {
        if !self.counted_once.contains(&what) {
            self.counted_once.push(what);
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
    /// Prints the trace on a panic. Otherwise the output would not show in which seed a handler panicked or hung.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.trace.join("\n"));
        }
    }
}
