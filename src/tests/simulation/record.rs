//! What happened: each step of the schedule in hand, and counts over all schedules.

use std::collections::BTreeMap;

use super::sight::Sight;
use super::situations::Situations;

#[derive(Default)]
pub struct Record {
    pub trace: Vec<String>,
    pub counts: BTreeMap<String, u64>,
    /// How often each was reached, which may be never.
    pub situations: BTreeMap<&'static str, u64>,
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
