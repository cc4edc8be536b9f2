//! Keeps the application from losing a deadlock against the purge.
//!
//! A session checks for a deadlock once, when it has waited for `deadlock_timeout`, and if it finds one it is the
//! victim. So the purge must not be waiting at the moment when a session that waits for the purge makes that check.
//! Such a session began to wait after our transaction began, which allows three defences:
//!
//! - While the transaction is younger than half of `deadlock_timeout`, a short `lock_timeout` ends our wait in time.
//! - Once it is older, its statements do not wait at all.
//! - A statement may still run for long and then wait. So, if our role may, we set our own `deadlock_timeout` to 1 ms.
//!   Our session then finds the deadlock first, and is the victim.

use std::time::{Duration, Instant};

use super::Session;
use crate::participants::postgres::ownership::Model;

/// Takes the advisory lock that lets only one transaction at a time, across all workers, exceed its lock budget.
pub const EXCEED_LOCK_BUDGET: &str = "SELECT pg_advisory_xact_lock(hashtextextended('tenant_purge.lock_budget', 0))";

const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// After a longer wait, the verification would be too old to justify completing the request.
const LONGEST_WAIT_IN_FINALIZATION: Duration = Duration::from_millis(250);
/// The shortest `lock_timeout`, since zero means no limit.
const NO_WAIT: Duration = Duration::from_millis(1);

/// The `lock_timeout` for statements that lock no rows.
pub(super) fn timeout_for_reads(model: &Model) -> Duration {
    (model.catalog.server.deadlock_timeout() / 2).clamp(NO_WAIT, LONGEST_WAIT)
}

/// The limit on lock waits in a transaction that locks rows.
#[derive(Clone, Copy)]
pub(super) struct WaitLimit {
    timeout: Duration,
    /// No session can have waited for our row locks since before this moment.
    holding_since: Instant,
    /// When the first step was first tried. Unlike `holding_since`, a retry does not reset it.
    first_try: Instant,
}

impl Session<'_> {
    /// Does nothing if the participant's `settings` have a `lock_timeout` of their own.
    pub fn limit_waits_for_batch(&mut self) {
        if !self.configured.keys().any(|name| name.eq_ignore_ascii_case("lock_timeout")) {
            self.limit_waits(timeout_for_reads(self.scope.model) / 10);
        }
    }

    pub fn limit_waits_for_finalization(&mut self) {
        self.limit_waits((timeout_for_reads(self.scope.model) / 2).min(LONGEST_WAIT_IN_FINALIZATION));
    }

    fn limit_waits(&mut self, timeout: Duration) {
        let now = Instant::now();
        self.wait_limit = Some(WaitLimit { timeout: timeout.max(NO_WAIT), holding_since: now, first_try: now });
        if self.scope.model.catalog.server.may_set_deadlock_timeout {
            self.connection.defer("SET LOCAL deadlock_timeout = 1");
        }
        self.update_lock_timeout();
    }

    /// Lengthens the limit for a step that locks no rows and has to wait for readers, as the refresh of a view does.
    pub fn wait_as_long_as_a_read(&mut self) {
        if let Some(limit) = &mut self.wait_limit {
            limit.timeout = timeout_for_reads(self.scope.model);
            limit.holding_since = Instant::now();
        }
    }

    /// Lengthens the limit at the end of a batch, where it writes only our own tables and may wait for other lanes.
    pub fn allow_longer_waits(&mut self) {
        if self.wait_limit.take().is_some() {
            self.set_lock_timeout(LONGEST_WAIT);
            if self.scope.model.catalog.server.may_set_deadlock_timeout {
                self.connection.defer("SET LOCAL deadlock_timeout TO DEFAULT");
            }
        }
    }

    /// Must precede each statement that can wait for a lock.
    pub fn update_lock_timeout(&mut self) {
        let Some(limit) = self.wait_limit else { return };
        let is_young = limit.holding_since.elapsed() < self.scope.model.catalog.server.deadlock_timeout() / 2;
        self.set_lock_timeout(if is_young { limit.timeout } else { NO_WAIT });
    }

    fn set_lock_timeout(&mut self, timeout: Duration) {
        if self.in_force.lock_timeout.replace(timeout) != Some(timeout) {
            self.connection.defer(format!("SET LOCAL lock_timeout = {}", timeout.as_millis()));
        }
    }

    /// Sleeps after a batch's first step has timed out on a lock and was undone, and returns whether to try it again.
    /// Many short waits with no locks held outlast a writer as one long wait would, but cannot cause a deadlock.
    pub async fn pause_before_retry(&mut self) -> bool {
        let Some(limit) = self.wait_limit.as_mut().filter(|limit| limit.first_try.elapsed() < LONGEST_WAIT) else {
            return false;
        };
        tokio::time::sleep(limit.timeout.max(LONGEST_WAIT / 50)).await;
        limit.holding_since = Instant::now();
        true
    }
}
