//! The handlers that are under way, the broker and the stores. It makes one move at a time, and has
//! the rules judge each.

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::driver::{self, Blow, Halt, Place};
use super::errand::{Answer, Broker, Errand};
use super::record::Record;
use super::rules::{Licence, Memory, Step, Verdict};
use super::schema::Migration;
use super::setting::{REPLICAS, Role, Setting};
use super::sight::Sight;
use super::situations;
use super::stores::{Backup, Stores};
use super::wire::{Owner, Wire};
use crate::domain::fault::Result;
use crate::purge::Deployment;

pub struct Handler<'a> {
    pub id: Owner,
    pub errand: Errand,
    /// As against having only waited for a lock.
    pub is_frozen: bool,
    future: LocalBoxFuture<'a, Result<Answer>>,
    process: usize,
    licence: Licence,
}

pub struct World<'a> {
    pub setting: &'a Setting,
    processes: &'a [Deployment],
    wire: &'a mut Wire,
    pub stores: &'a mut Stores,
    pub broker: &'a Broker,
    pub record: &'a mut Record,
    pub sight: Sight,
    /// Frozen, or behind a lock. The oldest first.
    pub halted: Vec<Handler<'a>>,
    pub memory: Memory,
    /// The errand of the last move, if that changed nothing.
    pub futile: Option<&'static str>,
    backup: Option<(Backup, Memory)>,
    /// How many handlers have been started.
    pub started: usize,
}

impl<'a> World<'a> {
    pub async fn new(
        setting: &'a Setting,
        processes: &'a [Deployment],
        wire: &'a mut Wire,
        stores: &'a mut Stores,
        broker: &'a Broker,
        record: &'a mut Record,
    ) -> Self {
        let (sight, halted, memory) = (stores.look().await, Vec::new(), Memory::default());
        Self {
            setting,
            processes,
            wire,
            stores,
            broker,
            record,
            sight,
            halted,
            memory,
            futile: None,
            backup: None,
            started: 0,
        }
    }

    pub async fn start(&mut self, errand: Errand, fault: Option<(Place, Blow)>) -> Verdict {
        if self.halted.len() == REPLICAS {
            self.kill_one().await;
        }
        let is_free = |process: &usize| self.halted.iter().all(|handler| handler.process != *process);
        let process = Role::processes(self.setting.role_for(&errand)).find(is_free).expect("one is free");
        self.started += 1;
        let future = errand.clone().run(&self.processes[process], self.broker).boxed_local();
        let handler =
            Handler { id: self.started, errand, is_frozen: false, future, process, licence: Licence::default() };
        self.advance(handler, fault, true).await
    }

    pub async fn wake(&mut self, at: usize, fault: Option<(Place, Blow)>) -> Verdict {
        let handler = self.halted.remove(at);
        self.advance(handler, fault, false).await
    }

    /// The places in `halted` of those that no lock holds up.
    pub async fn wakeable(&mut self) -> Vec<usize> {
        loop {
            let is_free = |at: &usize| !self.wire.waits_for_another(self.halted[*at].id);
            let free: Vec<usize> = (0..self.halted.len()).filter(is_free).collect();
            if !free.is_empty() || self.halted.is_empty() {
                return free;
            }
            // All wait for each other, and PostgreSQL will fail one of them.
            self.record.count_once("met: a deadlock");
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            self.wire.look_after_waiting().await;
        }
    }

    async fn advance(&mut self, mut handler: Handler<'a>, fault: Option<(Place, Blow)>, is_new: bool) -> Verdict {
        let (halt, struck) = driver::run(self.wire, handler.id, handler.future.as_mut(), fault).await;
        let mut line = format!("#{} {}{}", handler.id, handler.errand, if is_new { "" } else { " goes on" });
        let is_struck = struck.is_some();
        if let Some(((_, blow), sql)) = fault.zip(struck) {
            self.record.count(format!("fault: a handler {blow} a statement").replace('_', " "));
            line += &format!(", {blow} `{sql}`");
        }
        match &halt {
            Halt::Done(Ok(answer)) => line += &format!(": {answer:?}"),
            Halt::Done(Err(fault)) => line += &format!(": {:?}", fault.kind),
            Halt::Blocked => {
                self.record.count("met: a wait for another handler's lock");
                line += ", and waits for a lock";
            }
            Halt::Dead | Halt::Frozen => {}
        }
        let (errand, mut licence) = (handler.errand.clone(), std::mem::take(&mut handler.licence));
        let is_halted = matches!(halt, Halt::Frozen | Halt::Blocked);
        handler.is_frozen = matches!(halt, Halt::Frozen);
        match halt {
            Halt::Frozen | Halt::Blocked => self.halted.push(handler),
            Halt::Dead => self.kill(handler).await,
            Halt::Done(Err(_)) => self.redeliver(&errand),
            Halt::Done(Ok(_)) => {}
        }
        let after = self.stores.look().await;
        let before = std::mem::replace(&mut self.sight, after);
        self.record.note(line, &self.sight);
        self.futile = (before == self.sight).then(|| errand.name());
        let answer = if let Halt::Done(Ok(answer)) = &halt { Some(answer) } else { None };
        let step = Step { before: &before, after: &self.sight, errand: &errand, answer, is_whole: is_new, is_struck };
        self.record.count_situations(situations::of_step(&step, self.setting.role_for(&errand)));
        let verdict = self.memory.judge(&step, &mut licence);
        if let Some(handler) = self.halted.last_mut().filter(|_| is_halted) {
            handler.licence = licence;
        }
        verdict
    }

    async fn kill(&mut self, Handler { id, errand, future, .. }: Handler<'a>) {
        drop(future);
        driver::bury(self.wire, id).await;
        self.redeliver(&errand);
    }

    /// A message that was not acknowledged comes again.
    fn redeliver(&self, errand: &Errand) {
        if let Errand::Deliver(letter) = errand {
            self.broker.borrow_mut().push(letter.clone());
        }
    }

    async fn kill_one(&mut self) {
        let oldest = self.wakeable().await[0];
        let handler = self.halted.remove(oldest);
        self.record.note(format!("#{} is killed", handler.id), &self.sight);
        self.kill(handler).await;
    }

    pub async fn kill_all(&mut self) {
        while !self.halted.is_empty() {
            self.kill_one().await;
        }
    }

    /// After a move that is the simulation's own, and that the rules therefore do not judge.
    pub async fn look_again(&mut self, line: impl Into<String>) {
        self.sight = self.stores.look().await;
        self.futile = None;
        self.record.note(line.into(), &self.sight);
    }

    pub async fn migrate(&mut self, migration: Migration) {
        if !self.stores.migrate(migration).await {
            return self.look_again(format!("the migration {migration:?} gives up on a lock")).await;
        }
        self.memory.late_rows.0 |= migration.brings_rows();
        self.record.count_situations(situations::of_migration(migration, &self.sight));
        self.look_again(format!("the migration {migration:?} commits")).await;
    }

    pub fn has_backup(&self) -> bool {
        self.backup.is_some()
    }

    pub async fn back_up(&mut self) {
        self.backup = Some((self.stores.back_up().await, self.memory.clone()));
        self.record.note("a backup is taken".into(), &self.sight);
    }

    /// The workers are stopped for it and started after it. The broker keeps its messages.
    pub async fn restore(&mut self, with_crm: bool) -> Verdict {
        self.kill_all().await;
        let (backup, memory) = self.backup.as_ref().expect("a backup was taken");
        self.stores.restore(backup, with_crm).await;
        self.memory = memory.clone();
        self.memory.is_crm_ahead |= self.setting.uses_crm && !with_crm;
        // The rows are on other pages than they were, so a lane's cursor may have passed some.
        self.memory.late_rows.0 = true;
        self.stores.set_ledger_down(false);
        let before = self.sight.clone();
        self.look_again(if self.memory.is_crm_ahead { "app alone is restored" } else { "all is restored" }).await;
        self.record.count_situations(situations::of_restore(&before, &self.sight));
        self.start(Errand::StartUp, None).await
    }
}
