//! Binds the control database to one tenant table.
//!
//! A request names its tenant by the tenant key alone. Under a configuration with another table, the same request would
//! purge an unrelated tenant.

use sqlx::PgConnection;
use uuid::Uuid;

use super::{ControlDatabase, ControlSchema, Deployment};
use crate::config::canonical_table_name;
use crate::domain::entry::Entry;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::History;
use crate::domain::request::Decision;
use crate::domain::text::list;
use crate::store::requests::{self, Request};
use crate::store::tenant_table::TenantTable;
use crate::store::{entries, events, jobs, settings};

/// Returns the table and key column that the database is bound to, if they are not those of `tenants`.
async fn conflicting_binding(tenants: &TenantTable, tx: &mut PgConnection) -> Result<Option<String>> {
    Ok(settings::tenant_column(tx).await?.filter(|bound| *bound != tenants.column()))
}

/// Fails if the database is bound to another table or key column than `tenants`.
pub async fn require(control: &ControlDatabase, tenants: &TenantTable, tx: &mut PgConnection) -> Result<()> {
    let Some(bound) = conflicting_binding(tenants, tx).await? else { return Ok(()) };
    Err(Fault::blocked(format!(
        "the tenants of {} are {bound}, and this configuration's are {}. A database has one [tenants] table, \
         so use the configuration that has that one. If it was renamed, or is the wrong one, run \
         `tenant-purge migrate --rebind --reason REASON`",
        control.address(),
        tenants.column()
    )))
}

/// Fails while a purge of a tenant from another tenant table is under way. Earlier releases allowed several tenant
/// tables in one database, and only they can finish such a purge, so this is checked before an upgrade.
pub async fn require_no_other_purges(control: &ControlDatabase, tenants: &TenantTable) -> Result<()> {
    let under_way = jobs::tenant_tables_under_way(&mut *control.begin_unchecked().await?).await?;
    match under_way.iter().find(|(_, table)| canonical_table_name(table) != tenants.config.table) {
        None => Ok(()),
        Some((tenant, table)) => Err(Fault::blocked(format!(
            "the purge of key {tenant} of {table} is under way, and a database now has one [tenants] table. Finish that \
             purge with the earlier release and its own configuration, and then upgrade"
        ))),
    }
}

/// A deletion in the ledger.
pub struct RecordedDeletion<'h> {
    pub entry: &'h Entry,
    /// The request that made the deletion, or `None` if a restore has removed it from the database.
    pub request: Option<Request>,
}

/// Returns the deletions in a tenant key's history, except those that are known to be about another table.
pub async fn own_deletions<'h>(
    tenants: &TenantTable,
    tx: &mut PgConnection,
    schema: ControlSchema,
    history: &'h History,
) -> Result<Vec<RecordedDeletion<'h>>> {
    let entries = history.deletions();
    let requests = schema.requests(tx, &request_ids(&entries)).await?;
    let mut own = Vec::new();
    for entry in entries {
        let request = requests.iter().find(|request| entry.request == Some(request.id));
        if request.is_none_or(|request| tenants.require_same_table(request).is_ok()) {
            own.push(RecordedDeletion { entry, request: request.cloned() });
        }
    }
    Ok(own)
}

fn request_ids(entries: &[&Entry]) -> Vec<Uuid> {
    entries.iter().filter_map(|entry| entry.request).collect()
}

/// Binds the database to this configuration's tenant table and key column.
///
/// If the bound table or column has only been renamed, all records are carried over. Otherwise the recorded tenant keys
/// would name unrelated tenants, so this fails while any request, hold or deletion is in force.
pub async fn rebind(deployment: &Deployment, decision: &Decision) -> Result<()> {
    let tenants = &deployment.tenants;
    let mut tx = deployment.control.begin_checked().await?;
    settings::lock(&mut tx).await?;
    let Some(earlier) = conflicting_binding(tenants, &mut tx).await? else { return Ok(()) };
    let own = tenants.column();
    let own_key_column = (tenants.oid(&mut tx).await?, tenants.config.key.clone());
    let is_rename = settings::key_column_now(&mut tx).await? == Some(own_key_column);
    if is_rename {
        requests::rename_tenant_column(&mut tx, &earlier, &own).await?;
    } else {
        let obstacles = decisions_about_other_tables(tenants, &mut tx).await?;
        if !obstacles.is_empty() {
            return Err(Fault::blocked(format!(
                "{own} is not {earlier} under a new name, so these would apply to the wrong tenants: {}. With the \
                 earlier configuration, finish or `cancel` each request, `release` each hold, and `ledger revoke` each \
                 deletion. Or start afresh: drop the schema tenant_purge, and use another `deployment` and ledger",
                list(obstacles)
            )));
        }
    }
    tenants.publish(&mut tx, deployment.limits().grace_period).await?;
    let decision = decision.about(&format!("from {earlier} to {own}"));
    events::add_decision(&mut tx, None, None, EventKind::Rebound, &decision).await?;
    Ok(tx.commit().await?)
}

/// Describes the open requests, holds and deletions that may be about another table than `tenants`.
async fn decisions_about_other_tables(tenants: &TenantTable, tx: &mut PgConnection) -> Result<Vec<String>> {
    let is_own = |request: &Request| request.tenant_column == Some(tenants.column());
    let mut all = Vec::new();
    for open in requests::recent(tx, 0).await? {
        // A request that records no tenant table is no obstacle, because it cannot start until an operator confirms it.
        if open.tenant_column.is_some() && !is_own(&open) {
            all.push(format!("the request for {}", open.tenant));
        }
    }
    for (tenant, _) in entries::holds(tx).await? {
        all.push(format!("the hold on {tenant}"));
    }
    for tenant in entries::deleted(tx).await? {
        let ids = request_ids(&entries::history(tx, &tenant).await?.deletions());
        let own_requests = requests::get_all(tx, &ids).await?.into_iter().filter(is_own).count();
        if own_requests < ids.len() {
            all.push(format!("the deletion of {tenant}"));
        }
    }
    Ok(all)
}
