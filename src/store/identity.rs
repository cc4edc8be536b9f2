//! Records a database's server and addresses, so that a copy of it can be told from the original.

use sqlx::PgConnection;

use crate::domain::fault::{Fault, Result};
use crate::domain::text::list;

#[derive(sqlx::FromRow)]
pub struct Identity {
    pub deployment: String,
    /// The addresses (host, port and name) by which the database was known when it was set up or adopted.
    pub addresses: Vec<String>,
    /// Whether the server's system identifier is still the recorded one.
    pub same_server: bool,
}

impl Identity {
    pub fn is_at(&self, address: &str) -> bool {
        self.same_server && self.addresses.iter().any(|known| known == address)
    }
}

pub async fn read(connection: &mut PgConnection) -> Result<Option<Identity>> {
    let sql = "SELECT deployment, addresses, i.system_identifier = s.system_identifier AS same_server
               FROM tenant_purge.identity i, pg_control_system() s";
    Ok(sqlx::query_as(sql).fetch_optional(connection).await?)
}

/// Fails if the database is not set up, looks like a copy, or belongs to another deployment. This must pass before
/// anything is removed or written to the ledger.
pub async fn require(connection: &mut PgConnection, deployment: &str, address: &str) -> Result<()> {
    let Some(identity) = read(connection).await? else {
        return Err(Fault::blocked(format!("{address} is not set up; run `tenant-purge migrate`")));
    };
    if !identity.is_at(address) {
        let server = if identity.same_server { "" } else { " on another server" };
        return Err(Fault::blocked(format!(
            "{address} looks like a copy: it was set up as {}{server}. After a restore, an upgrade or a new route, \
             run `tenant-purge adopt --as original`; for a copy, change `deployment` and run \
             `tenant-purge adopt --as copy`",
            list(&identity.addresses)
        )));
    }
    if identity.deployment != deployment {
        return Err(Fault::blocked(format!(
            "{address} belongs to the deployment `{}`, and the configuration says `{deployment}`",
            identity.deployment
        )));
    }
    Ok(())
}

pub async fn record(connection: &mut PgConnection, deployment: &str, addresses: &[String]) -> Result<()> {
    sqlx::query(
        "INSERT INTO tenant_purge.identity (deployment, system_identifier, addresses)
         SELECT $1, system_identifier, $2 FROM pg_control_system()
         ON CONFLICT (only_row) DO UPDATE
         SET deployment = $1, system_identifier = excluded.system_identifier, addresses = $2",
    )
    .bind(deployment)
    .bind(addresses)
    .execute(connection)
    .await?;
    Ok(())
}

/// Returns the number that `initdb` gave the server. A server restored from a physical backup has the same one, and a
/// server loaded from a dump has another.
pub async fn system_identifier(connection: &mut PgConnection) -> Result<String> {
    Ok(sqlx::query_scalar("SELECT system_identifier::text FROM pg_control_system()").fetch_one(connection).await?)
}
