//! Counts of the rows and objects that a purge has removed, or that are left.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::text::list;

/// A count for each resource, such as a table. Resources with a count of zero are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Counts(BTreeMap<String, u64>);

impl Counts {
    pub fn add(&mut self, resource: &str, count: u64) {
        if count > 0 {
            *self.0.entry(resource.to_owned()).or_default() += count;
        }
    }

    pub fn get(&self, resource: &str) -> u64 {
        self.0.get(resource).copied().unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn sum(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, count)| (name.as_str(), *count))
    }
}

impl<S: AsRef<str>> FromIterator<(S, u64)> for Counts {
    fn from_iter<I: IntoIterator<Item = (S, u64)>>(pairs: I) -> Self {
        let mut counts = Self::default();
        for (resource, count) in pairs {
            counts.add(resource.as_ref(), count);
        }
        counts
    }
}

/// What a participant reports about its removals.
#[derive(Clone, Debug)]
pub enum Removed {
    /// What this batch alone has removed. The count is lost if the worker dies before recording it.
    Now(Counts),
    /// What the whole request has removed, from a tally that commits with each batch. Recording it twice is harmless.
    SoFar(Counts),
}

/// The counts of each participant.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Totals(BTreeMap<String, Counts>);

impl Totals {
    pub fn record(&mut self, participant: &str, removed: &Removed) {
        let (Removed::Now(counts) | Removed::SoFar(counts)) = removed;
        for (resource, count) in counts.iter() {
            let recorded = self.0.entry(participant.to_owned()).or_default();
            let increase = match removed {
                Removed::Now(_) => count,
                Removed::SoFar(_) => count.saturating_sub(recorded.get(resource)),
            };
            recorded.add(resource, increase);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn sum(&self) -> u64 {
        self.0.values().map(Counts::sum).sum()
    }

    pub fn sum_of(&self, participant: &str) -> u64 {
        self.0.get(participant).map_or(0, Counts::sum)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Counts)> {
        self.0.iter().map(|(name, counts)| (name.as_str(), counts))
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let descriptions = self.iter().flat_map(|(participant, counts)| {
            counts.iter().map(move |(resource, count)| format!("{count} in {participant}/{resource}"))
        });
        out.write_str(&list(descriptions))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_recorded_twice_or_late_counts_once() {
        let mut totals = Totals::default();
        for count in [5, 9, 9, 7] {
            totals.record("app", &Removed::SoFar(Counts::from_iter([("contacts", count)])));
        }
        assert_eq!(totals.to_string(), "9 in app/contacts");
    }
}
