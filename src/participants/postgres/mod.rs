//! The PostgreSQL participant. Each of these modules builds on the ones before it:
//!
//! | Module | Job |
//! |---|---|
//! | `ownership` | Resolves the rules against the catalog, and so says whose each row is |
//! | `plan` | Orders the tables, and gives each a strategy |
//! | `sql` | Writes the statements |
//! | `session` | Runs them, with the right settings and lock timeouts |
//! | `delete` | The batches, and the finalization |
//! | `inspect` | All that only reads: the preflight, counts, `check` and `init` |

mod bookkeeping;
mod delete;
pub mod inspect;
mod messages;
mod ownership;
mod plan;
mod plan_cache;
mod problems;
mod section;
mod session;
mod sql;
pub mod tenant_database;
mod wal;

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use self::delete::{BatchError, Cursor};
use self::inspect::Reader;
use self::plan::DeletePlan;
use self::plan_cache::{Age, DeletePlanCache};
use self::wal::WalWaker;
use super::{
    Batch, Bookkeeping, Context, Finding, FindingKind, Inventory, Participant, Preview, RetainedRows, read_cursor,
    try_read_cursor,
};
use crate::config::{self, Limits};
use crate::database::{Commit, Database, StartRole, Transaction};
use crate::domain::blocker::Blocker;
use crate::domain::fault::{Fault, Result};
use crate::domain::plan::Manifest;
use crate::domain::tenant::{Subject, TenantKey};
use crate::store::authority::Authority;
use crate::store::identity;
use crate::store::schema::{self, Part};
use crate::store::tenant_table::TenantTable;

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
    plans: DeletePlanCache,
    wal: WalWaker,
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
            plans: DeletePlanCache::default(),
            wal: WalWaker::default(),
        }
    }

    async fn plan(&self, age: Age) -> Result<Arc<DeletePlan>> {
        self.plans.get(self, age).await
    }

    /// Fails if the schema no longer has the tables and foreign keys that the job was planned with.
    async fn plan_for_job(&self, planned: &Manifest, age: Age) -> Result<Arc<DeletePlan>> {
        let plan = self.plan(age).await?;
        planned.require_same(&plan.manifest)?;
        Ok(plan)
    }

    /// A batch in the control database commits asynchronously, since a crash that loses it also loses its record.
    async fn begin_batch(&self, role: StartRole) -> Result<Transaction> {
        self.database.begin_as(role, if self.is_control { Commit::Asynchronous } else { Commit::Synchronous }).await
    }

    /// Turns a batch's error into a fault. For blocking rows, it names other blockers too, so one retry is enough.
    async fn explain(&self, error: BatchError, plan: Arc<DeletePlan>, subject: &Subject) -> Fault {
        self.plans.clear().await;
        let BatchError::BlockingRows(first) = error else { return error.into() };
        let reader = Reader { postgres: self, plan, subject };
        let blockers = inspect::blockers::find(&reader, &[]).await.unwrap_or_default();
        Fault::blocked(messages::blocking_rows(&reader.plan, first, blockers, &subject.key))
    }

    pub async fn guards(&self) -> Result<String> {
        Ok(sql::guards::write(&self.plan_for_sql().await?, self.tenants.key_type(), self.config.loading_if.as_deref()))
    }

    pub async fn fence(&self) -> Result<String> {
        Ok(sql::fence::write(&self.plan_for_sql().await?, &self.tenants.config.key))
    }

    /// The plan for `sql guards` and `sql fence`. It may lack guards and rights, since the printed SQL supplies those.
    async fn plan_for_sql(&self) -> Result<DeletePlan> {
        let (plan, mut problems) = plan_cache::make_plan(self).await?;
        problems.0.retain(|problem| matches!(problem.kind, FindingKind::WrongRule | FindingKind::NoTable));
        problems.require_none().map(|()| plan)
    }
}

#[async_trait]
impl Participant for Postgres {
    fn rules(&self) -> Value {
        // The control database's addresses are guarded by its identity, and may change by `adopt`.
        let address = if self.is_control { "the control database" } else { &self.database.address };
        json!({ "kind": "postgres", "address": address, "settings": self.config.settings, "tables": self.config.tables })
    }

    async fn manifest(&self) -> Result<Manifest> {
        let reader = Reader {
            postgres: self,
            plan: self.plan(Age::Recent).await?,
            subject: &Subject::of(self.tenants.placeholder_key()),
        };
        match inspect::check::invalid_sql(&reader).await?.first() {
            Some(finding) => Err(Fault::blocked(finding.to_string())),
            None => Ok(reader.plan.manifest.clone()),
        }
    }

    async fn run_in_background(&self) -> Result<()> {
        self.wal.run(&self.database).await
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
        self.config.tables.values().any(|rule| rule.retain.is_some())
    }

    async fn retained(&self, subject: &Subject) -> Result<Vec<RetainedRows>> {
        inspect::retained::list(&Reader::new(self, subject).await?).await
    }

    async fn blockers(&self, subject: &Subject, leaving: &[TenantKey]) -> Result<Vec<Blocker>> {
        inspect::blockers::find(&Reader::new(self, subject).await?, leaving).await
    }

    async fn prepare(&self, authority: &Authority) -> Result<()> {
        schema::require(&self.database, Part::Local).await?;
        let subject = authority.subject();
        let reader = Reader::new(self, &subject).await?;
        inspect::blockers::require_unambiguous_key(&reader).await?;
        let mut tx = self.begin_batch(StartRole::Default).await?;
        identity::require(&mut tx, &self.deployment, &self.database.address).await?;
        let is_new = authority.grant(&mut tx, &self.control).await?;
        tx.commit().await?;
        if is_new { Ok(()) } else { inspect::blockers::require_no_lost_keys(&reader).await }
    }

    async fn remove(&self, authority: &Authority, planned: &Manifest, cursor: Option<&Value>) -> Result<Batch> {
        let cursor: Cursor = read_cursor(cursor);
        let plan = self.plan_for_job(planned, if cursor.is_at_start() { Age::Recent } else { Age::Any }).await?;
        let _wakes_wal_writer = cursor.is_parallel_lane.then(|| self.wal.during_batch());
        let mut result = delete::batch::run(self, &plan, authority, cursor.clone()).await;
        if matches!(result, Err(BatchError::StalePlan)) {
            self.plans.clear().await;
            result =
                delete::batch::run(self, &*self.plan_for_job(planned, Age::Recent).await?, authority, cursor).await;
        }
        match result {
            Ok(batch) => Ok(batch),
            Err(error) => Err(self.explain(error, plan, &authority.subject()).await),
        }
    }

    async fn inventory(&self, subject: &Subject) -> Result<Inventory> {
        let counted = inspect::count::inventory(&Reader::new(self, subject).await?).await;
        if counted.is_err() {
            self.plans.clear().await;
        }
        counted
    }

    async fn preview(&self, subject: &Subject) -> Result<Preview> {
        inspect::count::preview(&Reader::new(self, subject).await?).await
    }

    async fn findings(&self) -> Result<Vec<Finding>> {
        inspect::check::findings(self).await
    }
}
