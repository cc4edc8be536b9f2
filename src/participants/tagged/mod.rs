//! The participants for AWS resources that rows name by id: Cognito user pools and SES identities.
//!
//! A resource is deleted only if it also carries the tenant's tag. The id alone is not enough, because a row may be
//! wrong, or may name something that tenants share.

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

/// A resource as the service describes it.
pub struct Found {
    /// The tags that the resource has.
    pub tags: HashMap<String, String>,
    /// The parts that must be deleted before the resource, such as a user pool's domains.
    pub parts: Vec<String>,
    /// Why the resource cannot be deleted, as the end of a sentence that begins "because it …".
    pub protection: Option<&'static str>,
}

/// The calls to one AWS service.
#[async_trait]
pub trait Service: Send + Sync {
    fn kind(&self) -> &'static str;
    /// Returns what messages call one resource, such as "user pool".
    fn noun(&self) -> &'static str;
    /// Returns the names under which the parts (if there are any) and the resources themselves are counted.
    fn resources(&self) -> (Option<&'static str>, &'static str);
    /// Returns the region in which resources are looked up, unless each id has its own. The plan records it, because in
    /// another region everything would seem to be gone.
    async fn region(&self) -> Result<Option<String>>;
    async fn find(&self, id: &str) -> Result<Option<Found>>;
    async fn delete(&self, id: &str, found: &Found, removed: &mut Counts) -> Result<()>;
}

pub struct Tagged {
    pub service: Box<dyn Service>,
    pub ids: Ids,
    /// The tags that a resource must have to be deleted. Each value may contain `{tenant}`.
    pub tags: BTreeMap<String, String>,
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct Cursor {
    /// How many of the sorted ids have been handled.
    done: usize,
    /// The first reason why a resource could not be deleted. It blocks the purge once all the others are gone.
    obstacle: Option<String>,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

impl Tagged {
    /// Returns the resource that the id names, unless it is gone. After the tenant has been purged, a resource with
    /// this id and without the tenant's tag belongs to someone who has reused the name, and is ignored.
    async fn find(&self, id: &str, subject: &Subject) -> Result<Option<Found>> {
        let found = self.service.find(id).await?;
        Ok(found.filter(|found| !subject.was_purged || self.wrong_tag(found, &subject.key).is_none()))
    }

    /// Says which required tag is missing or wrong, as the end of a sentence that begins "because it …".
    fn wrong_tag(&self, found: &Found, key: &TenantKey) -> Option<String> {
        self.tags.iter().find_map(|(name, template)| {
            let wanted = template.replace("{tenant}", &key.to_string());
            match found.tags.get(name) {
                None => Some(format!("lacks the tag {name} = {wanted}. If it is this tenant's, tag it or delete it")),
                Some(value) if *value != wanted => Some(format!(
                    "has another tenant's tag: {name} is not {wanted}. If it is this tenant's, correct the tag"
                )),
                Some(_) => None,
            }
        })
    }

    /// Says why the resource cannot be deleted. The text gives the id's position rather than the id, which is a row
    /// value and must not be stored.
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

    /// We cannot tell which AWS account a participant reaches. So another participant of the same kind is assumed to
    /// have the same resources, unless this one requires a tag that the other does not.
    fn reaches_the_store_of(&self, other: &Value) -> bool {
        other["kind"] == self.service.kind() && self.tags.iter().all(|(name, value)| other["tag"][name] == *value)
    }

    async fn manifest(&self) -> Result<Manifest> {
        self.ids.try_query().await?;
        let (parts_name, resource_name) = self.service.resources();
        let facts = self.service.region().await?.into_iter().map(|region| format!("the region {region}")).collect();
        Ok(Manifest { resources: parts_name.into_iter().chain([resource_name]).map(String::from).collect(), facts })
    }

    fn ids(&self) -> Option<&Ids> {
        Some(&self.ids)
    }

    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        planned.require_same(&self.manifest().await?)?;
        let mut cursor: Cursor = read_cursor(cursor);
        let subject = authority.subject();
        let ids = self.ids.of(&subject).await?;
        let mut removed = Counts::default();
        let Some(id) = ids.get(cursor.done) else {
            let next = if ids.is_empty() {
                Next::NotApplicable
            } else if let Some(why) = cursor.obstacle {
                Next::Stopped(Fault::blocked(why), None)
            } else {
                Next::Done
            };
            return Ok(Batch::of(removed, next));
        };
        if let Err(fault) = self.remove_one(id, &subject, cursor.done, &mut removed).await {
            if fault.kind != FaultKind::Blocked {
                return Ok(Batch::of(removed, Next::Stopped(fault, None)));
            }
            tracing::warn!(fault = fault.to_string(), "a resource cannot be deleted; going on with the others");
            cursor.obstacle.get_or_insert(fault.summary);
        }
        cursor.done += 1;
        Ok(Batch::of(removed, Next::More(write_cursor(&cursor))))
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let (parts_name, resource_name) = self.service.resources();
        let ids = self.ids.of(subject).await?;
        let mut inventory = Inventory { is_incomplete: self.ids.may_be_lost(subject, &ids), ..Inventory::default() };
        for id in ids {
            let Some(found) = self.find(&id, subject).await? else { continue };
            inventory.left.add(resource_name, 1);
            inventory.left.add(parts_name.unwrap_or(resource_name), found.parts.len() as u64);
        }
        Ok(inventory)
    }

    async fn blockers(&self, subject: &Subject, _: &[TenantKey]) -> Result<Vec<Blocker>> {
        let mut blockers: Vec<Blocker> = self.ids.blocker(self, subject).await?.into_iter().collect();
        for (position, id) in self.ids.of(subject).await?.into_iter().enumerate() {
            let Some(found) = self.find(&id, subject).await? else { continue };
            if let Some(why) = self.obstacle(&found, &subject.key, position) {
                blockers.push(Blocker { keys: vec![id], ..Blocker::new(why) });
            }
        }
        Ok(blockers)
    }
}
