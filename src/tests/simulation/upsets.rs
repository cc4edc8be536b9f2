//! What may go wrong or come in between, and how likely each is in the state that the stores are in.

use fastrand::Rng;

use super::errand::{Errand, Target};
use super::schema::{Addition, Migration};
use super::setting::Setting;
use super::sight::{Scope, Sight};
use super::world::World;
use crate::domain::request::State;

/// Few, so that the same decision is often made twice.
pub const REASONS: [&str; 4] = ["a court order", "an audit", "a dispute", "an incident"];

#[derive(Clone)]
pub enum Upset {
    /// One of the moves that are due meets a blow.
    Strike,
    Lose,
    Repeat,
    Forge,
    Delay,
    CutLedger,
    BackUp,
    Restore,
    Interfere(Errand),
    Migrate(Migration),
}

fn when(applies: bool, weight: u32) -> u32 {
    if applies { weight } else { 0 }
}

pub fn suspension(rng: &mut Rng, scope: Scope) -> Errand {
    Errand::Suspend(scope, REASONS[rng.usize(..REASONS.len())])
}

/// Those that can matter now, each with its weight. `has_delivered`: there is an earlier message to repeat.
pub fn possible(rng: &mut Rng, world: &World, is_settled: bool, has_delivered: bool) -> Vec<(u32, Upset)> {
    let (sight, has_mail) = (&world.sight, !world.broker.borrow().is_empty());
    let has_decided = sight.is_suspended() || sight.in_state(State::Cancelled).is_some();
    let restore = if is_settled || has_decided || !sight.has_rows() { 40 } else { 10 };
    let mut upsets = vec![
        (when(!is_settled, 45), Upset::Strike),
        (when(has_mail, 8), Upset::Lose),
        (when(has_mail || has_delivered, 6), Upset::Repeat),
        (when(has_mail, 3), Upset::Forge),
        (when(!is_settled, 4), Upset::Delay),
        (when(!sight.is_ledger_down, 4), Upset::CutLedger),
        (when(!world.has_backup(), if sight.is_suspended() { 30 } else { 2 }), Upset::BackUp),
        (when(world.has_backup(), restore), Upset::Restore),
    ];
    let mut errands = interferences(rng, sight, world.setting, world.started);
    for scope in [Scope::Hold, Scope::Pause] {
        errands.extend(suspensions(rng, sight, world.setting, scope));
    }
    upsets.extend(errands.into_iter().map(|(weight, errand)| (weight, Upset::Interfere(errand))));
    if world.setting.changes_schema {
        upsets.extend(migrations(world).map(|(weight, migration)| (weight, Upset::Migrate(migration))));
    }
    upsets
}

fn interferences(rng: &mut Rng, sight: &Sight, setting: &Setting, started: usize) -> Vec<(u32, Errand)> {
    use Errand::*;
    let (scheduled, is_open, is_back) =
        (sight.in_state(State::Scheduled), sight.open_request().is_some(), sight.is_back());
    let blocker = if setting.moves_blockers { 60 } else { 2 };
    vec![
        (scheduled.map_or(1, |request| if request.shows_blockers { 40 } else { 8 }), Cancel),
        (when(sight.is_deleting, if sight.lanes.is_empty() { 8 } else { 1 }), Retry),
        (if is_open || !sight.has_rows() { 1 } else { 6 }, Request { has_grace: rng.bool() }),
        (when(sight.is_doomed(), if is_back { 6 } else { 1 }), Reapply),
        (when(sight.is_doomed(), if is_back { 12 } else { 1 }), Revoke),
        (if is_back { 6 } else { 1 }, AskStanding),
        (when(sight.is_deleting, 10), WriteLate(started)),
        (when(is_open && !sight.has_blocker, blocker), AddBlocker),
        (when(sight.is_deleting && sight.has_blocker, 2 * blocker), RemoveBlocker),
        (if is_back { 4 } else { 1 }, CompareLedger),
        (when(scheduled.is_some(), 3), Watch),
        (when(sight.is_deleting, 2), Resend),
        (when(!sight.has_rows(), 2), Recount),
    ]
}

/// The commands about holds, or about pauses.
pub fn suspensions(rng: &mut Rng, sight: &Sight, setting: &Setting, scope: Scope) -> Vec<(u32, Errand)> {
    let in_force = sight.in_force(scope);
    let (current, stale): (Vec<_>, Vec<_>) = sight.ids(scope).into_iter().partition(|id| in_force.contains_key(id));
    let add = match (setting.stacks_suspensions, current.len(), scope) {
        (true, 0, _) => 25,
        (true, 1, _) => 50,
        _ if sight.open_request().is_none() => 2,
        (_, _, Scope::Hold) => 7,
        (_, _, Scope::Pause) => 3,
    };
    let lift = |weight, target| (weight, Errand::Lift(scope, target));
    let mut errands =
        vec![(add, suspension(rng, scope)), lift(if current.len() > 1 { 20 } else { 1 }, Target::Unnamed)];
    errands.extend(
        rng.choice(&current).map(|id| lift(if current.len() > 1 { 30 } else { 12 }, Target::InForce(id.clone()))),
    );
    errands.extend(rng.choice(stale).map(|id| lift(if current.is_empty() { 6 } else { 60 }, Target::Stale(id))));
    errands
}

/// No rows come while a verification is in hand. With no foreign key to stop them, they could only be left to a
/// recount, and the rule that a completed purge has left nothing would need an exception.
fn migrations(world: &World) -> impl Iterator<Item = (u32, Migration)> {
    let is_verifying = world.halted.iter().any(|handler| handler.errand.is_verification());
    let is_scheduled = world.sight.in_state(State::Scheduled).is_some();
    let migrations = Addition::CHOICES.map(|addition| match world.sight.schema.contains(&addition) {
        true => (if matches!(addition, Addition::Partition(_)) { 40 } else { 10 }, Migration::Drop(addition)),
        false => {
            (if addition == Addition::TableWithoutRule && is_scheduled { 70 } else { 25 }, Migration::Add(addition))
        }
    });
    migrations.into_iter().filter(move |(_, migration)| !(is_verifying && migration.brings_rows()))
}
