//! What only the database with the tenant table can do. It is also the control database, so one transaction can remove
//! the tenant's own row and complete the request.

use std::sync::Arc;

use sqlx::PgConnection;

use super::delete::{BatchError, BatchTransaction, finalize};
use super::inspect::{Reader, retained};
use super::plan::DeletePlan;
use super::plan_cache::Age;
use super::session::{COUNT_TIMEOUT, Session};
use super::sql::Scope;
use super::{Postgres, messages};
use crate::database::StartRole;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::Subject;
use crate::store::authority::Authority;
use crate::store::requests::Request;
use crate::store::{saved_keys, tallies};

pub struct TenantDatabase {
    /// The participant's name.
    pub name: String,
    postgres: Arc<Postgres>,
}

/// The removal of the tenant's own row, with the catalog read and no lock taken yet.
pub struct Finalization<'a> {
    postgres: &'a Postgres,
    plan: Arc<DeletePlan>,
}

pub enum Finalized {
    /// `tally` counts all that the request has removed here. The row stays, stripped, if retained rows refer to it.
    Removed { tally: Counts, row_stays: bool },
    /// A row came after the verification. The caller must roll back.
    LateRow { table: String },
    /// A row names objects whose keys were not saved. They are saved now, and the caller must commit that.
    LateObjects { table: String },
}

impl TenantDatabase {
    pub fn new(name: &str, postgres: Arc<Postgres>) -> Self {
        Self { name: name.to_owned(), postgres }
    }

    /// Returns the address in the participant's URL, which may be another route than that of `DATABASE_URL`.
    pub fn address(&self) -> &str {
        &self.postgres.database.address
    }

    /// Whether the tenant's row is there, stripped as a purge leaves it for retained rows.
    pub async fn has_stripped_row(&self, subject: &Subject) -> Result<bool> {
        retained::has_stripped_tenant_row(&Reader::new(&self.postgres, subject).await?).await
    }

    /// Whether the rows that the finalization deletes can make another tenant's purge spare a row or an object.
    pub async fn last_rows_may_share(&self) -> Result<bool> {
        let plan = self.postgres.plan(Age::Any).await?;
        let last = plan.purged_tables().filter(|table| plan.order.may_be_pinned(table.id));
        let mut parents = last.flat_map(|table| plan.model.outbound(table.id)).map(|to| &plan.model.tables[to.parent]);
        Ok(plan.pinned_rows_name_objects() || parents.any(|parent| parent.is_shareable()))
    }

    pub async fn plan_finalization(&self, planned: &Manifest) -> Result<Finalization<'_>> {
        Ok(Finalization { postgres: &self.postgres, plan: self.postgres.plan_for_job(planned, Age::Recent).await? })
    }

    /// Does the clean-up in the transaction that completes a request, unless there are saved keys to drop, which may be
    /// many. Returns whether it did.
    pub async fn clean_up_at_once(&self, tx: &mut PgConnection, request: &Request) -> Result<bool> {
        if request.keys_until.is_none() && saved_keys::any(tx, request.id).await? {
            return Ok(false);
        }
        tallies::forget(tx, request.id).await.map(|()| true)
    }
}

impl Finalization<'_> {
    /// Says how the caller must begin the transaction for `run`.
    pub fn start(&self) -> StartRole {
        self.plan.start_role()
    }

    /// Removes the last rows in the caller's transaction, which completes the request too.
    pub async fn run(&self, tx: &mut PgConnection, authority: &Authority) -> Result<Finalized> {
        let subject = authority.subject();
        let session =
            Session::begin(tx, Scope::new(&self.plan, &subject), &self.postgres.config.settings, COUNT_TIMEOUT).await?;
        finalize::run(BatchTransaction::new(session), authority.request()).await.map_err(|error| match error {
            BatchError::BlockingRows(first) => {
                Fault::blocked(messages::blocking_rows(&self.plan, first, Vec::new(), &subject.key))
            }
            other => other.into(),
        })
    }
}
