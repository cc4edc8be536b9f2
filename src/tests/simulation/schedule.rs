//! Chooses each move from the seed. Due work is mixed with a limited number of disturbances, and then runs undisturbed.

use fastrand::Rng;
use uuid::Uuid;

use super::disturbances::{self, Disturbance};
use super::driver::{FaultMode, FaultPoint};
use super::moves::{self, HOUR, Move};
use super::rules::Verdict;
use super::snapshot::Scope;
use super::task::{Envelope, Task};
use super::world::World;
use crate::domain::entry::EntryKind;
use crate::domain::step::Step;

/// The test fails if the purge has not settled within this many moves after the last fault.
const MAX_MOVES_AFTER_LAST_FAULT: usize = 600;

pub struct Schedule<'a> {
    rng: Rng,
    pub world: World<'a>,
    disturbances_left: u32,
    /// Every message that has been delivered.
    delivered: Vec<Envelope>,
    /// The number of the move before which a backup is taken, if any.
    backup_at: Option<usize>,
    /// A job that began after the last disturbance and with nothing in its way, and that therefore must not fail.
    job_that_must_succeed: Option<Uuid>,
}

impl<'a> Schedule<'a> {
    pub fn new(mut rng: Rng, world: World<'a>) -> Self {
        let backup_choices = [None, None, None, Some(0), Some(0), Some(1), Some(1), Some(rng.usize(2..16))];
        let backup_at = backup_choices[rng.usize(..8)];
        Self {
            disturbances_left: rng.u32(2..=10),
            rng,
            world,
            delivered: Vec::new(),
            backup_at,
            job_that_must_succeed: None,
        }
    }

    pub async fn play(&mut self) -> Verdict {
        let disturbance_rate = self.rng.f32() * 0.35 + 0.1;
        let mut moves_since_last_fault = 0;
        let mut disturbs_after_completion = self.rng.bool();
        for number in 0.. {
            if self.backup_at == Some(number) {
                self.world.back_up().await;
            }
            if number == 0 {
                let has_grace = self.rng.bool();
                self.world.start(Task::Request { has_grace }, None).await?;
                // The purge starts within a move or two, so a random restore would seldom come before the boundary.
                if self.world.has_backup() && self.rng.bool() {
                    self.restore().await?;
                }
                continue;
            }
            let moves = moves::useful(&mut self.world).await;
            if moves.is_empty() && !self.world.has_backup() {
                break;
            }
            // Add a disturbance between the completion and the recount, because they are usually used up by then.
            let awaits_recount =
                self.world.snapshot.requests.last().is_some_and(|request| request.recount_in.is_some());
            let is_extra = awaits_recount && std::mem::take(&mut disturbs_after_completion);
            self.disturbances_left += u32::from(is_extra);
            if self.disturbances_left > 0 && (is_extra || moves.is_empty() || self.rng.f32() < disturbance_rate) {
                self.disturbances_left -= 1;
                self.disturb(&moves).await?;
            } else if let Some(next) = pick(&mut self.rng, &moves) {
                moves_since_last_fault += usize::from(self.disturbances_left == 0);
                self.make_without_fault(next).await?;
            } else {
                break;
            }
            if moves_since_last_fault > MAX_MOVES_AFTER_LAST_FAULT {
                return Err("the purge does not settle, though the faults have stopped".into());
            }
        }
        self.world.memory.check_end(&self.world.snapshot)?;
        let ending = self.ending();
        self.world.record.count(ending);
        Ok(())
    }

    fn ending(&self) -> &'static str {
        let end = &self.world.snapshot;
        match (end.has_rows(), end.requests.last()) {
            (false, _) if end.jobs.iter().any(|job| job.failure.is_some()) => "ending: completed after a failure",
            (false, _) => "ending: completed",
            (true, _) if end.ledger.iter().any(|entry| entry.kind == EntryKind::Revoked) => {
                "ending: restored, and the deletion revoked"
            }
            (true, Some(_)) => "ending: cancelled",
            (true, None) => "ending: restored to before the request",
        }
    }

    /// Makes a move, and checks that a job with nothing in its way does not fail. Otherwise a `retry` could hide a bug
    /// in the handlers.
    async fn make_without_fault(&mut self, next: Move) -> Verdict {
        let snapshot = &self.world.snapshot;
        let jobs = self.world.snapshot.jobs.len();
        let has_obstacle = !self.world.halted.is_empty() || snapshot.is_ledger_down || !snapshot.blockers().is_empty();
        self.make(next, None).await?;
        let Some(job) = self.world.snapshot.jobs.last() else { return Ok(()) };
        if self.world.snapshot.jobs.len() > jobs
            && self.disturbances_left == 0
            && !has_obstacle
            // A retry skips finished participants, so a late row that no verification has seen costs it a round.
            && !self.world.memory.late_rows.0
            && !self.world.memory.is_crm_ahead
        {
            self.job_that_must_succeed = Some(job.id);
        }
        match &job.failure {
            Some(why) if self.job_that_must_succeed == Some(job.id) => {
                Err(format!("a job failed with no fault: {why}"))
            }
            _ => Ok(()),
        }
    }

    async fn make(&mut self, next: Move, fault: Option<(FaultPoint, FaultMode)>) -> Verdict {
        match next {
            Move::Start(task) => return self.world.start(task, fault).await,
            Move::Wake(at) => return self.world.wake(at, fault).await,
            Move::Deliver(at) => {
                if at > 0 {
                    self.world.record.count("fault: a message overtakes another");
                }
                let envelope = self.world.broker.borrow_mut().remove(at);
                self.delivered.push(envelope.clone());
                return self.world.start(Task::Deliver(envelope), fault).await;
            }
            Move::Wait(seconds) => {
                self.world.stores.pass_time(seconds).await;
                self.world.refresh(format!("{seconds} seconds pass")).await;
            }
            Move::Migrate(migration) => self.world.migrate(migration).await,
            Move::ReconnectLedger => {
                self.world.stores.set_ledger_down(false);
                self.world.refresh("the ledger is back").await;
            }
        }
        Ok(())
    }

    async fn disturb(&mut self, moves: &[(u32, Move)]) -> Verdict {
        let disturbances =
            disturbances::possible(&mut self.rng, &self.world, moves.is_empty(), !self.delivered.is_empty());
        let broker = self.world.broker;
        let rng = &mut self.rng;
        let fault = match pick(rng, &disturbances).expect("some are always possible") {
            Disturbance::InjectFault => {
                let next = pick(rng, moves).expect("faults are injected only while there are moves");
                // Half of all moves are relays, which have few statements. So usually save the fault for another move.
                if matches!(next, Move::Start(Task::Relay) | Move::Wait(_) | Move::ReconnectLedger) && rng.u8(0..4) > 0
                {
                    self.disturbances_left += 1;
                    return self.make(next, None).await;
                }
                return self.make_with_fault(next).await;
            }
            Disturbance::Interfere(Task::Suspend(scope, reason)) if self.world.scenario.stacks_suspensions => {
                return self.stack_suspensions(scope, reason).await;
            }
            Disturbance::Interfere(task) => return self.interfere(task).await,
            Disturbance::Migrate(migration) => return self.make(Move::Migrate(migration), None).await,
            Disturbance::BackUp => {
                self.world.back_up().await;
                // A backup matters only if a disturbance is left to restore it.
                self.disturbances_left += 2;
                return Ok(());
            }
            Disturbance::Restore => {
                // Disturbances are most useful after a restore, but allow only a few: each may cost a whole purge.
                self.disturbances_left = rng.u32(0..=2);
                return self.restore().await;
            }
            Disturbance::LoseMessage => {
                let at = rng.usize(..broker.borrow().len());
                broker.borrow_mut().remove(at);
                "a message is lost"
            }
            Disturbance::RepeatMessage => {
                let recent = self.delivered.iter().rev().take(4);
                let envelope = rng.choice(broker.borrow().iter().chain(recent).collect::<Vec<_>>()).cloned();
                broker.borrow_mut().extend(envelope);
                "a message is repeated"
            }
            Disturbance::ForgeMessage => {
                let mut envelope = broker.borrow()[0].clone();
                match rng.u8(0..3) {
                    0 => envelope.is_dead = !envelope.is_dead,
                    1 => envelope.message.seq += 1000,
                    _ => envelope.message.step = Step::Finalize,
                }
                broker.borrow_mut().insert(0, envelope);
                "a message is forged"
            }
            Disturbance::Delay => {
                self.world.stores.pass_time(HOUR).await;
                "everything is delayed by an hour"
            }
            Disturbance::DisconnectLedger => {
                self.world.stores.set_ledger_down(true);
                "the ledger is unreachable"
            }
        };
        self.world.record.count(format!("fault: {fault}"));
        self.world.refresh(fault).await;
        Ok(())
    }

    async fn interfere(&mut self, task: Task) -> Verdict {
        self.world.record.count(format!("interference: {}", task.name()));
        let has_fault = self.rng.u8(0..3) == 0;
        let next = Move::Start(task);
        if has_fault { self.make_with_fault(next).await } else { self.make(next, None).await }
    }

    /// Runs several commands about holds, or about pauses, in a row. A restore may then undo the later ones.
    async fn stack_suspensions(&mut self, scope: Scope, reason: &'static str) -> Verdict {
        let commands = self.rng.usize(1..=5);
        let backup_at = self.rng.usize(..7);
        let mut command = Task::Suspend(scope, reason);
        for number in 0..commands {
            if number == backup_at {
                self.world.back_up().await;
            }
            self.interfere(command).await?;
            let possible = disturbances::suspensions(&mut self.rng, &self.world.snapshot, self.world.scenario, scope);
            command = pick(&mut self.rng, &possible).expect("some are always possible");
        }
        if backup_at < commands { self.restore().await } else { Ok(()) }
    }

    async fn restore(&mut self) -> Verdict {
        self.world.record.count("fault: a restore");
        self.world.restore(self.rng.bool()).await?;
        // The restore may have brought back a hold that was released since. Sometimes hold again for the same reason.
        let snapshot = &self.world.snapshot;
        let is_revived = |reason: &&str| snapshot.known(Scope::Hold).values().any(|known| known == reason);
        match disturbances::REASONS.into_iter().find(is_revived) {
            Some(reason) if self.rng.bool() => self.interfere(Task::Suspend(Scope::Hold, reason)).await,
            _ => Ok(()),
        }
    }

    /// Makes a move with a fault injected. A handler attempts several pending deliveries concurrently, in an order that
    /// the seed does not control. So that seeds replay, a fault is injected only where there is at most one.
    async fn make_with_fault(&mut self, next: Move) -> Verdict {
        let snapshot = &self.world.snapshot;
        // The fault is injected within this many statements, or this many commits, of the move.
        let (statements, commits) = match &next {
            Move::Deliver(_) => (self.rng.choice([12, 50, 90]).unwrap(), 6),
            Move::Wake(at) if matches!(self.world.halted[*at].task, Task::Deliver(_)) => (20, 2),
            Move::Start(Task::DeliverPending) => {
                let due: Vec<Uuid> = snapshot
                    .deliveries
                    .iter()
                    .filter(|pending| pending.due_in <= 0.0)
                    .map(|pending| pending.id)
                    .collect();
                self.world.stores.delay_deliveries_except(self.rng.choice(due).expect("one is due")).await;
                (9, 2)
            }
            Move::Start(Task::Revoke) => (30, 2),
            Move::Start(task) if writes_to_the_ledger(task) && !snapshot.deliveries.is_empty() => (5, 1),
            Move::Start(task) if writes_to_the_ledger(task) => (24, 3),
            Move::Start(Task::Watch) => (80, 6),
            Move::Start(Task::Retry | Task::CompareLedger | Task::Recount) => (40, 4),
            Move::Start(Task::Reapply) => (80, 8),
            Move::Start(Task::Relay | Task::WriteLate(_)) => (4, 1),
            Move::Start(_) => (10, 1),
            _ => return self.make(next, None).await,
        };
        let modes = [
            (2, FaultMode::DiesBefore),
            (2, FaultMode::DiesAfter),
            (5, FaultMode::FreezesBefore),
            (1, FaultMode::GetsAnErrorFrom),
        ];
        let fault = match (self.rng.u8(0..12), pick(&mut self.rng, &modes).unwrap()) {
            (0, _) => (FaultPoint::Commit(self.rng.usize(..commits)), FaultMode::LosesTheAnswerTo),
            (1..5, mode) => (FaultPoint::Commit(self.rng.usize(..commits)), mode),
            (_, mode) => (FaultPoint::Statement(self.rng.usize(..statements)), mode),
        };
        self.make(next, Some(fault)).await?;
        match self.world.halted.last().map(|handler| handler.task.clone()) {
            Some(frozen) if fault.1 == FaultMode::FreezesBefore && self.rng.bool() => self.race(frozen).await,
            _ => Ok(()),
        }
    }

    /// Starts a conflicting task while a handler is frozen. By chance alone, few decisions would fall between a
    /// handler's check and its commit.
    async fn race(&mut self, frozen: Task) -> Verdict {
        use Task::*;
        let [hold, pause] = [Scope::Hold, Scope::Pause].map(|scope| disturbances::suspension(&mut self.rng, scope));
        let candidates = match frozen {
            Watch | Reapply | CompareLedger if self.world.snapshot.has_unrevoked_deletion() => {
                vec![Revoke, Revoke, Cancel, hold, Reapply, Watch]
            }
            Watch => vec![Cancel, Cancel, hold.clone(), hold, pause, AddBlocker, Watch],
            Cancel | Suspend(Scope::Hold, _) | Revoke => vec![Watch, Reapply],
            Lift(Scope::Hold, _) => vec![hold, frozen],
            Lift(Scope::Pause, _) => vec![pause, frozen],
            Deliver(_) => vec![hold.clone(), hold, pause, WriteLate(self.world.started), AddBlocker, frozen],
            other => vec![other],
        };
        let conflicting = self.rng.choice(candidates).expect("every list has a candidate");
        self.world.record.count(format!("interference: {}", conflicting.name()));
        self.world.start(conflicting, None).await?;
        match self.world.wakeable().await.last().filter(|_| self.rng.bool()) {
            Some(at) => self.world.wake(*at, None).await,
            None => Ok(()),
        }
    }
}

fn writes_to_the_ledger(task: &Task) -> bool {
    matches!(task, Task::Request { .. } | Task::Cancel | Task::Suspend(..) | Task::Lift(..))
}

/// Chooses an item at random, in proportion to its weight.
fn pick<T: Clone>(rng: &mut Rng, weighted: &[(u32, T)]) -> Option<T> {
    let mut left = rng.u32(..weighted.iter().map(|(weight, _)| weight).sum::<u32>().max(1));
    for (weight, item) in weighted {
        if left < *weight {
            return Some(item.clone());
        }
        left -= weight;
    }
    None
}
