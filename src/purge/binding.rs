//! Binds a database to one tenant table. A request names its tenant by a key alone, so under a configuration
//! with another table it would purge an unrelated tenant.

use sqlx::PgConnection;

use super::{Deployment, recovery};
use crate::domain::fault::{Fault, Result};
use crate::domain::request::{Decision, State};
use crate::domain::text::list;
use crate::store::{events, requests, settings, standings};

/// The table and key column that the database is bound to, if they are not this configuration's.
async fn other_column(deployment: &Deployment, tx: &mut PgConnection) -> Result<Option<(String, String)>> {
    let bound = settings::tenant_table(tx).await?;
    Ok(bound.filter(|(table, key)| format!("{table}.{key}") != deployment.tenants.column()))
}

pub async fn require(deployment: &Deployment, tx: &mut PgConnection) -> Result<()> {
    let Some((table, key)) = other_column(deployment, tx).await? else { return Ok(()) };
    Err(Fault::blocked(format!(
        "the tenants of {} are {table}.{key}, and this configuration's are {}. A database has one [tenants] table, \
         so use the configuration that has that one. If it was renamed, or is the wrong one, run \
         `tenant-purge migrate --rebind --reason REASON`",
        deployment.control.address,
        deployment.tenants.column()
    )))
}

/// Binds the database to this configuration's tenant table instead. The requests about the earlier one follow if
/// that is gone, since it has then been renamed. Otherwise each scheduled one waits for an operator.
pub async fn rebind(deployment: &Deployment, decision: &Decision) -> Result<()> {
    let mut tx = deployment.begin().await?;
    settings::lock(&mut tx).await?;
    let Some((table, key)) = other_column(deployment, &mut tx).await? else { return Ok(()) };
    let (earlier, own) = (format!("{table}.{key}"), deployment.tenants.column());
    let sql = "SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2 AND NOT attisdropped";
    if sqlx::query(sql).bind(&table).bind(&key).fetch_optional(&mut *tx).await?.is_none() {
        requests::rename_tenant_column(&mut tx, &earlier, &own).await?;
    }
    let mut open = requests::recent(&mut tx, 0).await?;
    open.retain(|request| request.tenant_column.as_ref().is_some_and(|column| *column != own));
    let under_way: Vec<&String> =
        open.iter().filter(|request| request.state.is_under_way()).map(|request| &request.tenant).collect();
    if !under_way.is_empty() {
        return Err(Fault::blocked(format!(
            "purges of {earlier} are under way, for the keys {}; finish them with their own configuration first",
            list(under_way)
        )));
    }
    for request in open.iter().filter(|request| request.state == State::Scheduled) {
        standings::lock(&mut tx, &request.tenant).await?;
        requests::unbind(&mut tx, request.id).await?;
        let why = format!("it was made while this database's tenants were {earlier}");
        recovery::ask_for_confirmation(deployment, &mut tx, request, &why).await?;
    }
    deployment.tenants.publish(&mut tx, deployment.limits().grace_period).await?;
    events::decided(&mut tx, None, None, "rebound", &decision.about(&format!("from {earlier} to {own}"))).await?;
    Ok(tx.commit().await?)
}
