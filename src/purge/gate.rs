//! Gathers what `domain::gate` decides a standing from.

use sqlx::PgConnection;

use super::{Deployment, binding};
use crate::domain::fault::Result;
use crate::domain::gate::{self, Deletion, History};
use crate::domain::request::{Standing, State};
use crate::domain::tenant::TenantKey;
use crate::store::requests;

/// `is_installed`: the control schema is there, which after a restore it may not be.
pub async fn standing(
    deployment: &Deployment,
    tx: &mut PgConnection,
    key: &TenantKey,
    history: &History,
    is_installed: bool,
) -> Result<Option<Standing>> {
    let tenants = &deployment.tenants;
    let latest = if is_installed { requests::latest(tx, &key.to_string()).await? } else { None };
    let mut request = latest.as_ref().map(|request| request.state);
    if let Some(open) = latest.filter(|request| request.state.is_open()) {
        let is_withdrawn = open.state == State::Scheduled && history.withdrawal(open.id).is_some();
        if is_withdrawn || tenants.is_about_another(tx, &open).await? {
            request = Some(State::Cancelled);
        }
    }
    let mut deletions = Vec::new();
    let entries =
        if is_installed { binding::own_deletions(deployment, tx, history).await? } else { history.deletions() };
    for entry in entries {
        let is_known = is_installed
            && entry.fingerprint.columns.is_empty()
            && requests::get_all(tx, entry.request.as_slice())
                .await?
                .iter()
                .any(|known| known.state == State::Completed && !known.keeps_row());
        deletions
            .push(Deletion { likeness: tenants.compare_fingerprint(tx, key, &entry.fingerprint).await?, is_known });
    }
    Ok(gate::standing(tenants.find(tx, key).await?.is_some(), request, &deletions))
}
