//! What the preflight finds, and an operator's decision to go on in spite of it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::request::Decision;
use super::text::argument;

/// How a request's reason for waiting begins, if it is its blockers.
pub const PREFLIGHT_FAILED: &str = "the preflight has failed";

/// Something that would stop a purge part-way, or make it wrong.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Blocker {
    /// The preflight fills this in.
    pub participant: String,
    /// Says what is wrong and how to put it right. It is stored, so it holds no row values.
    pub summary: String,
    /// SQL that finds all the rows behind it.
    pub query: Option<String>,
    /// The keys of a few of those rows, such as `id = 12`. They are read live, and never stored.
    #[serde(default)]
    pub keys: Vec<String>,
    /// What to give to `--waive`, if an operator may accept this blocker.
    pub waiver: Option<String>,
}

impl Blocker {
    /// How many rows `keys` names at most.
    pub const KEYS_SHOWN: usize = 5;

    pub fn new(summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..Self::default() }
    }

    /// The form in which it may be stored or sent.
    pub fn without_keys(&self) -> Self {
        Self { keys: Vec::new(), ..self.clone() }
    }
}

impl fmt::Display for Blocker {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.participant, self.summary)?;
        self.waiver.iter().try_for_each(|name| write!(out, " (--waive {})", argument(name)))
    }
}

/// All of them in one line.
pub fn describe(blockers: &[Blocker]) -> String {
    blockers.iter().map(Blocker::to_string).collect::<Vec<_>>().join(". Also, ")
}

/// An operator's decision to complete a purge without a participant, or without one of its rules.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Waiver {
    pub participant: String,
    /// `ids`, or the table whose `objects` name the participant. Without it, the whole participant is waived.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    pub by: String,
    pub reason: String,
}

impl Waiver {
    /// `name` is `PARTICIPANT` or `PARTICIPANT/RULE`.
    pub fn new(name: &str, decision: &Decision) -> Self {
        let (participant, rule) = match name.split_once('/') {
            Some((participant, rule)) => (participant, Some(rule.to_owned())),
            None => (name, None),
        };
        Self { participant: participant.to_owned(), rule, by: decision.by.clone(), reason: decision.reason.clone() }
    }

    /// As it is given to `--waive`.
    pub fn name(&self) -> String {
        match &self.rule {
            Some(rule) => format!("{}/{rule}", self.participant),
            None => self.participant.clone(),
        }
    }
}
