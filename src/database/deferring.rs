//! Collects statements such as `SET LOCAL`, and sends them in one round trip just before the next query.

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

    /// The statement runs, and may fail, when the connection is next used. It is dropped if that never happens.
    pub fn defer(&mut self, sql: impl Into<String>) {
        self.deferred.push(sql.into());
    }

    /// Sends the deferred statements, and returns the connection.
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
