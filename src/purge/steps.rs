//! The work of the steps before the verification.

use std::time::Instant;

use super::transition::{Outcome, Turn};
use super::{Deployment, decisions, preflight};
use crate::domain::entry::EntryKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::plan::{Manifest, Plan};
use crate::domain::step::Ending;
use crate::metrics::METRICS;
use crate::participants::Next;
use crate::store::authority::Authority;
use crate::store::lanes::{Lane, Pace};

pub fn manifest<'a>(plan: &'a Plan, participant: &str) -> Result<&'a Manifest> {
    let manifest = plan.participant(participant).and_then(|planned| planned.manifest.as_ref());
    manifest.ok_or_else(|| Fault::blocked(format!("the plan has no manifest for {participant}")))
}

/// Compares the plan with each live manifest. Returns it with those that it lacked filled in.
pub async fn check_plan(deployment: &Deployment, plan: &Plan) -> Result<Plan> {
    let mut checked = plan.clone();
    for planned in &mut checked.participants {
        let live = deployment.participant(&planned.name)?.manifest().await.within(&planned.name)?;
        planned.manifest.get_or_insert_with(|| live.clone()).require_same(&live).within(&planned.name)?;
    }
    Ok(checked)
}

/// Again before each batch that could remove their rows, since a row may have come in the meantime.
pub async fn save_ids(deployment: &Deployment, authority: &Authority) -> Result<()> {
    for (name, participant) in &deployment.participants {
        if let Some(ids) = participant.ids() {
            ids.save(authority).await.within(name)?;
        }
    }
    Ok(())
}

pub async fn prepare(deployment: &Deployment, authority: &Authority, plan: &Plan, lane: &Lane) -> Result<Turn> {
    let (checked, request) = (check_plan(deployment, plan).await?, authority.request());
    for (name, participant) in &deployment.participants {
        participant.prepare(authority).await.within(name)?;
    }
    if let Some(earlier) = request.follows {
        for (name, postgres) in &deployment.databases {
            postgres.inherit_saved_keys(earlier, &authority.subject()).await.within(name)?;
        }
    }
    // A retry or a `reapply` has not come through the boundary's preflight.
    if authority.is_retry() || request.follows.is_some() {
        preflight::require_passed(deployment, request, &authority.subject()).await?;
    }
    save_ids(deployment, authority).await?;
    let intent = decisions::entry_about(deployment, EntryKind::Intent, request, None, lane.taken_at);
    deployment.ledger.append(&intent).await?;
    // That reads the intent back, and any hold that a restore has taken away.
    decisions::catch_up(deployment, &intent.tenant).await?;
    Ok(Turn { plan: (checked != *plan).then_some(checked), ..Turn::from(Outcome::Ended(Ending::Prepared)) })
}

pub async fn remove(
    deployment: &Deployment,
    authority: &Authority,
    plan: &Plan,
    name: &str,
    lane: &Lane,
) -> Result<Turn> {
    let (participant, started) = (deployment.participant(name)?, Instant::now());
    if name == deployment.home().0 {
        save_ids(deployment, authority).await?;
    }
    let batch =
        participant.remove(authority, manifest(plan, name)?, lane.progress.cursor.as_ref()).await.within(name)?;
    METRICS.removed.with_label_values(&[name]).inc_by(batch.size);
    let outcome = match batch.next {
        Next::More(cursor) => {
            let (wait, slowed) = batch.rest.map(|rest| (rest.wait, rest.why)).unzip();
            let wait = wait.unwrap_or_default();
            // A batch that only waited says nothing of the rate.
            let rate = match batch.size {
                0 => lane.progress.pace.rate,
                size => {
                    size as f64
                        / ((lane.taken_at - lane.due_at).as_seconds_f64() + (started.elapsed() + wait).as_secs_f64())
                }
            };
            let pace = Pace { rate, left: batch.left, slowed };
            Outcome::More { cursor, halves: batch.halves, progressed: batch.progressed, wait, pace }
        }
        Next::Abandoned(instead) => Outcome::Joined { instead: Some(instead) },
        Next::NotApplicable => Outcome::Ended(Ending::NotApplicable),
        Next::Split { lanes, then } => Outcome::Split { lanes, then },
        Next::Stopped(fault, cursor) => {
            Outcome::Failed { fault: fault.within(name), progressed: batch.progressed, cursor }
        }
        Next::Done if lane.lane > 0 => Outcome::Joined { instead: None },
        Next::Done => match leaves_rows_behind(deployment, authority, plan, name).await.within(name) {
            Ok(false) => Outcome::Ended(Ending::Removed),
            Ok(true) => Outcome::Ended(Ending::RowsRemain),
            Err(fault) => Outcome::Failed { fault, progressed: false, cursor: None },
        },
    };
    Ok(Turn { removed: vec![(name.to_owned(), batch.removed)], ..Turn::from(outcome) })
}

/// A row that came in behind the removal may name an object that a later participant would delete.
async fn leaves_rows_behind(deployment: &Deployment, authority: &Authority, plan: &Plan, name: &str) -> Result<bool> {
    let is_database = deployment.databases.iter().any(|(database, _)| database == name);
    if !is_database || plan.order().last() == Some(&name) {
        return Ok(false);
    }
    Ok(!deployment.participant(name)?.inventory(&authority.subject()).await?.left.is_empty())
}
