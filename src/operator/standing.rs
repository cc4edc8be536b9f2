//! The standing gate: tells the application whether a tenant is active, scheduled, deleting or deleted.

use serde::Serialize;

use super::known_tenant::canonical_key;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::History;
use crate::domain::request::Standing;
use crate::purge::{ControlSchema, Deployment, gate};

#[derive(Serialize, utoipa::ToSchema)]
pub struct Gate {
    pub tenant: String,
    pub standing: Standing,
}

/// Returns a tenant's standing. While the ledger cannot be read, this answers only if the database alone says that the
/// tenant is deleting or deleted. Any other answer could let a restored tenant in.
pub async fn standing(deployment: &Deployment, typed: &str) -> Result<Gate> {
    let Deployment { control, tenants, ledger, .. } = deployment;
    let schema = control.schema().await?;
    let key = canonical_key(tenants, &mut *control.begin_unchecked().await?, typed).await?;
    let tenant = key.to_string();
    let is_new_deployment = schema == ControlSchema::Missing && !ledger.is_marked().await?;
    let ledger_read = if is_new_deployment { Ok(History::default()) } else { ledger.history(&tenant).await };
    let (from_ledger, ledger_fault) = match ledger_read {
        Ok(history) => (history, None),
        Err(fault) => (History::default(), Some(fault)),
    };
    let mut tx = control.begin_unchecked().await?;
    let history = schema.merged_history(&mut tx, &tenant, from_ledger).await?;
    let standing = gate::standing(tenants, &mut tx, &key, &history, schema).await?;
    let is_locked_out = matches!(standing, Some(Standing::Deleting | Standing::Deleted));
    if !is_locked_out && let Some(fault) = ledger_fault {
        return Err(Fault::transient(fault.summary));
    }
    Ok(Gate { tenant, standing: standing.ok_or_else(|| tenants.unknown_tenant(&key))? })
}
