//! The moves that bring a purge nearer to settling: the workers' due work, and an operator's remedies.

use super::schema::{Addition, Migration};
use super::snapshot::{Scope, Snapshot};
use super::task::{Target, Task};
use super::world::World;
use crate::domain::request::State;

/// The two amounts, in seconds, by which the simulated clock advances.
const SHORT_WAIT: i64 = 6;
pub const HOUR: i64 = 3600;
/// The weights by which moves are chosen. Time passes only while no move is due.
const DUE: u32 = 8;
const REMEDY: u32 = 2;
const SELDOM: u32 = 1;

#[derive(Clone)]
pub enum Move {
    Start(Task),
    /// Delivers the message at this index in the broker.
    Deliver(usize),
    /// Lets the halted handler at this index go on.
    Wake(usize),
    Wait(i64),
    ReconnectLedger,
    Migrate(Migration),
}

/// Returns the moves that are useful now, each with its weight.
pub async fn useful(world: &mut World<'_>) -> Vec<(u32, Move)> {
    let wakeable = world.wakeable().await;
    let snapshot = &world.snapshot;
    let queued = world.broker.borrow().len();
    let is_halted = |task: &Task| world.halted.iter().any(|handler| handler.task.name() == task.name());
    let (due, later): (Vec<_>, Vec<_>) = timers(snapshot).partition(|(seconds, _)| *seconds <= 0.0);
    let mut moves: Vec<(u32, Move)> = (0..queued).map(|at| (DUE, Move::Deliver(at))).collect();
    let mut tasks: Vec<Task> = due.into_iter().map(|(_, task)| task).collect();
    tasks.dedup_by_key(|task| task.name());
    // A second handler on the same task would mostly queue up behind the first, or skip what it has locked.
    let weight =
        |task: &Task| if is_halted(task) || world.ineffective_task == Some(task.name()) { SELDOM } else { DUE };
    moves.extend(tasks.into_iter().map(|task| (weight(&task), Move::Start(task))));
    let wake = |at: usize| (if world.halted[at].is_frozen { SELDOM } else { 2 * DUE }, Move::Wake(at));
    moves.extend(wakeable.into_iter().map(wake));
    if moves.iter().all(|(weight, _)| *weight < DUE) {
        if let Some(soonest) = later.iter().map(|(seconds, _)| *seconds).reduce(f64::min) {
            moves.push((6, Move::Wait(if soonest < SHORT_WAIT as f64 { SHORT_WAIT } else { HOUR })));
        } else if snapshot.in_state(State::Executing).is_some() && snapshot.lanes.is_empty() {
            moves.extend([(6, Move::Wait(HOUR)), (6, Move::Start(Task::Reconcile))]);
        }
    }
    if snapshot.is_behind_the_ledger() && !snapshot.is_ledger_down && !is_halted(&Task::CompareLedger) {
        moves.push((DUE / 2, Move::Start(Task::CompareLedger)));
    }
    let is_not_under_way = |remedy: &Move| !matches!(remedy, Move::Start(task) if is_halted(task));
    moves.extend(remedies(snapshot).filter(is_not_under_way).map(|remedy| (REMEDY, remedy)));
    moves
}

/// Returns the workers' periodic tasks, each with the seconds until it has something to do.
fn timers(snapshot: &Snapshot) -> impl Iterator<Item = (f64, Task)> {
    let is_sent = |seq| snapshot.outbox.iter().all(|message| message.seq != seq);
    let revivable =
        snapshot.lanes.iter().filter(move |l| l.state == "taken" || (l.state == "queued" && is_sent(l.seq)));
    let startable = snapshot.in_state(State::Scheduled).filter(|request| !request.is_unconfirmed);
    // Saved keys do not expire while a request that may take them over is open.
    let recounts = snapshot.requests.iter().filter_map(|request| {
        request.recount_in.or(request.keys_expire_in.filter(|_| snapshot.open_request().is_none()))
    });
    let relays = snapshot.outbox.iter().map(|message| (message.due_in, Task::Relay));
    relays
        .chain(snapshot.deliveries.iter().map(|pending| (pending.due_in, Task::DeliverPending)))
        .chain(startable.map(|request| (request.due_in, Task::Watch)))
        .chain(revivable.map(|lane| (lane.overdue_in, Task::Reconcile)))
        .chain(recounts.map(|seconds| (seconds, Task::Recount)))
}

/// Returns the moves that an operator would make in response to the tool's status. A blocker is removed only after the
/// tool has reported it.
fn remedies(snapshot: &Snapshot) -> impl Iterator<Item = Move> {
    let scheduled = snapshot.in_state(State::Scheduled);
    let is_failed = snapshot.in_state(State::Failed).is_some();
    let is_unconfirmed = snapshot.waits_for_an_operator();
    let shows_blockers = is_failed || scheduled.is_some_and(|request| request.shows_blockers);
    // Neither `reapply` nor a recount works while a table has no rule.
    let needs_all_rules = shows_blockers || is_unconfirmed || snapshot.open_request().is_none();
    let is_left_to_the_watcher = snapshot.status.is_none()
        && (scheduled.is_some() || snapshot.requests.last().is_some_and(|request| request.recount_in.is_some()));
    let needs_reapplying = is_unconfirmed || (snapshot.is_back() && !is_left_to_the_watcher);
    let remedies = [
        (snapshot.is_ledger_down, Move::ReconnectLedger),
        (shows_blockers && snapshot.has_blocker, Move::Start(Task::RemoveBlocker)),
        (
            needs_all_rules && snapshot.schema.contains(&Addition::TableWithoutRule),
            Move::Migrate(Migration::Drop(Addition::TableWithoutRule)),
        ),
        (is_failed && snapshot.blockers().is_empty(), Move::Start(Task::Retry)),
        (needs_reapplying && !snapshot.is_held(), Move::Start(Task::Reapply)),
        (is_unconfirmed, Move::Start(Task::Revoke)),
    ];
    let lifts = [Scope::Hold, Scope::Pause].into_iter().flat_map(|scope| {
        let in_force = snapshot.in_force(scope);
        let oldest = snapshot.ids(scope).into_iter().find(|id| in_force.contains_key(id));
        let targets = [(!in_force.is_empty()).then_some(Target::Unnamed), oldest.map(Target::InForce)];
        targets.into_iter().flatten().map(move |target| Move::Start(Task::Lift(scope, target)))
    });
    remedies.into_iter().filter_map(|(is_needed, remedy)| is_needed.then_some(remedy)).chain(lifts)
}
