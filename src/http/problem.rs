//! A refusal, with the status that fits it.

use axum::Json;
use axum::extract::rejection::{JsonRejection, PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::domain::fault::{Fault, FaultKind};
use crate::domain::request::Decision;
use crate::store::tokens::{Scope, Token};

#[derive(Serialize, utoipa::ToSchema)]
pub struct Problem {
    #[serde(skip)]
    pub status: StatusCode,
    pub error: String,
}

impl Problem {
    pub fn new(status: StatusCode, error: impl Into<String>) -> Self {
        Self { status, error: error.into() }
    }
}

impl Token {
    pub fn require(&self, scope: Scope) -> Result<(), Problem> {
        match self.scopes.contains(&scope) {
            true => Ok(()),
            false => Err(Problem::new(StatusCode::FORBIDDEN, format!("this needs a token with the scope `{scope}`"))),
        }
    }

    pub fn decides(&self, reason: &str) -> Result<Decision, Problem> {
        Decision::new(format!("token {}", self.name), reason)
            .map_err(|fault| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, fault.summary))
    }
}

impl From<Fault> for Problem {
    fn from(fault: Fault) -> Self {
        let status = match fault.kind {
            _ if fault.is_not_found => StatusCode::NOT_FOUND,
            FaultKind::Transient => StatusCode::SERVICE_UNAVAILABLE,
            FaultKind::Blocked | FaultKind::Superseded => StatusCode::CONFLICT,
        };
        Self::new(status, fault.summary)
    }
}

impl From<JsonRejection> for Problem {
    fn from(rejection: JsonRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::new(rejection.status(), rejection.body_text())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let challenge = (self.status == StatusCode::UNAUTHORIZED).then_some([(header::WWW_AUTHENTICATE, "Bearer")]);
        (self.status, challenge, Json(self)).into_response()
    }
}
