//! What only the database with the tenant table can do. It is also the control database, so one transaction can remove
//! the tenant's own row and complete the request.

use std::sync::Arc;

use sqlx::PgConnection;

use super::model::Model;
use super::removal::{Trouble, Work};
use super::{COUNT_TIMEOUT, Postgres, start_for, wording};
use crate::database::Start;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::Subject;
use crate::store::authority::{self, Authority};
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
    model: Arc<Model>,
}

pub enum Finalized {
    /// `tally` counts all that the request has removed here. The row stays, stripped, if retained rows refer to it.
    Removed { tally: Counts, row_stays: bool },
    /// A row came after the verification. The caller must roll back.
    LateRow { table: String },
    /// A row names objects whose keys were not saved. They are saved now and nothing is removed. The caller must commit.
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
        self.postgres.has_stripped_row(subject).await
    }

    /// Whether the rows that go in the last transaction can make another tenant's purge spare a row or an object.
    pub async fn last_rows_may_share(&self) -> Result<bool> {
        let model = self.postgres.model().await?;
        let last = model.tables.iter().filter(|table| table.pinnable);
        let mut targets = last.flat_map(|table| &table.outbound).map(|id| model.references[*id].parent);
        Ok(model.names_objects_last() || targets.any(|target| model.tables[target].is_by_reference()))
    }

    pub async fn plan_finalization(&self, planned: &Manifest) -> Result<Finalization<'_>> {
        Ok(Finalization { postgres: &self.postgres, model: self.postgres.planned_model(planned, true).await? })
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
    pub fn start(&self) -> Start {
        start_for(&self.model)
    }

    /// Removes the last rows in the caller's transaction, which completes the request too.
    pub async fn run(&self, tx: &mut PgConnection, authority: &Authority) -> Result<Finalized> {
        let subject = authority.subject();
        let mut work = Work::begin(tx, &self.model, &subject, &self.postgres.config.settings, COUNT_TIMEOUT).await?;
        work.give_way_in_finalization();
        if let Some(table) = work.save_last_objects(true).await? {
            return Ok(Finalized::LateObjects { table });
        }
        // Closing the authority waits for any batch that is still running.
        let request = authority.request();
        authority::close(work.connection.ready().await?, request.id, &request.tenant).await?;
        match work.finalize().await {
            Ok(Some(table)) => Ok(Finalized::LateRow { table }),
            Ok(None) => Ok(Finalized::Removed { row_stays: work.row_stays, tally: work.total().await? }),
            Err(Trouble::InTheWay(fault)) => {
                Err(Fault::blocked(wording::in_the_way(&self.model, fault.summary, Vec::new(), &subject.key)))
            }
            Err(trouble) => Err(trouble.into()),
        }
    }
}
