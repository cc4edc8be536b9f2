use anyhow::Result;
use serde_json::json;

use super::output::Output;
use super::{Exit, Reason};
use crate::operator::brakes;
use crate::purge::Deployment;

pub async fn run(reason: Reason, paused: bool, deployment: &Deployment, out: &Output) -> Result<Exit> {
    deployment.require_ready().await?;
    brakes::set_pause(deployment, paused, &reason.decision(deployment).await?).await?;
    let line = if paused {
        "All removal stops after the batches in hand, and no purge starts, until `resume`."
    } else {
        "Removal goes on."
    };
    out.print(&json!({ "paused": paused }), [line.to_owned()]);
    Ok(Exit::Success)
}
