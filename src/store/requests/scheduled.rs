//! Requests that have not started: when they are due, what they wait for, and what operators have decided about them.

use std::collections::HashSet;
use std::time::Duration;

use sqlx::PgConnection;
use sqlx::types::Json;
use uuid::Uuid;

use super::Request;
use crate::domain::blocker::{Blocker, Waiver};
use crate::domain::fault::Result;
use crate::store::tenant_table::TenantTable;

/// Returns the due requests among those in `only`, or among all requests.
pub async fn due(connection: &mut PgConnection, only: Option<&[Uuid]>) -> Result<Vec<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests
               WHERE state = 'scheduled' AND due_at <= now() AND coalesce(recheck_at <= now(), true)
                 AND unconfirmed IS NULL AND ($1::uuid[] IS NULL OR id = ANY ($1))
               ORDER BY recheck_at NULLS FIRST, due_at, number LIMIT 100";
    Ok(sqlx::query_as(sql).bind(only).fetch_all(connection).await?)
}

/// Counts the purges that started in the last hour and count toward `purges_per_hour`. It takes a lock until the
/// transaction ends, so that two watchers cannot exceed the limit together.
pub async fn started_in_the_last_hour(connection: &mut PgConnection) -> Result<u32> {
    sqlx::query("SELECT pg_advisory_xact_lock(hashtext('tenant_purge.brake'))").execute(&mut *connection).await?;
    let sql = "SELECT count(*) FROM tenant_purge.requests WHERE braked AND started_at > now() - interval '1 hour'";
    Ok(sqlx::query_scalar::<_, i64>(sql).fetch_one(connection).await? as u32)
}

/// Keeps the request's start from counting toward `purges_per_hour`. The column `braked` says whether it counts.
pub async fn exempt_from_rate_limit(connection: &mut PgConnection, id: Uuid) -> Result<()> {
    sqlx::query("UPDATE tenant_purge.requests SET braked = false WHERE id = $1").bind(id).execute(connection).await?;
    Ok(())
}

/// Makes the watcher check one tenant's waiting request at once, or all waiting requests if `tenant` is `None`.
pub async fn recheck_now(connection: &mut PgConnection, tenant: Option<&str>) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET waiting = NULL, recheck_at = NULL
               WHERE state = 'scheduled' AND recheck_at IS NOT NULL AND coalesce(tenant = $1, true)";
    sqlx::query(sql).bind(tenant).execute(connection).await?;
    Ok(())
}

pub async fn make_due(connection: &mut PgConnection, id: Uuid) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET due_at = least(due_at, now()), waiting = NULL, recheck_at = NULL
               WHERE id = $1 AND state = 'scheduled'";
    sqlx::query(sql).bind(id).execute(connection).await?;
    Ok(())
}

/// Records why a due request has not started, with the preflight's `blockers` if they are the reason.
///
/// Returns `None` if the request is no longer scheduled. Otherwise it returns the previous reason, if there was one.
pub async fn set_waiting(
    connection: &mut PgConnection,
    id: Uuid,
    why: &str,
    blockers: &[Blocker],
    recheck: Duration,
) -> Result<Option<Option<String>>> {
    let sql = "UPDATE tenant_purge.requests r
               SET waiting = $2, recheck_at = now() + make_interval(secs => $3),
                   failed_preflights = failed_preflights + $4
               FROM (SELECT waiting FROM tenant_purge.requests WHERE id = $1 FOR NO KEY UPDATE) earlier
               WHERE id = $1 AND state = 'scheduled' RETURNING earlier.waiting";
    let query = sqlx::query_scalar(sql).bind(id).bind(why).bind(recheck.as_secs_f64());
    let has_failed_preflight = !blockers.is_empty();
    let earlier = query.bind(i32::from(has_failed_preflight)).fetch_optional(&mut *connection).await?;
    set_blockers(connection, id, blockers).await?;
    Ok(earlier)
}

pub async fn set_blockers(connection: &mut PgConnection, id: Uuid, blockers: &[Blocker]) -> Result<()> {
    let stored: Vec<Blocker> = blockers.iter().map(Blocker::without_keys).collect();
    let sql = "UPDATE tenant_purge.requests SET blockers = $2 WHERE id = $1 AND state = 'scheduled'";
    sqlx::query(sql).bind(id).bind(Json(stored)).execute(connection).await?;
    Ok(())
}

/// Adds a waiver, unless the same participant or rule is waived already. Returns whether it was added.
pub async fn add_waiver(connection: &mut PgConnection, id: Uuid, waiver: &Waiver) -> Result<bool> {
    let sql = "UPDATE tenant_purge.requests SET waivers = waivers || $2, recheck_at = NULL
               WHERE id = $1 AND NOT EXISTS (
                   SELECT FROM jsonb_array_elements(waivers) w WHERE w - 'by' - 'reason' = $2 - 'by' - 'reason')";
    Ok(sqlx::query(sql).bind(id).bind(Json(waiver)).execute(connection).await?.rows_affected() > 0)
}

pub async fn set_unconfirmed(connection: &mut PgConnection, id: Uuid, why: &str) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET unconfirmed = $2, waiting = NULL, blockers = '[]'
               WHERE id = $1 AND state = 'scheduled'";
    sqlx::query(sql).bind(id).bind(why).execute(connection).await?;
    Ok(())
}

/// Records that an operator has confirmed the request, and that it is about this tenant table.
pub async fn confirm(connection: &mut PgConnection, tenants: &TenantTable, id: Uuid) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests
               SET unconfirmed = NULL, recheck_at = NULL, tenant_column = coalesce(tenant_column, $2) WHERE id = $1";
    sqlx::query(sql).bind(id).bind(tenants.column()).execute(connection).await?;
    Ok(())
}

pub async fn rename_tenant_column(connection: &mut PgConnection, from: &str, to: &str) -> Result<()> {
    let sql = "UPDATE tenant_purge.requests SET tenant_column = $2 WHERE tenant_column = $1";
    sqlx::query(sql).bind(from).bind(to).execute(connection).await?;
    Ok(())
}

pub async fn unconfirmed(connection: &mut PgConnection) -> Result<Vec<Request>> {
    let sql =
        "SELECT * FROM tenant_purge.requests WHERE state = 'scheduled' AND unconfirmed IS NOT NULL ORDER BY number";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}

/// Returns the ids of all requests, except those that wait for an operator's confirmation.
pub async fn confirmed_ids(connection: &mut PgConnection) -> Result<HashSet<Uuid>> {
    let sql = "SELECT id FROM tenant_purge.requests WHERE state <> 'scheduled' OR unconfirmed IS NULL";
    Ok(sqlx::query_scalar(sql).fetch_all(connection).await?.into_iter().collect())
}

/// Returns the scheduled requests that have no ledger entry. Unconfirmed requests, and those that follow an earlier
/// purge, are left out.
pub async fn without_an_entry(connection: &mut PgConnection) -> Result<Vec<Request>> {
    let sql = "SELECT * FROM tenant_purge.requests r
               WHERE state = 'scheduled' AND unconfirmed IS NULL AND follows IS NULL
                 AND NOT EXISTS (SELECT FROM tenant_purge.entries WHERE tenant = r.tenant AND request_id = r.id)";
    Ok(sqlx::query_as(sql).fetch_all(connection).await?)
}
