//! Sets a deployment up: installs or upgrades its schemas, records each database's identity, and marks the ledger.

use crate::database::Database;
use crate::domain::fault::{Fault, Result};
use crate::domain::request::Decision;
use crate::ledger::KnownDatabase;
use crate::purge::{ControlDatabase, Deployment, binding, decisions, recovery};
use crate::store::identity::{self, Identity};
use crate::store::requests;
use crate::store::schema::{self, Part, Version};

/// A database that has the local schema and an identity, or gets them from `migrate`.
pub(super) struct ManagedDatabase<'a> {
    pub database: &'a Database,
    /// Each address by which this configuration reaches it.
    pub addresses: Vec<String>,
    pub is_control: bool,
}

impl ManagedDatabase<'_> {
    /// Returns the identity that `migrate` has recorded, if it has run there.
    pub async fn identity(&self) -> Result<Option<Identity>> {
        self.database.probe().await?;
        match schema::version(self.database, Part::Local).await? {
            Version::Missing => Ok(None),
            Version::Older | Version::Current => identity::read(&mut *self.database.begin().await?).await,
        }
    }
}

/// Returns each of the deployment's databases once, the control database first.
pub(super) fn managed_databases(deployment: &Deployment) -> Vec<ManagedDatabase<'_>> {
    let Deployment { control, participants, .. } = deployment;
    let mut addresses = vec![control.address().to_owned(), participants.tenant_database.address().to_owned()];
    addresses.dedup();
    let mut all = vec![ManagedDatabase { database: &control.database, addresses, is_control: true }];
    for (_, bookkeeping) in participants.other_bookkeeping() {
        let database = bookkeeping.database();
        all.push(ManagedDatabase { database, addresses: vec![database.address.clone()], is_control: false });
    }
    all
}

/// Checks a deployment without writing anything, and returns whether it is new. Fails if a database is a copy, or if
/// the ledger belongs to another deployment.
pub async fn inspect(deployment: &Deployment) -> Result<bool> {
    let Deployment { control, ledger, .. } = deployment;
    let mut is_new = false;
    for managed in managed_databases(deployment) {
        if managed.identity().await?.is_none() {
            is_new |= managed.is_control;
            continue;
        }
        for address in &managed.addresses {
            identity::require(&mut *managed.database.begin().await?, deployment.name(), address).await?;
        }
    }
    if !is_new {
        ledger.require().await?;
        return Ok(false);
    }
    // A database restored from a backup taken before the first `migrate` has no identity, so only the ledger can show
    // that it is a copy.
    if ledger.is_marked().await? && ledger.belongs_to_other_databases(&identity_for_ledger(control).await?).await? {
        return Err(Fault::blocked(format!(
            "{} looks like a copy: the ledger was set up with another database. After a restore, run \
             `tenant-purge adopt --as original`; a copy needs another `deployment`, ledger, buckets and services",
            control.address()
        )));
    }
    Ok(true)
}

async fn identity_for_ledger(control: &ControlDatabase) -> Result<KnownDatabase> {
    let system_identifier = identity::system_identifier(&mut *control.begin_unchecked().await?).await?;
    Ok(KnownDatabase { address: control.address().to_owned(), system_identifier })
}

/// Records in the ledger that it belongs to this control database.
pub(super) async fn add_to_ledger(deployment: &Deployment) -> Result<()> {
    deployment.ledger.add_database(&identity_for_ledger(&deployment.control).await?).await
}

/// Migrates an earlier release's schema, and leaves a missing one alone. A command that installs the schema by itself
/// calls this before it reads any request.
pub async fn upgrade_if_older(deployment: &Deployment) -> Result<()> {
    if deployment.control.schema_version().await? == Version::Older {
        migrate_from(deployment, Version::Older).await?;
    }
    Ok(())
}

/// Installs or upgrades the deployment's schemas, and returns whether anything was installed.
pub async fn migrate(deployment: &Deployment) -> Result<bool> {
    migrate_from(deployment, deployment.control.schema_version().await?).await
}

/// Migrates a deployment whose control schema is known to have this `version`.
pub(super) async fn migrate_from(deployment: &Deployment, version: Version) -> Result<bool> {
    let changed = install(deployment, version).await?;
    deployment.publish().await?;
    Ok(changed)
}

/// Migrates a database that is bound to another tenant table, and binds it to this configuration's.
pub async fn rebind(deployment: &Deployment, decision: &Decision) -> Result<bool> {
    let changed = install(deployment, deployment.control.schema_version().await?).await?;
    binding::rebind(deployment, decision).await?;
    deployment.publish().await?;
    Ok(changed)
}

async fn install(deployment: &Deployment, version: Version) -> Result<bool> {
    let is_new = inspect(deployment).await?;
    if is_new {
        // The ledger is marked first, because once the identity is recorded, a ledger without a mark is an error.
        deployment.ledger.claim().await?;
    }
    if version == Version::Older {
        binding::require_no_other_purges(&deployment.control, &deployment.tenants).await?;
    }
    let mut changed = false;
    if version != Version::Current {
        add_to_ledger(deployment).await?;
        changed = schema::install(&deployment.control.database, Part::Control).await?;
    }
    for ManagedDatabase { database, addresses, .. } in managed_databases(deployment) {
        changed |= schema::install(database, Part::Local).await?;
        let mut tx = database.begin().await?;
        if identity::read(&mut tx).await?.is_none() {
            identity::record(&mut tx, deployment.name(), &addresses).await?;
        }
        tx.commit().await?;
    }
    if version == Version::Older {
        upgrade_requests(deployment).await?;
    }
    Ok(changed)
}

/// Gives an earlier release's scheduled requests their ledger entries, and announces those that wait for an operator.
pub(super) async fn upgrade_requests(deployment: &Deployment) -> Result<()> {
    let mut tx = deployment.control.begin_checked().await?;
    for request in requests::without_an_entry(&mut tx).await? {
        decisions::record_request(deployment.name(), &mut tx, &request).await?;
    }
    for request in requests::unconfirmed(&mut tx).await? {
        let why = request.unconfirmed.as_deref().unwrap_or_default();
        recovery::ask_for_confirmation(&deployment.receivers, &mut tx, &request, why).await?;
    }
    Ok(tx.commit().await?)
}
