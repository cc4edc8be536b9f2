//! The receipt: what a purge did, in a form that an auditor can check without us.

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

pub const VERSION: u32 = 2;

/// Holds no row values: the tenant is named by its key alone.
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
    /// The SHA-256 of the job's plan: every rule, address and manifest.
    pub configuration: String,
    pub software: String,
    /// In removal order.
    pub stores: Vec<Store>,
    pub removed: Totals,
    /// What stays because others use it too. Format 1 does not say.
    #[serde(default)]
    pub spared: Option<Totals>,
    pub retained: Vec<Retained>,
    /// Any keys that the purge has saved, such as the names of objects, are kept until then for its recounts.
    #[serde(default)]
    pub saved_keys_until: Option<DateTime<Utc>>,
    pub waived: Vec<Waiver>,
    pub not_covered: BTreeMap<String, String>,
    pub signature: Signature,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Store {
    pub participant: String,
    pub kind: String,
    /// How many tables or kinds of resource the last verification counted, and what it found in them.
    pub counted: usize,
    pub left: u64,
    /// Some of the tenant's data here could only be found by keys that an earlier purge had saved, and those are gone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uncounted: bool,
}

impl Receipt {
    pub fn read(document: &serde_json::Value) -> Result<Self> {
        match document["version"].as_u64() {
            Some(version) if version > VERSION.into() => {
                Err(Fault::blocked(format!("the receipt has format {version}, from a newer release")))
            }
            _ => Self::deserialize(document).map_err(|error| Fault::blocked(format!("this is no receipt: {error}"))),
        }
    }
}
