//! The control database: the one with the tenant table, and with the control schema that holds all requests and jobs.
//!
//! A copy of production has the same rows, but must not act on them. So each transaction that makes a decision or
//! starts work first checks that this is the database that `migrate` set up.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::database::{Commit, Database, StartRole, Transaction};
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::History;
use crate::store::requests::{self, Request};
use crate::store::schema::{self, Part, Version};
use crate::store::{entries, identity};

/// Connects to the database that `DATABASE_URL` names.
pub async fn control_database() -> Result<Database> {
    let Some(url) = std::env::var("DATABASE_URL").ok().filter(|url| !url.trim().is_empty()) else {
        return Err(Fault::blocked("DATABASE_URL is not set; it names the database with the tenant table"));
    };
    let database = Database::new(url.trim(), "DATABASE_URL")?;
    database.probe().await?;
    Ok(database)
}

pub struct ControlDatabase {
    pub database: Database,
    /// The name of the deployment that the database must belong to.
    deployment: String,
}

impl ControlDatabase {
    pub fn new(database: Database, deployment: &str) -> Self {
        Self { database, deployment: deployment.to_owned() }
    }

    pub fn address(&self) -> &str {
        &self.database.address
    }

    /// Begins a transaction. Fails if the database is not set up, is a copy, or belongs to another deployment.
    pub async fn begin_checked(&self) -> Result<Transaction> {
        self.begin_checked_as(StartRole::Default, Commit::Synchronous).await
    }

    /// Begins a transaction like `begin_checked`, but with asynchronous commit. Use it for writes that are simply
    /// repeated if a server crash loses them.
    pub async fn begin_checked_asynchronous(&self) -> Result<Transaction> {
        self.begin_checked_as(StartRole::Default, Commit::Asynchronous).await
    }

    pub(super) async fn begin_checked_as(&self, start: StartRole, commit: Commit) -> Result<Transaction> {
        let mut tx = self.database.begin_as(start, commit).await?;
        identity::require(&mut tx, &self.deployment, self.address()).await?;
        Ok(tx)
    }

    /// Begins a transaction without the check for a copy. Use it to read, which must also work in a copy and before
    /// `migrate`, or to record the result of work that began with a check.
    pub async fn begin_unchecked(&self) -> Result<Transaction> {
        self.database.begin().await
    }

    /// Fails unless `migrate` has run here, and this database is not a copy.
    pub async fn require_ready(&self) -> Result<()> {
        schema::require(&self.database, Part::Control).await?;
        schema::require(&self.database, Part::Local).await?;
        self.begin_checked().await.map(drop)
    }

    pub async fn schema_version(&self) -> Result<Version> {
        schema::version(&self.database, Part::Control).await
    }

    /// Returns whether the control schema is installed. Fails if it is from an earlier release and needs `migrate`.
    pub async fn schema(&self) -> Result<ControlSchema> {
        match self.schema_version().await? {
            Version::Missing => Ok(ControlSchema::Missing),
            Version::Older => Err(schema::needs_migrating(&self.database)),
            Version::Current => Ok(ControlSchema::Installed),
        }
    }

    pub async fn is_installed(&self) -> Result<bool> {
        Ok(self.schema().await? == ControlSchema::Installed)
    }
}

/// Whether the control schema is installed. It is missing before the first `migrate`, and in a backup from before then.
/// Commands that only read must work even then, so these methods read a missing schema as an empty one.
#[derive(Clone, Copy, PartialEq)]
pub enum ControlSchema {
    Installed,
    Missing,
}

impl ControlSchema {
    /// Returns the database's copies of a tenant's ledger entries.
    pub async fn history(self, tx: &mut PgConnection, tenant: &str) -> Result<History> {
        match self {
            Self::Installed => entries::history(tx, tenant).await,
            Self::Missing => Ok(History::default()),
        }
    }

    /// Adds the database's entries for a tenant to those read from the ledger. Each may have some that the other lacks:
    /// a restore removes entries from the database, and new ones reach the ledger only when they are delivered.
    pub async fn merged_history(self, tx: &mut PgConnection, tenant: &str, from_ledger: History) -> Result<History> {
        let mut merged = from_ledger;
        merged.0.extend(self.history(tx, tenant).await?.0);
        Ok(merged)
    }

    pub async fn latest_request(self, tx: &mut PgConnection, tenant: &str) -> Result<Option<Request>> {
        match self {
            Self::Installed => requests::latest(tx, tenant).await,
            Self::Missing => Ok(None),
        }
    }

    pub async fn requests(self, tx: &mut PgConnection, ids: &[Uuid]) -> Result<Vec<Request>> {
        if self == Self::Missing || ids.is_empty() {
            return Ok(Vec::new());
        }
        requests::get_all(tx, ids).await
    }
}
