//! Keeps the WAL from holding a large purge up.

use std::sync::Arc;
use std::time::Duration;

use sqlx::PgConnection;
use tokio::sync::Notify;

use super::catalog::Catalog;
use crate::database::Database;
use crate::domain::fault::Result;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(160);
/// In bytes. The buffers usually hold 16 MiB.
const LITTLE_WAL: i64 = 1 << 20;
/// A transaction that has an id and has written nothing commits without waiting, and wakes the WAL writer.
/// Returns how much that has to write.
const EMPTY_COMMIT: &str = "SELECT (pg_current_wal_insert_lsn() - pg_current_wal_lsn())::int8, pg_current_xact_id()";

/// Not `pg_stat_replication`, which would freeze what the transaction later sees of other sessions.
const COMPRESS: &str = "SELECT set_config('wal_compression', 'lz4', true)
    WHERE NOT EXISTS (SELECT FROM pg_stat_get_wal_senders()) AND NOT EXISTS (SELECT FROM pg_replication_slots)";

/// Most of a purge's WAL is images of whole pages. They are compressed only where no other server replays
/// them, since that one might be built without LZ4. A participant's `settings` come later, and so prevail.
pub(super) async fn compress(tx: &mut PgConnection, catalog: &Catalog) -> sqlx::Result<()> {
    if catalog.may_compress_wal {
        sqlx::query(COMPRESS).execute(tx).await?;
    }
    Ok(())
}

/// Keeps the server's WAL writer at work while large batches run.
///
/// Between commits it sleeps for 200 ms, in which batches fill the WAL buffers. One of them must then
/// write and sync a whole segment itself, and every session that writes waits for that.
#[derive(Default)]
pub struct WalWaker {
    /// Each batch holds a clone.
    batches: Arc<()>,
    began: Notify,
}

impl WalWaker {
    /// Counts a batch as running until the result is dropped.
    pub(super) fn during(&self) -> Arc<()> {
        let running = self.batches.clone();
        self.began.notify_one();
        running
    }

    /// Returns only with an error.
    pub(super) async fn run(&self, database: &Database) -> Result<bool> {
        let mut pause = SHORTEST_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            if Arc::strong_count(&self.batches) == 1 {
                self.began.notified().await;
                continue;
            }
            let waiting = database.number(EMPTY_COMMIT).await?;
            pause = if waiting < LITTLE_WAL {
                pause * 2
            } else if waiting > 2 * LITTLE_WAL {
                pause / 4
            } else {
                pause
            };
            pause = pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        }
    }
}
