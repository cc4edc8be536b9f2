//! How much each request has removed from this database. Commits with the batch, so it is exact.

use std::collections::BTreeMap;

use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::counts::Counts;
use crate::domain::fault::Result;

pub struct Tally {
    pub resource: String,
    pub removed: u64,
    /// The lists into which these rows' keys were saved.
    pub lists: Vec<String>,
    pub stirred: bool,
}

pub async fn add(connection: &mut PgConnection, request: Uuid, tally: &Tally) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.tallies AS t (request_id, resource, removed, lists, stirred)
               VALUES ($1, $2, $3, $4, $5)
               ON CONFLICT (request_id, resource) DO UPDATE SET removed = t.removed + $3, stirred = t.stirred OR $5,
                   lists = CASE WHEN $3 = 0 THEN t.lists WHEN t.removed = 0 THEN $4
                                ELSE ARRAY(SELECT unnest(t.lists) INTERSECT SELECT unnest($4)) END";
    let query = sqlx::query(sql).bind(request).bind(&tally.resource).bind(tally.removed as i64);
    query.bind(&tally.lists).bind(tally.stirred).execute(connection).await?;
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
pub async fn take_stirred(connection: &mut PgConnection, request: Uuid) -> Result<bool> {
    let sql = "UPDATE tenant_purge.tallies SET stirred = false WHERE request_id = $1 AND stirred";
    Ok(sqlx::query(sql).bind(request).execute(connection).await?.rows_affected() > 0)
}

pub async fn forget(connection: &mut PgConnection, request: Uuid) -> Result<()> {
    sqlx::query("DELETE FROM tenant_purge.tallies WHERE request_id = $1").bind(request).execute(connection).await?;
    Ok(())
}
