//! Counts all of a tenant's data that the participants still hold.

use crate::domain::counts::{Removed, Totals};
use crate::domain::fault::{Result, Within};
use crate::domain::tenant::Subject;
use crate::participants::Participants;

#[derive(Default)]
pub struct Verification {
    /// What is yet to be removed. Records that are retained and have been stripped are not included.
    pub left: Totals,
    /// What stays because other tenants use it too.
    pub spared: Totals,
    /// The participants that could not look for everything, because the saved keys are gone.
    pub uncounted: Vec<String>,
    /// All that the request has removed, from the participants that keep an exact count.
    pub tallies: Vec<(String, Removed)>,
}

impl Verification {
    pub async fn of(participants: &Participants, subject: &Subject) -> Result<Self> {
        let mut all = Self::default();
        for (name, participant) in participants {
            let inventory = participant.inventory(subject).await.within(name)?;
            all.left.record(name, &Removed::Now(inventory.left));
            all.spared.record(name, &Removed::Now(inventory.spared));
            if inventory.is_incomplete {
                all.uncounted.push(name.clone());
            }
            if let Some(tally) = inventory.tally {
                all.tallies.push((name.clone(), Removed::SoFar(tally)));
            }
        }
        Ok(all)
    }

    /// Names the uncounted participants for an event or a report, if there are any.
    pub fn describe_uncounted(&self) -> Option<String> {
        if self.uncounted.is_empty() {
            return None;
        }
        Some(format!("uncounted, since the purge's saved keys are gone: {}", self.uncounted.join(", ")))
    }
}
