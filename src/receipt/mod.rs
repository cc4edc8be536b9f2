//! The receipt: a record of what a purge did, which an auditor can verify without access to the deployment.

pub mod page;
mod signature;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::signature::{PublicKey, Signature, Signer};
use crate::domain::blocker::Waiver;
use crate::domain::counts::Totals;
use crate::domain::fault::{Fault, Result};
use crate::domain::retention::Retained;

/// The format of the receipts that this release writes. It reads earlier formats too.
pub const VERSION: u32 = 2;

/// The record of one completed purge. It contains no row values, and names the tenant only by its key.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Receipt {
    pub version: u32,
    pub deployment: String,
    pub tenant: String,
    pub request: Uuid,
    pub requested_by: String,
    pub reason: String,
    pub requested_at: DateTime<Utc>,
    pub started_at: DateTime<Utc>,
    pub completed_at: DateTime<Utc>,
    /// The SHA-256 of the job's plan, which covers every rule, address and manifest.
    pub configuration: String,
    /// The name and version of the program that completed the purge.
    pub software: String,
    /// The result of the last verification for each participant, in removal order.
    pub stores: Vec<Store>,
    pub removed: Totals,
    /// What was not removed because others use it too. A receipt of format 1 lacks this field.
    #[serde(default)]
    pub spared: Option<Totals>,
    pub retained: Vec<Retained>,
    /// Until this time, the purge's saved keys, such as the names of objects, are kept to look for late writes.
    #[serde(default)]
    pub saved_keys_until: Option<DateTime<Utc>>,
    pub waived: Vec<Waiver>,
    /// Each kind of data that the configuration says a purge does not remove, with what happens to it instead.
    pub not_covered: BTreeMap<String, String>,
    pub signature: Signature,
}

/// What the last verification found in one participant.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Store {
    pub participant: String,
    pub kind: String,
    /// How many tables, or kinds of resource, were counted.
    pub counted: usize,
    /// How many of the tenant's rows or objects were found in the participant, not counting retained ones.
    pub left: u64,
    /// True if the count is incomplete: some data could only be found by an earlier purge's saved keys, which are gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uncounted: bool,
}

impl Receipt {
    /// Parses a receipt of this format or of an earlier one. It does not verify the signature.
    pub fn read(document: &serde_json::Value) -> Result<Self> {
        match document["version"].as_u64() {
            Some(version) if version > VERSION.into() => {
                Err(Fault::blocked(format!("the receipt has format {version}, from a newer release")))
            }
            _ => Self::deserialize(document).map_err(|error| Fault::blocked(format!("this is not a receipt: {error}"))),
        }
    }
}
