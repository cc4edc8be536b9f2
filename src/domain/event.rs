//! The kinds of event in a tenant's history, as `tenant-purge events` lists them.

use serde::Serialize;

use super::entry::EntryKind;

/// What happened. An event stores and shows its kind in snake case, such as `late_row`.
#[derive(Clone, Debug, PartialEq, Serialize, strum::Display, strum::EnumString)]
#[serde(into = "String")]
#[strum(serialize_all = "snake_case")]
pub enum EventKind {
    // Decisions about a tenant.
    Requested,
    /// An operator has made a scheduled request due at once.
    BroughtForward,
    /// An operator has confirmed a request that was in doubt, as after a restore.
    Confirmed,
    Cancelled,
    /// The SQL function `cancel` found no request. There may have been one, which a restore of the database has lost.
    NothingToCancel,
    Held,
    Released,
    Waived,
    Retried,
    Reapplied,
    Revoked,
    /// An operator has discarded a dead letter.
    Discarded,
    /// `adopt --as copy` has cancelled a request that the copy inherited.
    Voided,

    // Decisions about the whole deployment.
    Paused,
    Resumed,
    /// `migrate --rebind` has bound the control database to another tenant table or key column.
    Rebound,
    AdoptedAsOriginal,
    AdoptedAsCopy,
    TokenCreated,
    TokenRevoked,

    // The progress of a purge.
    /// A due request cannot start yet.
    Waiting,
    Boundary,
    Prepared,
    Removed,
    Verified,
    /// Finalization met a row that verification had not seen.
    LateRow,
    Retained,
    Completed,
    Recounted,

    // Faults, and what was done about them.
    /// A step met a transient fault, and will be tried again.
    Retrying,
    /// The reconciler has queued an overdue lane again.
    Revived,
    /// The job has ended at a fault that needs an operator.
    Blocked,
    /// The job has run out of attempts or rounds, or has stopped making progress.
    Exhausted,
    /// The request has failed, because its job is blocked or exhausted.
    Failed,
    /// A request that was lost in a restore has been recreated from its ledger entry.
    Recovered,
    /// A deleted tenant's row is back.
    Restored,

    // Deliveries to the ledger and to the application.
    /// An entry has been written to the ledger.
    Ledger,
    /// A notice has been delivered.
    Notice,
    /// The flush of cached access decisions has been submitted.
    Flush,
    /// The flush has been delivered.
    Flushed,
    /// A delivery has failed, and is still pending.
    Owed,

    /// A kind that another release has stored and this one does not know. It is shown as it was stored.
    #[strum(default)]
    Other(String),
}

impl From<String> for EventKind {
    fn from(stored: String) -> Self {
        stored.parse().unwrap_or(Self::Other(stored))
    }
}

impl From<EventKind> for String {
    fn from(kind: EventKind) -> Self {
        kind.to_string()
    }
}

/// The event for a ledger entry has the same name as the entry's kind, such as `held`.
impl From<EntryKind> for EventKind {
    fn from(kind: EntryKind) -> Self {
        kind.to_string().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_kind_is_shown_unchanged_whether_or_not_this_release_knows_it() {
        let unknown = EventKind::Other("audit".to_owned());
        for (stored, expected) in [("late_row", EventKind::LateRow), ("audit", unknown)] {
            let kind = EventKind::from(stored.to_owned());
            assert_eq!(kind, expected);
            assert_eq!(format!("{kind:<10}"), format!("{stored:<10}"));
            assert_eq!(serde_json::to_value(&kind).unwrap(), stored);
        }
    }
}
