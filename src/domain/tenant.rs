//! The tenant key, which names a tenant, and the fingerprint, which tells it from a later one with the same key.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const MAX_KEY_BYTES: usize = 500;

/// The type of the tenant key, as far as it decides how `$1` is bound. Any other SQL type is bound as text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyType {
    Int2,
    Int4,
    Int8,
    Uuid,
    Text,
}

impl KeyType {
    /// Returns the key type for a base type's name as PostgreSQL prints it, such as `bigint`.
    pub fn of(type_name: &str) -> Self {
        match type_name {
            "smallint" => Self::Int2,
            "integer" => Self::Int4,
            "bigint" => Self::Int8,
            "uuid" => Self::Uuid,
            _ => Self::Text,
        }
    }

    pub fn sql(self) -> &'static str {
        match self {
            Self::Int2 => "smallint",
            Self::Int4 => "integer",
            Self::Int8 => "bigint",
            Self::Uuid => "uuid",
            Self::Text => "text",
        }
    }

    pub fn parse(self, text: &str) -> Option<TenantKey> {
        Some(match self {
            Self::Int2 => TenantKey::Int2(text.trim().parse().ok()?),
            Self::Int4 => TenantKey::Int4(text.trim().parse().ok()?),
            Self::Int8 => TenantKey::Int8(text.trim().parse().ok()?),
            Self::Uuid => TenantKey::Uuid(text.trim().parse().ok()?),
            // PostgreSQL's text cannot hold a NUL.
            Self::Text if text.contains('\0') => return None,
            Self::Text => TenantKey::Text(text.to_owned()),
        })
    }
}

/// A tenant's key. It is displayed as PostgreSQL would print it: `7` for `007`, and a uuid in lower case.
#[derive(Clone, Debug, PartialEq)]
pub enum TenantKey {
    Int2(i16),
    Int4(i32),
    Int8(i64),
    Uuid(Uuid),
    Text(String),
}

impl TenantKey {
    pub fn key_type(&self) -> KeyType {
        match self {
            Self::Int2(_) => KeyType::Int2,
            Self::Int4(_) => KeyType::Int4,
            Self::Int8(_) => KeyType::Int8,
            Self::Uuid(_) => KeyType::Uuid,
            Self::Text(_) => KeyType::Text,
        }
    }
}

impl fmt::Display for TenantKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Int2(key) => key.fmt(out),
            Self::Int4(key) => key.fmt(out),
            Self::Int8(key) => key.fmt(out),
            Self::Uuid(key) => key.fmt(out),
            Self::Text(key) => key.fmt(out),
        }
    }
}

/// A hash of columns that never change. It tells a tenant from a later one with the same tenant key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Fingerprint {
    pub columns: Vec<String>,
    pub hash: String,
}

impl Fingerprint {
    /// Returns the fingerprint for a request that is made while the tenant has no row. It matches no row, because any
    /// row that appears later belongs to a new tenant.
    pub fn matching_no_row(&self) -> Self {
        Self { columns: self.columns.clone(), hash: String::new() }
    }
}

/// The tenant whose data a participant is asked to count or remove, with the circumstances of its purge.
#[derive(Clone, Debug)]
pub struct Subject {
    pub key: TenantKey,
    /// The request whose saved keys also count as the tenant's data.
    pub request: Option<Uuid>,
    /// Whether to remove the tenant's parent too, if no other tenant has it.
    pub with_parent: bool,
    /// How long the tenant's records have been retained so far.
    pub retained_for: Duration,
    /// True if the purge has already removed many rows or objects. Counts must then skip many dead rows, so they are
    /// run in parallel.
    pub is_large: bool,
    /// True if an earlier purge has removed this tenant. What its rows name may be gone, or another tenant's by now.
    pub was_purged: bool,
    /// True if no purge is under way, and the count looks for data that has appeared since one completed.
    pub is_recount: bool,
}

impl Subject {
    pub fn of(key: TenantKey) -> Self {
        Self {
            key,
            request: None,
            with_parent: false,
            retained_for: Duration::ZERO,
            is_large: false,
            was_purged: false,
            is_recount: false,
        }
    }

    /// Whether this is a recount that comes after the purge's saved keys have expired.
    pub fn has_lost_its_keys(&self) -> bool {
        self.is_recount && self.request.is_none()
    }
}
