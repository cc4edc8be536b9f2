//! Waivers: an operator's recorded decision that a purge may complete although something may be left.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::domain::blocker::Waiver;
use crate::domain::event::EventKind;
use crate::domain::fault::{Result, Within};
use crate::domain::plan::Plan;
use crate::domain::request::Decision;
use crate::domain::tenant::Subject;
use crate::participants::{Participants, ids};
use crate::purge::Deployment;
use crate::store::{events, requests, saved_keys};

/// Returns those of the `asked` names that waive a blocker of this tenant. Only those belong on its receipt.
pub async fn needed(participants: &Participants, subject: &Subject, asked: &[String]) -> Result<Vec<String>> {
    let mut needed = Vec::new();
    for (name, participant) in participants {
        // A waiver's name begins with its participant's, as in `files/uploads`.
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

/// Finds the rules under which a purge has saved keys, and that the `new` plan has dropped or changed. The rows that
/// held those keys are gone, so the data that the keys name might never be removed. Returns the name that `--waive`
/// takes for each rule.
pub async fn abandoned_rules(
    deployment: &Deployment,
    subject: &Subject,
    old: &Plan,
    new: &Plan,
) -> Result<Vec<String>> {
    let Some(request) = subject.request else { return Ok(Vec::new()) };
    let mut abandoned = Vec::new();
    for (name, bookkeeping) in deployment.participants.bookkeeping() {
        abandoned.extend(bookkeeping.abandoned_rules(subject, old, new).await.within(name)?);
    }
    for planned in &old.participants {
        let name = &planned.name;
        let has_dropped_ids =
            planned.rules["ids"].is_string() && new.participant(name).is_some_and(|now| now.rules["ids"].is_null());
        if has_dropped_ids {
            let mut tx = deployment.control.begin_checked().await?;
            if !saved_keys::page(&mut tx, request, &ids::list(name), None, 1).await?.is_empty() {
                abandoned.push(format!("{name}/ids"));
            }
        }
    }
    abandoned.sort();
    abandoned.dedup();
    Ok(abandoned)
}
