//! Blockers, which the preflight finds, and waivers, by which an operator lets a purge go on in spite of one.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::request::Decision;
use super::text::argument;

/// The start of a request's `waiting` text when blockers are what it waits for.
pub const PREFLIGHT_FAILED: &str = "the preflight has failed";

/// Something that would stop a purge part-way, or make it wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Blocker {
    /// The participant that reported the blocker. The preflight fills this in.
    pub participant: String,
    /// What is wrong, and how to put it right. It is stored, so it holds no row values.
    pub summary: String,
    /// A query that finds all the rows that cause the blocker.
    pub query: Option<String>,
    /// A few examples of what causes the blocker, such as the primary key `id = 12` or an object key. They are read
    /// live, and never stored.
    #[serde(default)]
    pub keys: Vec<String>,
    /// The name to give to `--waive`, if an operator may accept this blocker.
    pub waiver: Option<String>,
}

impl Blocker {
    /// The most examples that `keys` holds.
    pub const KEYS_SHOWN: usize = 5;

    pub fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
    }

    /// Returns a copy that has no row values, and so may be stored or sent.
    pub fn without_keys(&self) -> Self {
        Self { keys: Vec::new(), ..self.clone() }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.participant, self.summary)?;
        if let Some(name) = &self.waiver {
            write!(out, " (--waive {})", argument(name))?;
        }
        Ok(())
    }
}

/// Describes all the blockers in one line.
pub fn describe(blockers: &[Blocker]) -> String {
    blockers.iter().map(Blocker::to_string).collect::<Vec<_>>().join(". Also, ")
}

/// An operator's decision to complete a purge without a participant, or without one of its rules.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Waiver {
    pub participant: String,
    /// The rule that is waived: `ids`, or the table whose `objects` name the participant. Without it, the whole
    /// participant is waived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    pub by: String,
    pub reason: String,
}

impl Waiver {
    /// Makes the waiver for a `--waive` argument, which is `PARTICIPANT` or `PARTICIPANT/RULE`.
    pub fn new(name: &str, decision: &Decision) -> Self {
        let (participant, rule) = match name.split_once('/') {
            Some((participant, rule)) => (participant, Some(rule.to_owned())),
            None => (name, None),
        };
        Self { participant: participant.to_owned(), rule, by: decision.by.clone(), reason: decision.reason.clone() }
    }

    /// Returns the `--waive` argument that stands for this waiver.
    pub fn name(&self) -> String {
        match &self.rule {
            Some(rule) => format!("{}/{rule}", self.participant),
            None => self.participant.clone(),
        }
    }
}
