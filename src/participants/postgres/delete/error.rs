//! What can go wrong in a batch, sorted by what is done about it.

use crate::database::{self, SqlClass, SqlState};
use crate::domain::fault::Fault;

pub type BatchResult<T> = Result<T, BatchError>;

pub enum BatchError {
    Sql(sqlx::Error),
    Fault(Fault),
    /// The catalog has changed since the plan was made. The batch is tried again with a new plan.
    StalePlan,
    /// A step with fewer rows may get past this.
    TooManyRows(Fault),
    /// The batch met a foreign referrer or a multi-owner row. The preflight is run to name all such rows.
    BlockingRows(String),
}

impl BatchError {
    pub fn sql_state(&self) -> Option<SqlState> {
        if let Self::Sql(error) = self { SqlState::of(error) } else { None }
    }

    pub fn is_lock_wait(&self) -> bool {
        matches!(self.sql_state(), Some(SqlState::LockNotAvailable | SqlState::DeadlockDetected))
    }

    /// Passes the error through `explain` if it is of a kind that the application's own triggers can cause.
    pub fn explained(error: sqlx::Error, explain: impl FnOnce(Fault) -> Fault) -> Self {
        let is_refusal = match SqlClass::of(&error) {
            Some(SqlClass::DataException | SqlClass::IntegrityConstraintViolation | SqlClass::PlpgsqlError) => true,
            Some(SqlClass::SyntaxErrorOrAccessRuleViolation) => SqlState::of(&error) != Some(SqlState::UndefinedTable),
            _ => false,
        };
        if is_refusal || database::is_raised(&error) { Self::Fault(explain(error.into())) } else { Self::Sql(error) }
    }
}

impl From<sqlx::Error> for BatchError {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl From<Fault> for BatchError {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<BatchError> for Fault {
    fn from(error: BatchError) -> Self {
        match error {
            // A partition may have been dropped. The next attempt reads the catalog again.
            BatchError::Sql(error) if SqlState::of(&error) == Some(SqlState::UndefinedTable) => {
                Fault::transient(Fault::from(error).summary)
            }
            BatchError::Sql(error) => error.into(),
            BatchError::Fault(fault) | BatchError::TooManyRows(fault) => fault,
            BatchError::BlockingRows(summary) => Fault::blocked(summary),
            BatchError::StalePlan => Fault::transient("the schema keeps changing"),
        }
    }
}
