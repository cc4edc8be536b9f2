//! Finds the pinned rows, which can only be deleted together with the tenant's own. `plan/order.rs` defines them.

use super::lock_then_delete::save_keys;
use super::{BatchError, BatchResult, BatchTransaction, locked_rows, update};
use crate::domain::counts::Counts;
use crate::domain::fault::Fault;
use crate::participants::postgres::session::{Located, Planner, Session};
use crate::participants::postgres::sql::ctid::{self, RowSet};
use crate::participants::postgres::sql::{RowFilter, find, objects};

const MAX_PINNED: usize = 10_000;

/// Whether a row that tenants share is locked before we ask who else refers to it. Without the lock, two purges that
/// complete at the same time would each leave the row to the other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SharedRows {
    Unlocked,
    Locked,
}

/// The tenant's own row. Empty if the tenant table is in another database.
pub(super) async fn tenant_row(session: &mut Session<'_>) -> BatchResult<RowSet> {
    let scope = session.scope;
    let mut found = Located::default();
    if let Some(table) = scope.model.tenant_table {
        session.locate(Planner::IndexLookups, scope.prepared(find::tenant_row(scope, table)), &mut found).await?;
    }
    Ok(found.to_delete)
}

/// The pinned rows, and the tenant's own.
pub(super) async fn find(session: &mut Session<'_>, shared_rows: SharedRows) -> BatchResult<RowSet> {
    let scope = session.scope;
    let mut pinned = tenant_row(session).await?;
    let mut newest = pinned.clone();
    while !newest.is_empty() {
        let mut parents = Located::default();
        for (oid, ctids) in newest.by_leaf() {
            let leaf = scope.plan.leaves.get(&oid).ok_or(BatchError::StalePlan)?;
            let query = |statement| scope.query(statement).bind(ctid::print(ctids));
            let pinning = scope.model.outbound(leaf.table).filter(|reference| scope.plan.order.pins_parent(reference));
            for reference in pinning {
                if shared_rows == SharedRows::Locked && scope.model.tables[reference.parent].is_shareable() {
                    session.execute(query(find::lock_parents(scope, reference, leaf))).await?;
                }
                let find_parents = query(find::parents(scope, reference, leaf));
                session.locate(Planner::Unrestricted, find_parents, &mut parents).await?;
            }
        }
        newest = parents.to_delete.without(&pinned);
        pinned.add_all(newest.clone());
        if pinned.len() > MAX_PINNED {
            let summary = format!(
                "the tenant's row is tied to more than {MAX_PINNED} rows by NOT NULL keys; make one of its keys nullable"
            );
            return Err(Fault::blocked(summary).into());
        }
    }
    Ok(pinned)
}

/// The pinned rows, which a deleting pass must skip. It asks the database only where the schema can pin any.
pub(super) async fn to_skip(session: &mut Session<'_>, filter: RowFilter) -> BatchResult<RowSet> {
    if filter == RowFilter::ToDelete && session.scope.plan.order.pins_any() {
        return find(session, SharedRows::Unlocked).await;
    }
    Ok(RowSet::default())
}

/// The number of pinned rows in each table, the tenant's own included. Verification leaves them out.
pub async fn count(session: &mut Session<'_>) -> BatchResult<Counts> {
    let model = session.scope.model;
    let pinned = find(session, SharedRows::Unlocked).await?;
    let table_of = |oid| model.table_of.get(&oid).ok_or(BatchError::StalePlan);
    pinned.by_leaf().map(|(oid, ctids)| Ok((model.name(*table_of(oid)?), ctids.len() as u64))).collect()
}

/// Pinned rows are deleted after all other participants have run, so the keys of their objects are saved in advance, and
/// then cleared where the column allows it. Returns a table that had new keys to save, if any did.
pub(super) async fn save_object_keys(tx: &mut BatchTransaction<'_>, pinned: &RowSet) -> BatchResult<Option<String>> {
    let scope = tx.scope;
    let mut table_with_new_keys = None;
    for (oid, ctids) in pinned.by_leaf() {
        let (leaf, locked) = locked_rows::lock(tx, oid, ctids, RowFilter::ToDelete).await?;
        if locked.len() < ctids.len() {
            return Err(Fault::transient("a row that names objects changed while their keys were being saved").into());
        }
        if save_keys(tx, leaf, &locked).await?.new_keys > 0 {
            table_with_new_keys = Some(scope.model.name(leaf.table).to_owned());
        }
        if let Some(clear) = objects::clear_keys(scope, leaf) {
            tx.session.use_replica_role(update::skips_triggers(scope.model, leaf.table));
            tx.session.execute(scope.query(clear).bind(ctid::print(&locked))).await?;
        }
    }
    Ok(table_with_new_keys)
}
