//! Answers questions about a tenant key from its ledger entries, and derives the tenant's standing.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::entry::{Entry, EntryKind, Suspension};
use super::request::{Standing, State};
use super::tenant::Fingerprint;

/// How a recorded fingerprint compares with the row that has the tenant key now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FingerprintMatch {
    NoRow,
    Same,
    Different,
    /// A row exists, but the fingerprint has no columns, or the table no longer has them.
    Unclear,
}

/// All ledger entries under one tenant key. Some callers add the entries about pauses.
#[derive(Default)]
pub struct History(pub Vec<Entry>);

impl History {
    fn has(&self, kind: EntryKind, request: Option<Uuid>) -> bool {
        self.0.iter().any(|entry| entry.kind == kind && entry.request == request)
    }

    /// Returns one entry for each deletion that has not been revoked.
    pub fn deletions(&self) -> Vec<&Entry> {
        let is_first_record_of_a_deletion = |entry: &&Entry| match entry.kind {
            EntryKind::Intent => true,
            EntryKind::Completed => !self.has(EntryKind::Intent, entry.request),
            _ => false,
        };
        let mut all: Vec<&Entry> = self
            .0
            .iter()
            .filter(is_first_record_of_a_deletion)
            .filter(|entry| !self.has(EntryKind::Revoked, entry.request))
            .collect();
        all.sort_by_key(|entry| (entry.request, entry.at));
        all.dedup_by_key(|entry| entry.request);
        all
    }

    /// Returns the entry that cancelled or revoked the request, if there is one.
    pub fn withdrawal(&self, request: Uuid) -> Option<&Entry> {
        self.0.iter().find(|entry| {
            matches!(entry.kind, EntryKind::Cancelled | EntryKind::Revoked) && entry.request == Some(request)
        })
    }

    /// Returns when the retention of this tenant's records began, if a purge has retained any.
    pub fn retained_since(&self, tenant: &Fingerprint) -> Option<DateTime<Utc>> {
        let mut completed: Vec<&Entry> = self.0.iter().filter(|entry| entry.kind == EntryKind::Completed).collect();
        completed.retain(|entry| !self.has(EntryKind::Revoked, entry.request));
        completed.sort_by_key(|entry| std::cmp::Reverse(entry.at));
        if tenant.columns.is_empty() || tenant.hash.is_empty() {
            // Without a fingerprint, an older entry could be about an earlier tenant with the same key. Its date would
            // end this tenant's retention too soon, so only the newest entry counts.
            completed.truncate(1);
        } else {
            completed.retain(|entry| entry.fingerprint == *tenant);
        }
        completed.into_iter().find_map(|entry| Some(entry.retention.as_ref()?.since))
    }

    /// Returns how many times the request has completed. A restore can make that more than once.
    pub fn completions(&self, request: Uuid) -> usize {
        self.0.iter().filter(|entry| entry.kind == EntryKind::Completed && entry.request == Some(request)).count()
    }

    pub fn has_started(&self, request: Uuid) -> bool {
        self.has(EntryKind::Intent, Some(request)) || self.has(EntryKind::Completed, Some(request))
    }

    /// Returns the entry of the latest request, unless that request has started or been withdrawn.
    pub fn scheduled(&self) -> Option<&Entry> {
        let latest = self.0.iter().filter(|entry| entry.request.is_some()).max_by_key(|entry| entry.at)?;
        let request = latest.request?;
        let is_scheduled = !self.has_started(request) && self.withdrawal(request).is_none();
        is_scheduled.then_some(latest)
    }

    /// Returns the holds that are in force, oldest first.
    pub fn holds(&self) -> Vec<Suspension> {
        self.in_force(EntryKind::Held, EntryKind::Released)
    }

    /// Returns the pauses that are in force, oldest first.
    pub fn pauses(&self) -> Vec<Suspension> {
        self.in_force(EntryKind::Paused, EntryKind::Resumed)
    }

    /// Returns the entries of the kind `imposed` that no entry of the kind `lifted` has ended, oldest first.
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
        // A history that was read from both the ledger and the control database can have the same entry twice.
        all.dedup();
        all
    }

    /// Describes what suspends the tenant's removal: its holds or, if it has none, the pauses. Returns `None` if there
    /// are neither.
    pub fn suspended(&self) -> Option<String> {
        let describe = |what: &str, suspensions: Vec<Suspension>| {
            let descriptions: Vec<String> = suspensions.iter().map(Suspension::to_string).collect();
            (!descriptions.is_empty()).then(|| format!("{what} {}", descriptions.join("; and ")))
        };
        describe("held", self.holds()).or_else(|| describe("all removal is paused", self.pauses()))
    }
}

/// A deletion in the ledger, with what `standing` needs to decide whether it is about the tenant that has the key now,
/// or about an earlier one.
pub struct Deletion {
    /// How the deleted tenant's fingerprint compares with the row that has the tenant key now.
    pub fingerprint_match: FingerprintMatch,
    /// True if the fingerprint has no columns, and the control database records that this deletion completed and
    /// removed the row. A restore would have lost that record, so a row with the same tenant key is a new tenant's.
    pub is_known: bool,
}

/// Derives the standing of a tenant key, or returns `None` if the key names no tenant.
///
/// `request` is the state of the latest request, unless that was withdrawn or is about another tenant. The SQL function
/// `tenant_purge.standing` implements the same rules, and must be kept in step.
pub fn standing(has_row: bool, request: Option<State>, deletions: &[Deletion]) -> Option<Standing> {
    let applies = |deletion: &Deletion| match deletion.fingerprint_match {
        FingerprintMatch::NoRow | FingerprintMatch::Same => true,
        FingerprintMatch::Different => false,
        FingerprintMatch::Unclear => !deletion.is_known,
    };
    match request {
        Some(State::Executing | State::Failed) => Some(Standing::Deleting),
        _ if deletions.iter().any(applies) => Some(Standing::Deleted),
        Some(State::Scheduled) => Some(Standing::Scheduled),
        _ if has_row => Some(Standing::Active),
        Some(State::Cancelled | State::Completed) => Some(Standing::Deleted),
        None => None,
    }
}
