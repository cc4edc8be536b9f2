//! Installs and upgrades the `tenant_purge` schema, and refuses one that a newer release has installed.

use sqlx::PgConnection;
use sqlx::migrate::{MigrateError, Migrator};

use crate::database::{self, Database};
use crate::domain::fault::{Fault, Result, Within};

/// A part of the schema, with its own folder under `migrations/`.
#[derive(Clone, Copy)]
pub enum Part {
    /// The tables that every participating database has.
    Local,
    /// The tables that only the control database has.
    Control,
}

impl Part {
    fn history_table(self) -> &'static str {
        match self {
            Self::Local => "tenant_purge.local_migrations",
            Self::Control => "tenant_purge.control_migrations",
        }
    }

    fn migrator(self) -> Migrator {
        let mut migrator = match self {
            Self::Local => sqlx::migrate!("migrations/local"),
            Self::Control => sqlx::migrate!("migrations/control"),
        };
        migrator.dangerous_set_table_name(self.history_table());
        // sqlx would take a session-level lock, which does not work behind a pooler. `install` takes its own.
        migrator.set_locking(false);
        migrator
    }
}

/// How the installed schema compares with this release's.
#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Missing,
    Older,
    Current,
}

pub async fn version(database: &Database, part: Part) -> Result<Version> {
    let newest = sqlx::AssertSqlSafe(format!("SELECT max(version) FROM {}", part.history_table()));
    let installed: Option<i64> = match sqlx::query_scalar(newest).fetch_one(&mut *database.begin().await?).await {
        Err(error) if database::SqlState::of(&error) == Some(database::SqlState::UndefinedTable) => None,
        other => other.within(&database.address)?,
    };
    let known = part.migrator().iter().map(|migration| migration.version).max();
    match installed {
        None => Ok(Version::Missing),
        Some(_) if installed < known => Ok(Version::Older),
        Some(_) if installed == known => Ok(Version::Current),
        Some(newer) => Err(Fault::blocked(format!(
            "the tenant_purge schema in {} has version {newer}, from a newer release; upgrade this binary",
            database.address
        ))),
    }
}

pub async fn require(database: &Database, part: Part) -> Result<()> {
    match version(database, part).await? {
        Version::Current => Ok(()),
        Version::Missing | Version::Older => Err(needs_migrating(database)),
    }
}

pub fn needs_migrating(database: &Database) -> Fault {
    let address = &database.address;
    Fault::blocked(format!(
        "the tenant_purge schema in {address} is missing or out of date; run `tenant-purge migrate`"
    ))
}

/// Runs the missing migrations, and returns whether there were any.
pub async fn install(database: &Database, part: Part) -> Result<bool> {
    if version(database, part).await? == Version::Current {
        return Ok(false);
    }
    let place = format!("cannot install the tenant_purge schema in {}", database.address);
    // `CREATE SCHEMA IF NOT EXISTS` would need the CREATE privilege even where the schema already exists.
    let create = "SELECT pg_advisory_xact_lock(hashtext('tenant_purge.migrate')); DO $$ BEGIN \
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'tenant_purge') THEN CREATE SCHEMA tenant_purge; \
        END IF; END $$";
    let migrate = async |tx: &mut PgConnection| {
        database::run(tx, create).await?;
        part.migrator().run_direct(None, tx, false).await.map_err(|error| match error {
            MigrateError::Execute(cause) | MigrateError::ExecuteMigration(cause, _) => Fault::from(cause),
            other => Fault::blocked(other.to_string()),
        })
    };
    database.around_migrations(migrate).await.within(place)?;
    Ok(true)
}
