//! What the ledger and the database together say of a tenant's key.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::entry::{Entry, EntryKind, Suspension};
use super::request::{Standing, State};
use super::tenant::Fingerprint;

/// How a fingerprint compares with the row that has the key now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FingerprintMatch {
    NoRow,
    Same,
    Different,
    /// The fingerprint has no columns, or they are gone.
    Unclear,
}

/// All entries under one key, and perhaps those of the pauses.
#[derive(Default)]
pub struct History(pub Vec<Entry>);

impl History {
    fn has(&self, kind: EntryKind, request: Option<Uuid>) -> bool {
        self.0.iter().any(|entry| entry.kind == kind && entry.request == request)
    }

    /// One entry for each deletion that has not been revoked.
    pub fn deletions(&self) -> Vec<&Entry> {
        let stands_for_its_request = |entry: &&Entry| match entry.kind {
            EntryKind::Intent => true,
            EntryKind::Completed => !self.has(EntryKind::Intent, entry.request),
            _ => false,
        };
        let mut all: Vec<&Entry> = self
            .0
            .iter()
            .filter(stands_for_its_request)
            .filter(|entry| !self.has(EntryKind::Revoked, entry.request))
            .collect();
        all.sort_by_key(|entry| (entry.request, entry.at));
        all.dedup_by_key(|entry| entry.request);
        all
    }

    /// The decision against a request, if there was one.
    pub fn withdrawal(&self, request: Uuid) -> Option<&Entry> {
        self.0.iter().find(|entry| {
            matches!(entry.kind, EntryKind::Cancelled | EntryKind::Revoked) && entry.request == Some(request)
        })
    }

    /// Since when the records of the tenant with this fingerprint have been retained, if they have.
    pub fn retained_since(&self, tenant: &Fingerprint) -> Option<DateTime<Utc>> {
        let mut completed: Vec<&Entry> = self.0.iter().filter(|entry| entry.kind == EntryKind::Completed).collect();
        completed.retain(|entry| !self.has(EntryKind::Revoked, entry.request));
        completed.sort_by_key(|entry| std::cmp::Reverse(entry.at));
        // With nothing to tell tenants apart, an older period could be an earlier tenant's, and end too soon.
        match tenant.columns.is_empty() || tenant.hash.is_empty() {
            true => completed.truncate(1),
            false => completed.retain(|entry| entry.fingerprint == *tenant),
        }
        completed.into_iter().find_map(|entry| Some(entry.retention.as_ref()?.since))
    }

    /// How often the ledger has seen this request complete.
    pub fn completions(&self, request: Uuid) -> usize {
        self.0.iter().filter(|entry| entry.kind == EntryKind::Completed && entry.request == Some(request)).count()
    }

    pub fn has_started(&self, request: Uuid) -> bool {
        self.has(EntryKind::Intent, Some(request)) || self.has(EntryKind::Completed, Some(request))
    }

    /// The entry of the request that is scheduled, as far as the ledger knows.
    pub fn scheduled(&self) -> Option<&Entry> {
        let latest = self.0.iter().filter(|entry| entry.request.is_some()).max_by_key(|entry| entry.at)?;
        let request = latest.request?;
        (!self.has_started(request) && self.withdrawal(request).is_none()).then_some(latest)
    }

    /// The oldest first.
    pub fn holds(&self) -> Vec<Suspension> {
        self.in_force(EntryKind::Held, EntryKind::Released)
    }

    /// The oldest first.
    pub fn pauses(&self) -> Vec<Suspension> {
        self.in_force(EntryKind::Paused, EntryKind::Resumed)
    }

    fn in_force(&self, imposed: EntryKind, lifted: EntryKind) -> Vec<Suspension> {
        let is_lifted = |suspension: &Suspension| {
            self.0.iter().filter(|entry| entry.kind == lifted).any(|entry| match &entry.lifts {
                Some(id) => *id == suspension.id,
                None => entry.at >= suspension.at,
            })
        };
        let mut all: Vec<Suspension> =
            self.0.iter().filter(|entry| entry.kind == imposed).map(Suspension::from).collect();
        all.retain(|suspension| !is_lifted(suspension));
        all.sort_by_key(|suspension| suspension.at);
        // The ledger and the database may each have given the same entry.
        all.dedup();
        all
    }

    /// Why nothing of the tenant may be removed for now: its holds, or else the pauses.
    pub fn suspended(&self) -> Option<String> {
        let describe = |what: &str, all: Vec<Suspension>| {
            let each: Vec<String> = all.iter().map(Suspension::to_string).collect();
            (!each.is_empty()).then(|| format!("{what} {}", each.join("; and ")))
        };
        describe("held", self.holds()).or_else(|| describe("all removal is paused", self.pauses()))
    }
}

pub struct Deletion {
    pub likeness: FingerprintMatch,
    /// The database has seen it complete and remove the row, so it was not restored to before that.
    pub is_known: bool,
}

/// `request` is the latest one's state, unless it is withdrawn or another tenant's. None for a key
/// that names no tenant. The SQL function `tenant_purge.standing` has the same rules.
pub fn standing(has_row: bool, request: Option<State>, deletions: &[Deletion]) -> Option<Standing> {
    let applies = |deletion: &Deletion| match deletion.likeness {
        FingerprintMatch::NoRow | FingerprintMatch::Same => true,
        FingerprintMatch::Different => false,
        FingerprintMatch::Unclear => !deletion.is_known,
    };
    match request {
        Some(State::Executing | State::Failed) => Some(Standing::Deleting),
        _ if deletions.iter().any(applies) => Some(Standing::Deleted),
        Some(State::Scheduled) => Some(Standing::Scheduled),
        _ if has_row => Some(Standing::Active),
        other => other.map(|_| Standing::Deleted),
    }
}
