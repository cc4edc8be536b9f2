//! The `http` participant: a service that removes its own data when we call it. The protocol is in
//! `docs/participant.openapi.yaml`.

pub mod section;

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ids::Ids;
use super::{Batch, Delay, Inventory, Next, Participant, VersionedCursor, read_cursor, write_cursor};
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
/// The largest count that a service may report. It is far above any real one, and low enough that no sum overflows.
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
    /// The cursor that the service returned, to be sent back to it.
    service_cursor: Option<String>,
    /// The lowest total that the service's inventory has shown so far.
    lowest_count: Option<u64>,
    /// How much the service has claimed to remove since `lowest_count` was taken.
    claimed: u64,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

/// Returns the fault for a reply that breaks the protocol. It is transient, since the reply may be a proxy's error page
/// during a restart. Such a reply is never taken for a count of zero.
fn malformed(operation: &str, why: &str) -> Fault {
    Fault::transient(format!("the service's answer to `{operation}` {why}"))
}

/// Returns the fault for a reply with the status `blocked`.
fn refusal(reason: Option<String>) -> Fault {
    let stated = reason.as_deref().unwrap_or("it gave no reason");
    let reason: String = stated.chars().filter(|c| !c.is_control()).take(MAX_REASON_CHARS).collect();
    Fault::blocked(format!("the service is blocked: {reason}"))
}

fn checked_counts(operation: &str, stated: &BTreeMap<String, u64>, manifest: &Manifest) -> Result<Counts> {
    if stated.iter().any(|(resource, count)| !manifest.resources.contains(resource) || *count > MAX_COUNT) {
        return Err(malformed(operation, "has a resource that its manifest lacks, or an impossible count"));
    }
    Ok(stated.iter().map(|(resource, count)| (resource, *count)).collect())
}

impl Http {
    /// Calls one operation, and returns the reply with the wait that its `Retry-After` header asks for.
    async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        subject: Option<&Subject>,
        cursor: Option<&str>,
    ) -> Result<(T, Option<std::time::Duration>)> {
        let mut body = json!({ "protocol": PROTOCOL, "operation": operation, "deployment": self.deployment });
        if let Some(subject) = subject {
            body["tenant"] = subject.key.to_string().into();
            body["request"] = if subject.is_recount { Value::Null } else { json!(subject.request) };
            body["ids"] = self.ids.of(subject).await?.into();
            body["cursor"] = json!(cursor);
        }
        let reply = self.endpoint.call(operation, &body).await?;
        // The reply is read as a map first, because serde would also accept an array for a struct.
        let parsed = serde_json::from_slice::<serde_json::Map<String, Value>>(&reply.body).and_then(T::deserialize);
        let parsed =
            parsed.map_err(|error| malformed(operation, "is not what the protocol asks for").because(error))?;
        Ok((parsed, reply.retry_after))
    }

    async fn count(&self, subject: &Subject, manifest: &Manifest) -> Result<Counts> {
        match self.call::<InventoryReply>("inventory", Some(subject), None).await?.0 {
            InventoryReply { status: Some(Status::Blocked), reason, .. } => Err(refusal(reason)),
            InventoryReply { counts: Some(stated), .. }
                if manifest.resources.iter().all(|resource| stated.contains_key(resource)) =>
            {
                checked_counts("inventory", &stated, manifest)
            }
            _ => Err(malformed("inventory", "lacks a count for each resource of its manifest")),
        }
    }

    /// Whether the last batch made progress.
    ///
    /// To save calls, the service's `removed` counts are trusted until they add up to more than its last inventory.
    /// After that, or if it reports nothing removed, we ask for a new inventory, which must be the lowest so far.
    async fn has_progressed(
        &self,
        cursor: &mut Cursor,
        removed: u64,
        subject: &Subject,
        planned: &Manifest,
    ) -> Result<bool> {
        cursor.claimed += removed;
        if removed > 0 && cursor.lowest_count.is_some_and(|lowest| cursor.claimed <= lowest) {
            return Ok(true);
        }
        let left = self.count(subject, planned).await?.sum();
        let has_fallen = cursor.lowest_count.is_none_or(|lowest| left < lowest);
        if has_fallen {
            cursor.lowest_count = Some(left);
            cursor.claimed = 0;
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
        let mut cursor: Cursor = read_cursor(cursor);
        let subject = authority.subject();
        let (reply, wait) =
            self.call::<RemoveReply>("remove", Some(&subject), cursor.service_cursor.as_deref()).await?;
        let removed = checked_counts("remove", &reply.removed, planned)?;
        let (next, progressed) = match reply.status {
            Status::Done => (Next::Done, true),
            Status::NotApplicable => (Next::NotApplicable, true),
            Status::Blocked => (Next::Stopped(refusal(reply.reason), None), false),
            // The cursor is stored as jsonb, which cannot hold a NUL.
            Status::More if reply.cursor.as_ref().is_some_and(|cursor| cursor.contains('\0')) => {
                (Next::Stopped(malformed("remove", "has a NUL in its cursor"), None), false)
            }
            Status::More => {
                cursor.service_cursor = reply.cursor;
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
            rest: wait.map(|wait| Delay { wait, why: "the service asked for a pause".to_owned() }),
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
