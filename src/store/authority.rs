//! The right to remove a tenant's data.

use sqlx::PgConnection;
use uuid::Uuid;

use super::jobs::Job;
use super::requests::{self, Request};
use super::tenant_table::TenantTable;
use crate::database::Database;
use crate::domain::fault::{Fault, Result};
use crate::domain::request::{Standing, State};
use crate::domain::tenant::{Subject, TenantKey};

const LARGE: u64 = 100_000;

/// Removal takes one of these, and only `check` makes one.
pub struct Authority {
    key: TenantKey,
    request: Request,
    job_number: i32,
    round: u32,
}

impl Authority {
    pub async fn check(connection: &mut PgConnection, tenants: &TenantTable, job: &Job) -> Result<Self> {
        let (request, standing) = requests::with_standing(connection, job.request_id).await?;
        if request.state != State::Executing || request.job_id != Some(job.id) {
            return Err(Fault::superseded());
        }
        if standing != Some(Standing::Deleting) {
            return Err(Fault::blocked("the request is executing, but the tenant is not marked as deleting"));
        }
        tenants.require_same_table(&request)?;
        let key = tenants.parse(&request.tenant)?;
        if tenants.has_fingerprint(connection, &key, &request.fingerprint).await? == Some(false) {
            return Err(tenants.fingerprint_mismatch(&request.fingerprint));
        }
        Ok(Self { key, request, job_number: job.number, round: job.position.round })
    }

    pub fn key(&self) -> &TenantKey {
        &self.key
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn round(&self) -> u32 {
        self.round
    }

    pub fn subject(&self) -> Subject {
        Subject { is_large: self.request.totals.sum() > LARGE, ..self.request.subject(self.key.clone()) }
    }

    pub fn is_retry(&self) -> bool {
        self.job_number > 1
    }

    /// Enters this job in a participant's database. If the request is there already, this worker may
    /// be late, or the control database restored, so that is asked again once the row is locked.
    /// Returns whether the request is new there. After an error the caller must roll back.
    pub async fn grant(&self, connection: &mut PgConnection, control: &Database) -> Result<bool> {
        let sql = "INSERT INTO tenant_purge.authority (request_id, tenant, job_number, open) VALUES ($1, $2, $3, true)
                   ON CONFLICT (request_id) DO UPDATE SET tenant = $2, job_number = $3, open = true RETURNING xmax = 0";
        let query = sqlx::query_scalar(sql).bind(self.request.id).bind(&self.request.tenant).bind(self.job_number);
        let is_new: bool = query.fetch_one(connection).await?;
        if !is_new {
            let now = requests::get(&mut *control.begin().await?, self.request.id).await?;
            if now.state != State::Executing || now.job_id != self.request.job_id {
                return Err(Fault::superseded());
            }
        }
        Ok(is_new)
    }

    /// Keeps the authority from ending before the caller's transaction does.
    pub async fn hold(&self, connection: &mut PgConnection) -> Result<()> {
        let sql = "SELECT job_number, open FROM tenant_purge.authority WHERE request_id = $1 FOR SHARE";
        let found: Option<(i32, bool)> =
            sqlx::query_as(sql).bind(self.request.id).fetch_optional(&mut *connection).await?;
        match found {
            Some((number, true)) if number == self.job_number => Ok(()),
            Some((number, open)) if number > self.job_number || !open => Err(Fault::superseded()),
            _ => Err(Fault::blocked("this database has lost the job's authority, as it would in a restore; retry")),
        }
    }
}

pub async fn close(connection: &mut PgConnection, request: Uuid, tenant: &str) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.authority (request_id, tenant, job_number, open) VALUES ($1, $2, 0, false)
               ON CONFLICT (request_id) DO UPDATE SET open = false";
    sqlx::query(sql).bind(request).bind(tenant).execute(connection).await?;
    Ok(())
}

/// Has the fences let writes for this key in again. `ended` are requests that this database may still take for
/// running, as it would after a restore of the control database.
pub async fn free_key(connection: &mut PgConnection, tenant: &str, ended: &[Uuid]) -> Result<()> {
    let sql = "UPDATE tenant_purge.authority SET tenant = NULL, open = false
               WHERE tenant = $1 AND (NOT open OR request_id = ANY ($2))";
    sqlx::query(sql).bind(tenant).bind(ended).execute(connection).await?;
    Ok(())
}

/// For a copy: forgets the purges that were under way.
pub async fn void_all(connection: &mut PgConnection) -> Result<()> {
    let sql = "DELETE FROM tenant_purge.authority WHERE open; DELETE FROM tenant_purge.tallies;
               DELETE FROM tenant_purge.saved_keys; DELETE FROM tenant_purge.worklists";
    Ok(crate::database::run(connection, sql).await?)
}
