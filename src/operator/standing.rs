//! The standing gate.

use serde::Serialize;
use sqlx::PgConnection;

use crate::domain::fault::{Fault, Result};
use crate::domain::gate::History;
use crate::domain::request::Standing;
use crate::domain::tenant::TenantKey;
use crate::purge::{Deployment, gate};
use crate::store::entries;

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
        (_, Some(fault)) => Err(Fault::transient(fault.summary)),
        (None, None) => Err(deployment.tenants.unknown_tenant(&key)),
    }
}
