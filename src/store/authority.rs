//! The right to remove a tenant's data.
//!
//! Removal takes an `Authority`, which only a check against the control database can make. Each participating database
//! also has a row for the request in `tenant_purge.authority`, which every batch locks. So a worker that freezes, and
//! wakes after its job has ended, removes nothing.

use sqlx::PgConnection;
use uuid::Uuid;

use super::jobs::Job;
use super::requests::{self, Request};
use super::tenant_table::TenantTable;
use crate::database::Database;
use crate::domain::fault::{Fault, Result};
use crate::domain::request::{Standing, State};
use crate::domain::tenant::{Subject, TenantKey};

/// A purge that has removed more rows and objects than this counts as large.
const LARGE_PURGE: u64 = 100_000;

/// Proof that a job may remove a tenant's data. Only `Authority::check` makes one.
pub struct Authority {
    key: TenantKey,
    request: Request,
    job_number: i32,
    round: u32,
}

impl Authority {
    /// Checks that the request is executing this job, that the tenant is deleting, and that any row with its tenant key
    /// has the request's fingerprint.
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
        Subject { is_large: self.request.totals.sum() > LARGE_PURGE, ..self.request.subject(self.key.clone()) }
    }

    pub fn is_retry(&self) -> bool {
        self.job_number > 1
    }

    /// Records this job in a participant's database, and returns whether the request is new there.
    ///
    /// If the request was there already, this worker's job may have ended meanwhile, or the control database may have
    /// been restored. So the request is read again from the control database while the row is locked. The row has been
    /// written by then, so after an error the caller must roll back.
    pub async fn grant(&self, connection: &mut PgConnection, control: &Database) -> Result<bool> {
        // `xmax` is 0 in a row that was inserted, and not in one that `ON CONFLICT` has updated.
        let sql = "INSERT INTO tenant_purge.authority (request_id, tenant, job_number, open) VALUES ($1, $2, $3, true)
                   ON CONFLICT (request_id) DO UPDATE SET tenant = $2, job_number = $3, open = true RETURNING xmax = 0";
        let query = sqlx::query_scalar(sql).bind(self.request.id).bind(&self.request.tenant).bind(self.job_number);
        let is_new: bool = query.fetch_one(connection).await?;
        if !is_new {
            let current = requests::get(&mut *control.begin().await?, self.request.id).await?;
            if current.state != State::Executing || current.job_id != self.request.job_id {
                return Err(Fault::superseded());
            }
        }
        Ok(is_new)
    }

    /// Locks this job's row in a participant's database, so that the authority cannot end before the caller's
    /// transaction does. Fails if it has ended already.
    pub async fn hold(&self, connection: &mut PgConnection) -> Result<()> {
        let sql = "SELECT job_number, open FROM tenant_purge.authority WHERE request_id = $1 FOR SHARE";
        let found: Option<(i32, bool)> =
            sqlx::query_as(sql).bind(self.request.id).fetch_optional(&mut *connection).await?;
        match found {
            Some((number, true)) if number == self.job_number => Ok(()),
            Some((number, open)) if number > self.job_number || !open => Err(Fault::superseded()),
            _ => Err(Fault::blocked(
                "this database has lost the job's authority, probably in a restore; retry the purge",
            )),
        }
    }
}

/// Ends the request's authority in this database. The row stays, so that a late worker cannot open it again.
pub async fn close(connection: &mut PgConnection, request: Uuid, tenant: &str) -> Result<()> {
    let sql = "INSERT INTO tenant_purge.authority (request_id, tenant, job_number, open) VALUES ($1, $2, 0, false)
               ON CONFLICT (request_id) DO UPDATE SET open = false";
    sqlx::query(sql).bind(request).bind(tenant).execute(connection).await?;
    Ok(())
}

/// Makes this database's fences accept writes for the tenant key again, by clearing it from the closed authorities.
///
/// The requests in `ended` are closed and cleared too. They are over, but may still be open here, as after a restore of
/// the control database.
pub async fn free_key(connection: &mut PgConnection, tenant: &str, ended: &[Uuid]) -> Result<()> {
    let sql = "UPDATE tenant_purge.authority SET tenant = NULL, open = false
               WHERE tenant = $1 AND (NOT open OR request_id = ANY ($2))";
    sqlx::query(sql).bind(tenant).bind(ended).execute(connection).await?;
    Ok(())
}

/// Forgets the purges that were under way, when the database is adopted as a copy.
pub async fn void_all(connection: &mut PgConnection) -> Result<()> {
    let sql = "DELETE FROM tenant_purge.authority WHERE open; DELETE FROM tenant_purge.tallies;
               DELETE FROM tenant_purge.saved_keys; DELETE FROM tenant_purge.worklists";
    Ok(crate::database::run(connection, sql).await?)
}
