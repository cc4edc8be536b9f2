//! Counts all that the participants still hold of a tenant.

use super::Deployment;
use crate::domain::counts::{Removed, Totals};
use crate::domain::fault::{Result, Within};
use crate::domain::tenant::Subject;

#[derive(Default)]
pub struct Verification {
    /// Other than what is retained and stripped.
    pub left: Totals,
    pub spared: Totals,
    /// The participants that could not look for everything, because the saved keys are gone.
    pub uncounted: Vec<String>,
    /// All that the request has removed, from the participants that keep an exact count.
    pub tallies: Vec<(String, Removed)>,
}

impl Verification {
    pub async fn of(deployment: &Deployment, subject: &Subject) -> Result<Self> {
        let mut all = Self::default();
        for (name, participant) in &deployment.participants {
            let inventory = participant.inventory(subject).await.within(name)?;
            all.left.record(name, &Removed::Now(inventory.left));
            all.spared.record(name, &Removed::Now(inventory.spared));
            all.uncounted.extend(inventory.is_incomplete.then(|| name.clone()));
            all.tallies.extend(inventory.tally.map(|tally| (name.clone(), Removed::SoFar(tally))));
        }
        Ok(all)
    }

    /// For an event or a report, if any participant is uncounted.
    pub fn describe_uncounted(&self) -> Option<String> {
        let names = self.uncounted.join(", ");
        (!names.is_empty()).then(|| format!("uncounted, since the purge's saved keys are gone: {names}"))
    }
}
