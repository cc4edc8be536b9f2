//! Keeps the server's WAL writer at work while large batches run.
//!
//! Between synchronous commits it sleeps for 200 ms, in which batches fill the WAL buffers. One of the batches must
//! then write and sync a whole segment itself, and every session that writes waits for that.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use crate::database::Database;
use crate::domain::fault::{FaultKind, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(160);
/// In bytes of unwritten WAL. The WAL buffers usually hold 16 MiB.
const SMALL_BACKLOG: i64 = 1 << 20;
/// A transaction that has an id and has written nothing commits without waiting, and wakes the WAL writer.
/// This returns how many bytes are waiting to be written.
const EMPTY_COMMIT: &str = "SELECT (pg_current_wal_insert_lsn() - pg_current_wal_lsn())::int8, pg_current_xact_id()";

#[derive(Default)]
pub struct WalWaker {
    /// Each running batch holds a clone, so the reference count says whether any runs.
    batches: Arc<()>,
    began: Notify,
}

impl WalWaker {
    /// Counts a batch as running until the result is dropped.
    pub(super) fn during_batch(&self) -> Arc<()> {
        let running = self.batches.clone();
        self.began.notify_one();
        running
    }

    /// Wakes the WAL writer while batches run, the more often the more WAL is waiting. Returns only with an error.
    pub(super) async fn run(&self, database: &Database) -> Result<()> {
        let mut pause = SHORTEST_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            if Arc::strong_count(&self.batches) == 1 {
                self.began.notified().await;
                continue;
            }
            let waiting = match database.number(EMPTY_COMMIT).await {
                // Aurora refuses these functions, and has no WAL writer to wake.
                Err(fault) if fault.kind == FaultKind::Blocked => {
                    tracing::debug!(%fault, "the server shows no WAL position, so its WAL writer is left alone");
                    return std::future::pending().await;
                }
                other => other?,
            };
            pause = if waiting < SMALL_BACKLOG {
                pause * 2
            } else if waiting > 2 * SMALL_BACKLOG {
                pause / 4
            } else {
                pause
            };
            pause = pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
    }
}
