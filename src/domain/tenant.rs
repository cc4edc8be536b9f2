//! How a tenant is named and recognised.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub const MAX_KEY_BYTES: usize = 500;

/// The type of the tenant's key, as far as it decides how `$1` is bound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyType {
    Int2,
    Int4,
    Int8,
    Uuid,
    Text,
}

impl KeyType {
    /// From the name that PostgreSQL prints for a base type.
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
            Self::Text => TenantKey::Text(Some(text).filter(|text| !text.contains('\0'))?.to_owned()),
        })
    }
}

/// Prints as PostgreSQL prints it: `7` for `007`, and a uuid in lower case.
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

/// Tells a tenant from a later one with the same key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Fingerprint {
    pub columns: Vec<String>,
    pub hash: String,
}

impl Fingerprint {
    /// For a request that was made when there was no row: any row that comes is someone else's.
    pub fn matching_no_row(&self) -> Self {
        Self { columns: self.columns.clone(), hash: String::new() }
    }
}

/// Whose data to count. With a request, that includes what its saved keys name.
#[derive(Clone, Debug)]
pub struct Subject {
    pub key: TenantKey,
    pub request: Option<Uuid>,
    pub with_parent: bool,
    /// For how long its records have been retained.
    pub served: Duration,
    /// Its purge has removed a lot.
    pub is_large: bool,
    /// An earlier purge has removed this tenant. What its rows name may be gone, or another tenant's by now.
    pub was_purged: bool,
    /// No purge is under way: this looks for what has come back since one completed.
    pub is_recount: bool,
}

impl Subject {
    pub fn of(key: TenantKey) -> Self {
        Self {
            key,
            request: None,
            with_parent: false,
            served: Duration::ZERO,
            is_large: false,
            was_purged: false,
            is_recount: false,
        }
    }

    /// Whether this is a recount for which the purge's saved keys are no longer there.
    pub fn has_lost_its_keys(&self) -> bool {
        self.is_recount && self.request.is_none()
    }
}
