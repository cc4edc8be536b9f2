//! Deletes the tenant's own row and the pinned rows, in the transaction that completes the request.

use super::delete_first::{self, Seed};
use super::locked_rows::{Children, LockedRows};
use super::pinned::{self, SharedRows};
use super::step::Outcome;
use super::{BatchResult, BatchTransaction, lock_then_delete, update};
use crate::database::catalog::Oid;
use crate::domain::fault::Fault;
use crate::participants::Finalized;
use crate::participants::postgres::messages;
use crate::participants::postgres::ownership::{Claim, TableId, retention};
use crate::participants::postgres::session::{Planner, Session};
use crate::participants::postgres::sql::ctid::RowSet;
use crate::participants::postgres::sql::find::{self, Target};
use crate::participants::postgres::sql::{self, RowFilter};
use crate::store::authority;
use crate::store::requests::Request;

const MAX_TRIES: usize = 8;
const ROWS_PER_TRY: usize = 10_000;

pub async fn run(mut tx: BatchTransaction<'_>, request: &Request) -> BatchResult<Finalized> {
    let plan = tx.scope.plan;
    let late_row = |table| Ok(Finalized::LateRow { table: plan.model.name(table).to_owned() });
    tx.session.limit_waits_for_finalization();
    if plan.pinned_rows_name_objects() {
        let pinned = pinned::find(&mut tx.session, SharedRows::Locked).await?;
        if let Some(table) = pinned::save_object_keys(&mut tx, &pinned).await? {
            return Ok(Finalized::LateObjects { table });
        }
    }
    // Closing the authority waits for any batch that is still running.
    authority::close(tx.session.connection.ready().await?, request.id, &request.tenant).await?;
    if let Some(table) = late_row_without_foreign_key(&mut tx.session).await? {
        return late_row(table);
    }

    let mut tenant_row = pinned::tenant_row(&mut tx.session).await?;
    if let Some(leaf) = tenant_row.by_leaf().find_map(|(oid, _)| plan.leaves.get(&oid)) {
        tx.reserve_locks(leaf);
    }
    let row_stays = retain_tenant_row(&mut tx, &tenant_row).await?;
    let mut is_done = row_stays || delete_without_locking(&mut tx, &tenant_row).await? || tenant_row.is_empty();
    let mut may_have_left_rows = false;
    for _ in 0..MAX_TRIES {
        if is_done {
            break;
        }
        let mut locked = LockedRows::default();
        locked.add(&mut tx, &tenant_row, RowFilter::ToDelete, 0).await?;
        let pinned = pinned::find(&mut tx.session, SharedRows::Locked).await?.without(&locked.rows);
        locked.add(&mut tx, &pinned, RowFilter::ToDelete, 0).await?;
        match locked.find_children(&mut tx, ROWS_PER_TRY).await? {
            Children::OfTenant { reference, .. } => return late_row(reference.child),
            Children::Detached => {}
            Children::None => {
                may_have_left_rows =
                    lock_then_delete::delete_locked(&mut tx, &locked.rows).await? == Outcome::SelectAgain
            }
        }
        tenant_row = pinned::tenant_row(&mut tx.session).await?;
        is_done = tenant_row.is_empty();
    }
    if !is_done {
        let summary = "the tenant's row could not be deleted: it keeps changing, or new rows keep referring to it";
        return Err(Fault::transient(summary).into());
    }

    if tx.take_rescan_request().await? || may_have_left_rows {
        remove_rows_from_triggers(&mut tx).await?;
    }
    while plan.model.has_large_objects() && tx.unlink_large_objects().await? {}
    for view in plan.views.iter().filter(|view| view.shows_pinned_rows) {
        refresh(&mut tx.session, view.oid).await?;
    }
    tx.run_deferred_triggers().await?;
    // The limit holds for the caller's statements too, which complete the request.
    tx.session.limit_waits_for_finalization();
    Ok(Finalized::Removed { row_stays, tally: tx.store_counts().await? })
}

/// Returns a table that has a row written after the verification. It counts only the tables that no foreign key ties
/// to the tenant's row, since a late row of any other table is found when that row is deleted.
async fn late_row_without_foreign_key(session: &mut Session<'_>) -> BatchResult<Option<TableId>> {
    let scope = session.scope;
    let needs_no_count =
        |claim: &Claim| matches!(claim, Claim::Column { enforced: true, .. } | Claim::Via(..) | Claim::ReferencedBy(_));
    let tables: Vec<_> = scope.plan.purged_tables().filter(|table| !table.claims.iter().all(needs_no_count)).collect();
    if tables.is_empty() {
        return Ok(None);
    }
    let pinned = pinned::count(session).await?;
    for table in tables {
        let mut count = 0;
        for scope in scope.by_partitions(table.id) {
            session.begin_reading();
            let statement = sql::count::rows(scope, table.id, &table.claims, RowFilter::ToDeleteOrStrip);
            count += session.count(scope.query(statement)).await?;
            session.release_read_locks().await?;
        }
        if count as u64 > pinned.get(&table.name) {
            return Ok(Some(table.id));
        }
    }
    Ok(None)
}

/// Strips the tenant's row and returns true, if retained rows refer to it. The pinned rows then stay too.
async fn retain_tenant_row(tx: &mut BatchTransaction<'_>, row: &RowSet) -> BatchResult<bool> {
    let scope = tx.scope;
    let Some(reference) = retention::keeping_tenant_row(scope.model, scope.retained_for()).next() else {
        return Ok(false);
    };
    let [retained, stripped] = sql::retention::count_retained_tenant_row(scope, reference.parent);
    let stays = tx.session.count(scope.query(retained)).await? > 0;
    if stays && !scope.model.tables[reference.parent].strip.is_empty() {
        update::strip(tx, row, RowFilter::ToDelete).await?;
        if tx.session.count(scope.query(stripped)).await? == 0 {
            return Err(Fault::transient("the tenant's row changed while it was being stripped").into());
        }
    }
    Ok(stays)
}

/// Deletes the tenant's row by a set-checked or plain delete. Returns false if it needs lock-then-delete.
async fn delete_without_locking(tx: &mut BatchTransaction<'_>, row: &RowSet) -> BatchResult<bool> {
    let plan = tx.scope.plan;
    let Some((leaf, ctids)) = row.by_leaf().find_map(|(oid, ctids)| Some((plan.leaves.get(&oid)?, ctids))) else {
        return Ok(false);
    };
    if plan.order.pins_any() || plan.strategy(leaf.table).locks_first() {
        return Ok(false);
    }
    tx.begin_step();
    Ok(delete_first::delete(tx, leaf, Seed::Ctids(ctids), 1).await?.is_ok())
}

/// Deletes what triggers wrote while the last rows were deleted, since no verification follows.
async fn remove_rows_from_triggers(tx: &mut BatchTransaction<'_>) -> BatchResult<()> {
    let scope = tx.scope;
    let pinned = pinned::to_skip(&mut tx.session, RowFilter::ToDelete).await?;
    let mut table_with_rows = None;
    for _ in 0..MAX_TRIES {
        table_with_rows = None;
        for target in scope.plan.passes.iter().filter_map(|(pass, _)| Target::of(scope.plan, *pass)) {
            let query = scope.query(find::first_ctids(scope, target)).bind(ROWS_PER_TRY as i64);
            tx.session.begin_reading();
            let rows =
                RowSet::of(target.leaf.oid, tx.session.ctids(Planner::Unrestricted, query).await?).without(&pinned);
            tx.session.release_read_locks().await?;
            if rows.is_empty() {
                continue;
            }
            table_with_rows = Some(scope.model.name(target.leaf.table));
            if target.filter == RowFilter::ToStrip {
                update::strip(tx, &rows, target.filter).await?;
            } else {
                lock_then_delete::delete(tx, &rows, &pinned).await?;
            }
        }
        if table_with_rows.is_none() {
            break;
        }
    }
    table_with_rows.map_or(Ok(()), |table| Err(messages::triggers_keep_writing(scope.plan, table).into()))
}

/// Refreshes a materialized view. It first resets the participant's `settings` for the rest of the transaction, since
/// under them the view might lose every other tenant's rows.
pub(super) async fn refresh(session: &mut Session<'_>, view: Oid) -> sqlx::Result<()> {
    let view = &session.scope.model.catalog[view];
    if !view.populated {
        return Ok(());
    }
    let columns: Vec<&str> = view.columns.iter().map(|column| column.name.as_str()).collect();
    // Where a unique index allows it, readers of the view need not wait.
    let concurrently = if view.is_unique(&columns) { " CONCURRENTLY" } else { "" };
    session.reset_settings().await?;
    let statement = format!("REFRESH MATERIALIZED VIEW{concurrently} {}", view.sql);
    crate::database::run(session.prepare(Planner::Unrestricted).await?, statement).await
}
