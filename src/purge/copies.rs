//! Stops a copy of the control database, such as staging, from acting on the original's stores.
//!
//! A bucket or a service has no mark that says which deployment it belongs to. So the copy compares its own
//! configuration with the plans that it has inherited from the original.

use serde_json::json;

use super::Deployment;
use super::notices::Receivers;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Plan;
use crate::domain::text::list;

const RECEIVERS: &str = "receivers";

/// Adds the addresses of `[notices]` and `[flush]` to a plan. A job's plan leaves those out, so that a receiver may
/// move while a purge runs.
pub fn plan_with_receivers(plan: &Plan, receivers: &Receivers) -> Plan {
    let mut plan = plan.clone();
    plan.sections.insert(RECEIVERS.to_owned(), json!(receivers.addresses()));
    plan
}

/// Fails if this deployment shares a participant or a receiver with any of the `original` plans. The error names them.
pub fn require_own_stores(deployment: &Deployment, original: &[Plan]) -> Result<()> {
    let mut shared: Vec<String> = Vec::new();
    for (name, participant) in &deployment.participants {
        let mut theirs = original.iter().flat_map(|plan| &plan.participants);
        if theirs.any(|planned| participant.reaches_the_store_of(&planned.rules)) {
            shared.push(format!("the participant `{name}`"));
        }
    }
    for address in deployment.receivers.addresses() {
        let mut theirs = original.iter().filter_map(|plan| plan.sections.get(RECEIVERS)?.as_array()).flatten();
        if theirs.any(|known| known.as_str() == Some(&address)) {
            shared.push(format!("the receiver at {address}"));
        }
    }
    if shared.is_empty() {
        return Ok(());
    }
    Err(Fault::blocked(format!(
        "this database is a copy, and shares with its original: {}. A purge here would act on the original's data. \
         Give each another bucket, url or tag, or take it out of the configuration",
        list(shared)
    )))
}
