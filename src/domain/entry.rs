//! An entry of the ledger, as it is stored.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::counts::Totals;
use super::request::Decision;
use super::retention::Retention;
use super::tenant::Fingerprint;
use super::text::digest;

pub const VERSION: u32 = 2;
pub const TENANTS: &str = "tenants/";
pub const PAUSES: &str = "pauses/";
/// What the entries of a pause have in place of a tenant's key.
pub const ALL_TENANTS: &str = "";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum EntryKind {
    /// A purge is scheduled.
    Requested,
    /// Written before the first removal.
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
    /// A hold or a pause has none.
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
    /// The id of the hold or pause that this entry lifts. A release of format 1 has none, and lifts all before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifts: Option<String>,
    /// How often the request had completed before, where a restore has made it run again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat: Option<usize>,
    pub at: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Totals::is_empty")]
    pub removed: Totals,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<Retention>,
    /// Kept as it was signed, whatever its version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<serde_json::Value>,
}

impl Entry {
    /// The same for the same fact, so that writing it again changes nothing.
    pub fn path(&self) -> String {
        let id =
            self.request.map_or_else(|| self.at.format("%Y%m%dT%H%M%S%6fZ").to_string(), |request| request.to_string());
        let folder = if self.is_about_a_pause() { PAUSES.to_owned() } else { folder_of(&self.tenant) };
        let repeat = self.repeat.map(|repeat| format!(".{repeat}")).unwrap_or_default();
        format!("{folder}{id}{repeat}.{}.json", self.kind)
    }

    pub fn is_about_a_pause(&self) -> bool {
        matches!(self.kind, EntryKind::Paused | EntryKind::Resumed)
    }

    /// Short enough to type after `release --id`.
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

/// Readable, and through its hash distinct on any file system, whatever the key holds.
pub fn folder_of(tenant: &str) -> String {
    let readable: String =
        tenant.chars().take(40).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    format!("{TENANTS}{readable}.{}/", &digest(tenant)[..16])
}

/// The readable part of a path's folder. For a number or a uuid, that is the key.
pub fn tenant_in(path: &str) -> &str {
    path.strip_prefix(TENANTS).unwrap_or(path).split(['.', '/']).next().unwrap_or_default()
}
