//! AWS resources that rows name by id, and that go only if they carry the tenant's tag. The id
//! alone is not enough: a row may be wrong, or name something that tenants share.

pub mod cognito;
pub mod section;
pub mod ses;

use std::collections::{BTreeMap, HashMap};

use async_trait::async_trait;
use serde_json::{Value, json};

use super::ids::Ids;
use super::{Batch, Inventory, Next, Participant, VersionedCursor, read_cursor, write_cursor};
use crate::domain::blocker::Blocker;
use crate::domain::counts::Counts;
use crate::domain::fault::{Fault, FaultKind, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;

pub struct Found {
    pub tags: HashMap<String, String>,
    /// What must be deleted first, such as a pool's domains.
    pub parts: Vec<String>,
    /// Why it cannot be deleted.
    pub protection: Option<&'static str>,
}

#[async_trait]
pub trait Service: Send + Sync {
    fn kind(&self) -> &'static str;
    /// What one is called in a message.
    fn noun(&self) -> &'static str;
    /// The names under which its parts, if it has any, and then it itself are counted.
    fn resources(&self) -> (Option<&'static str>, &'static str);
    /// Where it looks. In another region, everything would seem to be gone.
    async fn region(&self) -> Result<Option<String>>;
    async fn find(&self, id: &str) -> Result<Option<Found>>;
    async fn delete(&self, id: &str, found: &Found, removed: &mut Counts) -> Result<()>;
}

pub struct Tagged {
    pub service: Box<dyn Service>,
    pub ids: Ids,
    /// Each tag's name, and its value with `{tenant}` in it.
    pub tags: BTreeMap<String, String>,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Cursor {
    done: usize,
    /// The first reason to block, which waits until all else is gone.
    obstacle: Option<String>,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

impl Tagged {
    /// What the id names, unless that is gone. Once the tenant has been purged, something with this id and without
    /// its tag is another's, who has taken the freed name.
    async fn find(&self, id: &str, subject: &Subject) -> Result<Option<Found>> {
        let found = self.service.find(id).await?;
        Ok(found.filter(|found| !subject.was_purged || self.wrong_tag(found, &subject.key).is_none()))
    }

    fn wrong_tag(&self, found: &Found, key: &TenantKey) -> Option<String> {
        self.tags.iter().find_map(|(name, template)| {
            match (found.tags.get(name), template.replace("{tenant}", &key.to_string())) {
                (None, wanted) => {
                    Some(format!("lacks the tag {name} = {wanted}. If it is this tenant's, tag it or delete it"))
                }
                (Some(value), wanted) if *value != wanted => Some(format!(
                    "has another tenant's tag: {name} is not {wanted}. If it is this tenant's, correct that"
                )),
                _ => None,
            }
        })
    }

    /// Says which id by its place, since ids are row values.
    fn obstacle(&self, found: &Found, key: &TenantKey, position: usize) -> Option<String> {
        let why = self.wrong_tag(found, key).or(found.protection.map(String::from))?;
        Some(format!(
            "the {} that `ids` names (number {}, in sorted order) cannot be deleted, because it {why}",
            self.service.noun(),
            position + 1
        ))
    }

    async fn remove_one(&self, id: &str, subject: &Subject, position: usize, removed: &mut Counts) -> Result<()> {
        let Some(found) = self.find(id, subject).await? else { return Ok(()) };
        match self.obstacle(&found, &subject.key, position) {
            Some(why) => Err(Fault::blocked(why).because(id)),
            None => self.service.delete(id, &found, removed).await,
        }
    }
}

#[async_trait]
impl Participant for Tagged {
    fn rules(&self) -> Value {
        json!({ "kind": self.service.kind(), "ids": self.ids.query, "tag": self.tags })
    }

    /// Nothing tells us the account, so only a tag that the other does not demand keeps the two apart.
    fn reaches_the_store_of(&self, other: &Value) -> bool {
        other["kind"] == self.service.kind() && self.tags.iter().all(|(name, value)| other["tag"][name] == *value)
    }

    async fn manifest(&self) -> Result<Manifest> {
        self.ids.try_query().await?;
        let (parts, own) = self.service.resources();
        let facts = self.service.region().await?.into_iter().map(|region| format!("the region {region}")).collect();
        Ok(Manifest { resources: parts.into_iter().chain([own]).map(String::from).collect(), facts })
    }

    fn ids(&self) -> Option<&Ids> {
        Some(&self.ids)
    }

    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        planned.require_same(&self.manifest().await?)?;
        let (mut cursor, ids): (Cursor, _) = (read_cursor(cursor), self.ids.of(&authority.subject()).await?);
        let mut removed = Counts::default();
        let next = match ids.get(cursor.done) {
            None if ids.is_empty() => Next::NotApplicable,
            None => cursor.obstacle.map_or(Next::Done, |why| Next::Stopped(Fault::blocked(why), None)),
            Some(id) => match self.remove_one(id, &authority.subject(), cursor.done, &mut removed).await {
                Err(fault) if fault.kind != FaultKind::Blocked => Next::Stopped(fault, None),
                outcome => {
                    let obstacle =
                        outcome.inspect_err(|fault| tracing::warn!(fault = fault.to_string(), "left alone")).err();
                    cursor = Cursor {
                        done: cursor.done + 1,
                        obstacle: cursor.obstacle.or(obstacle.map(|fault| fault.summary)),
                    };
                    Next::More(write_cursor(&cursor))
                }
            },
        };
        Ok(Batch::of(removed, next))
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let (parts, own) = self.service.resources();
        let ids = self.ids.of(subject).await?;
        let mut inventory = Inventory { is_incomplete: self.ids.may_be_lost(subject, &ids), ..Inventory::default() };
        for id in ids {
            let Some(found) = self.find(&id, subject).await? else { continue };
            inventory.left.add(own, 1);
            inventory.left.add(parts.unwrap_or(own), found.parts.len() as u64);
        }
        Ok(inventory)
    }

    async fn blockers(&self, subject: &Subject, _: &[TenantKey]) -> Result<Vec<Blocker>> {
        let mut blockers: Vec<Blocker> = self.ids.blocker(self, subject).await?.into_iter().collect();
        for (position, id) in self.ids.of(subject).await?.into_iter().enumerate() {
            let Some(found) = self.find(&id, subject).await? else { continue };
            let obstacle = self.obstacle(&found, &subject.key, position);
            blockers.extend(obstacle.map(|why| Blocker { keys: vec![id], ..Blocker::new(why) }));
        }
        Ok(blockers)
    }
}
