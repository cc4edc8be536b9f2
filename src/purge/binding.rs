//! Binds a database to one tenant table. A request names its tenant by a key alone, so under a configuration
//! with another table it would purge an unrelated tenant.

use sqlx::PgConnection;
use uuid::Uuid;

use super::Deployment;
use crate::config::canonical_table_name;
use crate::domain::entry::Entry;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::History;
use crate::domain::request::Decision;
use crate::domain::text::list;
use crate::store::requests::{self, Request};
use crate::store::{entries, events, settings};

/// The table and key column that the database is bound to, if they are not this configuration's.
async fn other_column(deployment: &Deployment, tx: &mut PgConnection) -> Result<Option<String>> {
    Ok(settings::tenant_column(tx).await?.filter(|bound| *bound != deployment.tenants.column()))
}

pub async fn require(deployment: &Deployment, tx: &mut PgConnection) -> Result<()> {
    let Some(bound) = other_column(deployment, tx).await? else { return Ok(()) };
    Err(Fault::blocked(format!(
        "the tenants of {} are {bound}, and this configuration's are {}. A database has one [tenants] table, \
         so use the configuration that has that one. If it was renamed, or is the wrong one, run \
         `tenant-purge migrate --rebind --reason REASON`",
        deployment.control.address,
        deployment.tenants.column()
    )))
}

/// Before the upgrade from a release that had no binding, while that release can still finish another table's purges.
pub async fn require_no_other_purges(deployment: &Deployment) -> Result<()> {
    let sql = "SELECT tenant, p.body #>> '{sections, tenants, table}' FROM tenant_purge.requests r
               JOIN tenant_purge.jobs j ON j.id = r.job_id JOIN tenant_purge.plans p ON p.digest = j.plan
               WHERE r.state IN ('executing', 'failed')";
    let open: Vec<(String, String)> = sqlx::query_as(sql).fetch_all(&mut *deployment.control.begin().await?).await?;
    match open.iter().find(|(_, table)| canonical_table_name(table) != deployment.tenants.config.table) {
        None => Ok(()),
        Some((tenant, table)) => Err(Fault::blocked(format!(
            "the purge of key {tenant} of {table} is under way, and a database now has one [tenants] table. Finish that \
             purge with the earlier release and its own configuration, and then upgrade"
        ))),
    }
}

/// The deletions under a key, less those that are known to be about another table.
pub async fn own_deletions<'h>(
    deployment: &Deployment,
    tx: &mut PgConnection,
    history: &'h History,
) -> Result<Vec<&'h Entry>> {
    let mut deletions = history.deletions();
    let ids: Vec<Uuid> = deletions.iter().filter_map(|deletion| deletion.request).collect();
    if !ids.is_empty() {
        let mut others = requests::get_all(tx, &ids).await?;
        others.retain(|request| deployment.tenants.require_same_table(request).is_err());
        deletions.retain(|deletion| others.iter().all(|other| deletion.request != Some(other.id)));
    }
    Ok(deletions)
}

/// Binds the database to this configuration's tenant table and key. If those are the earlier ones under new names, all
/// that is on record follows. Otherwise nothing may stand under the earlier keys, which now name other tenants.
pub async fn rebind(deployment: &Deployment, decision: &Decision) -> Result<()> {
    let (tenants, mut tx) = (&deployment.tenants, deployment.begin().await?);
    settings::lock(&mut tx).await?;
    let Some(earlier) = other_column(deployment, &mut tx).await? else { return Ok(()) };
    let own = tenants.column();
    let own_key_column = (tenants.oid(&mut tx).await?, tenants.config.key.clone());
    if settings::key_column_now(&mut tx).await? == Some(own_key_column) {
        requests::rename_tenant_column(&mut tx, &earlier, &own).await?;
    } else {
        let obstacles = decisions_under_other_keys(deployment, &mut tx).await?;
        if !obstacles.is_empty() {
            return Err(Fault::blocked(format!(
                "{own} is not {earlier} under a new name, so these would be taken for other tenants': {}. With the \
                 earlier configuration, finish or `cancel` each request, `release` each hold, and `ledger revoke` each \
                 deletion. Or start afresh: drop the schema tenant_purge, and use another `deployment` and ledger",
                list(obstacles)
            )));
        }
    }
    tenants.publish(&mut tx, deployment.limits().grace_period).await?;
    events::add_decision(&mut tx, None, None, EventKind::Rebound, &decision.about(&format!("from {earlier} to {own}")))
        .await?;
    Ok(tx.commit().await?)
}

/// Describes the open requests, holds and deletions that may be about another table than this configuration's.
async fn decisions_under_other_keys(deployment: &Deployment, tx: &mut PgConnection) -> Result<Vec<String>> {
    let is_own = |request: &Request| request.tenant_column == Some(deployment.tenants.column());
    let mut all = Vec::new();
    // A request that is bound to no table waits for an operator in any case.
    for open in requests::recent(tx, 0).await?.iter().filter(|open| open.tenant_column.is_some() && !is_own(open)) {
        all.push(format!("the request for {}", open.tenant));
    }
    all.extend(entries::holds(tx).await?.into_iter().map(|(tenant, _)| format!("the hold on {tenant}")));
    for tenant in entries::deleted(tx).await? {
        let history = entries::history(tx, &tenant).await?;
        let ids: Vec<Uuid> = history.deletions().iter().filter_map(|deletion| deletion.request).collect();
        if requests::get_all(tx, &ids).await?.iter().filter(|request| is_own(request)).count() < ids.len() {
            all.push(format!("the deletion of {tenant}"));
        }
    }
    Ok(all)
}
