//! Reads `queues.toml`, which has the name, concurrency and delivery limit of each kind of queue.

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
    /// Reads the file in `folder`, or the built-in default if there is none.
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("queues.toml");
        let source = if path.exists() {
            Source::read(&path)?
        } else {
            Source::new(&path, include_str!("../../queues.toml").to_owned())
        };
        let queues: Self = source.deserialize(whole(&source.document()?))?;
        let verifier = &queues.verifier.name.0;
        let dead_letter = &queues.dead_letter.name.0;
        let participant_prefix = format!("{}.", queues.participant.name);
        if verifier == dead_letter
            || verifier.starts_with(&participant_prefix)
            || dead_letter.starts_with(&participant_prefix)
        {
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

    /// Returns the queue's full name in the broker.
    pub fn name(&self, deployment: &Name, queue: &Queue) -> String {
        let name = &self.settings(queue).name;
        match queue {
            Queue::Participant(participant) => format!("{deployment}.{name}.{participant}"),
            Queue::Verifier | Queue::DeadLetter => format!("{deployment}.{name}"),
        }
    }
}
