//! Keeps the purge's locks from harming the application.
//!
//! A session checks for a deadlock once, when it has waited for `deadlock_timeout`, and if it finds one it is the
//! victim. So we must not be waiting at the moment when a session that waits for us checks. Such a session began to
//! wait after our transaction began. While that is young, a short `lock_timeout` ends our wait in time. Once it is half
//! as old as `deadlock_timeout`, its statements do not wait at all. That leaves a statement that runs for long and then
//! waits, against which we check for a deadlock ourselves at once, if our role may set `deadlock_timeout`.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::session::Access;
use super::{Attempt, Trouble, Work};
use crate::participants::postgres::catalog::Oid;
use crate::participants::postgres::model::Model;

/// Only one transaction at a time, of all workers, takes more locks than its budget.
pub const EXCEED_LOCK_BUDGET: &str = "SELECT pg_advisory_xact_lock(hashtextextended('tenant_purge.lock_budget', 0))";

const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// After a longer wait, the verification would be too old to complete on.
const LONGEST_WAIT_IN_FINALIZATION: Duration = Duration::from_millis(250);
/// The least that PostgreSQL takes, since zero means no limit.
const NO_WAIT: Duration = Duration::from_millis(1);

/// The `lock_timeout` for statements that lock no rows.
pub(super) fn when_reading(model: &Model) -> Duration {
    (model.catalog.server.deadlock_timeout() / 2).clamp(NO_WAIT, LONGEST_WAIT)
}

/// The limit on lock waits in a transaction that locks rows.
#[derive(Clone, Copy)]
pub(super) struct WaitLimit {
    timeout: Duration,
    /// No session can have waited for our row locks since before this.
    holding_since: Instant,
    first_try: Instant,
}

impl Work<'_> {
    /// A `lock_timeout` in the participant's `settings` prevails.
    pub fn give_way_in_batch(&mut self) {
        if !self.settings.keys().any(|name| name.eq_ignore_ascii_case("lock_timeout")) {
            self.give_way(when_reading(self.model) / 10);
        }
    }

    pub fn give_way_in_finalization(&mut self) {
        self.give_way((when_reading(self.model) / 2).min(LONGEST_WAIT_IN_FINALIZATION));
    }

    fn give_way(&mut self, timeout: Duration) {
        let now = Instant::now();
        self.wait_limit = Some(WaitLimit { timeout: timeout.max(NO_WAIT), holding_since: now, first_try: now });
        if self.model.catalog.server.may_set_deadlock_timeout {
            self.connection.defer("SET LOCAL deadlock_timeout = 1");
        }
        self.limit_wait();
    }

    /// Call before each statement.
    pub(super) fn limit_wait(&mut self) {
        let Some(limit) = self.wait_limit else { return };
        let is_young = limit.holding_since.elapsed() < self.model.catalog.server.deadlock_timeout() / 2;
        self.set_lock_timeout(if is_young { limit.timeout } else { NO_WAIT });
    }

    fn set_lock_timeout(&mut self, timeout: Duration) {
        if self.in_force.lock_timeout.replace(timeout) != Some(timeout) {
            self.connection.defer(format!("SET LOCAL lock_timeout = {}", timeout.as_millis()));
        }
    }

    /// For a step that locks no rows and waits for readers, as a refresh does.
    pub(super) fn wait_as_a_reader(&mut self) {
        let timeout = when_reading(self.model);
        self.wait_limit.iter_mut().for_each(|limit| (limit.timeout, limit.holding_since) = (timeout, Instant::now()));
    }

    /// For a first step that gave way, and was undone. Lets the other session finish, and returns whether to try again.
    /// Many short waits with no locks held are as patient as one long one, and cannot be part of a deadlock.
    pub(super) async fn pause_after_giving_way(&mut self) -> bool {
        let Some(limit) = self.wait_limit.as_mut().filter(|limit| limit.first_try.elapsed() < LONGEST_WAIT) else {
            return false;
        };
        tokio::time::sleep(limit.timeout.max(LONGEST_WAIT / 50)).await;
        limit.holding_since = Instant::now();
        true
    }

    /// Runs deferred triggers while waits are still short. What follows in a batch writes only our own tables, where
    /// lanes wait for each other's commits.
    pub async fn end_removal(&mut self) -> Attempt<()> {
        self.run_deferred_triggers().await?;
        if self.wait_limit.take().is_some() {
            self.set_lock_timeout(LONGEST_WAIT);
            if self.model.catalog.server.may_set_deadlock_timeout {
                self.connection.defer("SET LOCAL deadlock_timeout TO DEFAULT");
            }
        }
        Ok(())
    }

    /// The same for the finalization, whose limit also holds for the statements that complete the request.
    pub(super) async fn end_finalization(&mut self) -> Attempt<()> {
        self.run_deferred_triggers().await?;
        self.give_way_in_finalization();
        Ok(())
    }

    /// Counts these relations against the transaction's lock budget. Returns false if they must wait for another
    /// transaction. A step that needs more than the whole budget gets it, while no other transaction does.
    pub(super) fn reserve_locks(&mut self, relations: BTreeSet<Oid>) -> bool {
        let (model, new) = (self.model, &relations - &self.reserved);
        let (needed, budget) = (model.locks_on(&relations), model.lock_budget());
        // The other partitions of a table that exceeds the budget add little to what is held already.
        let allowed = if needed > budget { needed + budget } else { budget };
        if !self.reserved.is_empty() && model.locks_on(&self.reserved) + model.locks_on(&new) > allowed {
            return false;
        }
        if needed > budget {
            self.connection.defer(EXCEED_LOCK_BUDGET);
        }
        self.reserved.extend(new);
        true
    }

    /// Until `release_read_locks`, only read.
    pub(super) fn begin_reading(&mut self) {
        self.connection.defer("SAVEPOINT reading");
    }

    pub(super) async fn release_read_locks(&mut self) -> sqlx::Result<()> {
        self.roll_back("ROLLBACK TO reading; RELEASE reading").await
    }

    /// A look at a table's partitions one group at a time misses any that was attached since the model was built.
    pub(super) async fn require_same_partitions(&mut self) -> Attempt<()> {
        self.allow(Access::Any);
        match self.model.catalog.has_same_tables(self.connection.ready().await?).await? {
            true => Ok(()),
            false => Err(Trouble::Stale),
        }
    }
}
