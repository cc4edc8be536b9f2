//! The stored format of a ledger entry, and its path in the ledger.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::counts::Totals;
use super::request::Decision;
use super::retention::Retention;
use super::tenant::Fingerprint;
use super::text::digest;

/// The format of the entries that this release writes. It reads older formats too.
pub const VERSION: u32 = 2;
/// The ledger's folder that has a subfolder for each tenant key.
pub const TENANTS: &str = "tenants/";
/// The ledger's folder for pauses and resumes, which belong to no tenant.
pub const PAUSES: &str = "pauses/";
/// The value of `Entry::tenant` in a pause or a resume.
pub const ALL_TENANTS: &str = "";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EntryKind {
    /// A purge is scheduled.
    Requested,
    /// A purge is about to remove its first data.
    Intent,
    Completed,
    Cancelled,
    Held,
    Released,
    /// The deletion was a mistake, and the tenant is restored on purpose.
    Revoked,
    Paused,
    Resumed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub version: u32,
    pub kind: EntryKind,
    pub deployment: String,
    pub tenant: String,
    pub fingerprint: Fingerprint,
    /// The request that the entry is about. Entries about a hold or a pause have none.
    pub request: Option<Uuid>,
    #[serde(flatten)]
    pub decision: Decision,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_parent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<DateTime<Utc>>,
    /// When a scheduled purge is to start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<DateTime<Utc>>,
    /// The id of the hold or pause that this entry lifts. A release of format 1 has no such id, and lifts every earlier
    /// hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifts: Option<String>,
    /// How many times the request had already completed, if a restore has made it run again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat: Option<usize>,
    pub at: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Totals::is_empty")]
    pub removed: Totals,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// The purge's receipt, exactly as it was signed, whatever its version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<serde_json::Value>,
}

impl Entry {
    /// Returns the entry's path in the ledger. The same fact always gets the same path, so writing it twice is
    /// harmless.
    pub fn path(&self) -> String {
        let id = match self.request {
            Some(request) => request.to_string(),
            None => self.at.format("%Y%m%dT%H%M%S%6fZ").to_string(),
        };
        let folder = if self.is_about_a_pause() { PAUSES.to_owned() } else { folder_of(&self.tenant) };
        let repeat = self.repeat.map(|repeat| format!(".{repeat}")).unwrap_or_default();
        format!("{folder}{id}{repeat}.{}.json", self.kind)
    }

    pub fn is_about_a_pause(&self) -> bool {
        matches!(self.kind, EntryKind::Paused | EntryKind::Resumed)
    }

    /// Returns an id for the entry that is short enough to type after `release --id`.
    pub fn id(&self) -> String {
        digest(self.path())[..8].to_owned()
    }
}

/// A hold or a pause that is in force.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
pub struct Suspension {
    pub id: String,
    #[serde(flatten)]
    pub decision: Decision,
    pub at: DateTime<Utc>,
}

impl From<&Entry> for Suspension {
    fn from(entry: &Entry) -> Self {
        Self { id: entry.id(), decision: entry.decision.clone(), at: entry.at }
    }
}

impl std::fmt::Display for Suspension {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "by {}: {} (id {})", self.decision.by, self.decision.reason, self.id)
    }
}

/// Returns the ledger's folder for a tenant key, such as `tenants/42.73475cb40a568e8d/`. The first part is for people
/// to read. The hash keeps two keys apart even on a file system that ignores case.
pub fn folder_of(tenant: &str) -> String {
    let readable: String =
        tenant.chars().take(40).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    format!("{TENANTS}{readable}.{}/", &digest(tenant)[..16])
}

/// Returns the readable part of the folder in an entry's path. That is the whole tenant key if the key is a number or a
/// uuid.
pub fn tenant_in(path: &str) -> &str {
    path.strip_prefix(TENANTS).unwrap_or(path).split(['.', '/']).next().unwrap_or_default()
}
