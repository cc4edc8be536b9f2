//! What a participant answers: the result of a batch, of a count, of a preview and of a check.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use crate::domain::counts::{Counts, Removed};
use crate::domain::fault::{Fault, FaultKind, Result};
use crate::domain::plan::Manifest;

/// What the workflow is to do after a batch. Each `Value` is a cursor from `write_cursor`.
pub enum Next {
    /// Run another batch from this cursor.
    More(Value),
    /// Work in parallel. Each cursor in `lanes` gets a lane of its own, which runs until it answers `Done`. The first
    /// lane waits for all of them, and then continues from the cursor `then`. Only the first lane may split.
    Split { lanes: Vec<Value>, then: Value },
    /// End this lane of a split with its work unfinished. Once the other lanes have ended, the first lane goes on from
    /// this cursor instead of `then`, so the cursor must cover all that is left of the pass.
    RestartAt(Value),
    /// The participant's removal is complete or, in a parallel lane, that lane's share of it.
    Done,
    /// The tenant has nothing to do with this participant.
    NotApplicable,
    /// The batch failed with this fault, but what it had removed by then still counts. If a cursor is given, the retry
    /// starts from it.
    Stopped(Fault, Option<Value>),
}

/// The result of one call of `Participant::remove`.
pub struct Batch {
    pub removed: Removed,
    /// How many rows or objects this batch alone has removed. It feeds the metrics and the rate that `status` shows.
    pub size: u64,
    /// Whether the batch got any nearer to the end. The job fails after `idle_batches` batches in a row without
    /// progress.
    pub progressed: bool,
    pub next: Next,
    pub rest: Option<Delay>,
    /// An estimate of how many rows or objects the participant still has to remove.
    pub left: Option<u64>,
}

impl Batch {
    /// Describes a batch of a store that keeps no running total, and so reports only what it has just removed.
    pub fn of(removed: Counts, next: Next) -> Self {
        let progressed = !removed.is_empty() || !matches!(next, Next::Stopped(..));
        Self { size: removed.sum(), removed: Removed::Now(removed), progressed, next, rest: None, left: None }
    }
}

/// A wait that the participant asks for before its next batch.
pub struct Delay {
    pub wait: Duration,
    /// The reason, which `status` shows.
    pub why: String,
}

/// What a participant still has of a tenant.
#[derive(Default)]
pub struct Inventory {
    /// What is yet to be removed. A purge completes only when this is empty for every participant.
    pub left: Counts,
    /// What the tenant's rows referred to or named, but that stays because other tenants use it too.
    pub spared: Counts,
    /// True when some of the tenant's data could only be found by saved keys, and those are gone.
    pub is_incomplete: bool,
    /// The exact count of all that the request has removed, if the participant keeps one.
    pub tally: Option<Counts>,
}

/// What a purge would do in one participant, which `plan` shows.
#[derive(Default)]
pub struct Preview {
    /// The resources in removal order.
    pub order: Vec<String>,
    /// For each resource, a phrase that says how it is removed. Empty if the participant has only one way.
    pub strategies: BTreeMap<String, String>,
    pub counts: Counts,
    /// What the tenant's rows refer to or name, but that stays because other tenants use it too.
    pub stays: Counts,
    pub retained: Vec<RetainedRows>,
    pub owners: Vec<Ownership>,
}

/// The rows of one resource that a rule retains.
#[derive(Serialize)]
pub struct RetainedRows {
    pub resource: String,
    pub rows: u64,
    /// How many object keys these rows name.
    pub objects: u64,
    pub why: String,
    #[serde(rename = "seconds", serialize_with = "serialize_as_seconds")]
    pub period: Duration,
}

fn serialize_as_seconds<S: serde::Serializer>(period: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_u64(period.as_secs())
}

/// How a resource comes to be the tenant's.
pub struct Ownership {
    pub resource: String,
    /// The resource through which it belongs to the tenant, or nothing if it belongs to the tenant directly.
    pub owner: Option<String>,
    pub how: String,
    /// True when a row of this resource is removed only with the last row that refers to it.
    pub shared: bool,
}

/// What a finding is about. `check --json` prints it in snake case.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    Deployment,
    Manifest,
    NoRule,
    NoTable,
    WrongRule,
    Review,
    Rights,
    RowSecurity,
    Guard,
    Storage,
    Locks,
    ReplicaIdentity,
    Retention,
    Triggers,
    Index,
    Leftovers,
    Match,
    KeptReference,
    KeptTenantColumn,
    Objects,
    Overlap,
}

/// An error or a warning that `check` prints.
pub struct Finding {
    /// True when a purge would fail or be wrong. False when it would be slow, or for something worth knowing.
    pub error: bool,
    pub kind: FindingKind,
    pub message: String,
    /// A statement that fixes the problem.
    pub fix: Option<String>,
    /// The table that lacks an index, if this finding is the advice to add one.
    pub unindexed_table: Option<String>,
}

impl Finding {
    /// Turns a blocked fault from `manifest` into a finding. Any other fault, such as an unreachable store, is returned
    /// as an error.
    pub(super) fn about(manifest: Result<Manifest>) -> Result<Vec<Self>> {
        match manifest {
            Err(fault) if fault.kind == FaultKind::Blocked => {
                Ok(vec![Self::error(FindingKind::Manifest, fault.to_string())])
            }
            other => other.map(|_| Vec::new()),
        }
    }

    pub fn warning(kind: FindingKind, message: String) -> Self {
        Self { error: false, ..Self::error(kind, message) }
    }

    pub fn error(kind: FindingKind, message: String) -> Self {
        Self { error: true, kind, message, fix: None, unindexed_table: None }
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.fix {
            Some(fix) => write!(out, "{}. Run: {fix}", self.message),
            None => out.write_str(&self.message),
        }
    }
}
