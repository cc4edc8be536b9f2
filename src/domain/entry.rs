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

pub const VERSION: u32 = 1;
pub const TENANTS: &str = "tenants/";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schema(as = EntryKind)]
pub enum Kind {
    /// Written before the first removal.
    Intent,
    Completed,
    Cancelled,
    Held,
    Released,
    /// The deletion was a mistake, and the tenant is restored on purpose.
    Revoked,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub version: u32,
    pub kind: Kind,
    pub deployment: String,
    pub tenant: String,
    pub fingerprint: Fingerprint,
    /// A hold needs none.
    pub request: Option<Uuid>,
    #[serde(flatten)]
    pub decision: Decision,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_parent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_at: Option<DateTime<Utc>>,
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
        format!("{}{id}.{}.json", folder_of(&self.tenant), self.kind)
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
