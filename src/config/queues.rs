//! `queues.toml`.

use std::num::{NonZeroU16, NonZeroU32};
use std::path::Path;

use serde::Deserialize;

use super::source::{Source, whole};
use super::values::Name;
use crate::domain::fault::Result;
use crate::domain::message::Queue;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queues {
    verifier: Settings,
    participant: Settings,
    dead_letter: Settings,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    name: Name,
    pub concurrency: NonZeroU16,
    pub delivery_limit: NonZeroU32,
}

impl Queues {
    /// The file in `folder`, or else the built-in one.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("queues.toml");
        let source = match path.exists() {
            true => Source::read(&path)?,
            false => Source::new(&path, include_str!("../../queues.toml").to_owned()),
        };
        let queues: Self = source.deserialize(whole(&source.document()?))?;
        let [verifier, participant, dead] =
            [&queues.verifier, &queues.participant, &queues.dead_letter].map(|q| &q.name.0);
        let stem = format!("{participant}.");
        if verifier == dead || verifier.starts_with(&stem) || dead.starts_with(&stem) {
            return Err(source.error("two queues would have the same name"));
        }
        Ok(queues)
    }

    pub fn settings(&self, queue: &Queue) -> &Settings {
        match queue {
            Queue::Verifier => &self.verifier,
            Queue::Participant(_) => &self.participant,
            Queue::DeadLetter => &self.dead_letter,
        }
    }

    pub fn name(&self, deployment: &Name, queue: &Queue) -> String {
        let name = &self.settings(queue).name;
        match queue {
            Queue::Participant(participant) => format!("{deployment}.{name}.{participant}"),
            Queue::Verifier | Queue::DeadLetter => format!("{deployment}.{name}"),
        }
    }
}
