//! Sorts PostgreSQL's errors, and keeps row values out of their summaries.

use sqlx::postgres::PgDatabaseError;

use crate::domain::fault::{Fault, FaultKind};

fn from_server(error: &sqlx::Error) -> Option<&PgDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

/// The SQLSTATE, or nothing for an error that is not the server's.
pub fn code(error: &sqlx::Error) -> &str {
    from_server(error).map_or("", PgDatabaseError::code)
}

/// Whether the application's own code raised it, in its own words.
pub fn is_raised(error: &sqlx::Error) -> bool {
    from_server(error).and_then(PgDatabaseError::routine) == Some("exec_stmt_raise")
}

impl From<sqlx::Error> for Fault {
    fn from(error: sqlx::Error) -> Self {
        let Some(server) = from_server(&error) else {
            return match error {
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
            };
        };
        let code = server.code();
        if matches!(code, "26000" | "42P05") {
            return Fault::blocked(
                "a pooler has mixed up prepared statements; add `statement-cache-capacity=0` to the database's URL",
            );
        }
        let class = code.get(..2).unwrap_or(code);
        let passing =
            matches!(class, "08" | "25" | "28" | "40" | "53" | "57" | "58") || matches!(code, "55P03" | "55006");
        let kind = if passing { FaultKind::Transient } else { FaultKind::Blocked };
        // These classes name only objects. Others quote values, as any error's detail may.
        let names_only = passing || matches!(class, "0A" | "23" | "27" | "3D" | "3F" | "42" | "54" | "55");
        let by_our_guard = server.constraint() == Some("tenant_purge_guard");
        if by_our_guard || (names_only && !is_raised(&error)) {
            let hint = server.hint().filter(|_| class == "55").map(|hint| format!(". {}", hint.trim_end_matches('.')));
            return Fault::new(kind, format!("{}{}", server.message(), hint.unwrap_or_default()));
        }
        let frames = server.r#where().unwrap_or_default().lines();
        let function = frames.filter_map(|frame| frame.strip_prefix("PL/pgSQL function ")?.split('(').next()).next();
        let source = function.map_or("PostgreSQL".to_owned(), |name| format!("the function {name}"));
        Fault::new(kind, format!("{source} refused with SQLSTATE {code}; the worker's log has its message"))
            .because(server.message())
    }
}
