//! Sends the statements that only set a transaction up in one round trip, before the next that matters.

use sqlx::PgConnection;

use super::run;

pub struct Deferring<'a> {
    connection: &'a mut PgConnection,
    deferred: Vec<String>,
}

impl<'a> Deferring<'a> {
    pub fn new(connection: &'a mut PgConnection) -> Self {
        Self { connection, deferred: Vec::new() }
    }

    /// It runs, and may fail, when the connection is next used. If that never is, it does not.
    pub fn defer(&mut self, sql: impl Into<String>) {
        self.deferred.push(sql.into());
    }

    pub async fn ready(&mut self) -> sqlx::Result<&mut PgConnection> {
        if !self.deferred.is_empty() {
            run(self.connection, std::mem::take(&mut self.deferred).join("; ")).await?;
        }
        Ok(self.connection)
    }

    pub async fn run(&mut self, sql: impl Into<String>) -> sqlx::Result<()> {
        self.defer(sql);
        self.ready().await.map(drop)
    }
}
