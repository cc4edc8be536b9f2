//! The setting `ids`: a query for the ids by which another service knows the tenant, such as a user pool's id. The ids
//! come from the tenant's rows, so they are saved before any row is removed.

use std::sync::Arc;

use super::Participant;
use crate::database::Database;
use crate::domain::blocker::Blocker;
use crate::domain::fault::{Fault, Result};
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;
use crate::store::tenant_table::TenantTable;
use crate::store::{saved_keys, tallies};

const MAX_IDS: usize = 10_000;
const MAX_ID_BYTES: usize = 1024;
/// How many other tenants `Ids::blocker` runs the query for, at most, in search of ones that have ids.
const OTHERS_SEARCHED: usize = 2000;
/// How many other tenants with ids `Ids::blocker` looks up in the participant, at most.
const OTHERS_LOOKED_UP: usize = 20;

/// Returns the name of the list of saved keys that holds a participant's ids.
pub fn list(participant: &str) -> String {
    format!("ids for {participant}")
}

pub struct Ids {
    pub query: Option<String>,
    participant: String,
    list: String,
    control: Database,
    tenants: Arc<TenantTable>,
}

impl Ids {
    pub fn new(participant: &str, query: Option<String>, control: &Database, tenants: &Arc<TenantTable>) -> Self {
        let list = list(participant);
        Self { query, participant: participant.to_owned(), list, control: control.clone(), tenants: tenants.clone() }
    }

    /// Tests that the query is valid, by running it for a placeholder tenant key.
    pub async fn try_query(&self) -> Result<()> {
        let Some(query) = &self.query else { return Ok(()) };
        self.tenants
            .query_ids(&mut *self.control.begin().await?, query, &self.tenants.placeholder_key(), 0)
            .await
            .map(drop)
    }

    /// Adds the ids that the tenant's rows have now to the request's saved keys.
    pub async fn save(&self, authority: &Authority) -> Result<()> {
        if self.query.is_none() {
            return Ok(());
        }
        let request = authority.request().id;
        let ids = self.live(&authority.subject()).await?;
        let mut tx = self.control.begin().await?;
        let is_first = saved_keys::add(&mut tx, request, &self.list, &ids).await?;
        if is_first && ids.is_empty() && !tallies::read(&mut tx, request).await?.is_empty() {
            return Err(Fault::blocked(
                "`ids` was added after some of the tenant's rows had been removed, and it finds nothing, so the ids \
                 may have been in those rows. Write the ids into the query, or clean up this participant by hand and \
                 retry without it",
            ));
        }
        Ok(tx.commit().await?)
    }

    /// Returns the saved ids together with those that the tenant's rows have now, sorted.
    pub async fn of(&self, subject: &Subject) -> Result<Vec<String>> {
        let mut all = [self.saved(subject).await?, self.live(subject).await?].concat();
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    /// Whether an empty `ids` may mean that the tenant's ids are lost, rather than that it had none. That is so if an
    /// earlier purge has removed the rows that held them, and its saved keys may have expired.
    pub fn may_be_lost(&self, subject: &Subject, ids: &[String]) -> bool {
        let may_lack_saved_keys = subject.has_lost_its_keys() || (subject.was_purged && !subject.is_recount);
        self.query.is_some() && ids.is_empty() && may_lack_saved_keys
    }

    /// Blocks if the tenant has ids but `store` has nothing under any of them, since the query or the store's address
    /// is then probably wrong. It does not block if the store has something under another tenant's ids.
    pub async fn blocker(&self, store: &dyn Participant, subject: &Subject) -> Result<Option<Blocker>> {
        let finds_any = async |key: &TenantKey| {
            store.inventory(&Subject::of(key.clone())).await.map(|found| !found.left.is_empty())
        };
        let own = self.live(subject).await?;
        // If ids are saved already, this purge itself may have removed what they name.
        if own.is_empty() || !self.saved(subject).await?.is_empty() || finds_any(&subject.key).await? {
            return Ok(None);
        }
        let others = self.tenants.other_keys(&mut *self.control.begin().await?, &subject.key, OTHERS_SEARCHED).await?;
        let mut looked_up = 0;
        for other in others {
            // A fault for another tenant says nothing about this rule, so it is ignored.
            if self.live(&Subject::of(other.clone())).await.is_ok_and(|ids| !ids.is_empty()) {
                if finds_any(&other).await.unwrap_or(false) {
                    return Ok(None);
                }
                looked_up += 1;
            }
            if looked_up == OTHERS_LOOKED_UP {
                break;
            }
        }
        // After an earlier purge, the tenant's own ids name nothing even if the query is right. With no other tenant's
        // ids to try, nothing shows that it is wrong.
        if subject.was_purged && looked_up == 0 {
            return Ok(None);
        }
        let waiver = format!("{}/ids", self.participant);
        let summary = "nothing is found under the values of `ids`, for this tenant or for others, so the query, the \
                       address or the credentials may be wrong. Correct them, or waive this if the tenant's data there \
                       is gone already";
        let keys = own.into_iter().take(Blocker::KEYS_SHOWN).collect();
        Ok(Some(Blocker { keys, waiver: Some(waiver), ..Blocker::new(summary) }))
    }

    async fn saved(&self, subject: &Subject) -> Result<Vec<String>> {
        let (Some(request), Some(_)) = (subject.request, &self.query) else { return Ok(Vec::new()) };
        saved_keys::page(&mut *self.control.begin().await?, request, &self.list, None, 2 * MAX_IDS).await
    }

    async fn live(&self, subject: &Subject) -> Result<Vec<String>> {
        let Some(query) = &self.query else { return Ok(Vec::new()) };
        let ids = self.tenants.query_ids(&mut *self.control.begin().await?, query, &subject.key, MAX_IDS + 1).await?;
        if ids.len() > MAX_IDS || ids.iter().any(|id| id.len() > MAX_ID_BYTES) {
            return Err(Fault::blocked(format!(
                "`ids` may find at most {MAX_IDS} values, of at most {MAX_ID_BYTES} bytes each"
            )));
        }
        Ok(ids)
    }
}
