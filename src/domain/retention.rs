//! The records that a completed purge has kept under a `retain` rule.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The retained rows of one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Retained {
    pub participant: String,
    pub resource: String,
    pub rows: u64,
    /// The number of object keys that those rows name.
    pub objects: u64,
    pub why: String,
    pub until: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Retention {
    /// When the tenant's first purge completed. Every retention period starts at this time.
    pub since: DateTime<Utc>,
    /// Whether the tenant's own row is among the retained records.
    pub row_stays: bool,
    pub records: Vec<Retained>,
}

impl Retention {
    /// Returns when the earliest of the retention periods ends.
    pub fn expires_at(&self) -> Option<DateTime<Utc>> {
        self.records.iter().map(|record| record.until).min()
    }
}

impl std::fmt::Display for Retained {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { participant, resource, rows, objects, why, until } = self;
        let objects = if *objects > 0 { format!(", naming {objects} objects,") } else { String::new() };
        write!(out, "{rows} in {participant}/{resource}{objects} until {} ({why})", super::text::time(until))
    }
}
