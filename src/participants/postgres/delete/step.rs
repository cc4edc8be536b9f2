//! One step of a pass over a leaf: finds its next rows, and deletes or strips them by the table's strategy.

use std::collections::BTreeSet;

use super::delete_first::{self, Fallback, Seed};
use super::span::{self, Source, Span};
use super::{BatchResult, BatchTransaction, Cursor, lock_then_delete, pinned, update};
use crate::participants::postgres::plan::Pass;
use crate::participants::postgres::session::QUERIES_AT_ONCE;
use crate::participants::postgres::sql::ctid::{Ctid, RowSet};
use crate::participants::postgres::sql::find::Target;
use crate::participants::postgres::sql::{RowFilter, Scope};

/// How often a delete is tried while the application keeps changing the children that go with it.
const MAX_TRIES: usize = 4;

/// What a batch is to do after a step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AfterStep {
    /// The pass is over.
    NextPass,
    /// The pass is over, and the step wrote nothing.
    NothingToDo,
    /// The pass goes on. This counts as progress only if the step changed rows.
    Continue,
    /// The pass goes on, and has advanced without changing a row.
    Advanced,
    /// The pass goes on in the next batch, because its next step must not hold other steps' locks.
    EndBatch,
    /// Go back to the first pass.
    Rescan,
    /// A single parent has more children than a batch may delete.
    Replan,
}

#[derive(Clone, Copy)]
pub(super) struct RowBudget {
    /// How many rows the step aims at, children included.
    pub target: usize,
    /// How many rows the batch may still delete.
    pub limit: usize,
}

impl RowBudget {
    /// How many rows to select if each has this many children. An eighth of the limit is left for a wrong estimate.
    pub fn parents(self, fan_out: f64) -> usize {
        let rows = self.target.min(self.limit - self.limit / 8);
        ((rows as f64 / (1.0 + fan_out)) as usize).max(1)
    }
}

/// What became of the rows that a step selected.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    /// They are gone or stripped, or are no longer the tenant's.
    Done,
    /// The step first had to update or delete other rows, so these must be selected again.
    SelectAgain,
    /// Nothing was done, because they have too many children for the row budget.
    TooManyChildren,
}

/// A step of the first lane. It deletes the pass's rows if they are few, and otherwise queues a span for them.
pub(super) async fn probe(
    tx: &mut BatchTransaction<'_>,
    pass: Pass,
    target: Target<'_>,
    cursor: &mut Cursor,
    budget: RowBudget,
) -> BatchResult<AfterStep> {
    let plan = tx.scope.plan;
    let table_plan = &plan.tables[target.leaf.table];
    if table_plan.strategy.is_with_parent() && !cursor.one_pass_per_table {
        return Ok(AfterStep::NothingToDo);
    }
    let fan_out = if cursor.one_pass_per_table { 0.0 } else { table_plan.fan_out };
    if let Some(mut ctids) = span::few_rows(&mut tx.session, target, budget.parents(fan_out)).await? {
        if ctids.is_empty() {
            return Ok(AfterStep::NothingToDo);
        }
        // Locking all tables at once saves round trips, but is not tried again after a step has had to shrink.
        if plan.leaves.len() <= QUERIES_AT_ONCE && !cursor.step_size.has_shrunk() {
            tx.lock_and_revalidate(plan.leaves.keys().copied()).await?;
        }
        let pinned = pinned::to_skip(&mut tx.session, target.filter).await?;
        ctids.retain(|ctid| !pinned.contains(target.leaf.oid, ctid));
        tracing::debug!(source = %"Index", table = plan.model.name(target.leaf.table), rows = ctids.len(), "found");
        match process(tx, target, ctids, &pinned, budget, cursor.one_pass_per_table).await? {
            Outcome::Done => return Ok(AfterStep::NextPass),
            Outcome::SelectAgain => return Ok(AfterStep::Continue),
            Outcome::TooManyChildren => {}
        }
    }
    let span = match Span::of_pages(&mut tx.session, target, fan_out).await? {
        Some(span) => span,
        // Filling a worklist may take long, so no rows may be locked meanwhile.
        None if tx.rows_changed > 0 => return Ok(AfterStep::EndBatch),
        None => Span::of_worklist(&mut tx.session, target, fan_out, cursor.spans.len()).await?,
    };
    if !span.is_empty() {
        cursor.spans.push((pass, span));
    }
    Ok(AfterStep::NextPass)
}

/// A step of a parallel lane. It deletes the rows in the next window of the lane's current span.
pub(super) async fn walk(
    tx: &mut BatchTransaction<'_>,
    target: Target<'_>,
    cursor: &mut Cursor,
    budget: RowBudget,
) -> BatchResult<AfterStep> {
    let one_pass_per_table = cursor.one_pass_per_table;
    let Some((_, span)) = cursor.spans.last_mut() else { return Ok(AfterStep::NextPass) };
    let rows_before = tx.rows_changed;
    let parents = budget.parents(span.fan_out);
    let mut whole_window = None;
    if can_delete_whole_window(tx.scope, target, span, parents) {
        let window = span.window(parents);
        whole_window =
            Some(delete_first::delete(tx, target.leaf, Seed::Window(&window, target.claim), budget.limit).await?);
    }
    let (outcome, found) = match whole_window {
        Some(Ok(found)) => {
            span.advance(parents, found);
            (Outcome::Done, found)
        }
        Some(Err(Fallback::TooManyChildren)) if !one_pass_per_table => (Outcome::TooManyChildren, 0),
        _ => {
            let pinned = pinned::to_skip(&mut tx.session, target.filter).await?;
            let (ctids, rest) = span.next_rows(&mut tx.session, target, parents, &pinned).await?;
            let found = ctids.len();
            let outcome = process(tx, target, ctids, &pinned, budget, one_pass_per_table).await?;
            if outcome == Outcome::Done {
                *span = rest;
            }
            (outcome, found)
        }
    };
    if outcome == Outcome::Done && found > 0 {
        let source = if span.source == Source::PageWalk { "PageWalk" } else { "Worklist" };
        tracing::debug!(%source, table = tx.scope.model.name(target.leaf.table), rows = found, "found");
        let children_per_row = (tx.rows_changed - rows_before) as f64 / found as f64 - 1.0;
        span.fan_out = children_per_row.max(span.fan_out / 4.0);
    }
    Ok(match outcome {
        Outcome::Done if span.is_empty() => AfterStep::NextPass,
        Outcome::Done if found == 0 => AfterStep::Advanced,
        Outcome::Done | Outcome::SelectAgain => AfterStep::Continue,
        Outcome::TooManyChildren if rows_before > 0 => AfterStep::EndBatch,
        Outcome::TooManyChildren if parents == 1 => AfterStep::Replan,
        Outcome::TooManyChildren => {
            span.fan_out = 8.0 * (span.fan_out + 1.0);
            AfterStep::Advanced
        }
    })
}

/// Whether a window's rows can be deleted without reading their ctids first. Under row security they cannot, because a
/// policy could hide a row from the DELETE alone, which only a comparison with the selected rows shows.
fn can_delete_whole_window(scope: Scope, target: Target, span: &Span, rows: usize) -> bool {
    let relation = &scope.model.catalog[target.leaf.oid];
    target.filter == RowFilter::ToDelete
        && !scope.plan.strategy(target.leaf.table).locks_first()
        && !scope.plan.order.may_be_pinned(target.leaf.table)
        && !scope.model.relies_on_row_security
        && span.is_predictable(rows, relation.rows / relation.pages.max(1) as f64)
}

/// Strips or deletes these rows. If another strategy meets anything unexpected, lock-then-delete takes over.
async fn process(
    tx: &mut BatchTransaction<'_>,
    target: Target<'_>,
    ctids: BTreeSet<Ctid>,
    pinned: &RowSet,
    budget: RowBudget,
    one_pass_per_table: bool,
) -> BatchResult<Outcome> {
    let leaf = target.leaf;
    if ctids.is_empty() {
        return Ok(Outcome::Done);
    }
    if target.filter == RowFilter::ToStrip {
        update::strip(tx, &RowSet::of(leaf.oid, ctids), target.filter).await?;
        return Ok(Outcome::Done);
    }
    if !tx.scope.plan.strategy(leaf.table).locks_first() {
        for tries_left in (0..MAX_TRIES).rev() {
            match delete_first::delete(tx, leaf, Seed::Ctids(&ctids), budget.limit).await? {
                Ok(_) => return Ok(Outcome::Done),
                Err(Fallback::TooManyChildren) if !one_pass_per_table => return Ok(Outcome::TooManyChildren),
                Err(Fallback::ChildChanged) if tries_left > 0 => {}
                Err(reason) => {
                    tracing::info!(table = tx.scope.model.name(leaf.table), %reason, "falling back to lock-then-delete");
                    break;
                }
            }
        }
    }
    lock_then_delete::delete(tx, &RowSet::of(leaf.oid, ctids), pinned).await
}
