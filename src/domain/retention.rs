//! What a completed purge has left on purpose.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Retained {
    pub participant: String,
    pub resource: String,
    pub rows: u64,
    /// The keys that those rows name in object stores.
    pub objects: u64,
    pub why: String,
    pub until: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Retention {
    /// When the tenant's first purge completed. Every period counts from here.
    pub since: DateTime<Utc>,
    /// The tenant's own row is among the records.
    pub row_stays: bool,
    pub records: Vec<Retained>,
}

impl Retention {
    /// When the next of the periods ends.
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
