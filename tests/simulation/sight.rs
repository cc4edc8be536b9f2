//! What is seen of the stores between two steps. It is read around the code under test.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::Deserialize;
use uuid::Uuid;

use crate::domain::counts::Totals;
use crate::domain::entry::Kind;
use crate::domain::request::State;

/// By `participant/table`.
pub type Rows = BTreeMap<String, u64>;

/// Each `due_in` is in seconds.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Sight {
    /// The tenant's.
    pub rows: Rows,
    pub neighbour: String,
    /// The neighbour has a row that refers to one of the tenant's.
    pub has_blocker: bool,
    /// The application's own column, which the hooks set.
    pub status: Option<String>,
    pub is_deleting: bool,
    pub is_paused: bool,
    /// Saved keys and tallies.
    pub scraps: u64,
    pub requests: Vec<Request>,
    pub jobs: Vec<Job>,
    pub lanes: Vec<Lane>,
    pub outbox: Vec<Outgoing>,
    pub owed: Vec<Debt>,
    /// The ledger as the database knows it.
    pub entries: Vec<Entry>,
    #[serde(skip)]
    pub ledger: Vec<Entry>,
    #[serde(skip)]
    pub is_ledger_down: bool,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Request {
    pub id: Uuid,
    pub state: State,
    pub job: Option<Uuid>,
    pub totals: Totals,
    pub grace_is_over: bool,
    /// Until the watcher next looks at it.
    pub due_in: f64,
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
pub struct Debt {
    pub id: Uuid,
    pub entry: Option<Entry>,
    pub due_in: f64,
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub request: Option<Uuid>,
    pub at: DateTime<Utc>,
    #[serde(default)]
    pub removed: Totals,
}

impl Entry {
    /// A request has one entry of each kind, however often a restore has it repeat itself.
    pub fn states_the_same(&self, other: &Self) -> bool {
        (self.kind, self.request) == (other.kind, other.request) && (self.request.is_some() || self.at == other.at)
    }
}

impl Sight {
    pub fn request(&self, id: Uuid) -> Option<&Request> {
        self.requests.iter().find(|request| request.id == id)
    }

    pub fn in_state(&self, state: State) -> Option<&Request> {
        self.requests.iter().find(|request| request.state == state)
    }

    pub fn under_way(&self) -> Option<&Request> {
        self.in_state(State::Executing).or(self.in_state(State::Failed))
    }

    pub fn has_rows(&self) -> bool {
        self.rows.values().any(|count| *count > 0)
    }

    pub fn ledger_has(&self, kind: Kind, request: Uuid) -> bool {
        self.ledger.iter().any(|entry| entry.kind == kind && entry.request == Some(request))
    }

    /// In the database, or in the ledger alone, as after a restore.
    pub fn has_entry(&self, kind: Kind, request: Uuid) -> bool {
        self.entries.iter().chain(&self.ledger).any(|entry| entry.kind == kind && entry.request == Some(request))
    }

    pub fn is_withdrawn(&self, request: Uuid) -> bool {
        self.has_entry(Kind::Cancelled, request) || self.has_entry(Kind::Revoked, request)
    }

    pub fn is_held(&self) -> bool {
        holds(self.entries.iter().chain(&self.ledger))
    }

    /// A restore may have taken away the release, and left the hold.
    pub fn seems_held(&self) -> bool {
        holds(self.entries.iter())
    }

    /// The ledger has an intent that nobody has revoked.
    pub fn is_doomed(&self) -> bool {
        let intents = self.ledger.iter().filter(|entry| entry.kind == Kind::Intent);
        intents.filter_map(|entry| entry.request).any(|request| !self.has_entry(Kind::Revoked, request))
    }

    /// Where the work stands, apart from any times.
    pub fn chains(&self) -> (&[Job], Vec<(i32, i64, &str)>) {
        (&self.jobs, self.lanes.iter().map(|lane| (lane.number, lane.seq, lane.state.as_str())).collect())
    }

    /// One line, with nothing in it that differs from run to run.
    pub fn summary(&self) -> String {
        let states: Vec<String> = self.requests.iter().map(|request| request.state.to_string()).collect();
        let lanes: Vec<String> = self.lanes.iter().map(|lane| format!("{} {}", lane.number, lane.state)).collect();
        let failure = self.jobs.last().filter(|job| job.failure.is_some()).map_or("", |job| &job.state);
        let (rows, entries) = (self.rows.values().sum::<u64>(), self.ledger.len());
        format!("[{}] [{}{failure}] {rows} rows, {entries} in the ledger", states.join(", "), lanes.join(", "))
    }
}

fn holds<'a>(entries: impl Iterator<Item = &'a Entry>) -> bool {
    let latest = entries.filter(|entry| matches!(entry.kind, Kind::Held | Kind::Released)).max_by_key(|entry| entry.at);
    latest.is_some_and(|entry| entry.kind == Kind::Held)
}

pub fn by_table(totals: &Totals) -> Rows {
    let tables = totals.iter().flat_map(|(participant, counts)| {
        counts.iter().map(move |(table, count)| (format!("{participant}/{table}"), count))
    });
    tables.collect()
}
