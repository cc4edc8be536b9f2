//! The steps `prepare` and `remove`. The last steps are in `finalize`.

use std::time::{Duration, Instant};

use super::step_result::{FirstLane, NextBatch, Outcome, StepResult};
use super::{Deployment, decisions, preflight};
use crate::domain::entry::EntryKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::plan::{Manifest, Plan};
use crate::domain::step::Ending;
use crate::metrics::METRICS;
use crate::participants::{Next, Participant, Participants};
use crate::store::authority::Authority;
use crate::store::lanes::{Lane, Pace};

pub fn planned_manifest<'a>(plan: &'a Plan, participant: &str) -> Result<&'a Manifest> {
    let manifest = plan.participant(participant).and_then(|planned| planned.manifest.as_ref());
    manifest.ok_or_else(|| Fault::blocked(format!("the plan has no manifest for {participant}")))
}

/// Fails if a participant's live manifest differs from the one in the plan. Returns the plan, with any manifest that it
/// lacked filled in.
pub async fn check_plan(participants: &Participants, plan: &Plan) -> Result<Plan> {
    let mut checked = plan.clone();
    for planned in &mut checked.participants {
        let live = participants.get(&planned.name)?.manifest().await.within(&planned.name)?;
        planned.manifest.get_or_insert_with(|| live.clone()).require_same(&live).within(&planned.name)?;
    }
    Ok(checked)
}

/// Runs each participant's `ids` query on the tenant database, and saves what it finds.
pub async fn save_ids(participants: &Participants, authority: &Authority) -> Result<()> {
    for (name, participant) in participants {
        if let Some(ids) = participant.ids() {
            ids.save(authority).await.within(name)?;
        }
    }
    Ok(())
}

/// Runs the step `prepare`, which does everything that must precede the first removal.
pub async fn prepare(deployment: &Deployment, authority: &Authority, plan: &Plan, lane: &Lane) -> Result<StepResult> {
    let participants = &deployment.participants;
    let request = authority.request();
    let checked = check_plan(participants, plan).await?;
    for (name, participant) in participants {
        participant.prepare(authority).await.within(name)?;
    }
    if let Some(earlier) = request.follows {
        for (name, bookkeeping) in participants.bookkeeping() {
            bookkeeping.inherit_saved_keys(earlier, &authority.subject()).await.within(name)?;
        }
    }
    // A retry or a `reapply` has not come through the boundary's preflight.
    if authority.is_retry() || request.follows.is_some() {
        preflight::require_passed(participants, request, &authority.subject()).await?;
    }
    save_ids(participants, authority).await?;
    let intent = decisions::entry_about(deployment.name(), EntryKind::Intent, request, None, lane.taken_at);
    deployment.ledger.append(&intent).await?;
    // This copies the intent into the database, along with any hold that a restore has taken away.
    decisions::catch_up(deployment, &intent.tenant).await?;
    let new_plan = Some(checked).filter(|checked| checked != plan);
    Ok(StepResult { plan: new_plan, ..Outcome::Ended(Ending::Prepared).into() })
}

/// Runs one batch of the participant called `name`.
pub async fn remove(
    participants: &Participants,
    authority: &Authority,
    plan: &Plan,
    name: &str,
    lane: &Lane,
) -> Result<StepResult> {
    let participant = participants.get(name)?;
    let cursor = lane.progress.cursor.as_ref();
    let is_first_lane = lane.lane == 0;
    // Only a parallel lane's cursor says which share of the work that lane has. If the cursor cannot be read, the first
    // lane must start the participant's removal again, so that the share is not skipped.
    if !is_first_lane && !cursor.is_some_and(|cursor| participant.can_resume(cursor)) {
        tracing::info!("the cursor was stored by another release, so this lane ends and the pass starts again");
        return Ok(Outcome::Joined(FirstLane::StartsAgain).into());
    }
    let started = Instant::now();
    // The application may have added a row with a new id since `prepare`. This batch could remove that row, and then
    // nothing would ever tell us of the id again. So the ids are saved before every batch of the tenant database.
    if name == participants.tenant_database.name {
        save_ids(participants, authority).await?;
    }
    let batch = participant.remove(authority, planned_manifest(plan, name)?, cursor).await.within(name)?;
    METRICS.removed.with_label_values(&[name]).inc_by(batch.size);
    let more = |cursor| {
        let wait = batch.rest.as_ref().map_or(Duration::ZERO, |rest| rest.wait);
        let slowed = batch.rest.map(|rest| rest.why);
        let pace = Pace { rate: rate(lane, batch.size, started.elapsed() + wait), left: batch.left, slowed };
        Outcome::More(NextBatch { cursor, progressed: batch.progressed, wait, pace })
    };
    let outcome = match batch.next {
        Next::More(cursor) => more(cursor),
        Next::RestartAt(cursor) if is_first_lane => more(cursor),
        Next::RestartAt(cursor) => Outcome::Joined(FirstLane::RestartsAt(cursor)),
        Next::Split { lanes, then } if is_first_lane => Outcome::Split { lanes, then },
        Next::Split { .. } => {
            Fault::blocked("a lane of a split tried to split again; this is a bug").within(name).into()
        }
        Next::Stopped(fault, cursor) => {
            Outcome::Failed { fault: fault.within(name), progressed: batch.progressed, cursor }
        }
        Next::Done | Next::NotApplicable if !is_first_lane => Outcome::Joined(FirstLane::Continues),
        Next::NotApplicable => Outcome::Ended(Ending::NotApplicable),
        Next::Done => match end_removal(participant, authority, plan, name).await {
            Ok(ending) => Outcome::Ended(ending),
            Err(fault) => fault.within(name).into(),
        },
    };
    Ok(StepResult { removed: vec![(name.to_owned(), batch.removed)], ..outcome.into() })
}

/// Returns how many rows or objects a batch has removed per second. The time that its message spent in the queue is
/// added to `took`.
fn rate(lane: &Lane, removed: u64, took: Duration) -> f64 {
    // A batch that only waited says nothing of the rate.
    if removed == 0 {
        return lane.progress.pace.rate;
    }
    let queued = lane.taken_at - lane.due_at;
    removed as f64 / (queued.as_seconds_f64() + took.as_secs_f64())
}

/// Decides how a participant's removal ends. A database is counted again before the next participant starts, because a
/// row that was written after its table's pass may name an object that a later participant would remove.
async fn end_removal(participant: &dyn Participant, authority: &Authority, plan: &Plan, name: &str) -> Result<Ending> {
    let is_last = plan.order().last() == Some(&name);
    let needs_count = !is_last && participant.holds_rows();
    if !needs_count || participant.inventory(&authority.subject()).await?.left.is_empty() {
        Ok(Ending::Removed)
    } else {
        Ok(Ending::RowsRemain)
    }
}
