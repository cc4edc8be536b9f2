//! Reads the facts from which `domain::gate` decides a tenant's standing.

use sqlx::PgConnection;

use super::{ControlSchema, binding};
use crate::domain::fault::Result;
use crate::domain::gate::{self, Deletion, History};
use crate::domain::request::{Standing, State};
use crate::domain::tenant::TenantKey;
use crate::store::tenant_table::TenantTable;

/// Returns the standing of the tenant that has this tenant key, or `None` if the key names no tenant.
pub async fn standing(
    tenants: &TenantTable,
    tx: &mut PgConnection,
    key: &TenantKey,
    history: &History,
    schema: ControlSchema,
) -> Result<Option<Standing>> {
    let latest = schema.latest_request(tx, &key.to_string()).await?;
    let mut state = latest.as_ref().map(|request| request.state);
    if let Some(open) = latest.filter(|request| request.state.is_open()) {
        let is_withdrawn = open.state == State::Scheduled && history.withdrawal(open.id).is_some();
        if is_withdrawn || tenants.is_about_another(tx, &open).await? {
            state = Some(State::Cancelled);
        }
    }
    let mut deletions = Vec::new();
    for deletion in binding::own_deletions(tenants, tx, schema, history).await? {
        let fingerprint = &deletion.entry.fingerprint;
        let removed_row =
            deletion.request.is_some_and(|request| request.state == State::Completed && !request.keeps_row());
        deletions.push(Deletion {
            fingerprint_match: tenants.compare_fingerprint(tx, key, fingerprint).await?,
            is_known: fingerprint.columns.is_empty() && removed_row,
        });
    }
    let has_row = tenants.find(tx, key).await?.is_some();
    Ok(gate::standing(has_row, state, &deletions))
}
