//! API tokens and console sessions. Only their hashes are stored.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use utoipa::ToSchema;

use crate::domain::fault::Result;

#[derive(
    Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum, sqlx::Type, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    /// See purges, events, dead letters and the ledger, and sign in to the console
    Read,
    /// Ask for a tenant's standing
    Standing,
    /// Request and cancel purges, with the whole grace period
    Request,
    /// Every other decision
    Operate,
}

#[derive(Clone, Serialize, ToSchema, sqlx::FromRow)]
pub struct Token {
    pub name: String,
    pub scopes: Vec<Scope>,
    pub created_by: String,
    pub created_at: DateTime<Utc>,
}

/// Stores a token, unless its name is taken. Returns whether it was stored.
pub async fn insert(connection: &mut PgConnection, hash: &str, name: &str, scopes: &[Scope], by: &str) -> Result<bool> {
    let sql = "INSERT INTO tenant_purge.tokens (hash, name, scopes, created_by) VALUES ($1, $2, $3, $4)
               ON CONFLICT DO NOTHING";
    Ok(sqlx::query(sql).bind(hash).bind(name).bind(scopes).bind(by).execute(connection).await?.rows_affected() > 0)
}

pub async fn find(connection: &mut PgConnection, hash: &str) -> Result<Option<Token>> {
    let sql = "SELECT * FROM tenant_purge.tokens WHERE hash = $1 AND revoked_at IS NULL";
    Ok(sqlx::query_as(sql).bind(hash).fetch_optional(connection).await?)
}

pub async fn list(connection: &mut PgConnection, after: &str, limit: i64) -> Result<Vec<Token>> {
    let sql = "SELECT * FROM tenant_purge.tokens WHERE revoked_at IS NULL AND name > $1 ORDER BY name LIMIT $2";
    Ok(sqlx::query_as(sql).bind(after).bind(limit).fetch_all(connection).await?)
}

/// Revokes the named token, or all tokens if `name` is `None`. Returns whether any was revoked.
pub async fn revoke(connection: &mut PgConnection, name: Option<&str>) -> Result<bool> {
    let sql =
        "UPDATE tenant_purge.tokens SET revoked_at = now() WHERE revoked_at IS NULL AND coalesce(name = $1, true)";
    Ok(sqlx::query(sql).bind(name).execute(connection).await?.rows_affected() > 0)
}

pub async fn open_session(connection: &mut PgConnection, hash: &str, token_hash: &str) -> Result<()> {
    let sql = "WITH expired AS (DELETE FROM tenant_purge.sessions WHERE expires_at < now())
               INSERT INTO tenant_purge.sessions VALUES ($1, $2, now() + interval '12 hours')";
    sqlx::query(sql).bind(hash).bind(token_hash).execute(connection).await?;
    Ok(())
}

/// Returns the token with which a session was opened, unless the session has expired or the token is revoked.
pub async fn of_session(connection: &mut PgConnection, hash: &str) -> Result<Option<Token>> {
    let sql = "SELECT t.* FROM tenant_purge.sessions s JOIN tenant_purge.tokens t ON t.hash = s.token
               WHERE s.hash = $1 AND s.expires_at > now() AND t.revoked_at IS NULL";
    Ok(sqlx::query_as(sql).bind(hash).fetch_optional(connection).await?)
}

pub async fn close_session(connection: &mut PgConnection, hash: &str) -> Result<()> {
    sqlx::query("DELETE FROM tenant_purge.sessions WHERE hash = $1").bind(hash).execute(connection).await?;
    Ok(())
}
