//! SQL that is put together at run time. Names go through `quote`, and a tenant's key is bound.

use std::collections::BTreeMap;

use sqlx::postgres::PgArguments;
use sqlx::{AssertSqlSafe, PgConnection, Postgres};

use crate::domain::tenant::TenantKey;

pub type Query = sqlx::query::Query<'static, Postgres, PgArguments>;

pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// A string literal that reads the same whatever `standard_conforming_strings` says.
pub fn literal(text: &str) -> String {
    let escape = if text.contains('\\') { "E" } else { "" };
    format!("{escape}'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// A query that is not prepared by name, so that it is planned for its own values.
pub fn unkeyed(sql: String) -> Query {
    sqlx::query(AssertSqlSafe(sql)).persistent(false)
}

/// Binds `$1` in the key's own type, so that a user's `WHERE id = $1` works as written.
pub fn keyed(sql: String, key: &TenantKey) -> Query {
    let query = unkeyed(sql);
    match key.clone() {
        TenantKey::Int2(key) => query.bind(key),
        TenantKey::Int4(key) => query.bind(key),
        TenantKey::Int8(key) => query.bind(key),
        TenantKey::Uuid(key) => query.bind(key),
        TenantKey::Text(key) => query.bind(key),
    }
}

/// Runs statements that have no parameters, in one round trip.
pub async fn run(connection: &mut PgConnection, sql: impl Into<String>) -> sqlx::Result<()> {
    sqlx::Executor::execute(connection, sqlx::raw_sql(AssertSqlSafe(sql.into()))).await.map(drop)
}

/// Applies a participant's `settings` for this transaction. With no tenant, it resets them to their defaults.
pub async fn set_local(
    connection: &mut PgConnection,
    settings: &BTreeMap<String, String>,
    tenant: Option<&TenantKey>,
) -> sqlx::Result<()> {
    if settings.is_empty() {
        return Ok(());
    }
    let value = |template: &String| tenant.map(|key| template.replace("{tenant}", &key.to_string()));
    sqlx::query("SELECT set_config(name, value, true) FROM unnest($1::text[], $2::text[]) setting(name, value)")
        .bind(settings.keys().collect::<Vec<_>>())
        .bind(settings.values().map(value).collect::<Vec<_>>())
        .execute(connection)
        .await
        .map(drop)
}
