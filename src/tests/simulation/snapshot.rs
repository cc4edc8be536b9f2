//! The state of the stores between two steps. It is read directly, and not through the code under test.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use uuid::Uuid;

use super::schema::{Addition, Schema, TABLE_WITHOUT_RULE};
use crate::domain::counts::Totals;
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::request::State;

/// Counts of rows by `participant/table`. Tables that have none are left out.
pub type Rows = BTreeMap<String, u64>;

/// The reason of each hold or pause, by its id.
pub type Suspensions = BTreeMap<String, String>;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    Hold,
    Pause,
}

impl Scope {
    /// Returns the kind of ledger entry that imposes a suspension of this scope, and the kind that lifts it.
    pub fn kinds(self) -> (EntryKind, EntryKind) {
        match self {
            Self::Hold => (EntryKind::Held, EntryKind::Released),
            Self::Pause => (EntryKind::Paused, EntryKind::Resumed),
        }
    }
}

/// The state of the databases and the ledger. In its parts, a field whose name ends in `_in` is in seconds from now.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Snapshot {
    /// The rows of the tenant that is purged.
    pub rows: Rows,
    /// A text form of the neighbour's rows, which is only compared for equality.
    pub neighbour: String,
    /// True when the neighbour has a row that refers to one of the tenant's.
    pub has_blocker: bool,
    /// The tenant's `workspaces.status`, which the hooks set. It is `None` once the tenant's row is deleted.
    pub status: Option<String>,
    pub is_deleting: bool,
    /// How many saved keys and tallies there are.
    pub leftovers: u64,
    pub requests: Vec<Request>,
    pub jobs: Vec<Job>,
    pub lanes: Vec<Lane>,
    pub outbox: Vec<Outgoing>,
    pub deliveries: Vec<PendingDelivery>,
    /// The control database's copies of the ledger's entries.
    pub entries: Vec<Entry>,
    #[serde(skip)]
    pub ledger: Vec<Entry>,
    #[serde(skip)]
    pub is_ledger_down: bool,
    #[serde(skip)]
    pub schema: Schema,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Request {
    pub id: Uuid,
    pub state: State,
    pub job: Option<Uuid>,
    pub totals: Totals,
    pub grace_is_over: bool,
    /// The time until the watcher next looks at the request.
    pub due_in: f64,
    /// Why the request has not started, though it is due.
    pub waiting: Option<String>,
    pub shows_blockers: bool,
    /// True when the request waits for an operator.
    pub is_unconfirmed: bool,
    /// True when an operator has said that the request may start.
    pub is_confirmed: bool,
    /// True when the request purges a tenant that an earlier request has deleted.
    pub follows_another: bool,
    pub recount_in: Option<f64>,
    pub keys_expire_in: Option<f64>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Job {
    pub id: Uuid,
    pub request: Uuid,
    pub state: String,
    pub round: u32,
    pub failure: Option<String>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Lane {
    pub job: Uuid,
    pub number: i32,
    pub seq: i64,
    pub state: String,
    pub overdue_in: f64,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Outgoing {
    pub seq: i64,
    pub due_in: f64,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct PendingDelivery {
    pub id: Uuid,
    pub entry: Option<Entry>,
    pub due_in: f64,
}

impl Snapshot {
    pub fn request(&self, id: Uuid) -> Option<&Request> {
        self.requests.iter().find(|request| request.id == id)
    }

    pub fn in_state(&self, state: State) -> Option<&Request> {
        self.requests.iter().find(|request| request.state == state)
    }

    pub fn under_way(&self) -> Option<&Request> {
        self.in_state(State::Executing).or(self.in_state(State::Failed))
    }

    pub fn open_request(&self) -> Option<&Request> {
        self.requests.iter().find(|request| request.state.is_open())
    }

    pub fn waits_for_an_operator(&self) -> bool {
        self.requests.iter().any(|request| request.is_unconfirmed)
    }

    pub fn has_rows(&self) -> bool {
        !self.rows.is_empty()
    }

    pub fn row_count(&self) -> u64 {
        self.rows.values().sum()
    }

    /// Returns the tables that have a blocker.
    pub fn blockers(&self) -> BTreeSet<&'static str> {
        let without_rule = self.schema.contains(&Addition::TableWithoutRule).then_some(TABLE_WITHOUT_RULE);
        self.has_blocker.then_some("mentions").into_iter().chain(without_rule).collect()
    }

    /// Returns the entries in the database and those in the ledger, which differ after a restore. An entry that is in
    /// both is returned twice.
    fn all_entries(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.entries.iter().chain(&self.ledger)
    }

    pub fn ledger_has(&self, kind: EntryKind, request: Uuid) -> bool {
        self.ledger.iter().any(|entry| entry.kind == kind && entry.request == Some(request))
    }

    /// Whether the database or the ledger has such an entry.
    pub fn has_entry(&self, kind: EntryKind, request: Uuid) -> bool {
        self.all_entries().any(|entry| entry.kind == kind && entry.request == Some(request))
    }

    pub fn is_withdrawn(&self, request: Uuid) -> bool {
        self.has_entry(EntryKind::Cancelled, request) || self.has_entry(EntryKind::Revoked, request)
    }

    pub fn has_started(&self, request: Uuid) -> bool {
        self.has_entry(EntryKind::Intent, request)
    }

    pub fn completions(&self, request: Uuid) -> usize {
        let completions =
            self.all_entries().filter(|entry| entry.kind == EntryKind::Completed && entry.request == Some(request));
        completions.map(|entry| entry.at).collect::<BTreeSet<_>>().len()
    }

    /// Whether the database lacks one of the ledger's entries, or lacks the request that the latest entry scheduled.
    pub fn is_behind_the_ledger(&self) -> bool {
        let last = self.all_entries().filter(|entry| entry.request.is_some()).max_by_key(|entry| entry.at);
        let scheduled = last.filter(|entry| entry.kind == EntryKind::Requested).and_then(|entry| entry.request);
        let lacks_request = scheduled.is_some_and(|id| self.request(id).is_none()) && self.open_request().is_none();
        lacks_request || self.ledger.iter().any(|entry| !is_among(entry, &self.entries))
    }

    /// Returns the ids of all holds or pauses that there have been, the oldest first.
    pub fn ids(&self, scope: Scope) -> Vec<String> {
        let imposed = self.all_entries().filter(|entry| entry.kind == scope.kinds().0);
        imposed.map(|entry| (entry.at, entry.id())).collect::<BTreeMap<_, _>>().into_values().collect()
    }

    pub fn in_force(&self, scope: Scope) -> Suspensions {
        unlifted(self.all_entries(), scope)
    }

    /// Returns the holds or pauses that are in force according to the database alone. They can differ from `in_force`
    /// after a restore, which may have lost a hold or its release.
    pub fn known(&self, scope: Scope) -> Suspensions {
        unlifted(self.entries.iter(), scope)
    }

    pub fn is_held(&self) -> bool {
        !self.in_force(Scope::Hold).is_empty()
    }

    pub fn is_paused(&self) -> bool {
        !self.in_force(Scope::Pause).is_empty()
    }

    pub fn is_suspended(&self) -> bool {
        self.is_held() || self.is_paused()
    }

    /// Whether the tenant was deleted and has rows again, and no purge is under way.
    pub fn is_back(&self) -> bool {
        self.has_unrevoked_deletion() && self.has_rows() && !self.is_deleting
    }

    /// Whether the ledger has an intent that nobody has revoked. An intent for late writes alone has no fingerprint
    /// hash, and is not about any tenant's row.
    pub fn has_unrevoked_deletion(&self) -> bool {
        let applies = |entry: &Entry| self.status.is_none() || !entry.fingerprint.hash.is_empty();
        let intents = self.ledger.iter().filter(|entry| entry.kind == EntryKind::Intent && applies(entry));
        intents.filter_map(|entry| entry.request).any(|request| !self.has_entry(EntryKind::Revoked, request))
    }

    /// Returns the state of the jobs and lanes, without their deadlines.
    pub fn job_progress(&self) -> (&[Job], Vec<(i32, i64, &str)>) {
        (&self.jobs, self.lanes.iter().map(|lane| (lane.number, lane.seq, lane.state.as_str())).collect())
    }

    /// Describes the snapshot in one line, with nothing in it that differs from run to run.
    pub fn summary(&self) -> String {
        let state = |request: &Request| {
            if request.is_unconfirmed { "unconfirmed".to_owned() } else { request.state.to_string() }
        };
        let states: Vec<String> = self.requests.iter().map(state).collect();
        let lanes: Vec<String> = self.lanes.iter().map(|lane| format!("{} {}", lane.number, lane.state)).collect();
        let failure = self.jobs.last().filter(|job| job.failure.is_some()).map_or("", |job| &job.state);
        let rows = self.row_count();
        let entries = self.ledger.len();
        format!("[{}] [{}{failure}] {rows} rows, {entries} in the ledger", states.join(", "), lanes.join(", "))
    }
}

fn unlifted<'a>(entries: impl Iterator<Item = &'a Entry> + Clone, scope: Scope) -> Suspensions {
    let (imposed, lifted) = scope.kinds();
    let lifts: Vec<&Entry> = entries.clone().filter(|entry| entry.kind == lifted).collect();
    // A release that names no id lifts all holds before it, as in the ledger's first format.
    let is_lifted = |entry: &Entry| {
        lifts.iter().any(|lift| lift.lifts.as_ref().map_or(lift.at >= entry.at, |id| *id == entry.id()))
    };
    let standing = entries.filter(|entry| entry.kind == imposed && !is_lifted(entry));
    standing.map(|entry| (entry.id(), entry.decision.reason.clone())).collect()
}

/// Whether `others` has an entry that states the same fact as `entry`. An intent that is written again after a restore
/// has another time, but counts as the same.
pub fn is_among<'a>(entry: &Entry, others: impl IntoIterator<Item = &'a Entry>) -> bool {
    let fact = |entry: &Entry| {
        let is_once_for_a_request = entry.request.is_some() && entry.kind != EntryKind::Completed;
        (entry.kind, entry.request, Some(entry.at).filter(|_| !is_once_for_a_request))
    };
    others.into_iter().any(|other| fact(other) == fact(entry))
}

pub fn by_table(totals: &Totals) -> Rows {
    let tables = totals.iter().flat_map(|(participant, counts)| {
        counts.iter().map(move |(table, count)| (format!("{participant}/{table}"), count))
    });
    tables.collect()
}
