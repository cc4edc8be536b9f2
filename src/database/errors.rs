//! Sorts PostgreSQL's errors by what we do about them, and keeps row values out of their summaries.

use sqlx::postgres::PgDatabaseError;
use strum::EnumString;

use crate::domain::fault::{Fault, FaultKind};

/// The SQLSTATEs that we act on, by the names in PostgreSQL's manual.
#[derive(Clone, Copy, PartialEq, EnumString)]
pub enum SqlState {
    #[strum(serialize = "23001")]
    RestrictViolation,
    #[strum(serialize = "23503")]
    ForeignKeyViolation,
    #[strum(serialize = "26000")]
    InvalidSqlStatementName,
    #[strum(serialize = "27000")]
    TriggeredDataChangeViolation,
    #[strum(serialize = "40P01")]
    DeadlockDetected,
    #[strum(serialize = "42P01")]
    UndefinedTable,
    #[strum(serialize = "42P05")]
    DuplicatePreparedStatement,
    #[strum(serialize = "53300")]
    TooManyConnections,
    #[strum(serialize = "55006")]
    ObjectInUse,
    #[strum(serialize = "55P03")]
    LockNotAvailable,
    #[strum(serialize = "57014")]
    QueryCanceled,
    #[strum(serialize = "57P03")]
    CannotConnectNow,
}

/// The classes of SQLSTATE that we act on. A class is a code's first two characters.
#[derive(Clone, Copy, PartialEq, EnumString)]
pub enum SqlClass {
    /// The connection, the transaction, the login or the server failed, so the same statement may work later.
    #[strum(serialize = "08", serialize = "25", serialize = "28", serialize = "40")]
    #[strum(serialize = "53", serialize = "57", serialize = "58")]
    Transient,
    #[strum(serialize = "0A")]
    FeatureNotSupported,
    #[strum(serialize = "22")]
    DataException,
    #[strum(serialize = "23")]
    IntegrityConstraintViolation,
    #[strum(serialize = "27")]
    TriggeredDataChangeViolation,
    #[strum(serialize = "3D", serialize = "3F")]
    InvalidDatabaseOrSchemaName,
    #[strum(serialize = "42")]
    SyntaxErrorOrAccessRuleViolation,
    #[strum(serialize = "54")]
    ProgramLimitExceeded,
    #[strum(serialize = "55")]
    ObjectNotInPrerequisiteState,
    #[strum(serialize = "P0")]
    PlpgsqlError,
}

fn from_server(error: &sqlx::Error) -> Option<&PgDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

impl SqlState {
    pub fn of(error: &sqlx::Error) -> Option<Self> {
        from_server(error)?.code().parse().ok()
    }
}

impl SqlClass {
    pub fn of(error: &sqlx::Error) -> Option<Self> {
        from_server(error)?.code().get(..2)?.parse().ok()
    }

    /// Whether messages of this class name only tables, columns and the like. Others may quote a row's values.
    fn has_safe_messages(self) -> bool {
        !matches!(self, Self::DataException | Self::PlpgsqlError)
    }
}

/// Whether the application's own code raised the error, in which case its message could say anything.
pub fn is_raised(error: &sqlx::Error) -> bool {
    from_server(error).and_then(PgDatabaseError::routine) == Some("exec_stmt_raise")
}

impl From<sqlx::Error> for Fault {
    fn from(error: sqlx::Error) -> Self {
        let Some(server) = from_server(&error) else { return client_fault(error) };
        let (state, class) = (SqlState::of(&error), SqlClass::of(&error));
        if matches!(state, Some(SqlState::InvalidSqlStatementName | SqlState::DuplicatePreparedStatement)) {
            return Fault::blocked(
                "a pooler has mixed up prepared statements; add `statement-cache-capacity=0` to the database's URL",
            );
        }
        let is_transient = class == Some(SqlClass::Transient)
            || matches!(state, Some(SqlState::LockNotAvailable | SqlState::ObjectInUse));
        let kind = if is_transient { FaultKind::Transient } else { FaultKind::Blocked };
        let is_from_our_guard = server.constraint() == Some("tenant_purge_guard");
        if is_from_our_guard || (class.is_some_and(SqlClass::has_safe_messages) && !is_raised(&error)) {
            let hint = server.hint().filter(|_| class == Some(SqlClass::ObjectNotInPrerequisiteState));
            let hint = hint.map(|hint| format!(". {}", hint.trim_end_matches('.')));
            return Fault::new(kind, format!("{}{}", server.message(), hint.unwrap_or_default()));
        }
        let frames = server.r#where().unwrap_or_default().lines();
        let function = frames.filter_map(|frame| frame.strip_prefix("PL/pgSQL function ")?.split('(').next()).next();
        let source = function.map_or("PostgreSQL".to_owned(), |name| format!("the function {name}"));
        let summary = format!("{source} refused with SQLSTATE {}; the worker's log has its message", server.code());
        Fault::new(kind, summary).because(server.message())
    }
}

/// For an error that the server did not send.
fn client_fault(error: sqlx::Error) -> Fault {
    match error {
        sqlx::Error::PoolTimedOut => Fault::transient("no connection within 10 seconds"),
        sqlx::Error::Io(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => {
            Fault::transient("the connection to PostgreSQL was cut")
        }
        sqlx::Error::Io(cause) => Fault::transient(cause.to_string()),
        sqlx::Error::Tls(cause) => Fault::transient(format!("TLS failed: {cause}")),
        sqlx::Error::ColumnDecode { .. } | sqlx::Error::Decode(_) => {
            Fault::blocked("PostgreSQL's answer has an unexpected form").because(error)
        }
        other => Fault::transient("the connection to PostgreSQL failed").because(other),
    }
}
