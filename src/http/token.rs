//! What a caller may do with a token, in the API and in the console alike.

use axum::http::StatusCode;

use super::problem::Problem;
use crate::domain::request::Decision;
use crate::store::tokens::{Scope, Token};

impl Token {
    /// Fails with 403 unless the token has this scope.
    pub fn require_scope(&self, scope: Scope) -> Result<(), Problem> {
        if self.scopes.contains(&scope) {
            return Ok(());
        }
        Err(Problem::new(StatusCode::FORBIDDEN, format!("this needs a token with the scope `{scope}`")))
    }

    /// Attributes a decision to this token. Fails with 422 if the reason is not acceptable.
    pub fn decision(&self, reason: &str) -> Result<Decision, Problem> {
        Decision::new(format!("token {}", self.name), reason)
            .map_err(|fault| Problem::new(StatusCode::UNPROCESSABLE_ENTITY, fault.summary))
    }
}
