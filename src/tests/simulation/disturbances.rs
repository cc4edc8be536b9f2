//! The faults and outside actions that can disturb a purge, and how likely each is in the current state.

use fastrand::Rng;

use super::scenario::Scenario;
use super::schema::{Addition, Migration};
use super::snapshot::{Scope, Snapshot};
use super::task::{Target, Task};
use super::world::World;
use crate::domain::request::State;

/// The reasons for holds and pauses. There are few, so that the same decision is often made twice.
pub const REASONS: [&str; 4] = ["a court order", "an audit", "a dispute", "an incident"];

#[derive(Clone)]
pub enum Disturbance {
    /// Makes one of the due moves, with a fault injected.
    InjectFault,
    LoseMessage,
    RepeatMessage,
    ForgeMessage,
    Delay,
    DisconnectLedger,
    BackUp,
    Restore,
    Interfere(Task),
    Migrate(Migration),
}

/// Returns `weight`, or zero if the disturbance does not apply.
fn when(applies: bool, weight: u32) -> u32 {
    if applies { weight } else { 0 }
}

pub fn suspension(rng: &mut Rng, scope: Scope) -> Task {
    Task::Suspend(scope, REASONS[rng.usize(..REASONS.len())])
}

/// Returns the disturbances that can matter now, each with its weight. `has_delivered` says whether there is an earlier
/// message to repeat.
pub fn possible(rng: &mut Rng, world: &World, is_settled: bool, has_delivered: bool) -> Vec<(u32, Disturbance)> {
    let snapshot = &world.snapshot;
    let has_messages = !world.broker.borrow().is_empty();
    let has_decided = snapshot.is_suspended() || snapshot.in_state(State::Cancelled).is_some();
    let restore = if is_settled || has_decided || !snapshot.has_rows() { 40 } else { 10 };
    let mut disturbances = vec![
        (when(!is_settled, 45), Disturbance::InjectFault),
        (when(has_messages, 8), Disturbance::LoseMessage),
        (when(has_messages || has_delivered, 6), Disturbance::RepeatMessage),
        (when(has_messages, 3), Disturbance::ForgeMessage),
        (when(!is_settled, 4), Disturbance::Delay),
        (when(!snapshot.is_ledger_down, 4), Disturbance::DisconnectLedger),
        (when(!world.has_backup(), if snapshot.is_suspended() { 30 } else { 2 }), Disturbance::BackUp),
        (when(world.has_backup(), restore), Disturbance::Restore),
    ];
    let mut tasks = interferences(rng, snapshot, world.scenario, world.started);
    for scope in [Scope::Hold, Scope::Pause] {
        tasks.extend(suspensions(rng, snapshot, world.scenario, scope));
    }
    disturbances.extend(tasks.into_iter().map(|(weight, task)| (weight, Disturbance::Interfere(task))));
    if world.scenario.changes_schema {
        disturbances.extend(migrations(world).map(|(weight, migration)| (weight, Disturbance::Migrate(migration))));
    }
    disturbances
}

fn interferences(rng: &mut Rng, snapshot: &Snapshot, scenario: &Scenario, started: usize) -> Vec<(u32, Task)> {
    use Task::*;
    let scheduled = snapshot.in_state(State::Scheduled);
    let is_open = snapshot.open_request().is_some();
    let is_back = snapshot.is_back();
    let blocker = if scenario.moves_blockers { 60 } else { 2 };
    vec![
        (scheduled.map_or(1, |request| if request.shows_blockers { 40 } else { 8 }), Cancel),
        (when(snapshot.is_deleting, if snapshot.lanes.is_empty() { 8 } else { 1 }), Retry),
        (if is_open || !snapshot.has_rows() { 1 } else { 6 }, Request { has_grace: rng.bool() }),
        (when(snapshot.has_unrevoked_deletion(), if is_back { 6 } else { 1 }), Reapply),
        (when(snapshot.has_unrevoked_deletion(), if is_back { 12 } else { 1 }), Revoke),
        (if is_back { 6 } else { 1 }, AskStanding),
        (when(snapshot.is_deleting, 10), WriteLate(started)),
        (when(is_open && !snapshot.has_blocker, blocker), AddBlocker),
        (when(snapshot.is_deleting && snapshot.has_blocker, 2 * blocker), RemoveBlocker),
        (if is_back { 4 } else { 1 }, CompareLedger),
        (when(scheduled.is_some(), 3), Watch),
        (when(snapshot.is_deleting, 2), Resend),
        (when(!snapshot.has_rows(), 2), Recount),
    ]
}

/// Returns the commands about holds, or about pauses, each with its weight.
pub fn suspensions(rng: &mut Rng, snapshot: &Snapshot, scenario: &Scenario, scope: Scope) -> Vec<(u32, Task)> {
    let in_force = snapshot.in_force(scope);
    let (current, stale): (Vec<_>, Vec<_>) = snapshot.ids(scope).into_iter().partition(|id| in_force.contains_key(id));
    let add = match (scenario.stacks_suspensions, current.len(), scope) {
        (true, 0, _) => 25,
        (true, 1, _) => 50,
        _ if snapshot.open_request().is_none() => 2,
        (_, _, Scope::Hold) => 7,
        (_, _, Scope::Pause) => 3,
    };
    let lift = |weight, target| (weight, Task::Lift(scope, target));
    let mut tasks = vec![(add, suspension(rng, scope)), lift(if current.len() > 1 { 20 } else { 1 }, Target::Unnamed)];
    if let Some(id) = rng.choice(&current) {
        tasks.push(lift(if current.len() > 1 { 30 } else { 12 }, Target::InForce(id.clone())));
    }
    if let Some(id) = rng.choice(stale) {
        tasks.push(lift(if current.is_empty() { 6 } else { 60 }, Target::Stale(id)));
    }
    tasks
}

/// Returns the possible migrations, each with its weight.
///
/// No migration may add rows while a verification is halted. No foreign key would make the finalization notice them, so
/// only a recount could find them, and the invariant that a completed purge leaves nothing would need an exception.
fn migrations(world: &World) -> impl Iterator<Item = (u32, Migration)> {
    let is_verifying = world.halted.iter().any(|handler| handler.task.is_verification());
    let is_scheduled = world.snapshot.in_state(State::Scheduled).is_some();
    let migrations = Addition::CHOICES.map(|addition| {
        if world.snapshot.schema.contains(&addition) {
            let weight = if matches!(addition, Addition::Partition(_)) { 40 } else { 10 };
            (weight, Migration::Drop(addition))
        } else {
            let weight = if addition == Addition::TableWithoutRule && is_scheduled { 70 } else { 25 };
            (weight, Migration::Add(addition))
        }
    });
    migrations.into_iter().filter(move |(_, migration)| !(is_verifying && migration.adds_rows()))
}
