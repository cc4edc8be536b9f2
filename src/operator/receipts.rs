//! Finds a tenant's receipts. They are in the ledger, so a restore does not take them away.

use serde_json::Value;
use uuid::Uuid;

use super::standing::spell;
use crate::domain::entry::EntryKind;
use crate::domain::fault::{Fault, Result};
use crate::purge::Deployment;
use crate::store::entries;

/// The oldest first: one for each purge of the last tenant that was purged under this key, or else
/// that of one `request`.
pub async fn find(deployment: &Deployment, typed: &str, request: Option<Uuid>) -> Result<Vec<Value>> {
    let tenant = spell(deployment, &mut *deployment.control.begin().await?, typed).await?.to_string();
    let mut found = deployment.ledger.history(&tenant).await?.0;
    if deployment.is_installed().await? {
        // One may still be owed to the ledger.
        found.extend(entries::history(&mut *deployment.control.begin().await?, &tenant).await?.0);
    }
    found.retain(|entry| entry.kind == EntryKind::Completed && request.is_none_or(|id| entry.request == Some(id)));
    found.sort_by_key(|entry| entry.at);
    found.dedup_by_key(|entry| (entry.request, entry.repeat));
    // A purge with no tenant row has no fingerprint, and belongs to the tenant before it.
    let last = found.iter().rev().map(|entry| &entry.fingerprint).find(|fingerprint| !fingerprint.hash.is_empty());
    let first = found.iter().position(|entry| Some(&entry.fingerprint) == last).unwrap_or(0);
    let own =
        found[first..].iter().filter(|entry| entry.fingerprint.hash.is_empty() || Some(&entry.fingerprint) == last);
    let receipts: Vec<Value> = own.filter_map(|entry| entry.receipt.clone()).collect();
    let why = match (receipts.is_empty(), found.is_empty()) {
        (false, _) => return Ok(receipts),
        (true, true) => "the ledger holds no completed purge",
        (true, false) => "its purge was completed by a release that wrote none",
    };
    Err(Fault::blocked(format!("there is no receipt for tenant {tenant}: {why}")).not_found())
}
