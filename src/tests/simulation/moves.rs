//! The moves that bring a purge nearer to settling: the workers' due work, and an operator's remedies.

use super::errand::{Errand, Target};
use super::schema::{Addition, Migration};
use super::sight::{Scope, Sight};
use super::world::World;
use crate::domain::request::State;

/// In seconds.
const MOMENT: i64 = 6;
pub const HOUR: i64 = 3600;
/// Weights of moves. Time passes only while none is due.
const DUE: u32 = 8;
const REMEDY: u32 = 2;
const SELDOM: u32 = 1;

#[derive(Clone)]
pub enum Move {
    Start(Errand),
    /// The message at this place in the broker.
    Deliver(usize),
    Wake(usize),
    Wait(i64),
    MendLedger,
    Migrate(Migration),
}

/// Each with its weight.
pub async fn useful(world: &mut World<'_>) -> Vec<(u32, Move)> {
    let wakeable = world.wakeable().await;
    let (sight, queued) = (&world.sight, world.broker.borrow().len());
    let is_halted = |errand: &Errand| world.halted.iter().any(|handler| handler.errand.name() == errand.name());
    let (due, later): (Vec<_>, Vec<_>) = timers(sight).partition(|(seconds, _)| *seconds <= 0.0);
    let mut moves: Vec<(u32, Move)> = (0..queued).map(|at| (DUE, Move::Deliver(at))).collect();
    let mut errands: Vec<Errand> = due.into_iter().map(|(_, errand)| errand).collect();
    errands.dedup_by_key(|errand| errand.name());
    // A second handler on the same errand would mostly queue up behind the first, or skip what it has locked.
    let weight = |errand: &Errand| if is_halted(errand) || world.futile == Some(errand.name()) { SELDOM } else { DUE };
    moves.extend(errands.into_iter().map(|errand| (weight(&errand), Move::Start(errand))));
    let wake = |at: usize| (if world.halted[at].is_frozen { SELDOM } else { 2 * DUE }, Move::Wake(at));
    moves.extend(wakeable.into_iter().map(wake));
    if moves.iter().all(|(weight, _)| *weight < DUE) {
        if let Some(soonest) = later.iter().map(|(seconds, _)| *seconds).reduce(f64::min) {
            moves.push((6, Move::Wait(if soonest < MOMENT as f64 { MOMENT } else { HOUR })));
        } else if sight.in_state(State::Executing).is_some() && sight.lanes.is_empty() {
            moves.extend([(6, Move::Wait(HOUR)), (6, Move::Start(Errand::Reconcile))]);
        }
    }
    if sight.is_behind_the_ledger() && !sight.is_ledger_down && !is_halted(&Errand::CompareLedger) {
        moves.push((DUE / 2, Move::Start(Errand::CompareLedger)));
    }
    let is_idle = |remedy: &Move| !matches!(remedy, Move::Start(errand) if is_halted(errand));
    moves.extend(remedies(sight).filter(is_idle).map(|remedy| (REMEDY, remedy)));
    moves
}

/// The workers' duties, each with the seconds until it has something to do.
fn timers(sight: &Sight) -> impl Iterator<Item = (f64, Errand)> {
    let is_sent = |seq| sight.outbox.iter().all(|message| message.seq != seq);
    let revivable = sight.lanes.iter().filter(move |l| l.state == "taken" || (l.state == "queued" && is_sent(l.seq)));
    let startable = sight.in_state(State::Scheduled).filter(|request| !request.is_unconfirmed);
    // Saved keys do not expire while a request that may take them over is open.
    let recounts = sight
        .requests
        .iter()
        .filter_map(|request| request.recount_in.or(request.keys_expire_in.filter(|_| sight.open_request().is_none())));
    (sight.outbox.iter().map(|message| (message.due_in, Errand::Relay)))
        .chain(sight.owed.iter().map(|debt| (debt.due_in, Errand::PayDebts)))
        .chain(startable.map(|request| (request.due_in, Errand::Watch)))
        .chain(revivable.map(|lane| (lane.overdue_in, Errand::Reconcile)))
        .chain(recounts.map(|seconds| (seconds, Errand::Recount)))
}

/// What a person does about what the tool shows. So nobody removes a blocker that the tool has yet to meet.
fn remedies(sight: &Sight) -> impl Iterator<Item = Move> {
    let scheduled = sight.in_state(State::Scheduled);
    let (is_failed, is_unconfirmed) = (sight.in_state(State::Failed).is_some(), sight.waits_for_an_operator());
    let shows_blockers = is_failed || scheduled.is_some_and(|request| request.shows_blockers);
    // Neither `reapply` nor a recount works while a table has no rule.
    let needs_all_rules = shows_blockers || is_unconfirmed || sight.open_request().is_none();
    let is_left_to_the_watcher = sight.status.is_none()
        && (scheduled.is_some() || sight.requests.last().is_some_and(|request| request.recount_in.is_some()));
    let needs_reapplying = is_unconfirmed || (sight.is_back() && !is_left_to_the_watcher);
    let remedies = [
        (sight.is_ledger_down, Move::MendLedger),
        (shows_blockers && sight.has_blocker, Move::Start(Errand::RemoveBlocker)),
        (
            needs_all_rules && sight.schema.contains(&Addition::TableWithoutRule),
            Move::Migrate(Migration::Drop(Addition::TableWithoutRule)),
        ),
        (is_failed && sight.blockers().is_empty(), Move::Start(Errand::Retry)),
        (needs_reapplying && !sight.is_held(), Move::Start(Errand::Reapply)),
        (is_unconfirmed, Move::Start(Errand::Revoke)),
    ];
    let lifts = [Scope::Hold, Scope::Pause].into_iter().flat_map(|scope| {
        let in_force = sight.in_force(scope);
        let oldest = sight.ids(scope).into_iter().find(|id| in_force.contains_key(id));
        let targets = [(!in_force.is_empty()).then_some(Target::Unnamed), oldest.map(Target::InForce)];
        targets.into_iter().flatten().map(move |target| Move::Start(Errand::Lift(scope, target)))
    });
    remedies.into_iter().filter_map(|(is_needed, remedy)| is_needed.then_some(remedy)).chain(lifts)
}
