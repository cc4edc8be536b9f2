//! How much each request has removed from this database. Commits with the batch, so it is exact.

use std::collections::BTreeMap;

use serde::Serialize;
use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use crate::domain::counts::Counts;
use crate::domain::fault::Result;

#[derive(Clone, Serialize)]
pub struct Tally {
    pub resource: String,
    pub removed: u64,
    /// The lists into which these rows' keys were saved.
    pub lists: Vec<String>,
    pub needs_rescan: bool,
}

/// In the order of their names, so that two lanes cannot deadlock.
pub async fn add(connection: &mut PgConnection, request: Uuid, tallies: &[Tally]) -> Result<()> {
    let mut merged: BTreeMap<&str, Tally> = BTreeMap::new();
    for tally in tallies.iter().filter(|tally| tally.removed > 0 || tally.needs_rescan) {
        let sum = merged.entry(&tally.resource).or_insert_with(|| Tally { removed: 0, ..tally.clone() });
        match (sum.removed, tally.removed) {
            (_, 0) => {}
            (0, _) => sum.lists.clone_from(&tally.lists),
            _ => sum.lists.retain(|list| tally.lists.contains(list)),
        }
        sum.removed += tally.removed;
        sum.needs_rescan |= tally.needs_rescan;
    }
    let sql = "INSERT INTO tenant_purge.tallies AS t (request_id, resource, removed, lists, stirred)
               SELECT $1, * FROM jsonb_to_recordset($2) AS new(resource text, removed bigint, lists text[], needs_rescan boolean)
               ON CONFLICT (request_id, resource) DO UPDATE
               SET removed = t.removed + excluded.removed, stirred = t.stirred OR excluded.stirred,
                   lists = CASE WHEN excluded.removed = 0 THEN t.lists WHEN t.removed = 0 THEN excluded.lists
                                ELSE ARRAY(SELECT unnest(t.lists) INTERSECT SELECT unnest(excluded.lists)) END";
    if !merged.is_empty() {
        sqlx::query(sql).bind(request).bind(Json(merged.values().collect::<Vec<_>>())).execute(connection).await?;
    }
    Ok(())
}

pub async fn read(connection: &mut PgConnection, request: Uuid) -> Result<Counts> {
    let sql = "SELECT resource, removed FROM tenant_purge.tallies WHERE request_id = $1";
    let rows: Vec<(String, i64)> = sqlx::query_as(sql).bind(request).fetch_all(connection).await?;
    Ok(rows.into_iter().map(|(resource, removed)| (resource, removed as u64)).collect())
}

/// For each resource of which rows have gone, the lists that got the keys of all of them.
pub async fn lists(connection: &mut PgConnection, request: Uuid) -> Result<BTreeMap<String, Vec<String>>> {
    let sql = "SELECT resource, lists FROM tenant_purge.tallies WHERE request_id = $1 AND removed > 0";
    Ok(sqlx::query_as(sql).bind(request).fetch_all(connection).await?.into_iter().collect())
}

/// Whether any batch has stirred the tables since this was last asked.
pub async fn take_needs_rescan(connection: &mut PgConnection, request: Uuid) -> Result<bool> {
    let sql = "UPDATE tenant_purge.tallies SET stirred = false WHERE request_id = $1 AND stirred";
    Ok(sqlx::query(sql).bind(request).execute(connection).await?.rows_affected() > 0)
}

/// With the batches' worklists.
pub async fn forget(connection: &mut PgConnection, request: Uuid) -> Result<()> {
    let sql = "WITH lists AS (DELETE FROM tenant_purge.worklists WHERE request_id = $1)
               DELETE FROM tenant_purge.tallies WHERE request_id = $1";
    sqlx::query(sql).bind(request).execute(connection).await?;
    Ok(())
}
