//! The plan: the participants, rules and resources of a job, which are fixed when the job is made.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fault::{Fault, Result};
use super::step::Step;
use super::text::{digest, list};

/// What a participant says that it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// The names of its resources, such as tables, in removal order.
    pub resources: Vec<String>,
    /// Descriptions of whatever else the removal relies on, such as foreign keys.
    #[serde(default)]
    pub facts: BTreeSet<String>,
}

impl Manifest {
    /// Checks that the participant's `live` manifest still equals this planned one, in any order. If not, the fault
    /// lists what is new and what is gone.
    pub fn require_same(&self, live: &Self) -> Result<()> {
        fn items(manifest: &Manifest) -> BTreeSet<&String> {
            manifest.resources.iter().chain(&manifest.facts).collect()
        }
        let (planned, live) = (items(self), items(live));
        if planned == live {
            return Ok(());
        }
        let gained = live.difference(&planned).map(|item| format!("{item} is new"));
        let lost = planned.difference(&live).map(|item| format!("{item} is gone"));
        let differences = list(gained.chain(lost));
        Err(Fault::blocked(format!("the plan no longer fits: {differences}. A retry makes a new plan")))
    }
}

/// One participant's part of a plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Planned {
    pub name: String,
    /// The participant's address and rules, without secrets.
    pub rules: Value,
    /// `None` if the participant's manifest could not be read when the job was made. The plan check then fills it in.
    pub manifest: Option<Manifest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The sections of the configuration other than `[[participants]]`, by name.
    pub sections: BTreeMap<String, Value>,
    /// The participants, in removal order.
    pub participants: Vec<Planned>,
}

impl Plan {
    pub fn digest(&self) -> String {
        digest(serde_json::to_vec(self).expect("a plan is plain data"))
    }

    pub fn order(&self) -> Vec<&str> {
        self.participants.iter().map(|planned| planned.name.as_str()).collect()
    }

    /// Returns the steps of a purge that needs only one round.
    pub fn steps(&self) -> Vec<Step> {
        let removals = self.participants.iter().map(|planned| Step::Remove(planned.name.clone()));
        [Step::Prepare].into_iter().chain(removals).chain([Step::Verify, Step::Finalize]).collect()
    }

    pub fn participant(&self, name: &str) -> Option<&Planned> {
        self.participants.iter().find(|planned| planned.name == name)
    }

    /// Names the first part of the configuration in which the two plans differ. Manifests are not compared.
    pub fn configuration_difference(&self, other: &Self) -> Option<String> {
        let mut sections = self.sections.keys().chain(other.sections.keys());
        if let Some(name) = sections.find(|name| self.sections.get(*name) != other.sections.get(*name)) {
            return Some(format!("[{name}]"));
        }
        if self.order() != other.order() {
            return Some(format!("the participants ({} against {})", list(self.order()), list(other.order())));
        }
        let mut pairs = self.participants.iter().zip(&other.participants);
        let (ours, theirs) = pairs.find(|(ours, theirs)| ours.rules != theirs.rules)?;
        Some(format!("participant {}{}", ours.name, first_difference(&ours.rules, &theirs.rules, 2)))
    }
}

/// Returns the path to the first field that differs, such as ` > tables > notes`, up to `depth` levels deep.
fn first_difference(ours: &Value, theirs: &Value, depth: u8) -> String {
    if depth == 0 {
        return String::new();
    }
    let mut fields = [ours, theirs].into_iter().filter_map(Value::as_object).flat_map(|object| object.keys());
    match fields.find(|field| ours.get(field) != theirs.get(field)) {
        Some(field) => format!(" > {field}{}", first_difference(&ours[field], &theirs[field], depth - 1)),
        None => String::new(),
    }
}
