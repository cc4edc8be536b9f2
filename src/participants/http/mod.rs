//! A service that owns its own removal. `docs/participant.openapi.yaml` has the protocol.

pub mod section;

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ids::Ids;
use super::{Batch, Inventory, Next, Participant, Rest, VersionedCursor, read_cursor, write_cursor};
use crate::domain::blocker::Blocker;
use crate::domain::counts::{Counts, Removed};
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::domain::text::is_name;
use crate::store::authority::Authority;
use crate::webhook::Endpoint;

const PROTOCOL: u32 = 1;
const MAX_REASON_CHARS: usize = 500;
/// Far above any real count, and low enough that no sum of them overflows.
const MAX_COUNT: u64 = 1 << 40;

pub struct Http {
    pub endpoint: Endpoint,
    pub ids: Ids,
    pub deployment: String,
}

#[derive(Deserialize)]
struct ManifestReply {
    protocol: u32,
    resources: Vec<String>,
}

#[derive(Deserialize)]
struct RemoveReply {
    status: Status,
    #[serde(default)]
    removed: BTreeMap<String, u64>,
    cursor: Option<String>,
    reason: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    More,
    Done,
    NotApplicable,
    Blocked,
}

#[derive(Deserialize)]
struct InventoryReply {
    counts: Option<BTreeMap<String, u64>>,
    status: Option<Status>,
    reason: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Cursor {
    /// The service's own.
    theirs: Option<String>,
    /// Its lowest inventory so far, and how much it has claimed to remove since.
    counted: Option<u64>,
    claimed: u64,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

/// It may be a proxy's page during a restart, so it is tried again. It is never taken for a zero.
fn malformed(operation: &str, why: &str) -> Fault {
    Fault::transient(format!("the service's answer to `{operation}` {why}"))
}

fn refusal(reason: Option<String>) -> Fault {
    let reason: String = reason
        .as_deref()
        .unwrap_or("it gave no reason")
        .chars()
        .filter(|c| !c.is_control())
        .take(MAX_REASON_CHARS)
        .collect();
    Fault::blocked(format!("the service is blocked: {reason}"))
}

fn counts(operation: &str, stated: &BTreeMap<String, u64>, manifest: &Manifest) -> Result<Counts> {
    match stated.iter().all(|(resource, count)| manifest.resources.contains(resource) && *count <= MAX_COUNT) {
        true => Ok(stated.iter().map(|(resource, count)| (resource, *count)).collect()),
        false => Err(malformed(operation, "has a resource that its manifest lacks, or an impossible count")),
    }
}

impl Http {
    async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        subject: Option<&Subject>,
        cursor: Option<&str>,
    ) -> Result<(T, Option<std::time::Duration>)> {
        let mut body = json!({ "protocol": PROTOCOL, "operation": operation, "deployment": self.deployment });
        if let Some(subject) = subject {
            body["tenant"] = subject.key.to_string().into();
            body["request"] = json!(subject.request.filter(|_| !subject.is_recount));
            body["ids"] = self.ids.of(subject).await?.into();
            body["cursor"] = json!(cursor);
        }
        let reply = self.endpoint.call(operation, &body).await?;
        // An object only: serde would also read a struct from an array.
        let object = serde_json::from_slice::<serde_json::Map<String, Value>>(&reply.body).and_then(T::deserialize);
        Ok((
            object.map_err(|error| malformed(operation, "is not what the protocol asks for").because(error))?,
            reply.retry_after,
        ))
    }

    async fn count(&self, subject: &Subject, manifest: &Manifest) -> Result<Counts> {
        match self.call::<InventoryReply>("inventory", Some(subject), None).await?.0 {
            InventoryReply { status: Some(Status::Blocked), reason, .. } => Err(refusal(reason)),
            InventoryReply { counts: Some(stated), .. }
                if manifest.resources.iter().all(|resource| stated.contains_key(resource)) =>
            {
                counts("inventory", &stated, manifest)
            }
            _ => Err(malformed("inventory", "lacks a count for each resource of its manifest")),
        }
    }

    /// A claim to have removed something is believed as far as the inventory bears it out.
    async fn has_progressed(
        &self,
        cursor: &mut Cursor,
        removed: u64,
        subject: &Subject,
        planned: &Manifest,
    ) -> Result<bool> {
        cursor.claimed += removed;
        if removed > 0 && cursor.counted.is_some_and(|counted| cursor.claimed <= counted) {
            return Ok(true);
        }
        let left = self.count(subject, planned).await?.sum();
        let has_fallen = cursor.counted.is_none_or(|counted| left < counted);
        if has_fallen {
            (cursor.counted, cursor.claimed) = (Some(left), 0);
        }
        Ok(has_fallen)
    }
}

#[async_trait]
impl Participant for Http {
    fn rules(&self) -> Value {
        json!({ "kind": "http", "address": self.endpoint.address(), "ids": self.ids.query })
    }

    async fn manifest(&self) -> Result<Manifest> {
        self.ids.try_query().await?;
        match self.call("manifest", None, None).await?.0 {
            ManifestReply { protocol, .. } if protocol != PROTOCOL => Err(Fault::blocked(format!(
                "the service speaks protocol {protocol}, and this release speaks {PROTOCOL}"
            ))),
            ManifestReply { resources, .. } if resources.is_empty() || !resources.iter().all(|name| is_name(name)) => {
                Err(malformed("manifest", "must name at least one resource, in letters, digits, `-`, `_` or `.`"))
            }
            ManifestReply { resources, .. } => Ok(Manifest { resources, ..Manifest::default() }),
        }
    }

    fn ids(&self) -> Option<&Ids> {
        Some(&self.ids)
    }

    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        let (mut cursor, subject): (Cursor, _) = (read_cursor(cursor), authority.subject());
        let (reply, wait) = self.call::<RemoveReply>("remove", Some(&subject), cursor.theirs.as_deref()).await?;
        let removed = counts("remove", &reply.removed, planned)?;
        let (next, progressed) = match reply.status {
            Status::Done => (Next::Done, true),
            Status::NotApplicable => (Next::NotApplicable, true),
            Status::Blocked => (Next::Stopped(refusal(reply.reason), None), false),
            Status::More if reply.cursor.as_ref().is_some_and(|cursor| cursor.contains('\0')) => {
                (Next::Stopped(malformed("remove", "has a NUL in its cursor"), None), false)
            }
            Status::More => {
                cursor.theirs = reply.cursor;
                match self.has_progressed(&mut cursor, removed.sum(), &subject, planned).await {
                    Ok(progressed) => (Next::More(write_cursor(&cursor)), progressed),
                    Err(fault) => (Next::Stopped(fault, None), false),
                }
            }
        };
        Ok(Batch {
            size: removed.sum(),
            removed: Removed::Now(removed),
            progressed,
            next,
            halves: None,
            rest: wait.map(|wait| Rest { wait, why: "the service asked for a pause".to_owned() }),
            left: None,
        })
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let left = self.count(subject, &self.manifest().await?).await?;
        let is_incomplete = subject.was_purged && self.ids.may_be_lost(subject, &self.ids.of(subject).await?);
        Ok(Inventory { left, is_incomplete, ..Inventory::default() })
    }

    async fn blockers(&self, subject: &Subject, _: &[TenantKey]) -> Result<Vec<Blocker>> {
        Ok(self.ids.blocker(self, subject).await?.into_iter().collect())
    }
}
