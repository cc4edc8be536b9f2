//! The standing gate, and lifting it for a tenant that was deleted by mistake.

use serde::Serialize;
use sqlx::PgConnection;

use crate::domain::entry::{Entry, Kind};
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::{History, Likeness};
use crate::domain::request::{Decision, Standing};
use crate::domain::tenant::TenantKey;
use crate::purge::{Deployment, debts, decisions, gate, retention};
use crate::store::{entries, events, requests, settings, standings};

#[derive(Serialize, utoipa::ToSchema)]
pub struct Gate {
    pub tenant: String,
    pub standing: Standing,
}

/// The key as its row spells it, if it has one.
pub async fn spell(deployment: &Deployment, tx: &mut PgConnection, typed: &str) -> Result<TenantKey> {
    let key = deployment.tenants.parse(typed)?;
    Ok(deployment.tenants.find(tx, &key).await?.map_or(key, |row| row.key))
}

/// While the ledger cannot be read, this fails rather than let a restored tenant in, unless the
/// database alone has reason to refuse.
pub async fn standing(deployment: &Deployment, typed: &str) -> Result<Gate> {
    let is_installed = deployment.is_installed().await?;
    let key = spell(deployment, &mut *deployment.control.begin().await?, typed).await?;
    let from_ledger = match !is_installed && !deployment.ledger.is_marked().await? {
        true => Ok(History::default()),
        false => deployment.ledger.history(&key.to_string()).await,
    };
    let mut tx = deployment.control.begin().await?;
    let mut history =
        if is_installed { entries::history(&mut tx, &key.to_string()).await? } else { History::default() };
    let unread = from_ledger.map(|found| history.0.extend(found.0)).err();
    match (gate::standing(deployment, &mut tx, &key, &history, is_installed).await?, unread) {
        (Some(standing @ (Standing::Deleting | Standing::Deleted)), _) | (Some(standing), None) => {
            Ok(Gate { tenant: key.to_string(), standing })
        }
        (_, Some(fault)) => Err(Fault::passing(fault.summary)),
        (None, None) => Err(deployment.tenants.unknown(&key)),
    }
}

/// Revokes the deletions of the tenant that has this key now, or all under the key if none has.
pub async fn revoke(deployment: &Deployment, typed: &str, decision: &Decision) -> Result<Vec<Entry>> {
    let key = spell(deployment, &mut *deployment.begin().await?, typed).await?;
    let tenant = key.to_string();
    decisions::catch_up(deployment, &tenant).await?;
    let mut tx = deployment.begin().await?;
    standings::lock(&mut tx, &tenant).await?;
    if requests::latest(&mut tx, &tenant).await?.is_some_and(|request| request.state.is_under_way()) {
        return Err(Fault::blocked(format!(
            "tenant {tenant} is being deleted, and a purge only goes forward; `hold` stops it where it is"
        )));
    }
    let mut revoked = Vec::new();
    for deletion in entries::history(&mut tx, &tenant).await?.deletions() {
        if deployment.tenants.likeness(&mut tx, &key, &deletion.fingerprint).await? != Likeness::Different {
            let entry = decisions::entry(
                deployment,
                Kind::Revoked,
                &tenant,
                &deletion.fingerprint,
                decision,
                settings::now(&mut tx).await?,
            );
            revoked.push(Entry { request: deletion.request, ..entry });
        }
    }
    if revoked.is_empty() {
        return Err(Fault::blocked(format!("the ledger holds no deletion of tenant {tenant} to revoke")).not_found());
    }
    for entry in &revoked {
        decisions::record(&mut tx, entry.clone()).await?;
    }
    retention::revoke(deployment, &mut tx, &tenant, decision).await?;
    entries::set_restored(&mut tx, &tenant, false).await?;
    events::decided(&mut tx, Some(&tenant), None, "revoked", decision).await?;
    tx.commit().await?;
    debts::pay_ledger(deployment, &tenant).await?;
    decisions::withdraw(deployment, &tenant).await?;
    Ok(revoked)
}
