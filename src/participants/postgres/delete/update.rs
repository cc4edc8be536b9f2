//! The updates that a purge makes: `set_null` in rows that stay, breaking a cycle, and stripping retained rows.

use sqlx::Row;

use super::lock_then_delete::save_keys;
use super::locked_rows::{LockedRows, locate_children};
use super::{BatchError, BatchResult, BatchTransaction, pinned};
use crate::database::{self, SqlClass};
use crate::domain::fault::Fault;
use crate::participants::postgres::messages;
use crate::participants::postgres::ownership::{Model, Reference, TableId};
use crate::participants::postgres::session::Planner;
use crate::participants::postgres::sql::ctid::{self, RowSet};
use crate::participants::postgres::sql::lock_then_delete::Clearing;
use crate::participants::postgres::sql::{self, RowFilter};

/// Whether an update of the tenant's own rows skips the table's triggers, as its deletes do.
pub(super) fn skips_triggers(model: &Model, table: TableId) -> bool {
    let mut triggers = model.relations(table).flat_map(|relation| &relation.triggers);
    model.tables[table].rule.skip_delete_triggers && !triggers.any(|trigger| trigger.for_replicas)
}

/// Applies `set_null` to rows that stay and refer to the tenant's. Without such a rule, those rows block the purge.
pub(super) async fn detach(tx: &mut BatchTransaction<'_>, reference: &Reference, rows: &RowSet) -> BatchResult<()> {
    let model = tx.scope.model;
    if reference.set_null.is_empty() {
        return Err(BatchError::BlockingRows(messages::foreign_referrers(model, reference, "rows")));
    }
    tx.session.use_replica_role(false);
    let explain = |fault| messages::update_refused(fault, model, reference.child);
    let cleared =
        set_null(tx, reference, rows, Clearing::ByRule).await.map_err(|error| BatchError::explained(error, explain))?;
    if cleared == 0 {
        let summary = format!("{} could not be set to NULL; a trigger may be undoing the update", reference.name);
        return Err(Fault::transient(summary).into());
    }
    Ok(())
}

/// Applies `set_null` to up to `limit` rows that refer to the tenant's own row. Returns whether it found any.
pub(super) async fn detach_from_tenant_row(tx: &mut BatchTransaction<'_>, limit: usize) -> BatchResult<bool> {
    let plan = tx.scope.plan;
    let inbound = plan.model.tenant_table.into_iter().flat_map(|table| plan.model.inbound(table));
    for reference in inbound.filter(|reference| !reference.set_null.is_empty()) {
        for (oid, ctids) in pinned::tenant_row(&mut tx.session).await?.by_leaf() {
            let leaf = plan.leaves.get(&oid).ok_or(BatchError::StalePlan)?;
            let staying = locate_children(tx, reference, leaf, ctids, limit).await?.staying;
            if !staying.is_empty() {
                detach(tx, reference, &staying).await?;
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Sets the reference to NULL in these rows of the tenant. Returns false if the plan, a constraint or a trigger forbids it.
pub(super) async fn break_cycle(
    tx: &mut BatchTransaction<'_>,
    reference: &Reference,
    rows: &RowSet,
) -> BatchResult<bool> {
    let plan = tx.scope.plan;
    if !plan.order.breaks_cycle(reference) || plan.model.tables[reference.child].is_guarded() {
        return Ok(false);
    }
    tx.session.use_replica_role(skips_triggers(&plan.model, reference.child));
    tx.session.connection.run("SAVEPOINT break_cycle").await?;
    let cleared = match set_null(tx, reference, rows, Clearing::ToBreakCycle).await {
        Err(error)
            if SqlClass::of(&error) == Some(SqlClass::IntegrityConstraintViolation) || database::is_raised(&error) =>
        {
            0
        }
        other => other?,
    };
    if cleared == 0 {
        tx.session.roll_back("ROLLBACK TO break_cycle; RELEASE break_cycle").await?;
    } else {
        tx.session.connection.run("RELEASE break_cycle").await?;
    }
    Ok(cleared > 0)
}

/// Returns in how many of the rows the reference is now NULL.
async fn set_null(
    tx: &mut BatchTransaction<'_>,
    reference: &Reference,
    rows: &RowSet,
    clearing: Clearing,
) -> sqlx::Result<usize> {
    tx.session.before_locking_parents_of(reference.child);
    let mut cleared = 0;
    for (leaf, ctids) in rows.by_leaf() {
        let update = sql::lock_then_delete::set_null(tx.scope, reference, leaf, clearing);
        cleared += tx.session.count(tx.scope.query(update).bind(ctid::print(ctids))).await?;
    }
    if cleared > 0 {
        tx.rows_changed += cleared;
        // An updated row moves, perhaps to a page that its pass has already walked.
        tx.request_rescan(reference.child);
    }
    Ok(cleared)
}

/// Locks those of the rows that are the tenant's alone and pass the filter, and strips them.
pub(super) async fn strip(tx: &mut BatchTransaction<'_>, rows: &RowSet, filter: RowFilter) -> BatchResult<()> {
    let scope = tx.scope;
    let mut locked = LockedRows::default();
    locked.add(tx, rows, filter, 0).await?;
    for (oid, ctids) in locked.rows.by_leaf() {
        let leaf = &scope.plan.leaves[&oid];
        // An object whose key is stripped must be deleted. One that the row still names afterwards will be spared.
        save_keys(tx, leaf, ctids).await?;
        let skips_triggers = skips_triggers(scope.model, leaf.table);
        tx.session.use_replica_role(skips_triggers);
        let strip = scope.query(sql::retention::strip(scope, leaf)).bind(ctid::print(ctids));
        let explain = |fault| messages::update_refused(fault, scope.model, leaf.table);
        let answer = tx
            .session
            .row(Planner::Unrestricted, strip)
            .await
            .map_err(|error| BatchError::explained(error, explain))?;
        if answer.try_get::<i64, _>(0)? as usize != ctids.len() {
            return Err(messages::not_stripped(scope.model, leaf).into());
        }
        // A rule can read a stripped column indirectly, through a generated column, a function or a view.
        if filter == RowFilter::ToStrip {
            let stripped_ctids: String = answer.try_get(1)?;
            let not_retained = scope.query(sql::retention::count_not_retained(scope, leaf)).bind(stripped_ctids);
            if tx.session.count(not_retained).await? > 0 {
                return Err(messages::stripping_ends_retention(scope.model, leaf).into());
            }
        }
        tx.rows_changed += ctids.len();
        if !skips_triggers && scope.model.catalog.lineage(oid).any(|relation| !relation.triggers.is_empty()) {
            tx.request_rescan(leaf.table);
        }
    }
    Ok(())
}
