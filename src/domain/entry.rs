//! An entry of the ledger, as it is stored.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::counts::Totals;
use super::request::Decision;
use super::tenant::Fingerprint;

pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// Written before the first removal.
    Intent,
    Completed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
    pub kind: Kind,
    pub deployment: String,
    pub tenant: String,
    pub fingerprint: Fingerprint,
    pub request: Uuid,
    #[serde(flatten)]
    pub decision: Decision,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_parent: bool,
    pub requested_at: DateTime<Utc>,
    pub at: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Totals::is_empty")]
    pub removed: Totals,
}
