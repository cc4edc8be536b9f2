//! The result of handling one message. A step returns it, and `transition` records it.

use std::time::Duration;

use serde_json::Value;

use crate::domain::counts::Removed;
use crate::domain::fault::Fault;
use crate::domain::plan::Plan;
use crate::domain::step::Ending;
use crate::store::lanes::Pace;

pub struct StepResult {
    pub outcome: Outcome,
    /// What has been removed, by participant.
    pub removed: Vec<(String, Removed)>,
    /// Replaces the job's plan, when the plan check has filled in manifests that it lacked.
    pub plan: Option<Plan>,
}

pub enum Outcome {
    /// The lane has another batch to run.
    More(NextBatch),
    /// The work is divided: each cursor in `lanes` gets a new lane. The first lane is parked until they have all ended,
    /// and then continues from the cursor `then`.
    Split { lanes: Vec<Value>, then: Value },
    /// One lane of a split has ended.
    Joined(FirstLane),
    /// The step has ended, and the job goes on to the next.
    Ended(Ending),
    Failed {
        fault: Fault,
        /// Whether the step made progress before the fault, which resets the count of attempts.
        progressed: bool,
        /// If set, replaces the lane's cursor for the retry.
        cursor: Option<Value>,
    },
    /// The verification found nothing, and then the last transaction met a fault that needs an operator.
    FinalizationBlocked(Fault),
    /// This worker's configuration differs from the plan in the named part, so another worker must take the message.
    HandedBack(String),
    /// The tenant is held, or all removal is paused.
    Suspended,
    /// The step must run once more, though nothing has failed.
    Repeat,
    /// The step has recorded its result in its own transaction.
    Recorded,
}

pub struct NextBatch {
    pub cursor: Value,
    /// Whether the batch that has just run got any nearer to the end.
    pub progressed: bool,
    pub wait: Duration,
    pub pace: Pace,
}

/// Where the first lane continues once all lanes of its split have ended.
pub enum FirstLane {
    /// At the cursor with which it was parked.
    Continues,
    RestartsAt(Value),
    /// At the start of the participant's pass.
    StartsAgain,
}

impl From<Outcome> for StepResult {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, removed: Vec::new(), plan: None }
    }
}

impl From<Fault> for Outcome {
    fn from(fault: Fault) -> Self {
        Self::Failed { fault, progressed: false, cursor: None }
    }
}

impl From<Fault> for StepResult {
    fn from(fault: Fault) -> Self {
        Outcome::from(fault).into()
    }
}

impl StepResult {
    /// Whether running the step again would give the same totals and do no harm. Only such a result may be recorded
    /// with an asynchronous commit, which a crash of the server can lose.
    pub fn is_repeatable(&self) -> bool {
        let has_only_running_totals = self.removed.iter().all(|(_, removed)| matches!(removed, Removed::SoFar(_)));
        let is_outcome_repeatable = match &self.outcome {
            Outcome::More(_) | Outcome::Split { .. } | Outcome::Joined(_) => true,
            Outcome::Ended(Ending::Prepared | Ending::Removed) => true,
            Outcome::Ended(Ending::Verified { left }) => left.is_empty(),
            _ => false,
        };
        has_only_running_totals && is_outcome_repeatable
    }
}
