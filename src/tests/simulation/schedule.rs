//! Chooses each move from the seed: the work that is due, some faults, and then no more faults.

use fastrand::Rng;
use uuid::Uuid;

use super::driver::{Blow, Place};
use super::errand::{Errand, Letter};
use super::moves::{self, HOUR, Move};
use super::rules::Verdict;
use super::sight::Scope;
use super::upsets::{self, Upset};
use super::world::World;
use crate::domain::entry::EntryKind;
use crate::domain::step::Step;

/// Several times what the longest schedule needs once its faults have stopped.
const MOST_CALM_MOVES: usize = 600;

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
        let backup_at = [None, None, None, Some(0), Some(0), Some(1), Some(1), Some(rng.usize(2..16))][rng.usize(..8)];
        Self { upsets_left: rng.u32(2..=10), rng, world, delivered: Vec::new(), backup_at, untroubled: None }
    }

    pub async fn play(&mut self) -> Verdict {
        let (rate, mut calm_moves) = (self.rng.f32() * 0.35 + 0.1, 0);
        let mut is_upset_after_completion = self.rng.bool();
        for number in 0.. {
            if self.backup_at == Some(number) {
                self.world.back_up().await;
            }
            if number == 0 {
                let has_grace = self.rng.bool();
                self.world.start(Errand::Request { has_grace }, None).await?;
                // The request starts within a move or two, so chance alone would seldom restore before that.
                if self.world.has_backup() && self.rng.bool() {
                    self.restore().await?;
                }
                continue;
            }
            let moves = moves::useful(&mut self.world).await;
            if moves.is_empty() && !self.world.has_backup() {
                break;
            }
            // Few upsets would otherwise be left for the time between the completion and the recount.
            let awaits_recount = self.world.sight.requests.last().is_some_and(|request| request.recount_in.is_some());
            let is_extra = awaits_recount && std::mem::take(&mut is_upset_after_completion);
            self.upsets_left += u32::from(is_extra);
            if self.upsets_left > 0 && (is_extra || moves.is_empty() || self.rng.f32() < rate) {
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
            (true, _) if end.ledger.iter().any(|entry| entry.kind == EntryKind::Revoked) => {
                "ending: restored, and the deletion revoked"
            }
            (true, Some(_)) => "ending: cancelled",
            (true, None) => "ending: restored to before the request",
        }
    }

    /// Retries would hide a fault in the handlers themselves, so a job that meets no trouble must not fail.
    async fn make_calmly(&mut self, next: Move) -> Verdict {
        let (sight, jobs) = (&self.world.sight, self.world.sight.jobs.len());
        let is_troubled = !self.world.halted.is_empty() || sight.is_ledger_down || !sight.blockers().is_empty();
        self.make(next, None).await?;
        let Some(job) = self.world.sight.jobs.last() else { return Ok(()) };
        if self.world.sight.jobs.len() > jobs
            && self.upsets_left == 0
            && !is_troubled
            // A retry skips finished participants, so it spends a round on a late row that no verification has met.
            && !self.world.memory.late_rows.0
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
            Move::Migrate(migration) => self.world.migrate(migration).await,
            Move::MendLedger => {
                self.world.stores.set_ledger_down(false);
                self.world.look_again("the ledger is back").await;
            }
        }
        Ok(())
    }

    async fn upset(&mut self, moves: &[(u32, Move)]) -> Verdict {
        let upsets = upsets::possible(&mut self.rng, &self.world, moves.is_empty(), !self.delivered.is_empty());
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
            Upset::Interfere(Errand::Suspend(scope, reason)) if self.world.setting.stacks_suspensions => {
                return self.stack(scope, reason).await;
            }
            Upset::Interfere(errand) => return self.interfere(errand).await,
            Upset::Migrate(migration) => return self.make(Move::Migrate(migration), None).await,
            Upset::BackUp => {
                self.world.back_up().await;
                // A backup matters only if an upset is left to restore it.
                self.upsets_left += 2;
                return Ok(());
            }
            Upset::Restore => {
                // What follows a restore is where the upsets are best spent, but each may cost a whole purge.
                self.upsets_left = rng.u32(0..=2);
                return self.restore().await;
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

    async fn interfere(&mut self, errand: Errand) -> Verdict {
        self.world.record.count(format!("interference: {}", errand.name()));
        let (is_struck, next) = (self.rng.u8(0..3) == 0, Move::Start(errand));
        if is_struck { self.strike(next).await } else { self.make(next, None).await }
    }

    /// Several commands about holds, or about pauses, in a row. A restore may then take away the later ones.
    async fn stack(&mut self, scope: Scope, reason: &'static str) -> Verdict {
        let (commands, backup_at) = (self.rng.usize(1..=5), self.rng.usize(..7));
        let mut command = Errand::Suspend(scope, reason);
        for number in 0..commands {
            if number == backup_at {
                self.world.back_up().await;
            }
            self.interfere(command).await?;
            let possible = upsets::suspensions(&mut self.rng, &self.world.sight, self.world.setting, scope);
            command = pick(&mut self.rng, &possible).expect("some are always possible");
        }
        if backup_at < commands { self.restore().await } else { Ok(()) }
    }

    async fn restore(&mut self) -> Verdict {
        self.world.record.count("fault: a restore");
        self.world.restore(self.rng.bool()).await?;
        // The database may have got back a hold without its release, and an operator may give the same reason again.
        let sight = &self.world.sight;
        let is_revived = |reason: &&str| sight.known(Scope::Hold).values().any(|known| known == reason);
        match upsets::REASONS.into_iter().find(is_revived) {
            Some(reason) if self.rng.bool() => self.interfere(Errand::Suspend(Scope::Hold, reason)).await,
            _ => Ok(()),
        }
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
            Move::Start(Errand::Revoke) => (30, 2),
            Move::Start(errand) if pays_the_ledger(errand) && !sight.owed.is_empty() => (5, 1),
            Move::Start(errand) if pays_the_ledger(errand) => (24, 3),
            Move::Start(Errand::Watch) => (80, 6),
            Move::Start(Errand::Retry | Errand::CompareLedger | Errand::Recount) => (40, 4),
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
        let [hold, pause] = [Scope::Hold, Scope::Pause].map(|scope| upsets::suspension(&mut self.rng, scope));
        let rivals = match frozen {
            Watch | Reapply | CompareLedger if self.world.sight.is_doomed() => {
                vec![Revoke, Revoke, Cancel, hold, Reapply, Watch]
            }
            Watch => vec![Cancel, Cancel, hold.clone(), hold, pause, AddBlocker, Watch],
            Cancel | Suspend(Scope::Hold, _) | Revoke => vec![Watch, Reapply],
            Lift(Scope::Hold, _) => vec![hold, frozen],
            Lift(Scope::Pause, _) => vec![pause, frozen],
            Deliver(_) => vec![hold.clone(), hold, pause, WriteLate(self.world.started), AddBlocker, frozen],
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

fn pays_the_ledger(errand: &Errand) -> bool {
    matches!(errand, Errand::Request { .. } | Errand::Cancel | Errand::Suspend(..) | Errand::Lift(..))
}

fn pick<T: Clone>(rng: &mut Rng, weighted: &[(u32, T)]) -> Option<T> {
    let mut left = rng.u32(..weighted.iter().map(|(weight, _)| weight).sum::<u32>().max(1));
    let hit = weighted.iter().find(|(weight, _)| left.checked_sub(*weight).map(|rest| left = rest).is_none());
    hit.map(|(_, item)| item.clone())
}
