//! The PostgreSQL participant: the database ends as if the tenant had never existed, or the purge
//! stops and says why.

mod blockers;
mod changing_schema;
mod check;
mod guards;
mod hiding;
mod hosted;
mod init;
mod key_spellings;
mod locks;
mod neighbours;
mod pacing;
mod races;
mod random;
pub mod retention;
mod rules;
mod shapes;
mod shared_rows;
mod snapshots;
mod sparse_tenant;
mod storage;
mod triggers;
mod wal;
mod with_parent;

use crate::support::{ROLES, World};

/// Asserts that the tenant is purged cleanly under both kinds of role, and both in one batch and in many.
async fn purges(schema: &str, rows: &str, tables: &str) {
    for (role, batch_rows) in ROLES.into_iter().zip([2, 1000]).chain(ROLES.into_iter().zip([1000, 3])) {
        let mut world = World::new(schema, rows, tables).await.acting_as(role).await;
        world.config.limits = format!("batch_rows = {batch_rows}");
        world.purges_cleanly().await;
    }
}

/// The rule for tables that have `workspace_id`.
fn by_column(tables: &str) -> String {
    tables.split_whitespace().map(|table| format!("'{table}' = {{ column = 'workspace_id' }}\n")).collect()
}
