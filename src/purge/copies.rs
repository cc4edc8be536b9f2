//! Keeps a copy of the database away from its original's stores. A bucket or a service carries no mark that says
//! whose it is, so the copy goes by the plans that it has inherited.

use serde_json::json;

use super::Deployment;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Plan;
use crate::domain::text::list;

const RECEIVERS: &str = "receivers";

/// The configuration's plan, with the addresses of `[notices]` and `[flush]`. A job's plan leaves those out, so that
/// a receiver may move while a purge runs.
pub fn plan_with_receivers(deployment: &Deployment) -> Plan {
    let mut plan = deployment.own_plan.clone();
    plan.sections.insert(RECEIVERS.to_owned(), json!(deployment.receivers.addresses()));
    plan
}

/// Fails, by name, for each participant or receiver that one of the `original` plans has too.
pub fn require_own_stores(deployment: &Deployment, original: &[Plan]) -> Result<()> {
    let theirs = || original.iter().flat_map(|plan| &plan.participants);
    let mut shared: Vec<String> = Vec::new();
    for (name, participant) in &deployment.participants {
        if theirs().any(|planned| participant.reaches_the_store_of(&planned.rules)) {
            shared.push(format!("the participant `{name}`"));
        }
    }
    let receivers = original.iter().filter_map(|plan| plan.sections.get(RECEIVERS)?.as_array()).flatten();
    let receivers: Vec<&str> = receivers.filter_map(|address| address.as_str()).collect();
    for address in deployment.receivers.addresses().iter().filter(|address| receivers.contains(&address.as_str())) {
        shared.push(format!("the receiver at {address}"));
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
