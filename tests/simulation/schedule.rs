//! Chooses each move from the seed: the work that is due, some faults, and then no more faults.

use fastrand::Rng;
use uuid::Uuid;

use super::driver::{Blow, Place};
use super::errand::{Errand, Letter};
use super::rules::Verdict;
use super::world::World;
use crate::domain::entry::Kind;
use crate::domain::request::State;
use crate::domain::step::Step;

/// Several times what the longest schedule needs once its faults have stopped.
const MOST_CALM_MOVES: usize = 600;
/// In seconds.
const MOMENT: i64 = 6;
const HOUR: i64 = 3600;
/// Weights of moves. Time passes only while none is due.
const DUE: u32 = 8;
const SELDOM: u32 = 1;

#[derive(Clone)]
enum Move {
    Start(Errand),
    /// The message at this place in the broker.
    Deliver(usize),
    Wake(usize),
    Wait(i64),
    MendLedger,
}

#[derive(Clone)]
enum Upset {
    /// One of the moves that are due meets a blow.
    Strike,
    Lose,
    Repeat,
    Forge,
    Delay,
    CutLedger,
    Restore,
    Interfere(Errand),
}

pub struct Schedule<'a> {
    rng: Rng,
    pub world: World<'a>,
    upsets_left: u32,
    /// Every message that has been delivered.
    delivered: Vec<Letter>,
    /// The move at which a backup is taken, if one is.
    backup_at: Option<usize>,
    /// A job that began when nothing was wrong any more.
    untroubled: Option<Uuid>,
}

impl<'a> Schedule<'a> {
    pub fn new(mut rng: Rng, world: World<'a>) -> Self {
        let backup_at = [None, None, None, None, Some(0), Some(1), Some(1), Some(rng.usize(2..16))][rng.usize(..8)];
        Self { upsets_left: rng.u32(1..=8), rng, world, delivered: Vec::new(), backup_at, untroubled: None }
    }

    pub async fn play(&mut self) -> Verdict {
        let (rate, mut calm_moves) = (self.rng.f32() * 0.35 + 0.1, 0);
        for number in 0.. {
            if self.backup_at == Some(number) {
                self.world.back_up().await;
            }
            if number == 0 {
                let has_grace = self.rng.bool();
                self.world.start(Errand::Request { has_grace }, None).await?;
                continue;
            }
            let moves = self.moves().await;
            if moves.is_empty() && !self.world.has_backup() {
                break;
            }
            if self.upsets_left > 0 && (moves.is_empty() || self.rng.f32() < rate) {
                self.upsets_left -= 1;
                self.upset(&moves).await?;
            } else if let Some(next) = pick(&mut self.rng, &moves) {
                calm_moves += usize::from(self.upsets_left == 0);
                self.make_calmly(next).await?;
            } else {
                break;
            }
            if calm_moves > MOST_CALM_MOVES {
                return Err("the purge does not settle, though the faults have stopped".into());
            }
        }
        self.world.memory.judge_end(&self.world.sight)?;
        let ending = self.ending();
        self.world.record.count(ending);
        Ok(())
    }

    fn ending(&self) -> &'static str {
        let end = &self.world.sight;
        match (end.has_rows(), end.requests.last()) {
            (false, _) if end.jobs.iter().any(|job| job.failure.is_some()) => "ending: completed after a failure",
            (false, _) => "ending: completed",
            (true, _) if end.ledger.iter().any(|entry| entry.kind == Kind::Revoked) => {
                "ending: restored, and the deletion revoked"
            }
            (true, Some(_)) => "ending: cancelled",
            (true, None) => "ending: restored to before the request",
        }
    }

    /// All that would bring the purge nearer to settling, each with its weight.
    async fn moves(&mut self) -> Vec<(u32, Move)> {
        let wakeable = self.world.wakeable().await;
        let (sight, queued) = (&self.world.sight, self.world.broker.borrow().len());
        let failed_job = sight.in_state(State::Executing).filter(|_| sight.lanes.is_empty());
        let is_sent = |seq| sight.outbox.iter().all(|message| message.seq != seq);
        let revivable = sight.lanes.iter().filter(|l| l.state == "taken" || (l.state == "queued" && is_sent(l.seq)));
        let timers = (sight.outbox.iter().map(|message| (message.due_in, Errand::Relay)))
            .chain(sight.owed.iter().map(|debt| (debt.due_in, Errand::PayDebts)))
            .chain(sight.in_state(State::Scheduled).map(|request| (request.due_in, Errand::Watch)))
            .chain(revivable.map(|lane| (lane.overdue_in, Errand::Reconcile)));
        let (due, later): (Vec<_>, Vec<_>) = timers.partition(|(seconds, _)| *seconds <= 0.0);
        let mut moves: Vec<(u32, Move)> = (0..queued).map(|at| (DUE, Move::Deliver(at))).collect();
        let mut errands: Vec<Errand> = due.into_iter().map(|(_, errand)| errand).collect();
        errands.dedup_by_key(|errand| errand.name());
        // A second handler on the same errand would mostly queue up behind the first, or skip what it has locked.
        let weight = |errand: &Errand| {
            if self.is_halted(errand) || self.world.futile == Some(errand.name()) { SELDOM } else { DUE }
        };
        moves.extend(errands.into_iter().map(|errand| (weight(&errand), Move::Start(errand))));
        let wake = |at: usize| (if self.world.halted[at].is_frozen { SELDOM } else { 2 * DUE }, Move::Wake(at));
        moves.extend(wakeable.into_iter().map(wake));
        if moves.iter().all(|(weight, _)| *weight < DUE) {
            if let Some(soonest) = later.iter().map(|(seconds, _)| *seconds).reduce(f64::min) {
                moves.push((6, Move::Wait(if soonest < MOMENT as f64 { MOMENT } else { HOUR })));
            } else if failed_job.is_some() {
                moves.extend([(6, Move::Wait(HOUR)), (6, Move::Start(Errand::Reconcile))]);
            }
        }
        moves.extend(sight.is_ledger_down.then_some((2, Move::MendLedger)));
        let is_failed = sight.in_state(State::Failed).is_some();
        let remedies = [
            (sight.is_held() || sight.seems_held(), Errand::Release),
            (sight.is_paused, Errand::Resume),
            (is_failed && sight.has_blocker, Errand::RemoveBlocker),
            (is_failed && !sight.has_blocker, Errand::Retry),
            (sight.is_doomed() && sight.has_rows() && !sight.is_deleting && !sight.is_held(), Errand::Reapply),
        ];
        let remedies = remedies.into_iter().filter(|(is_needed, errand)| *is_needed && !self.is_halted(errand));
        moves.extend(remedies.map(|(_, errand)| (2, Move::Start(errand))));
        moves
    }

    fn is_halted(&self, errand: &Errand) -> bool {
        self.world.halted.iter().any(|handler| handler.errand.name() == errand.name())
    }

    /// Retries would hide a fault in the handlers themselves, so a job that meets no trouble must not fail.
    async fn make_calmly(&mut self, next: Move) -> Verdict {
        let (sight, jobs) = (&self.world.sight, self.world.sight.jobs.len());
        // A retry skips finished participants, so it spends a round on a late row that no verification has met.
        let is_unverified = |failure: &String| !failure.contains("is still there");
        let inherits_a_row =
            self.world.has_written_late && sight.jobs.last().is_some_and(|job| job.failure.iter().any(is_unverified));
        let is_troubled = !self.world.halted.is_empty() || sight.is_ledger_down || sight.has_blocker || inherits_a_row;
        self.make(next, None).await?;
        let Some(job) = self.world.sight.jobs.last() else { return Ok(()) };
        if self.world.sight.jobs.len() > jobs
            && self.upsets_left == 0
            && !is_troubled
            && !self.world.memory.is_crm_ahead
        {
            self.untroubled = Some(job.id);
        }
        match &job.failure {
            Some(why) if self.untroubled == Some(job.id) => Err(format!("a job failed with no fault: {why}")),
            _ => Ok(()),
        }
    }

    async fn make(&mut self, next: Move, fault: Option<(Place, Blow)>) -> Verdict {
        match next {
            Move::Start(errand) => return self.world.start(errand, fault).await,
            Move::Wake(at) => return self.world.wake(at, fault).await,
            Move::Deliver(at) => {
                if at > 0 {
                    self.world.record.count("fault: a message overtakes another");
                }
                let letter = self.world.broker.borrow_mut().remove(at);
                self.delivered.push(letter.clone());
                return self.world.start(Errand::Deliver(letter), fault).await;
            }
            Move::Wait(seconds) => {
                self.world.stores.pass_time(seconds).await;
                self.world.look_again(format!("{seconds} seconds pass")).await;
            }
            Move::MendLedger => {
                self.world.stores.set_ledger_down(false);
                self.world.look_again("the ledger is back").await;
            }
        }
        Ok(())
    }

    /// Those that can matter now, each with its weight.
    fn upsets(&mut self, is_settled: bool) -> Vec<(u32, Upset)> {
        use Errand::*;
        let (sight, has_mail) = (&self.world.sight, !self.world.broker.borrow().is_empty());
        let when = |applies: bool, weight: u32| if applies { weight } else { 0 };
        let (is_scheduled, is_back) =
            (sight.in_state(State::Scheduled).is_some(), sight.is_doomed() && sight.has_rows() && !sight.is_deleting);
        let has_decided = sight.is_held() || sight.in_state(State::Cancelled).is_some();
        let is_open = is_scheduled || sight.is_deleting;
        let interferences = [
            (if is_scheduled { 8 } else { 1 }, Cancel),
            (when(!sight.is_held(), if is_open { 7 } else { 2 }), Hold),
            (1, Release),
            (when(is_open, 2), Pause),
            (when(sight.is_deleting, if sight.lanes.is_empty() { 8 } else { 1 }), Retry),
            (if is_open || !sight.has_rows() { 1 } else { 6 }, Request { has_grace: self.rng.bool() }),
            (when(sight.is_doomed(), if is_back { 6 } else { 1 }), Reapply),
            (when(sight.is_doomed(), if is_back { 12 } else { 1 }), Revoke),
            (if is_back { 6 } else { 1 }, AskStanding),
            (when(sight.is_deleting, 5), WriteLate(1900 + self.upsets_left as i32)),
            (if is_back { 4 } else { 1 }, CompareLedger),
            (when(is_scheduled, 3), Watch),
            (when(sight.is_deleting, 2), Resend),
            (when(!sight.has_rows(), 2), Recount),
        ];
        let mut upsets = vec![
            (when(!is_settled, 45), Upset::Strike),
            (when(has_mail, 8), Upset::Lose),
            (when(has_mail || !self.delivered.is_empty(), 6), Upset::Repeat),
            (when(has_mail, 3), Upset::Forge),
            (when(!is_settled, 4), Upset::Delay),
            (when(!sight.is_ledger_down, 4), Upset::CutLedger),
            (when(self.world.has_backup(), if is_settled || has_decided { 40 } else { 5 }), Upset::Restore),
        ];
        upsets.extend(interferences.map(|(weight, errand)| (weight, Upset::Interfere(errand))));
        upsets
    }

    async fn upset(&mut self, moves: &[(u32, Move)]) -> Verdict {
        let upsets = self.upsets(moves.is_empty());
        let (broker, rng) = (self.world.broker, &mut self.rng);
        let fault = match pick(rng, &upsets).expect("some are always possible") {
            Upset::Strike => {
                let next = pick(rng, moves).expect("it is not settled");
                // Half of all moves are relays, which have few statements to strike at.
                if matches!(next, Move::Start(Errand::Relay) | Move::Wait(_) | Move::MendLedger) && rng.u8(0..4) > 0 {
                    self.upsets_left += 1;
                    return self.make(next, None).await;
                }
                return self.strike(next).await;
            }
            Upset::Interfere(errand) => {
                self.world.record.count(format!("interference: {}", errand.name()));
                let (is_struck, next) = (rng.u8(0..3) == 0, Move::Start(errand));
                return if is_struck { self.strike(next).await } else { self.make(next, None).await };
            }
            Upset::Restore => {
                self.world.record.count("fault: a restore");
                // What follows a restore is where the upsets are best spent, but each may cost a whole purge.
                self.upsets_left = rng.u32(0..=2);
                return self.world.restore(rng.bool()).await;
            }
            Upset::Lose => {
                let at = rng.usize(..broker.borrow().len());
                broker.borrow_mut().remove(at);
                "a message is lost"
            }
            Upset::Repeat => {
                let recent = self.delivered.iter().rev().take(4);
                let letter = rng.choice(broker.borrow().iter().chain(recent).collect::<Vec<_>>()).cloned();
                broker.borrow_mut().extend(letter);
                "a message is repeated"
            }
            Upset::Forge => {
                let mut letter = broker.borrow()[0].clone();
                match rng.u8(0..3) {
                    0 => letter.is_dead = !letter.is_dead,
                    1 => letter.message.seq += 1000,
                    _ => letter.message.step = Step::Finalize,
                }
                broker.borrow_mut().insert(0, letter);
                "a message is forged"
            }
            Upset::Delay => {
                self.world.stores.pass_time(HOUR).await;
                "all is delayed by an hour"
            }
            Upset::CutLedger => {
                self.world.stores.set_ledger_down(true);
                "the ledger is out of reach"
            }
        };
        self.world.record.count(format!("fault: {fault}"));
        self.world.look_again(fault).await;
        Ok(())
    }

    /// A handler pays several debts side by side, in an order that no seed fixes. So a blow never
    /// falls where there is more than one.
    async fn strike(&mut self, next: Move) -> Verdict {
        let sight = &self.world.sight;
        let (statements, commits) = match &next {
            Move::Deliver(_) => (self.rng.choice([12, 50, 90]).unwrap(), 6),
            Move::Wake(at) if matches!(self.world.halted[*at].errand, Errand::Deliver(_)) => (20, 2),
            Move::Start(Errand::PayDebts) => {
                let due: Vec<Uuid> = sight.owed.iter().filter(|debt| debt.due_in <= 0.0).map(|debt| debt.id).collect();
                self.world.stores.delay_debts_except(self.rng.choice(due).expect("one is due")).await;
                (9, 2)
            }
            Move::Start(Errand::Revoke) => (8, 1),
            Move::Start(Errand::Hold | Errand::Release | Errand::Cancel) if !sight.owed.is_empty() => (5, 1),
            Move::Start(Errand::Hold | Errand::Release | Errand::Cancel) => (20, 3),
            Move::Start(Errand::Watch | Errand::Retry) => (40, 4),
            Move::Start(Errand::Reapply) => (80, 8),
            Move::Start(Errand::Relay | Errand::WriteLate(_)) => (4, 1),
            Move::Start(_) => (10, 1),
            _ => return self.make(next, None).await,
        };
        let blows = [(2, Blow::DiesBefore), (2, Blow::DiesAfter), (5, Blow::FreezesBefore), (1, Blow::GetsAnErrorFrom)];
        let fault = match (self.rng.u8(0..12), pick(&mut self.rng, &blows).unwrap()) {
            (0, _) => (Place::Commit(self.rng.usize(..commits)), Blow::LosesTheAnswerTo),
            (1..5, blow) => (Place::Commit(self.rng.usize(..commits)), blow),
            (_, blow) => (Place::Statement(self.rng.usize(..statements)), blow),
        };
        self.make(next, Some(fault)).await?;
        match self.world.halted.last().map(|handler| handler.errand.clone()) {
            Some(frozen) if fault.1 == Blow::FreezesBefore && self.rng.bool() => self.race(frozen).await,
            _ => Ok(()),
        }
    }

    /// By chance alone, few decisions would fall between a handler's check and its commit.
    async fn race(&mut self, frozen: Errand) -> Verdict {
        use Errand::*;
        let rivals = match frozen {
            Watch | Reapply if self.world.sight.is_doomed() => vec![Revoke, Revoke, Cancel, Hold, Reapply, Watch],
            Watch => vec![Cancel, Cancel, Hold, Hold, Pause, Watch],
            Cancel | Hold | Revoke => vec![Watch, Reapply],
            Deliver(_) => vec![Hold, Hold, Pause, WriteLate(1800 + self.delivered.len() as i32 % 100), frozen],
            other => vec![other],
        };
        let rival = self.rng.choice(rivals).expect("there is one");
        self.world.record.count(format!("interference: {}", rival.name()));
        self.world.start(rival, None).await?;
        match self.world.wakeable().await.last().filter(|_| self.rng.bool()) {
            Some(at) => self.world.wake(*at, None).await,
            None => Ok(()),
        }
    }
}

fn pick<T: Clone>(rng: &mut Rng, weighted: &[(u32, T)]) -> Option<T> {
    let mut left = rng.u32(..weighted.iter().map(|(weight, _)| weight).sum::<u32>().max(1));
    let hit = weighted.iter().find(|(weight, _)| left.checked_sub(*weight).map(|rest| left = rest).is_none());
    hit.map(|(_, item)| item.clone())
}
