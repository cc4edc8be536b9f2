//! The states of a request and of its tenant, and the record of who decided what.

use serde::{Deserialize, Serialize};

use super::fault::{Fault, Result};

/// The state of a request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, sqlx::Type, utoipa::ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum State {
    Scheduled,
    Cancelled,
    Executing,
    Completed,
    Failed,
}

impl State {
    /// Whether the request is neither cancelled nor completed. A tenant has at most one open request.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Scheduled | Self::Executing | Self::Failed)
    }

    /// Whether the request has crossed the boundary and not yet completed.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Executing | Self::Failed)
    }
}

/// Where a tenant stands in its deletion, as the application is told.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, sqlx::Type, utoipa::ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Standing {
    Active,
    Scheduled,
    Deleting,
    Deleted,
}

const MAX_REASON_BYTES: usize = 2000;

/// Who decided something, and why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Decision {
    pub by: String,
    pub reason: String,
}

impl Decision {
    pub fn new(by: String, reason: &str) -> Result<Self> {
        let reason = reason.trim();
        if reason.is_empty() {
            return Err(Fault::blocked("the reason is empty"));
        }
        if reason.contains('\0') {
            return Err(Fault::blocked("the reason holds a NUL character"));
        }
        if reason.len() > MAX_REASON_BYTES {
            return Err(Fault::blocked(format!("the reason is longer than {MAX_REASON_BYTES} bytes")));
        }
        Ok(Self { by, reason: reason.to_owned() })
    }

    /// Returns a copy whose reason begins with `what`, for an event that must name the subject of the decision.
    pub fn about(&self, what: &str) -> Self {
        Self { by: self.by.clone(), reason: format!("{what}: {}", self.reason) }
    }
}

/// The options with which a request is made.
#[derive(Clone, Copy, Default)]
pub struct RequestOptions {
    /// The grace period, after which the request is due.
    pub after: std::time::Duration,
    /// Whether to remove the tenant's parent too, if no other tenant has it.
    pub with_parent: bool,
}
