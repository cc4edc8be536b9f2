//! The `ids` of a participant: what the application's rows know it by, saved before any row goes.

use std::sync::Arc;

use crate::database::Database;
use crate::domain::fault::{Fault, Result};
use crate::domain::tenant::Subject;
use crate::store::authority::Authority;
use crate::store::tenant_table::TenantTable;
use crate::store::{saved_keys, tallies};

const MAX_IDS: usize = 10_000;
const MAX_ID_BYTES: usize = 1024;

pub struct Ids {
    pub query: Option<String>,
    list: String,
    control: Database,
    tenants: Arc<TenantTable>,
}

impl Ids {
    pub fn new(participant: &str, query: Option<String>, control: &Database, tenants: &Arc<TenantTable>) -> Self {
        Self { query, list: format!("ids for {participant}"), control: control.clone(), tenants: tenants.clone() }
    }

    /// Has the server read the query, for a tenant that is not there.
    pub async fn try_query(&self) -> Result<()> {
        let Some(query) = &self.query else { return Ok(()) };
        self.tenants.values(&mut *self.control.begin().await?, query, &self.tenants.nobody(), 0).await.map(drop)
    }

    pub async fn save(&self, authority: &Authority) -> Result<()> {
        if self.query.is_none() {
            return Ok(());
        }
        let (request, ids) = (authority.request().id, self.live(&authority.subject()).await?);
        let mut tx = self.control.begin().await?;
        let is_first = saved_keys::add(&mut tx, request, &self.list, &ids).await?;
        if is_first && ids.is_empty() && !tallies::read(&mut tx, request).await?.is_empty() {
            return Err(Fault::blocked(
                "`ids` came after rows had been removed, and finds nothing; the ids may have gone with those rows. Have \
                 the query name them, or deal with this participant by hand and retry without it",
            ));
        }
        Ok(tx.commit().await?)
    }

    /// Those that were saved, or for a tenant with no purge under way, those that its rows have now.
    pub async fn of(&self, subject: &Subject) -> Result<Vec<String>> {
        match (subject.request, &self.query) {
            (Some(request), Some(_)) => {
                saved_keys::page(&mut *self.control.begin().await?, request, &self.list, None, 2 * MAX_IDS).await
            }
            _ => self.live(subject).await,
        }
    }

    async fn live(&self, subject: &Subject) -> Result<Vec<String>> {
        let Some(query) = &self.query else { return Ok(Vec::new()) };
        let ids = self.tenants.values(&mut *self.control.begin().await?, query, &subject.key, MAX_IDS + 1).await?;
        match ids.len() > MAX_IDS || ids.iter().any(|id| id.len() > MAX_ID_BYTES) {
            true => Err(Fault::blocked(format!(
                "`ids` may find at most {MAX_IDS} values, of at most {MAX_ID_BYTES} bytes each"
            ))),
            false => Ok(ids),
        }
    }
}
