//! Writes the receipt of a request that has just completed.

use serde_json::{Value, json};

use super::Deployment;
use super::verification::Verification;
use crate::domain::plan::{Plan, Planned};
use crate::receipt::{self, Receipt, Signature, Store};
use crate::store::jobs::Job;
use crate::store::requests::Request;

/// Returns the receipt, signed if there is a signing key. `last` is the final verification, which found nothing.
pub fn issue(deployment: &Deployment, request: &Request, job: &Job, plan: &Plan, last: &Verification) -> Value {
    let store = |planned: &Planned| Store {
        participant: planned.name.clone(),
        kind: planned.rules["kind"].as_str().unwrap_or_default().to_owned(),
        counted: planned.manifest.as_ref().map_or(0, |manifest| manifest.resources.len()),
        left: last.left.sum_of(&planned.name),
        uncounted: last.uncounted.contains(&planned.name),
    };
    let receipt = Receipt {
        version: receipt::VERSION,
        deployment: deployment.name().to_owned(),
        tenant: request.tenant.clone(),
        request: request.id,
        requested_by: request.requested_by.clone(),
        reason: request.reason.clone(),
        requested_at: request.requested_at,
        started_at: request.started_at.unwrap_or_default(),
        completed_at: request.finished_at.unwrap_or_default(),
        configuration: job.plan.clone(),
        software: concat!("tenant-purge ", env!("CARGO_PKG_VERSION")).to_owned(),
        stores: plan.participants.iter().map(store).collect(),
        removed: request.totals.clone(),
        spared: Some(last.spared.clone()),
        retained: request.retention.clone().map(|retention| retention.records).unwrap_or_default(),
        saved_keys_until: request.keys_until,
        waived: request.waivers.clone(),
        not_covered: deployment.config.receipts.not_covered.clone(),
        signature: Signature::Unsigned,
    };
    match &deployment.signer {
        Some(signer) => signer.sign(receipt),
        None => json!(receipt),
    }
}
