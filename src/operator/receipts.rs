//! Finds a tenant's receipts. They are in the ledger, so a restore does not take them away.

use serde_json::Value;
use uuid::Uuid;

use super::known_tenant::canonical_key;
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::fault::{Fault, Result};
use crate::purge::Deployment;

/// Returns the receipt of one `request`, or else one for each purge of the last tenant that was purged under this
/// tenant key. The oldest comes first.
pub async fn find(deployment: &Deployment, typed: &str, request: Option<Uuid>) -> Result<Vec<Value>> {
    let Deployment { control, tenants, ledger, .. } = deployment;
    let tenant = canonical_key(tenants, &mut *control.begin_unchecked().await?, typed).await?.to_string();
    let from_ledger = ledger.history(&tenant).await?;
    let schema = control.schema().await?;
    let mut completions = schema.merged_history(&mut *control.begin_unchecked().await?, &tenant, from_ledger).await?.0;
    completions
        .retain(|entry| entry.kind == EntryKind::Completed && request.is_none_or(|id| entry.request == Some(id)));
    completions.sort_by_key(|entry| entry.at);
    completions.dedup_by_key(|entry| (entry.request, entry.repeat));
    let receipts: Vec<Value> = of_last_tenant(&completions).filter_map(|entry| entry.receipt.clone()).collect();
    if !receipts.is_empty() {
        return Ok(receipts);
    }
    let why = if completions.is_empty() {
        "the ledger holds no completed purge"
    } else {
        "its purge was completed by a release that wrote none"
    };
    Err(Fault::blocked(format!("there is no receipt for tenant {tenant}: {why}")).not_found())
}

/// Picks the completions of the last tenant that had the tenant key. `completions` must be sorted by time.
fn of_last_tenant(completions: &[Entry]) -> impl Iterator<Item = &Entry> {
    // A purge that found no tenant row has no fingerprint, and belongs to the tenant before it.
    let has_no_fingerprint = |entry: &Entry| entry.fingerprint.hash.is_empty();
    let last = completions.iter().rfind(|entry| !has_no_fingerprint(entry)).map(|entry| &entry.fingerprint);
    let first = completions.iter().position(|entry| Some(&entry.fingerprint) == last).unwrap_or(0);
    completions[first..].iter().filter(move |entry| has_no_fingerprint(entry) || Some(&entry.fingerprint) == last)
}
