//! The simulation's state: the handlers that are under way, the broker and the stores. `World` makes one move at a
//! time, and checks the invariants after each.

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::driver::{self, FaultMode, FaultPoint, Halt};
use super::proxy::{Owner, Proxy};
use super::record::Record;
use super::rules::{HandlerMemory, Memory, Step, Verdict};
use super::scenario::{MAX_HANDLERS, Role, Scenario};
use super::schema::Migration;
use super::situations;
use super::snapshot::Snapshot;
use super::stores::{Backup, Stores};
use super::task::{Answer, Broker, Task};
use crate::domain::fault::Result;
use crate::purge::Deployment;

pub struct Handler<'a> {
    pub id: Owner,
    pub task: Task,
    /// True when a fault froze the handler, and false when it only had to wait for a lock.
    pub is_frozen: bool,
    future: LocalBoxFuture<'a, Result<Answer>>,
    process: usize,
    handler_memory: HandlerMemory,
}

pub struct World<'a> {
    pub scenario: &'a Scenario,
    processes: &'a [Deployment],
    proxy: &'a mut Proxy,
    pub stores: &'a mut Stores,
    pub broker: &'a Broker,
    pub record: &'a mut Record,
    pub snapshot: Snapshot,
    /// The handlers that are frozen or wait for a lock, the oldest first.
    pub halted: Vec<Handler<'a>>,
    pub memory: Memory,
    /// The task of the last move, if that changed nothing.
    pub ineffective_task: Option<&'static str>,
    backup: Option<(Backup, Memory)>,
    /// How many handlers have been started.
    pub started: usize,
}

impl<'a> World<'a> {
    pub async fn new(
        scenario: &'a Scenario,
        processes: &'a [Deployment],
        proxy: &'a mut Proxy,
        stores: &'a mut Stores,
        broker: &'a Broker,
        record: &'a mut Record,
    ) -> Self {
        let snapshot = stores.snapshot().await;
        let halted = Vec::new();
        let memory = Memory::default();
        Self {
            scenario,
            processes,
            proxy,
            stores,
            broker,
            record,
            snapshot,
            halted,
            memory,
            ineffective_task: None,
            backup: None,
            started: 0,
        }
    }

    pub async fn start(&mut self, task: Task, fault: Option<(FaultPoint, FaultMode)>) -> Verdict {
        if self.halted.len() == MAX_HANDLERS {
            self.kill_one().await;
        }
        let is_free = |process: &usize| self.halted.iter().all(|handler| handler.process != *process);
        let process = Role::processes(self.scenario.role_for(&task)).find(is_free).expect("one is free");
        self.started += 1;
        let future = task.clone().run(&self.processes[process], self.broker).boxed_local();
        let handler = Handler {
            id: self.started,
            task,
            is_frozen: false,
            future,
            process,
            handler_memory: HandlerMemory::default(),
        };
        self.advance(handler, fault, true).await
    }

    pub async fn wake(&mut self, at: usize, fault: Option<(FaultPoint, FaultMode)>) -> Verdict {
        let handler = self.halted.remove(at);
        self.advance(handler, fault, false).await
    }

    /// Returns the indexes in `halted` of the handlers that are not waiting for a lock.
    pub async fn wakeable(&mut self) -> Vec<usize> {
        loop {
            let is_free = |at: &usize| !self.proxy.waits_for_another(self.halted[*at].id);
            let free: Vec<usize> = (0..self.halted.len()).filter(is_free).collect();
            if !free.is_empty() || self.halted.is_empty() {
                return free;
            }
            // The handlers are deadlocked. Wait until PostgreSQL aborts one of them.
            self.record.count_once("locks: a deadlock");
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            self.proxy.finish_unblocked().await;
        }
    }

    async fn advance(
        &mut self,
        mut handler: Handler<'a>,
        fault: Option<(FaultPoint, FaultMode)>,
        is_new: bool,
    ) -> Verdict {
        let (halt, faulted_statement) = driver::run(self.proxy, handler.id, handler.future.as_mut(), fault).await;
        let mut line = format!("#{} {}{}", handler.id, handler.task, if is_new { "" } else { " resumes" });
        let has_fault = faulted_statement.is_some();
        if let Some(((_, mode), sql)) = fault.zip(faulted_statement) {
            self.record.count(format!("fault: a handler {mode} a statement").replace('_', " "));
            line += &format!(", {mode} `{sql}`");
        }
        match &halt {
            Halt::Done(Ok(answer)) => line += &format!(": {answer:?}"),
            Halt::Done(Err(fault)) => line += &format!(": {:?}", fault.kind),
            Halt::Blocked => {
                self.record.count("locks: a wait for another handler's lock");
                line += ", and waits for a lock";
            }
            Halt::Dead | Halt::Frozen => {}
        }
        let task = handler.task.clone();
        let mut handler_memory = std::mem::take(&mut handler.handler_memory);
        let is_halted = matches!(halt, Halt::Frozen | Halt::Blocked);
        handler.is_frozen = matches!(halt, Halt::Frozen);
        match halt {
            Halt::Frozen | Halt::Blocked => self.halted.push(handler),
            Halt::Dead => self.kill(handler).await,
            Halt::Done(Err(_)) => self.redeliver(&task),
            Halt::Done(Ok(_)) => {}
        }
        let after = self.stores.snapshot().await;
        let before = std::mem::replace(&mut self.snapshot, after);
        self.record.note(line, &self.snapshot);
        self.ineffective_task = (before == self.snapshot).then(|| task.name());
        let answer = if let Halt::Done(Ok(answer)) = &halt { Some(answer) } else { None };
        let step = Step {
            before: &before,
            after: &self.snapshot,
            task: &task,
            answer,
            started_in_this_step: is_new,
            has_fault,
        };
        self.record.count_situations(situations::of_step(&step, self.scenario.role_for(&task)));
        let verdict = self.memory.check(&step, &mut handler_memory);
        if let Some(handler) = self.halted.last_mut().filter(|_| is_halted) {
            handler.handler_memory = handler_memory;
        }
        verdict
    }

    async fn kill(&mut self, Handler { id, task, future, .. }: Handler<'a>) {
        drop(future);
        driver::roll_back_abandoned(self.proxy, id).await;
        self.redeliver(&task);
    }

    /// Puts the task's message back, if it has one, as a broker does with a message that was not acknowledged.
    fn redeliver(&self, task: &Task) {
        if let Task::Deliver(envelope) = task {
            self.broker.borrow_mut().push(envelope.clone());
        }
    }

    async fn kill_one(&mut self) {
        let oldest = self.wakeable().await[0];
        let handler = self.halted.remove(oldest);
        self.record.note(format!("#{} is killed", handler.id), &self.snapshot);
        self.kill(handler).await;
    }

    pub async fn kill_all(&mut self) {
        while !self.halted.is_empty() {
            self.kill_one().await;
        }
    }

    /// Takes a new snapshot after a move that ran no handler. The invariants are not checked for such a move.
    pub async fn refresh(&mut self, line: impl Into<String>) {
        self.snapshot = self.stores.snapshot().await;
        self.ineffective_task = None;
        self.record.note(line.into(), &self.snapshot);
    }

    pub async fn migrate(&mut self, migration: Migration) {
        if !self.stores.migrate(migration).await {
            return self.refresh(format!("the migration {migration:?} gives up on a lock")).await;
        }
        self.memory.late_rows.0 |= migration.adds_rows();
        self.record.count_situations(situations::of_migration(migration, &self.snapshot));
        self.refresh(format!("the migration {migration:?} commits")).await;
    }

    pub fn has_backup(&self) -> bool {
        self.backup.is_some()
    }

    pub async fn back_up(&mut self) {
        self.backup = Some((self.stores.back_up().await, self.memory.clone()));
        self.record.note("a backup is taken".into(), &self.snapshot);
    }

    /// Restores the backup. The workers are stopped before that and started after it. The broker keeps its messages.
    pub async fn restore(&mut self, with_crm: bool) -> Verdict {
        self.kill_all().await;
        let (backup, memory) = self.backup.as_ref().expect("a backup was taken");
        self.stores.restore(backup, with_crm).await;
        self.memory = memory.clone();
        self.memory.is_crm_ahead |= self.scenario.uses_crm && !with_crm;
        // The restore has moved rows to other pages, so a lane's cursor may skip some.
        self.memory.late_rows.0 = true;
        self.stores.set_ledger_down(false);
        let before = self.snapshot.clone();
        self.refresh(if self.memory.is_crm_ahead { "app alone is restored" } else { "everything is restored" }).await;
        self.record.count_situations(situations::of_restore(&before, &self.snapshot));
        self.start(Task::StartUp, None).await
    }
}
