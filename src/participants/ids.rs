//! The `ids` of a participant: what the application's rows know it by, saved before any row goes.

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
/// To learn whether `ids` names anything, so many other tenants are searched for ids, and so many that have some
/// are looked up in the store.
const OTHERS_SEARCHED: usize = 2000;
const OTHERS_LOOKED_UP: usize = 20;

/// The name under which a participant's ids are saved.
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

    /// Has the server read the query, for a tenant that is not there.
    pub async fn try_query(&self) -> Result<()> {
        let Some(query) = &self.query else { return Ok(()) };
        self.tenants.query_ids(&mut *self.control.begin().await?, query, &self.tenants.nobody(), 0).await.map(drop)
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

    /// Those that were saved, and those that the tenant's rows have now.
    pub async fn of(&self, subject: &Subject) -> Result<Vec<String>> {
        let mut all = [self.saved(subject).await?, self.live(subject).await?].concat();
        all.sort_unstable();
        all.dedup();
        Ok(all)
    }

    /// Whether there are no `ids` although the tenant may have had some, because an earlier purge took its rows.
    pub fn may_be_lost(&self, subject: &Subject, ids: &[String]) -> bool {
        let may_lack_keys = subject.has_lost_its_keys() || (subject.was_purged && !subject.is_recount);
        self.query.is_some() && ids.is_empty() && may_lack_keys
    }

    /// If the tenant has ids and its `store` has nothing under any, the query or the store's address is taken to be
    /// wrong, unless the store has something under other tenants' ids.
    pub async fn blocker(&self, store: &dyn Participant, subject: &Subject) -> Result<Option<Blocker>> {
        let finds_any = async |key: &TenantKey| {
            store.inventory(&Subject::of(key.clone())).await.map(|found| !found.left.is_empty())
        };
        let own = self.live(subject).await?;
        // What saved ids name may have been removed by this very purge.
        if own.is_empty() || !self.saved(subject).await?.is_empty() || finds_any(&subject.key).await? {
            return Ok(None);
        }
        let others = self.tenants.other_keys(&mut *self.control.begin().await?, &subject.key, OTHERS_SEARCHED).await?;
        let mut looked_up = 0;
        for other in others {
            // Another tenant's trouble says nothing about this rule.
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
        if subject.was_purged && looked_up == 0 {
            return Ok(None);
        }
        let waiver = format!("{}/ids", self.participant);
        let summary = "nothing is found under the values of `ids`, for this tenant or for others, so the query, the address or \
             the credentials may be wrong. Correct them, or waive this if all of it really is gone already";
        let keys = own.into_iter().take(Blocker::KEYS_SHOWN).collect();
        Ok(Some(Blocker { keys, waiver: Some(waiver), ..Blocker::new(summary) }))
    }

    async fn saved(&self, subject: &Subject) -> Result<Vec<String>> {
        let Some(request) = subject.request.filter(|_| self.query.is_some()) else { return Ok(Vec::new()) };
        saved_keys::page(&mut *self.control.begin().await?, request, &self.list, None, 2 * MAX_IDS).await
    }

    async fn live(&self, subject: &Subject) -> Result<Vec<String>> {
        let Some(query) = &self.query else { return Ok(Vec::new()) };
        let ids = self.tenants.query_ids(&mut *self.control.begin().await?, query, &subject.key, MAX_IDS + 1).await?;
        match ids.len() > MAX_IDS || ids.iter().any(|id| id.len() > MAX_ID_BYTES) {
            true => Err(Fault::blocked(format!(
                "`ids` may find at most {MAX_IDS} values, of at most {MAX_ID_BYTES} bytes each"
            ))),
            false => Ok(ids),
        }
    }
}
