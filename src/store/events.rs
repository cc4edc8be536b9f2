//! The history of each tenant: what happened, and who decided it. An event never holds row values.

use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::request::Decision;

#[derive(Serialize, sqlx::FromRow, utoipa::ToSchema)]
pub struct Event {
    pub id: i64,
    pub tenant: Option<String>,
    #[serde(rename = "request")]
    pub request_id: Option<Uuid>,
    pub at: DateTime<Utc>,
    #[sqlx(try_from = "String")]
    #[schema(value_type = String)]
    pub kind: EventKind,
    pub message: String,
    #[serde(rename = "by")]
    pub actor: Option<String>,
}

/// Records something that happened to a request.
pub async fn add(connection: &mut PgConnection, request: Uuid, kind: EventKind, message: &str) -> Result<()> {
    insert(connection, None, Some(request), kind, message, None).await
}

/// Records something that happened to a tenant, outside any request.
pub async fn add_for_tenant(connection: &mut PgConnection, tenant: &str, kind: EventKind, message: &str) -> Result<()> {
    insert(connection, Some(tenant), None, kind, message, None).await
}

/// Records a decision about a tenant or a request. With neither, it is about the whole deployment.
pub async fn add_decision(
    connection: &mut PgConnection,
    tenant: Option<&str>,
    request: Option<Uuid>,
    kind: EventKind,
    decision: &Decision,
) -> Result<()> {
    insert(connection, tenant, request, kind, &decision.reason, Some(&decision.by)).await
}

async fn insert(
    connection: &mut PgConnection,
    tenant: Option<&str>,
    request: Option<Uuid>,
    kind: EventKind,
    message: &str,
    actor: Option<&str>,
) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.events (tenant, request_id, kind, message, actor)
               VALUES (coalesce($1, (SELECT tenant FROM tenant_purge.requests WHERE id = $2)), $2, $3, $4, $5)
               RETURNING tenant";
    let query = sqlx::query_scalar(sql).bind(tenant).bind(request).bind(kind.to_string()).bind(message).bind(actor);
    let tenant: Option<String> = query.fetch_one(connection).await?;
    tracing::info!(tenant, detail = message, by = actor, "{kind}");
    Ok(())
}

/// Returns a tenant's events whose id is below `before`, newest first. Without a tenant, it returns the events of the
/// whole deployment, such as a pause.
pub async fn page(connection: &mut PgConnection, tenant: Option<&str>, before: i64, limit: i64) -> Result<Vec<Event>> {
    // Each case has its own branch, so that both can use the index on (tenant, id).
    let sql = "(SELECT * FROM tenant_purge.events WHERE tenant = $1 AND id < $2 ORDER BY id DESC LIMIT $3)
               UNION ALL
               (SELECT * FROM tenant_purge.events WHERE $1 IS NULL AND tenant IS NULL AND id < $2
                ORDER BY tenant DESC, id DESC LIMIT $3)
               ORDER BY id DESC";
    Ok(sqlx::query_as(sql).bind(tenant).bind(before).bind(limit).fetch_all(connection).await?)
}

/// Returns the first call of the SQL function `cancel` after this time that found no request to cancel.
pub async fn cancel_without_a_request(
    connection: &mut PgConnection,
    tenant: &str,
    after: DateTime<Utc>,
) -> Result<Option<Decision>> {
    let sql = "SELECT actor, message FROM tenant_purge.events
               WHERE tenant = $1 AND kind = 'nothing_to_cancel' AND at > $2 ORDER BY id LIMIT 1";
    let found = sqlx::query_as(sql).bind(tenant).bind(after).fetch_optional(connection).await?;
    Ok(found.map(|(by, reason)| Decision { by, reason }))
}
