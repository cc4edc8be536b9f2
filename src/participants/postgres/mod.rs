//! The PostgreSQL participant.

mod blockers;
mod bookkeeping;
mod catalog;
mod check;
mod counting;
mod model;
mod numbers;
pub mod objects;
mod reading;
mod removal;
mod retained;
mod section;
mod sql;
pub mod suggest;
pub mod tenant_database;
mod wal;
mod wording;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use serde_json::{Value, json};
use sqlx::PgConnection;
use tokio::sync::Mutex;

use self::model::Model;
use self::removal::cursor::Cursor;
use self::removal::{Trouble, Work, read_ahead};
use self::wal::WalWaker;
use super::{
    Batch, Bookkeeping, Context, Finding, Inventory, Kept, Next, Participant, Preview, Rest, VersionedCursor,
    read_cursor, try_read_cursor, write_cursor,
};
use crate::config::{self, Limits};
use crate::database::{self, Commit, Database, Start, Transaction};
use crate::domain::blocker::Blocker;
use crate::domain::counts::Removed;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;
use crate::store::schema::{self, Part};
use crate::store::tenant_table::TenantTable;
use crate::store::{identity, pace};

/// For statements that read all of a tenant's rows in a table.
const COUNT_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Postgres {
    pub database: Database,
    pub config: config::Postgres,
    /// The database with the tenant table and the control schema.
    control: Database,
    /// Whether this participant's database is the control database.
    pub is_control: bool,
    tenants: Arc<TenantTable>,
    deployment: String,
    limits: Limits,
    /// Checked against the catalog before each use, and by each batch again once it holds its locks.
    reading: Mutex<Option<reading::Reading>>,
    wal: WalWaker,
}

impl VersionedCursor for Cursor {
    const VERSION: u32 = 1;
}

impl Postgres {
    pub fn new(config: config::Postgres, database: Database, is_control: bool, context: &Context) -> Self {
        Self {
            database,
            config,
            control: context.control.clone(),
            is_control,
            tenants: context.tenants.clone(),
            deployment: context.deployment.to_owned(),
            limits: context.limits.clone(),
            reading: Mutex::default(),
            wal: WalWaker::default(),
        }
    }

    /// For a worker to run beside its batches. Returns only with an error.
    pub async fn wake_wal_writer(&self) -> Result<bool> {
        self.wal.run(&self.database).await
    }

    /// Beside the control schema, a crash that loses a batch loses all that was recorded of it too.
    async fn begin_batch(&self, start: Start) -> Result<Transaction> {
        self.database.begin_as(start, if self.is_control { Commit::Lightly } else { Commit::Durably }).await
    }

    async fn try_batch(&self, authority: &Authority, model: &Model, mut cursor: Cursor) -> Result<Batch, Trouble> {
        let (mut tx, subject, began) = (self.begin_batch(start_for(model)).await?, authority.subject(), Instant::now());
        identity::require(&mut tx, &self.deployment, &self.database.address).await?;
        authority.hold(&mut tx).await?;
        let must_wait = self.capped(&mut tx).await?.is_some();
        if cursor.reads_directly() {
            database::run(&mut tx, read_ahead::OFF).await?;
        }
        let mut work = Work::begin(&mut tx, model, &subject, &self.config.settings, cursor.timeout()).await?;
        work.give_way_in_batch();
        let (next, progressed) = match must_wait {
            true => (Next::More(write_cursor(&cursor)), true),
            false => work.batch(&mut cursor, &self.limits).await?,
        };
        work.end_removal().await?;
        let strain = if matches!(next, Next::More(_)) { work.rest(&self.limits).await? } else { None };
        let (size, so_far) = work.finish().await?;
        if let Some(cap) = self.limits.rows_per_second.filter(|_| size > 0) {
            pace::spend(&mut tx, size as f64 / f64::from(cap.get())).await?;
        }
        let rest = strain.into_iter().chain(self.capped(&mut tx).await?).max_by_key(|rest| rest.wait);
        // Objects may go next, so all rows must be gone for good.
        if self.is_control && !cursor.is_forked() && matches!(next, Next::Done) {
            database::run(&mut tx, database::DURABLY).await?;
        }
        tx.commit().await?;
        tracing::debug!(rows = size, ms = began.elapsed().as_millis(), "batch");
        Ok(Batch {
            halves: cursor
                .halves(model, self.limits.rows_per_batch())
                .map(|halves| halves.each_ref().map(write_cursor)),
            left: cursor.rows_left(so_far.sum()),
            removed: Removed::SoFar(so_far),
            size,
            progressed,
            next,
            rest,
        })
    }

    async fn capped(&self, tx: &mut PgConnection) -> Result<Option<Rest>> {
        let Some(cap) = self.limits.rows_per_second else { return Ok(None) };
        let wait = pace::wait(tx).await?;
        Ok((!wait.is_zero()).then(|| Rest { wait, why: format!("the cap of {cap} rows a second (`rows_per_second`)") }))
    }

    /// Where rows stand in the way, names the others too, so that one retry is enough.
    async fn explain(&self, trouble: Trouble, model: &Model, subject: &Subject) -> Fault {
        self.forget_model().await;
        let Trouble::InTheWay(first) = trouble else { return trouble.into() };
        let blockers = self.find_blockers(model, subject, &[]).await.unwrap_or_default();
        Fault::blocked(wording::in_the_way(model, first.summary, blockers, &subject.key))
    }

    pub async fn guards(&self) -> Result<String> {
        let model = self.model_for_sql().await?;
        Ok(sql::guards::write(&model, self.tenants.key_type(), self.config.loading_if.as_deref()))
    }

    pub async fn fence(&self) -> Result<String> {
        Ok(sql::fence::write(&self.model_for_sql().await?, &self.tenants.config.key))
    }

    /// Missing guards and rights are what this SQL is there to put right.
    async fn model_for_sql(&self) -> Result<Model> {
        let mut model = self.read_model().await?;
        model.problems.retain(|problem| matches!(problem.kind, "wrong_rule" | "no_table"));
        model.require_sound()?;
        Ok(model)
    }
}

/// `Work` says before each of its writes whether triggers are to run.
fn start_for(model: &Model) -> Start {
    if model.leaves.values().any(|leaf| leaf.silent) { Start::AsReplica } else { Start::Plainly }
}

#[async_trait]
impl Participant for Postgres {
    fn rules(&self) -> Value {
        // The control database's addresses are guarded by its identity, and may change by `adopt`.
        let address = if self.is_control { "the control database" } else { &self.database.address };
        json!({ "kind": "postgres", "address": address, "settings": self.config.settings, "tables": self.config.tables })
    }

    async fn manifest(&self) -> Result<Manifest> {
        let model = self.fresh_model().await?;
        match self.try_rules(&model).await?.first() {
            Some(wrong) => Err(Fault::blocked(wrong.to_string())),
            None => Ok(model.manifest.clone()),
        }
    }

    async fn probe(&self) -> Result<()> {
        // The control database was probed when the process started.
        if self.is_control { Ok(()) } else { self.database.probe().await }
    }

    fn can_resume(&self, cursor: &Value) -> bool {
        try_read_cursor::<Cursor>(cursor).is_some()
    }

    fn holds_rows(&self) -> bool {
        true
    }

    fn bookkeeping(&self) -> Option<&dyn Bookkeeping> {
        Some(self)
    }

    fn may_retain(&self) -> bool {
        Postgres::may_retain(self)
    }

    async fn retained(&self, subject: &Subject) -> Result<Vec<Kept>> {
        Postgres::retained(self, subject).await
    }

    async fn blockers(&self, subject: &Subject, leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
        self.find_blockers(&*self.model().await?, subject, leaving).await
    }

    async fn prepare(&self, authority: &Authority) -> Result<()> {
        schema::require(&self.database, Part::Local).await?;
        let (model, subject) = (self.model().await?, authority.subject());
        self.require_clear_key(&model, &subject).await?;
        let mut tx = self.begin_batch(Start::Plainly).await?;
        identity::require(&mut tx, &self.deployment, &self.database.address).await?;
        let is_new = authority.grant(&mut tx, &self.control).await?;
        tx.commit().await?;
        if is_new { Ok(()) } else { self.require_owners(&model, &subject).await }
    }

    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        let mut cursor: Cursor = read_cursor(cursor);
        // What hitches may leave a row for the next round.
        cursor.unhitched |= authority.round() > 1 || self.limits.rounds.get() == 1;
        cursor.is_last_round = authority.round() >= self.limits.rounds.get().max(2);
        let model = self.planned_model(planned, cursor.is_at_start()).await?;
        let _writing = cursor.is_forked().then(|| self.wal.during());
        let batch = match self.try_batch(authority, &model, cursor.clone()).await {
            Err(Trouble::Stale) => {
                self.forget_model().await;
                self.try_batch(authority, &*self.planned_model(planned, true).await?, cursor).await
            }
            other => other,
        };
        match batch {
            Ok(batch) => Ok(batch),
            Err(trouble) => Err(self.explain(trouble, &model, &authority.subject()).await),
        }
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let counted = self.count_left(&*self.model().await?, subject).await;
        if counted.is_err() {
            self.forget_model().await;
        }
        counted
    }

    async fn preview(&self, subject: &Subject) -> Result<Preview> {
        self.foresee(&*self.model().await?, subject).await
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        self.examine().await
    }
}
