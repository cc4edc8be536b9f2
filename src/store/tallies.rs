//! How much each request has removed from this database. A tally commits with its batch, so it is exact.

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
    /// The lists of saved keys into which these rows' keys were copied.
    pub lists: Vec<String>,
    /// True if the batch ran triggers or moved rows, so that the tables must be scanned again. It is stored in the
    /// column `stirred`.
    pub needs_rescan: bool,
}

/// Adds a batch's tallies to the request's.
pub async fn add(connection: &mut PgConnection, request: Uuid, tallies: &[Tally]) -> Result<()> {
    let merged = merge(tallies);
    if merged.is_empty() {
        return Ok(());
    }
    let sql = "INSERT INTO tenant_purge.tallies AS t (request_id, resource, removed, lists, stirred)
               SELECT $1, *
               FROM jsonb_to_recordset($2) AS new(resource text, removed bigint, lists text[], needs_rescan boolean)
               ON CONFLICT (request_id, resource) DO UPDATE
               SET removed = t.removed + excluded.removed, stirred = t.stirred OR excluded.stirred,
                   lists = CASE WHEN excluded.removed = 0 THEN t.lists WHEN t.removed = 0 THEN excluded.lists
                                ELSE ARRAY(SELECT unnest(t.lists) INTERSECT SELECT unnest(excluded.lists)) END";
    sqlx::query(sql).bind(request).bind(Json(merged)).execute(connection).await?;
    Ok(())
}

/// Returns one tally for each resource, by the same rules as the `ON CONFLICT` in `add`. They are sorted by name, so
/// that two lanes lock the rows in the same order and cannot deadlock.
fn merge(tallies: &[Tally]) -> Vec<Tally> {
    let mut merged: BTreeMap<&str, Tally> = BTreeMap::new();
    for tally in tallies.iter().filter(|tally| tally.removed > 0 || tally.needs_rescan) {
        let sum = merged.entry(&tally.resource).or_insert_with(|| Tally { removed: 0, ..tally.clone() });
        // A list of saved keys is complete only if every batch that removed rows has saved their keys in it. So the
        // result is the intersection of those batches' lists.
        match (sum.removed, tally.removed) {
            (_, 0) => {}
            (0, _) => sum.lists.clone_from(&tally.lists),
            _ => sum.lists.retain(|list| tally.lists.contains(list)),
        }
        sum.removed += tally.removed;
        sum.needs_rescan |= tally.needs_rescan;
    }
    merged.into_values().collect()
}

pub async fn read(connection: &mut PgConnection, request: Uuid) -> Result<Counts> {
    let sql = "SELECT resource, removed FROM tenant_purge.tallies WHERE request_id = $1";
    let rows: Vec<(String, i64)> = sqlx::query_as(sql).bind(request).fetch_all(connection).await?;
    Ok(rows.into_iter().map(|(resource, removed)| (resource, removed as u64)).collect())
}

/// Returns, for each resource from which rows have been removed, the lists of saved keys that hold the keys of all
/// those rows.
pub async fn lists(connection: &mut PgConnection, request: Uuid) -> Result<BTreeMap<String, Vec<String>>> {
    let sql = "SELECT resource, lists FROM tenant_purge.tallies WHERE request_id = $1 AND removed > 0";
    Ok(sqlx::query_as(sql).bind(request).fetch_all(connection).await?.into_iter().collect())
}

/// Returns whether any batch has asked for a rescan since the last call, and clears that flag.
pub async fn take_needs_rescan(connection: &mut PgConnection, request: Uuid) -> Result<bool> {
    let sql = "UPDATE tenant_purge.tallies SET stirred = false WHERE request_id = $1 AND stirred";
    Ok(sqlx::query(sql).bind(request).execute(connection).await?.rows_affected() > 0)
}

/// Deletes the request's tallies, and the worklists that its batches made.
pub async fn forget(connection: &mut PgConnection, request: Uuid) -> Result<()> {
    let sql = "WITH lists AS (DELETE FROM tenant_purge.worklists WHERE request_id = $1)
               DELETE FROM tenant_purge.tallies WHERE request_id = $1";
    sqlx::query(sql).bind(request).execute(connection).await?;
    Ok(())
}
