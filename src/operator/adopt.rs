//! Takes over databases that look like copies, either as the original deployment or as a new one.

use sqlx::PgConnection;

use super::install::{self, ManagedDatabase};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::request::Decision;
use crate::purge::{Deployment, copies};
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

/// Adopts the deployment's databases, and returns how many inherited requests were voided.
///
/// This also brings the schemas up to date. A backup may be of an earlier release, and `migrate` refuses it until it
/// has been adopted.
pub async fn adopt(deployment: &Deployment, adoption: Adoption, decision: &Decision) -> Result<usize> {
    let Deployment { control, ledger, .. } = deployment;
    let version = control.schema_version().await?;
    if version == Version::Missing {
        if adoption == Adoption::Copy {
            return Err(schema::needs_migrating(&control.database));
        }
        // The backup is from before the first `migrate`.
        ledger.require().await?;
        install::add_to_ledger(deployment).await?;
        install::migrate_from(deployment, version).await?;
    }
    let databases = databases_to_adopt(deployment, adoption).await?;
    match adoption {
        Adoption::Original => ledger.require().await?,
        Adoption::Copy => {
            let inherited = jobs::all_plans(&mut *control.begin_unchecked().await?).await?;
            copies::require_own_stores(deployment, &inherited)?;
            ledger.claim().await.within("a copy needs a ledger of its own")?;
        }
    }
    install::add_to_ledger(deployment).await?;
    if version == Version::Older {
        schema::install(&control.database, Part::Control).await?;
    }
    let mut voided = 0;
    // The control database comes last, because workers can start as soon as its identity is recorded.
    for ManagedDatabase { database, addresses, is_control } in databases.into_iter().rev() {
        schema::install(database, Part::Local).await?;
        let mut tx = database.begin().await?;
        identity::record(&mut tx, deployment.name(), &addresses).await?;
        if adoption == Adoption::Copy {
            authority::void_all(&mut tx).await?;
        }
        if is_control {
            let kind = match adoption {
                Adoption::Original => EventKind::AdoptedAsOriginal,
                Adoption::Copy => {
                    voided = void_inherited(&mut tx, decision).await?;
                    EventKind::AdoptedAsCopy
                }
            };
            events::add_decision(&mut tx, None, None, kind, decision).await?;
        }
        tx.commit().await?;
    }
    if version == Version::Older {
        install::upgrade_requests(deployment).await?;
    }
    Ok(voided)
}

/// Returns the databases that get a new identity, each with the addresses to record. Fails if any cannot be adopted.
async fn databases_to_adopt(deployment: &Deployment, adoption: Adoption) -> Result<Vec<ManagedDatabase<'_>>> {
    let mut all = Vec::new();
    for mut managed in install::managed_databases(deployment) {
        let Some(recorded) = managed.identity().await? else { continue };
        let address = &managed.database.address;
        let is_at_recorded_address = recorded.is_at(address);
        let owner = &recorded.deployment;
        let has_same_name = owner == deployment.name();
        let refuse = |why: String| Err(Fault::blocked(why).within(address));
        match adoption {
            Adoption::Original if !has_same_name => {
                return refuse(format!(
                    "it belongs to the deployment `{owner}`; to give it another deployment name, adopt it as a copy"
                ));
            }
            Adoption::Original if recorded.same_server => managed.addresses.extend(recorded.addresses),
            Adoption::Original => {}
            // An earlier run has adopted this one, and then failed at another database.
            Adoption::Copy if is_at_recorded_address && has_same_name && !managed.is_control => continue,
            Adoption::Copy if is_at_recorded_address => {
                return refuse(format!("this is the original of `{owner}`, not a copy"));
            }
            Adoption::Copy if has_same_name => {
                return refuse(format!("a copy needs another `deployment` than `{owner}`, and a ledger of its own"));
            }
            Adoption::Copy => {}
        }
        managed.addresses.sort();
        managed.addresses.dedup();
        all.push(managed);
    }
    Ok(all)
}

/// Voids the tokens, entries and requests that a copy has from its original. Returns the number of requests.
async fn void_inherited(tx: &mut PgConnection, decision: &Decision) -> Result<usize> {
    tokens::revoke(tx, None).await?;
    entries::void_all(tx).await?;
    jobs::mark_plans_inherited(tx).await?;
    let inherited = requests::void_all(tx).await?;
    for request in &inherited {
        events::add_decision(tx, None, Some(request.id), EventKind::Voided, decision).await?;
    }
    Ok(inherited.len())
}
