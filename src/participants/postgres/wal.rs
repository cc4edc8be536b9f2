//! Keeps the server's WAL writer at work while large batches run.
//!
//! Between commits it sleeps for 200 ms, in which batches fill the WAL buffers. One of them must then
//! write and sync a whole segment itself, and every session that writes waits for that.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use crate::database::Database;
use crate::domain::fault::Result;

const EVERY: Duration = Duration::from_millis(20);
/// A transaction that has an id and has written nothing commits without waiting, and wakes the WAL writer.
const EMPTY_COMMIT: &str = "SELECT pg_catalog.pg_current_xact_id()";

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
        loop {
            tokio::time::sleep(EVERY).await;
            match Arc::strong_count(&self.batches) {
                1 => self.began.notified().await,
                _ => database.run(EMPTY_COMMIT.to_owned()).await?,
            }
        }
    }
}
