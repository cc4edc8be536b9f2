//! Sets a deployment up, and takes over a restore or a copy of one.

use crate::database::Database;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::request::Decision;
use crate::ledger::KnownDatabase;
use crate::purge::{Deployment, binding, copies, decisions, recovery};
use crate::store::schema::{self, Part, Version};
use crate::store::{authority, entries, events, identity, jobs, requests, tokens};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Adoption {
    /// The same deployment: restored, upgraded, or reached by another route
    Original,
    /// Another deployment, such as staging. Inherited requests and tokens are voided
    Copy,
}

/// Each database once, the control database first.
fn databases(deployment: &Deployment) -> Vec<(&Database, Vec<String>)> {
    let mut addresses = vec![deployment.control.address.clone(), deployment.home().1.database.address.clone()];
    addresses.dedup();
    let others = deployment.databases.iter().map(|(_, postgres)| postgres).filter(|postgres| !postgres.is_home);
    [(&deployment.control, addresses)]
        .into_iter()
        .chain(others.map(|other| (&other.database, vec![other.database.address.clone()])))
        .collect()
}

async fn recorded(database: &Database) -> Result<Option<identity::Identity>> {
    database.probe().await?;
    match schema::version(database, Part::Local).await? {
        Version::Missing => Ok(None),
        Version::Older | Version::Current => identity::read(&mut *database.begin().await?).await,
    }
}

/// Fails if a database is a copy, or the ledger is not this deployment's. Returns whether this
/// deployment is new. Writes nothing.
pub async fn inspect(deployment: &Deployment) -> Result<bool> {
    let mut is_new = false;
    for (position, (database, addresses)) in databases(deployment).into_iter().enumerate() {
        if recorded(database).await?.is_none() {
            is_new |= position == 0;
            continue;
        }
        for address in &addresses {
            identity::require(&mut *database.begin().await?, deployment.name(), address).await?;
        }
    }
    if !is_new {
        return deployment.ledger.require().await.map(|()| false);
    }
    // A copy of a backup from before the first `migrate` has no identity, so only the ledger can tell.
    if deployment.ledger.is_marked().await?
        && deployment.ledger.belongs_to_other_databases(&as_the_ledger_knows_it(&deployment.control).await?).await?
    {
        return Err(Fault::blocked(format!(
            "{} looks like a copy: the ledger was set up with another database. After a restore, run \
             `tenant-purge adopt --as original`; a copy needs another `deployment`, ledger, buckets and services",
            deployment.control.address
        )));
    }
    Ok(true)
}

async fn as_the_ledger_knows_it(control: &Database) -> Result<KnownDatabase> {
    let sql = "SELECT system_identifier::text FROM pg_control_system()";
    let system_identifier = sqlx::query_scalar(sql).fetch_one(&mut *control.begin().await?).await?;
    Ok(KnownDatabase { address: control.address.clone(), system_identifier })
}

async fn add_to_ledger(deployment: &Deployment) -> Result<()> {
    deployment.ledger.add_database(&as_the_ledger_knows_it(&deployment.control).await?).await
}

/// For a command that installs the schema by itself, before it reads any request.
pub async fn upgrade_if_older(deployment: &Deployment) -> Result<()> {
    if schema::version(&deployment.control, Part::Control).await? == Version::Older {
        migrate(deployment).await?;
    }
    Ok(())
}

/// Returns whether anything was installed.
pub async fn migrate(deployment: &Deployment) -> Result<bool> {
    let changed = install(deployment).await?;
    deployment.publish().await?;
    Ok(changed)
}

/// `migrate`, for a database that is bound to another tenant table.
pub async fn rebind(deployment: &Deployment, decision: &Decision) -> Result<bool> {
    let changed = install(deployment).await?;
    binding::rebind(deployment, decision).await?;
    deployment.publish().await?;
    Ok(changed)
}

async fn install(deployment: &Deployment) -> Result<bool> {
    if inspect(deployment).await? {
        // Before the identity is recorded, after which a ledger without a mark is an error.
        deployment.ledger.claim().await?;
    }
    let version = schema::version(&deployment.control, Part::Control).await?;
    if version == Version::Older {
        binding::require_no_other_purges(deployment).await?;
    }
    if version != Version::Current {
        add_to_ledger(deployment).await?;
    }
    let mut changed = schema::install(&deployment.control, Part::Control).await?;
    for (database, addresses) in databases(deployment) {
        changed |= schema::install(database, Part::Local).await?;
        let mut tx = database.begin().await?;
        if identity::read(&mut tx).await?.is_none() {
            identity::record(&mut tx, deployment.name(), &addresses).await?;
        }
        tx.commit().await?;
    }
    if version == Version::Older {
        take_over_requests(deployment).await?;
    }
    Ok(changed)
}

/// Does for an earlier release's scheduled requests what is now done as each is made.
async fn take_over_requests(deployment: &Deployment) -> Result<()> {
    let mut tx = deployment.begin().await?;
    for request in requests::without_an_entry(&mut tx).await? {
        decisions::record_request(deployment, &mut tx, &request).await?;
    }
    for request in requests::unconfirmed(&mut tx).await? {
        let why = request.unconfirmed.clone().unwrap_or_default();
        recovery::ask_for_confirmation(deployment, &mut tx, &request, &why).await?;
    }
    Ok(tx.commit().await?)
}

/// Returns how many inherited requests were voided. A backup may be of an earlier release, and `migrate`
/// refuses it until it is adopted, so this brings the schemas up to date.
pub async fn adopt(deployment: &Deployment, adoption: Adoption, decision: &Decision) -> Result<usize> {
    let version = schema::version(&deployment.control, Part::Control).await?;
    if version == Version::Missing {
        if adoption == Adoption::Copy {
            return Err(schema::needs_migrating(&deployment.control));
        }
        // The backup is from before the first `migrate`.
        deployment.ledger.require().await?;
        add_to_ledger(deployment).await?;
        migrate(deployment).await?;
    }
    let mut adoptees = Vec::new();
    for (database, mut addresses) in databases(deployment) {
        let Some(known) = recorded(database).await? else { continue };
        let (is_in_place, same_name) = (known.is_at(&database.address), known.deployment == deployment.name());
        let refuse = |why: String| Err(Fault::blocked(why).within(&database.address));
        match adoption {
            Adoption::Original if !same_name => {
                return refuse(format!(
                    "it belongs to the deployment `{}`; to give it another, adopt it as a copy",
                    known.deployment
                ));
            }
            Adoption::Original if known.same_server => addresses.extend(known.addresses),
            Adoption::Original => {}
            // Adopted by an earlier run, which then failed at another database.
            Adoption::Copy if is_in_place && same_name && !std::ptr::eq(database, &deployment.control) => continue,
            Adoption::Copy if is_in_place => {
                return refuse(format!("this is the original of `{}`, not a copy", known.deployment));
            }
            Adoption::Copy if same_name => {
                return refuse(format!(
                    "a copy needs another `deployment` than `{}`, and a ledger of its own",
                    known.deployment
                ));
            }
            Adoption::Copy => {}
        }
        addresses.sort();
        addresses.dedup();
        adoptees.push((database, addresses));
    }
    match adoption {
        Adoption::Original => deployment.ledger.require().await?,
        Adoption::Copy => {
            copies::require_own_stores(deployment, &jobs::all_plans(&mut *deployment.control.begin().await?).await?)?;
            deployment.ledger.claim().await.within("a copy needs a ledger of its own")?;
        }
    }
    add_to_ledger(deployment).await?;
    schema::install(&deployment.control, Part::Control).await?;
    let mut voided = 0;
    // The control database last, since it is what lets workers start.
    for (database, addresses) in adoptees.into_iter().rev() {
        schema::install(database, Part::Local).await?;
        let mut tx = database.begin().await?;
        identity::record(&mut tx, deployment.name(), &addresses).await?;
        if adoption == Adoption::Copy {
            authority::void_all(&mut tx).await?;
        }
        if std::ptr::eq(database, &deployment.control) {
            if adoption == Adoption::Copy {
                voided = disinherit(&mut tx, decision).await?;
            }
            let kind = match adoption {
                Adoption::Original => EventKind::AdoptedAsOriginal,
                Adoption::Copy => EventKind::AdoptedAsCopy,
            };
            events::add_decision(&mut tx, None, None, kind, decision).await?;
        }
        tx.commit().await?;
    }
    if version == Version::Older {
        take_over_requests(deployment).await?;
    }
    Ok(voided)
}

async fn disinherit(tx: &mut sqlx::PgConnection, decision: &Decision) -> Result<usize> {
    tokens::revoke(tx, None).await?;
    entries::void_all(tx).await?;
    jobs::mark_plans_inherited(tx).await?;
    let inherited = requests::void_all(tx).await?;
    for request in &inherited {
        events::add_decision(tx, None, Some(request.id), EventKind::Voided, decision).await?;
    }
    Ok(inherited.len())
}
