//! Writes the receipt of a request that has just completed.

use serde_json::{Value, json};
use sqlx::PgConnection;

use super::Deployment;
use crate::domain::fault::Result;
use crate::domain::plan::{Plan, Planned};
use crate::receipt::{self, Receipt, Signature, Store, Waiver};
use crate::store::events::{self, Event};
use crate::store::jobs::Job;
use crate::store::requests::Request;

pub async fn issue(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    job: &Job,
    plan: &Plan,
) -> Result<Value> {
    // Only a retry can waive.
    let waivers = if job.number > 1 { events::of_kind(tx, request, "waived").await? } else { Vec::new() };
    let waiver = |event: Event| {
        let (participant, reason) = event.message.split_once(": ").unwrap_or_default();
        Waiver { participant: participant.to_owned(), by: event.actor.unwrap_or_default(), reason: reason.to_owned() }
    };
    let store = |planned: &Planned| Store {
        participant: planned.name.clone(),
        kind: planned.rules["kind"].as_str().unwrap_or_default().to_owned(),
        counted: planned.manifest.as_ref().map_or(0, |manifest| manifest.resources.len()),
        // No verification that finds anything leads to finalization.
        left: 0,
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
        retained: request.retention.clone().map(|retention| retention.records).unwrap_or_default(),
        waived: waivers.into_iter().map(waiver).collect(),
        not_covered: deployment.config.receipts.not_covered.clone(),
        signature: Signature::Unsigned,
    };
    Ok(match &deployment.signer {
        Some(signer) => signer.sign(receipt),
        None => json!(receipt),
    })
}
