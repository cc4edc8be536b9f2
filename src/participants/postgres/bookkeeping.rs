//! What a request leaves in a database's `tenant_purge` schema, and when that is removed.

use sqlx::PgConnection;
use uuid::Uuid;

use super::Postgres;
use crate::database::Start;
use crate::domain::fault::Result;
use crate::store::{authority, saved_keys, tallies};

impl Postgres {
    /// Forgets a request's notes, and returns true. Saved keys may be too many for the caller's transaction.
    pub async fn forget_unless_keys_are_saved(&self, tx: &mut PgConnection, request: Uuid) -> Result<bool> {
        if saved_keys::any(tx, request).await? {
            return Ok(false);
        }
        tallies::forget(tx, request).await.map(|()| true)
    }

    pub async fn clean_up(&self, request: Uuid, tenant: &str) -> Result<()> {
        let mut after = Some(saved_keys::Place::default());
        while let Some(place) = after {
            let mut tx = self.begin_batch(Start::Plainly).await?;
            authority::close(&mut tx, request, tenant).await?;
            after = saved_keys::forget_some(&mut tx, request, &place).await?;
            if after.is_none() {
                tallies::forget(&mut tx, request).await?;
            }
            tx.commit().await?;
        }
        Ok(())
    }
}
