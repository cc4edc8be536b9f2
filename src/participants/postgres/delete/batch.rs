//! One batch: as many steps as fit into its budget of rows and time, in one transaction.

use std::time::{Duration, Instant};

use super::span::Source;
use super::step::{self, AfterStep, RowBudget};
use super::step_size::StepCost;
use super::{BatchError, BatchResult, BatchTransaction, Cursor, finalize, pace, pinned, update};
use crate::config::Limits;
use crate::database::{self, SqlState};
use crate::domain::counts::Removed;
use crate::domain::fault::Fault;
use crate::participants::postgres::plan::{DeletePlan, Pass};
use crate::participants::postgres::session::Session;
use crate::participants::postgres::sql::Scope;
use crate::participants::postgres::sql::find::Target;
use crate::participants::postgres::{Postgres, messages};
use crate::participants::{Batch, Next, write_cursor};
use crate::store::authority::Authority;
use crate::store::identity;

const BATCH_TIME: Duration = Duration::from_millis(150);
const MAX_RESCANS: u32 = 4;
/// Each step that writes takes subtransactions, and more than 64 in one transaction slow the whole server down.
const MAX_WRITING_STEPS: usize = 24;
const MAX_QUEUED_SPANS: usize = 64;

pub async fn run(postgres: &Postgres, plan: &DeletePlan, authority: &Authority, cursor: Cursor) -> BatchResult<Batch> {
    let limits = &postgres.limits;
    let subject = authority.subject();
    let mut connection = postgres.begin_batch(plan.start_role()).await?;
    let started = Instant::now();
    identity::require(&mut connection, &postgres.deployment, &postgres.database.address).await?;
    authority.hold(&mut connection).await?;
    let is_rate_limited = pace::rest_for_rate_limit(&mut connection, limits).await?.is_some();
    let timeout = cursor.step_size.statement_timeout();
    let mut session =
        Session::begin(&mut connection, Scope::new(plan, &subject), &postgres.config.settings, timeout).await?;
    session.limit_waits_for_batch();

    let is_last_round = authority.round() >= limits.rounds.get().max(2);
    let mut steps = Steps { tx: BatchTransaction::new(session), cursor, limits, is_last_round, progressed: false };
    let next = if is_rate_limited { Next::More(write_cursor(&steps.cursor)) } else { steps.run().await? };
    let Steps { mut tx, cursor, progressed, .. } = steps;
    let has_more = matches!(next, Next::More(_));

    tx.run_deferred_triggers().await?;
    tx.session.allow_longer_waits();
    let rest_for_load =
        if has_more { pace::rest_for_load(tx.session.connection.ready().await?, limits).await? } else { None };
    let size = tx.rows_deleted();
    let total = tx.store_counts().await?;
    pace::spend(&mut connection, limits, size).await?;
    let rest_for_rate_limit = pace::rest_for_rate_limit(&mut connection, limits).await?;
    // Objects may be deleted next, so the deletion of the rows that name them must be on disk.
    if postgres.is_control && !cursor.is_parallel_lane && matches!(next, Next::Done) {
        database::run(&mut connection, database::SYNCHRONOUS_COMMIT).await?;
    }
    connection.commit().await?;
    tracing::debug!(rows = size, ms = started.elapsed().as_millis(), "batch");
    Ok(Batch {
        left: cursor.expected_rows.and_then(|expected| expected.checked_sub(total.sum())),
        removed: Removed::SoFar(total),
        size,
        progressed: progressed || is_rate_limited || !has_more,
        next,
        rest: rest_for_load.into_iter().chain(rest_for_rate_limit).max_by_key(|rest| rest.wait),
    })
}

struct Steps<'a> {
    tx: BatchTransaction<'a>,
    cursor: Cursor,
    limits: &'a Limits,
    /// True if rows that are left after this round fail the purge.
    is_last_round: bool,
    progressed: bool,
}

impl Steps<'_> {
    async fn run(&mut self) -> BatchResult<Next> {
        let plan = self.tx.scope.plan;
        let batch_rows = self.limits.rows_per_batch();
        let started = Instant::now();
        let mut last_cost: Option<StepCost> = None;
        let mut writing_steps = 0;
        let mut needs_savepoint = true;
        // If the first lane's pass is no longer in the plan, its partition has been dropped, and the lane starts again.
        let mut position = plan.passes.iter().position(|(pass, _)| Some(*pass) == self.cursor.pass).unwrap_or(0);
        loop {
            let Some(pass) = self.current_pass(position) else { return Ok(Next::Done) };
            if !self.cursor.is_parallel_lane && self.must_split_before(position) {
                return self.split().await;
            }
            let wanted = self.cursor.step_size.rows(batch_rows);
            let time_left = BATCH_TIME.saturating_sub(started.elapsed());
            let rows_in_time =
                last_cost.as_ref().filter(|_| self.progressed).map_or(wanted, |cost| cost.rows_in(time_left));
            let budget =
                RowBudget { target: wanted.min(rows_in_time), limit: batch_rows.saturating_sub(self.tx.rows_changed) };
            // The first lane takes no smaller step, since that would make it queue spans for small tables.
            let smallest_step = if self.cursor.is_parallel_lane { wanted.div_ceil(4) } else { wanted };
            let is_out_of_rows = budget.limit * 2 <= wanted;
            let is_out_of_time = budget.target < smallest_step;
            if is_out_of_rows || is_out_of_time || writing_steps >= MAX_WRITING_STEPS {
                break;
            }
            if needs_savepoint {
                self.tx.begin_step();
            }
            if Target::of(plan, pass).is_some_and(|target| !self.tx.reserve_locks(target.leaf)) {
                break;
            }

            let rows_before = self.tx.rows_changed;
            let cursor_before = self.cursor.clone();
            let step_started = Instant::now();
            let after = match self.step(pass, budget).await {
                Ok(after) => after,
                Err(error) => {
                    self.tx.undo_step().await?;
                    self.cursor = cursor_before;
                    // Earlier steps are committed first. The next batch then meets the error in its first step.
                    if rows_before > 0 {
                        break;
                    }
                    if error.is_lock_wait() && self.tx.session.pause_before_retry().await {
                        needs_savepoint = true;
                        continue;
                    }
                    self.shrink_or_fail(pass, budget.target, error)?;
                    break;
                }
            };
            let rows = self.tx.rows_changed - rows_before;
            let scan_time = std::mem::take(&mut self.tx.scan_time);
            let cost = StepCost::new(budget.target, rows, step_started.elapsed(), scan_time);
            self.cursor.step_size.adapt(&cost, self.cursor.is_parallel_lane);
            last_cost = Some(cost);
            self.progressed |= rows > 0 || after != AfterStep::Continue;
            match after {
                AfterStep::NextPass | AfterStep::NothingToDo if self.cursor.is_parallel_lane => self.cursor.end_span(),
                AfterStep::NextPass | AfterStep::NothingToDo => position += 1,
                AfterStep::Rescan => position = 0,
                AfterStep::Continue if rows == 0 => break,
                AfterStep::Continue | AfterStep::Advanced => {}
                AfterStep::EndBatch => break,
                AfterStep::Replan => {
                    tracing::info!(
                        "one parent has more children than `batch_rows`, so every table now gets its own pass"
                    );
                    return Ok(Next::RestartAt(write_cursor(&self.cursor.replan())));
                }
            }
            needs_savepoint = after != AfterStep::NothingToDo;
            writing_steps += usize::from(!matches!(after, AfterStep::NothingToDo | AfterStep::Advanced));
        }
        Ok(Next::More(write_cursor(&self.cursor)))
    }

    /// None once the lane has nothing left. `position` indexes the plan's passes, and only the first lane uses it.
    fn current_pass(&mut self, position: usize) -> Option<Pass> {
        let plan = self.tx.scope.plan;
        if self.cursor.is_parallel_lane {
            // The partition of a span may have been dropped or detached since the span was queued.
            self.cursor.spans.retain(|(pass, _)| Target::of(plan, *pass).is_some());
            return self.cursor.spans.last().map(|(pass, _)| *pass);
        }
        self.cursor.pass = Some(plan.passes.get(position)?.0);
        self.cursor.pass
    }

    /// The spans that the first lane has queued must be deleted before it begins the next wave.
    fn must_split_before(&self, position: usize) -> bool {
        let passes = &self.tx.scope.plan.passes;
        let Some((queued, _)) = self.cursor.spans.first() else { return false };
        let queued_wave = passes.iter().find(|(pass, _)| pass == queued).map(|(_, wave)| *wave);
        queued_wave != Some(passes[position].1) || self.cursor.spans.len() >= MAX_QUEUED_SPANS
    }

    async fn split(&mut self) -> BatchResult<Next> {
        let cursor = &mut self.cursor;
        if cursor.expected_rows.is_none() {
            cursor.expected_rows = Some(pace::estimate_rows(&mut self.tx.session).await?);
        }
        // The first lane goes back to a pass whose worklist could not hold all rows.
        if let Some((pass, _)) =
            cursor.spans.iter().find(|(_, span)| span.source == Source::Worklist { is_partial: true })
        {
            cursor.pass = Some(*pass);
        }
        let lanes = cursor.split_queue(self.tx.scope.plan, self.limits.lanes.get(), self.limits.rows_per_batch());
        Ok(Next::Split { lanes: lanes.iter().map(write_cursor).collect(), then: write_cursor(cursor) })
    }

    /// A smaller step may get past a timeout, a lock, a large NOT NULL cycle, or a trigger that changes other rows of its
    /// own statement. A step of one row cannot shrink.
    fn shrink_or_fail(&mut self, pass: Pass, rows: usize, error: BatchError) -> BatchResult<()> {
        let timed_out = error.sql_state() == Some(SqlState::QueryCanceled);
        let may_help = timed_out
            || error.is_lock_wait()
            || error.sql_state() == Some(SqlState::TriggeredDataChangeViolation)
            || matches!(error, BatchError::TooManyRows(_));
        if may_help && rows > 1 {
            tracing::info!(
                rows,
                reason = Fault::from(error).summary,
                "a step was undone, and the next will be smaller"
            );
            self.cursor.step_size.shrink(rows, timed_out);
            return Ok(());
        }
        match (&error, pass) {
            (
                BatchError::Sql(_),
                Pass::Delete { leaf: oid, .. } | Pass::Strip { leaf: oid, .. } | Pass::Refresh { view: oid },
            ) => Err(Fault::from(error).within(&self.tx.scope.model.catalog[oid].name).into()),
            _ => Err(error),
        }
    }

    async fn step(&mut self, pass: Pass, budget: RowBudget) -> BatchResult<AfterStep> {
        let Self { tx, cursor, .. } = self;
        let plan = tx.scope.plan;
        let holds_row_locks = tx.rows_changed > 0;
        Ok(match pass {
            Pass::Delete { .. } | Pass::Strip { .. } => {
                let target = Target::of(plan, pass).ok_or(BatchError::StalePlan)?;
                if cursor.is_parallel_lane {
                    step::walk(tx, target, cursor, budget).await?
                } else {
                    step::probe(tx, pass, target, cursor, budget).await?
                }
            }
            Pass::DetachFromTenantRow if update::detach_from_tenant_row(tx, budget.parents(0.0)).await? => {
                AfterStep::Continue
            }
            Pass::SavePinnedObjectKeys if plan.pinned_rows_name_objects() => {
                let rows = pinned::find(&mut tx.session, pinned::SharedRows::Unlocked).await?;
                pinned::save_object_keys(tx, &rows).await?;
                AfterStep::NextPass
            }
            Pass::DetachFromTenantRow | Pass::SavePinnedObjectKeys => AfterStep::NothingToDo,
            // At the limit this step may fail, so earlier steps commit first, with their request for a rescan.
            Pass::Rescan if cursor.rescans == MAX_RESCANS && holds_row_locks => AfterStep::EndBatch,
            Pass::Rescan if tx.take_rescan_request().await? => self.begin_rescan()?,
            Pass::UnlinkLargeObjects if tx.unlink_large_objects().await? => AfterStep::EndBatch,
            Pass::Rescan | Pass::UnlinkLargeObjects => AfterStep::NextPass,
            Pass::Refresh { .. } if holds_row_locks => AfterStep::EndBatch,
            Pass::Refresh { view } => {
                tx.session.wait_as_long_as_a_read();
                finalize::refresh(&mut tx.session, view).await?;
                AfterStep::NextPass
            }
        })
    }

    /// Rows that triggers write during the last rescan are left to the next round, if there is one.
    fn begin_rescan(&mut self) -> BatchResult<AfterStep> {
        let plan = self.tx.scope.plan;
        if self.cursor.rescans < MAX_RESCANS {
            self.cursor.rescans += 1;
            Ok(AfterStep::Rescan)
        } else if self.is_last_round && !plan.running_triggers().is_empty() {
            Err(messages::triggers_keep_writing(plan, "tables that had been emptied of them").into())
        } else {
            Ok(AfterStep::NextPass)
        }
    }
}
