//! What a request leaves in a database's `tenant_purge` schema, and when that is removed.

use sqlx::PgConnection;
use uuid::Uuid;

use super::Postgres;
use super::model::{Claim, LARGE_OBJECTS};
use super::sql::Sql;
use crate::database::Start;
use crate::domain::fault::Result;
use crate::domain::tenant::{KeyType, Subject};
use crate::store::requests::Request;
use crate::store::saved_keys::{self, Heir};
use crate::store::schema::{self, Part};
use crate::store::{authority, identity, tallies};

impl Postgres {
    /// Fails unless `migrate` has run in this database, and it is no copy.
    pub async fn require_ready(&self) -> Result<()> {
        schema::require(&self.database, Part::Local).await?;
        identity::require(&mut *self.database.begin().await?, &self.deployment, &self.database.address).await
    }

    /// Whether the rows that go in the last transaction can be the reason why another tenant's purge spares a
    /// row or an object.
    pub async fn last_rows_may_share(&self) -> Result<bool> {
        let model = self.model().await?;
        let last = model.tables.iter().filter(|table| table.pinnable);
        let mut targets = last.flat_map(|table| &table.outbound).map(|id| model.references[*id].parent);
        Ok(model.names_objects_last() || targets.any(|target| model.tables[target].is_by_reference()))
    }

    /// Does all of `clean_up` in the transaction that completes a request, if that is little. Returns whether it did.
    pub async fn clean_up_at_once(&self, tx: &mut PgConnection, request: &Request) -> Result<bool> {
        if request.keys_until.is_none() && saved_keys::any(tx, request.id).await? {
            return Ok(false);
        }
        tallies::forget(tx, request.id).await.map(|()| true)
    }

    /// For a request that has ended. Its saved keys stay for as long as its recounts need them.
    pub async fn clean_up(&self, request: &Request) -> Result<()> {
        let mut tx = self.begin_batch(Start::Plainly).await?;
        authority::close(&mut tx, request.id, &request.tenant).await?;
        tallies::forget(&mut tx, request.id).await?;
        // Anyone may sign up under a free name at any moment, and this database would not hear of it in time.
        if !self.is_home && self.tenants.key_type() == KeyType::Text && !request.keeps_row() {
            authority::free_key(&mut tx, &request.tenant, &[]).await?;
        }
        tx.commit().await?;
        match request.keys_until {
            Some(_) => Ok(()),
            None => self.take_saved_keys(request.id, None).await,
        }
    }

    /// Has this database's fences let a living tenant in, whose key the `ended` requests have purged.
    pub async fn open_fences(&self, tenant: &str, ended: &[Uuid]) -> Result<()> {
        let mut tx = self.database.begin().await?;
        identity::require(&mut tx, &self.deployment, &self.database.address).await?;
        authority::free_key(&mut tx, tenant, ended).await?;
        Ok(tx.commit().await?)
    }

    /// Gives an earlier purge's saved keys to the one that follows it. That leaves out the keys of shared rows and
    /// large objects: one that was spared has been another tenant's since, whatever has become of it.
    pub async fn inherit_saved_keys(&self, earlier: Uuid, subject: &Subject) -> Result<()> {
        let Some(request) = subject.request.filter(|request| *request != earlier) else { return Ok(()) };
        let model = self.model().await?;
        let claims = model.tables.iter().flat_map(|table| &table.claims);
        let shared = claims.filter(|claim| matches!(claim, Claim::Released(_)));
        let lists = shared.map(|claim| Sql::new(&model, subject).list(claim));
        let except = lists.chain([LARGE_OBJECTS.to_owned()]).collect();
        self.take_saved_keys(earlier, Some(&Heir { request, except })).await
    }

    async fn take_saved_keys(&self, request: Uuid, heir: Option<&Heir>) -> Result<()> {
        let mut after = Some(saved_keys::Place::default());
        while let Some(place) = after {
            let mut tx = self.begin_batch(Start::Plainly).await?;
            after = saved_keys::take_some(&mut tx, request, &place, heir).await?;
            tx.commit().await?;
        }
        Ok(())
    }
}
