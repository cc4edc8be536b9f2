//! The error type, `Fault`, whose kind says whether to retry, to ask an operator, or to drop the work.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::counts::Totals;
use super::step::Step;

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FaultKind {
    /// The cause may go away by itself, so the work is tried again later.
    Transient,
    /// The cause lasts until a person acts.
    Blocked,
    /// The job has ended or been replaced, so the work is dropped.
    Superseded,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// The text that is stored and shown. It must hold no row values, object keys or secrets.
    pub summary: String,
    /// A server's own message, which may quote data. It is logged, and never stored.
    pub diagnostics: Option<String>,
    /// How long the server has asked us to wait before the next attempt.
    pub retry_after: Option<Duration>,
    /// True if the thing that was asked about does not exist.
    pub is_not_found: bool,
}

impl Fault {
    pub fn new(kind: FaultKind, summary: impl Into<String>) -> Self {
        Self { kind, summary: summary.into(), diagnostics: None, retry_after: None, is_not_found: false }
    }

    pub fn transient(summary: impl Into<String>) -> Self {
        Self::new(FaultKind::Transient, summary)
    }

    pub fn blocked(summary: impl Into<String>) -> Self {
        Self::new(FaultKind::Blocked, summary)
    }

    pub fn superseded() -> Self {
        Self::new(FaultKind::Superseded, "the job has ended or been replaced")
    }

    /// Marks the fault as saying that the thing asked about does not exist.
    pub fn not_found(self) -> Self {
        Self { is_not_found: true, ..self }
    }

    /// Attaches diagnostics, which are logged but never stored.
    pub fn because(mut self, diagnostics: impl Display) -> Self {
        self.diagnostics = Some(diagnostics.to_string());
        self
    }

    /// Prefixes the summary with where the fault happened, such as a participant's name.
    pub fn within(mut self, place: impl Display) -> Self {
        self.summary = format!("{place}: {}", self.summary);
        self
    }
}

impl Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.diagnostics {
            Some(diagnostics) => write!(out, "{} ({diagnostics})", self.summary),
            None => out.write_str(&self.summary),
        }
    }
}

impl std::error::Error for Fault {}

pub trait Within<T> {
    /// Converts an error to a `Fault`, and prefixes its summary with where it happened.
    fn within(self, place: impl Display) -> Result<T>;
}

impl<T, E: Into<Fault>> Within<T> for Result<T, E> {
    fn within(self, place: impl Display) -> Result<T> {
        self.map_err(|error| error.into().within(place))
    }
}

/// Why a job ended without completing, as it is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Failure {
    pub summary: String,
    #[schema(value_type = Option<String>)]
    pub step: Option<Step>,
    pub attempts: u32,
    /// What the last verification still counted, if the job ran out of rounds.
    #[serde(default, skip_serializing_if = "Totals::is_empty")]
    pub left: Totals,
}

impl Failure {
    pub fn new(summary: impl Into<String>, step: Option<Step>, attempts: u32) -> Self {
        Self { summary: summary.into(), step, attempts, left: Totals::default() }
    }
}

/// Returns the innermost source of an error. HTTP clients wrap the useful message in several generic ones.
pub fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a dyn std::error::Error {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error)
}
