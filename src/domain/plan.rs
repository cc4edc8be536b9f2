//! What a job will do, fixed when it is made.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fault::{Fault, Result};
use super::step::Step;
use super::text::{digest, list};

/// A participant's own account of what it holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// In removal order.
    pub resources: Vec<String>,
    /// Whatever else the removal relies on, such as foreign keys.
    #[serde(default)]
    pub facts: BTreeSet<String>,
}

impl Manifest {
    /// The plan check. Blocked, with the names of what `live` has gained and lost.
    pub fn require_same(&self, live: &Self) -> Result<()> {
        fn items(manifest: &Manifest) -> BTreeSet<&String> {
            manifest.resources.iter().chain(&manifest.facts).collect()
        }
        let (planned, live) = (items(self), items(live));
        let gained = live.difference(&planned).map(|item| format!("{item} is new"));
        let lost = planned.difference(&live).map(|item| format!("{item} is gone"));
        match planned == live {
            true => Ok(()),
            false => Err(Fault::blocked(format!(
                "the plan no longer fits: {}. A retry takes today's plan",
                list(gained.chain(lost))
            ))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Planned {
    pub name: String,
    /// Its address and rules, without secrets.
    pub rules: Value,
    /// Missing until the plan check, if it could not be had when the job was made.
    pub manifest: Option<Manifest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The sections of the configuration that are no participant's.
    pub sections: BTreeMap<String, Value>,
    /// In removal order.
    pub participants: Vec<Planned>,
}

impl Plan {
    pub fn digest(&self) -> String {
        digest(serde_json::to_vec(self).expect("a plan is plain data"))
    }

    pub fn order(&self) -> Vec<&str> {
        self.participants.iter().map(|planned| planned.name.as_str()).collect()
    }

    /// The steps of a purge that needs one round.
    pub fn steps(&self) -> Vec<Step> {
        let removals = self.participants.iter().map(|planned| Step::Remove(planned.name.clone()));
        [Step::Prepare].into_iter().chain(removals).chain([Step::Verify, Step::Finalize]).collect()
    }

    pub fn participant(&self, name: &str) -> Option<&Planned> {
        self.participants.iter().find(|planned| planned.name == name)
    }

    /// Names a part of the configuration in which the two differ.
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

fn first_difference(ours: &Value, theirs: &Value, depth: u8) -> String {
    let keys = [ours, theirs].into_iter().filter_map(Value::as_object).flat_map(|object| object.keys());
    match keys.filter(|_| depth > 0).find(|key| ours.get(key) != theirs.get(key)) {
        Some(key) => format!(" > {key}{}", first_difference(&ours[key], &theirs[key], depth - 1)),
        None => String::new(),
    }
}
