//! Waivers: an operator's decision, on the record, that a purge may complete without something.

use serde_json::Value;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::blocker::Waiver;
use crate::domain::event::EventKind;
use crate::domain::fault::{Result, Within};
use crate::domain::plan::Plan;
use crate::domain::request::Decision;
use crate::domain::tenant::Subject;
use crate::participants::ids;
use crate::purge::Deployment;
use crate::store::{events, requests, saved_keys};

/// Those of the `asked` names that waive a blocker of this tenant. A receipt should list no others.
pub async fn needed(deployment: &Deployment, subject: &Subject, asked: &[String]) -> Result<Vec<String>> {
    let mut needed = Vec::new();
    for (name, participant) in &deployment.participants {
        if asked.iter().any(|waiver| waiver.split_once('/').is_some_and(|(participant, _)| participant == name)) {
            let blockers = participant.blockers(subject, &[]).await.within(name)?;
            needed.extend(blockers.into_iter().filter_map(|blocker| blocker.waiver));
        }
    }
    needed.retain(|waiver| asked.contains(waiver));
    Ok(needed)
}

pub async fn record(tx: &mut PgConnection, request: Uuid, names: &[String], decision: &Decision) -> Result<()> {
    for name in names {
        if requests::add_waiver(tx, request, &Waiver::new(name, decision)).await? {
            events::add_decision(tx, None, Some(request), EventKind::Waived, &decision.about(name)).await?;
        }
    }
    Ok(())
}

/// The rules under which a purge has saved keys, and that the `new` plan has dropped or changed. The rows that had
/// those keys are gone, so what they named may never be removed. Each is named as it is waived.
pub async fn abandoned_rules(
    deployment: &Deployment,
    subject: &Subject,
    old: &Plan,
    new: &Plan,
) -> Result<Vec<String>> {
    let (mut abandoned, kept) = (Vec::new(), objects_rules(new));
    for (table, objects) in objects_rules(old).into_iter().filter(|rule| !kept.contains(rule)) {
        let store = objects["store"].as_str().unwrap_or_default();
        for (name, postgres) in deployment.databases.iter().filter(|_| new.participant(store).is_some()) {
            if !postgres.saved_objects(subject, store, None, 1).await.within(name)?.is_empty() {
                abandoned.push(format!("{store}/{table}"));
            }
        }
    }
    for planned in old.participants.iter().filter(|planned| planned.rules["ids"].is_string()) {
        if let Some(request) = subject.request
            && new.participant(&planned.name).is_some_and(|now| now.rules["ids"].is_null())
            && !saved_keys::page(&mut *deployment.begin().await?, request, &ids::list(&planned.name), None, 1)
                .await?
                .is_empty()
        {
            abandoned.push(format!("{}/ids", planned.name));
        }
    }
    abandoned.sort();
    abandoned.dedup();
    Ok(abandoned)
}

/// Each entry of `objects`, with its table.
fn objects_rules(plan: &Plan) -> Vec<(&String, &Value)> {
    let tables = plan.participants.iter().filter_map(|planned| planned.rules["tables"].as_object()).flatten();
    let mut all = Vec::new();
    for (table, rule) in tables {
        all.extend(rule["objects"].as_array().into_iter().flatten().map(|objects| (table, objects)));
    }
    all
}
