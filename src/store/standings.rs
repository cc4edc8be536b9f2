//! Each tenant's standing. Every decision about a tenant locks its row in this table.

use sqlx::PgConnection;

use crate::domain::fault::Result;
use crate::domain::request::Standing;

/// Takes the lock that serializes decisions about this tenant. The row is created if it is missing.
pub async fn lock(connection: &mut PgConnection, tenant: &str) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.tenants (tenant) VALUES ($1) ON CONFLICT (tenant) DO UPDATE SET tenant = $1";
    sqlx::query(sql).bind(tenant).execute(connection).await?;
    Ok(())
}

pub async fn set(connection: &mut PgConnection, tenant: &str, standing: Standing) -> Result<()> {
    let sql = "UPDATE tenant_purge.tenants SET standing = $2 WHERE tenant = $1";
    sqlx::query(sql).bind(tenant).bind(standing).execute(connection).await?;
    Ok(())
}

pub async fn remove(connection: &mut PgConnection, tenant: &str) -> Result<()> {
    sqlx::query("DELETE FROM tenant_purge.tenants WHERE tenant = $1").bind(tenant).execute(connection).await?;
    Ok(())
}
