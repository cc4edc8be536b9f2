//! The configuration, connected to its stores.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;
use sqlx::PgConnection;
use tokio::sync::Notify;

use super::assemble::{self, Located};
use super::notices::Receivers;
use super::{binding, copies};
use crate::config::{Config, Limits};
use crate::database::{Commit, Database, Start, Transaction};
use crate::domain::blocker::Blocker;
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::plan::{Manifest, Plan, Planned};
use crate::domain::tenant::Subject;
use crate::ledger::Ledger;
use crate::participants::postgres::{Postgres, Surroundings};
use crate::participants::{Participant, Preview};
use crate::receipt::Signer;
use crate::store::schema::{self, Part, Version};
use crate::store::tenant_table::TenantTable;
use crate::store::{identity, jobs};

const CACHED_PLANS: usize = 16;

pub struct Deployment {
    pub config: Config,
    pub control: Database,
    pub tenants: Arc<TenantTable>,
    pub ledger: Ledger,
    pub receivers: Receivers,
    pub signer: Option<Signer>,
    /// In removal order.
    pub participants: Vec<(String, Arc<dyn Participant>)>,
    /// Those of them that are databases.
    pub databases: Vec<(String, Arc<Postgres>)>,
    /// What this configuration would plan, without manifests.
    pub own_plan: Plan,
    /// Spare this process's loops their wait when there is something in the outbox, owed or due.
    pub outbox_filled: Arc<Notify>,
    pub debt_added: Notify,
    pub request_made: Notify,
    /// The last thing that happens to a purge.
    pub debt_tried: Notify,
    plans: Mutex<HashMap<String, Arc<Plan>>>,
}

pub async fn control_database() -> Result<Database> {
    let url = std::env::var("DATABASE_URL").ok().filter(|url| !url.trim().is_empty());
    let url =
        url.ok_or_else(|| Fault::blocked("DATABASE_URL is not set; it names the database with the tenant table"))?;
    let database = Database::new(url.trim(), "DATABASE_URL")?;
    database.probe().await?;
    Ok(database)
}

impl Deployment {
    /// Refuses a configuration that means another tenant table than the database, or a store of a copy's original.
    pub async fn open(config: Config) -> Result<Self> {
        let deployment = Self::connect(config, control_database().await?).await?;
        let version = schema::version(&deployment.control, Part::Control).await?;
        if version != Version::Missing {
            let mut tx = deployment.control.begin().await?;
            binding::require(&deployment, &mut tx).await?;
            if version == Version::Current {
                copies::require_own_stores(&deployment, &jobs::inherited_plans(&mut tx).await?)?;
            }
            tx.commit().await?;
        }
        Ok(deployment)
    }

    /// `control` is the database with the tenant table.
    pub async fn connect(config: Config, control: Database) -> Result<Self> {
        let name = &config.deployment.0;
        let ledger = Ledger::new(config.ledger.url.expose(), &config.folder, name)?;
        let located = assemble::locate(&config, &control).await?;
        let home = located.iter().find(|located| located.is_home).ok_or_else(|| {
            Fault::blocked(format!("no participant covers {}, the database of DATABASE_URL", control.address))
        })?;
        let tenants = Arc::new(TenantTable::load(&control, &config.tenants, home.config).await?);
        let around = Surroundings { control: &control, tenants: &tenants, deployment: name, limits: &config.limits };
        let connect = |Located { position, config: own, database, is_home }: Located| {
            (
                config.participants[position].name.clone(),
                Arc::new(Postgres::new(own.clone(), database, is_home, &around)),
            )
        };
        let databases: Vec<_> = located.into_iter().rev().map(connect).collect();
        let mut participants = Vec::new();
        for section in config.participants.iter().rev() {
            let participant =
                assemble::participant(section, &config, &databases, &ledger, &around).await.within(&section.name)?;
            participants.push((section.name.clone(), participant));
        }
        let receivers = Receivers::new(&config)?;
        let signer = config.receipts.signing_key.as_ref().map(|key| Signer::new(key.expose())).transpose()?;
        let planned = |(name, participant): &(String, Arc<dyn Participant>)| Planned {
            name: name.clone(),
            rules: participant.rules(),
            manifest: None,
        };
        let mut sections =
            BTreeMap::from([("tenants".into(), json!(tenants.config)), ("ledger".into(), json!(ledger.url))]);
        // Only that there is one: a receiver may move while a purge runs.
        sections.extend(config.notices.as_ref().map(|_| ("notices".into(), json!(true))));
        sections.extend(config.flush.as_ref().map(|_| ("flush".into(), json!(true))));
        sections.extend(signer.as_ref().map(|_| ("receipts".into(), json!("signed"))));
        let own_plan = Plan { sections, participants: participants.iter().map(planned).collect() };
        let (outbox_filled, debt_added, request_made, debt_tried, plans) = Default::default();
        Ok(Self {
            config,
            control,
            tenants,
            ledger,
            receivers,
            signer,
            participants,
            databases,
            own_plan,
            outbox_filled,
            debt_added,
            request_made,
            debt_tried,
            plans,
        })
    }

    pub fn name(&self) -> &str {
        &self.config.deployment.0
    }

    pub fn limits(&self) -> &Limits {
        &self.config.limits
    }

    pub fn participant(&self, name: &str) -> Result<&dyn Participant> {
        let found = self.participants.iter().find(|(own, _)| own == name);
        found
            .map(|(_, participant)| &**participant)
            .ok_or_else(|| Fault::blocked(format!("there is no participant {name}")))
    }

    pub fn may_retain(&self) -> bool {
        self.databases.iter().any(|(_, postgres)| postgres.may_retain())
    }

    /// The participant whose database has the tenant table.
    pub fn home(&self) -> (&str, &Postgres) {
        let (name, postgres) =
            self.databases.iter().find(|(_, postgres)| postgres.is_home).expect("`open` demands one");
        (name, postgres)
    }

    /// A transaction on the control database, which must not be a copy.
    pub async fn begin(&self) -> Result<Transaction> {
        self.begin_as(Start::Plainly, Commit::Durably).await
    }

    /// The same, for what may be lost in a crash.
    pub async fn begin_lightly(&self) -> Result<Transaction> {
        self.begin_as(Start::Plainly, Commit::Lightly).await
    }

    pub(super) async fn begin_as(&self, start: Start, commit: Commit) -> Result<Transaction> {
        let mut tx = self.control.begin_as(start, commit).await?;
        identity::require(&mut tx, self.name(), &self.control.address).await?;
        Ok(tx)
    }

    pub async fn commit(&self, tx: Transaction) -> Result<()> {
        tx.commit().await?;
        self.outbox_filled.notify_one();
        Ok(())
    }

    /// Has the SQL functions follow this configuration, and records its stores for any copy of the database.
    pub async fn publish(&self) -> Result<()> {
        let mut tx = self.begin().await?;
        binding::require(self, &mut tx).await?;
        self.tenants.publish(&mut tx, self.limits().grace_period).await?;
        jobs::store_plan(&mut tx, &copies::plan_with_receivers(self)).await?;
        Ok(tx.commit().await?)
    }

    /// Fails unless `migrate` has run here, and this is no copy.
    pub async fn require_ready(&self) -> Result<()> {
        schema::require(&self.control, Part::Control).await?;
        schema::require(&self.control, Part::Local).await?;
        self.begin().await.map(drop)
    }

    /// Fails at once for a database that is out of reach, where any other call would keep trying.
    pub async fn manifest(&self, participant: &str) -> Result<Manifest> {
        for (_, postgres) in self.databases.iter().filter(|(name, postgres)| name == participant && !postgres.is_home) {
            postgres.database.probe().await?;
        }
        self.participant(participant)?.manifest().await
    }

    /// Today's plan, with every manifest. Fails if a store is out of reach or the rules do not fit it.
    pub async fn full_plan(&self) -> Result<Plan> {
        let mut plan = self.own_plan.clone();
        for planned in &mut plan.participants {
            planned.manifest = Some(self.manifest(&planned.name).await.within(&planned.name)?);
        }
        Ok(plan)
    }

    /// Whether the control schema is there. Before `migrate`, or after a restore, it may not be. Fails if it is of
    /// an earlier release.
    pub async fn is_installed(&self) -> Result<bool> {
        match schema::version(&self.control, Part::Control).await? {
            Version::Missing => Ok(false),
            Version::Older => Err(schema::needs_migrating(&self.control)),
            Version::Current => Ok(true),
        }
    }

    /// What a purge would do, participant by participant. Writes nothing. One that is blocked from counting has an
    /// empty preview, and the preflight says why.
    pub async fn previews(&self, subject: &Subject, blockers: &[Blocker]) -> Result<Vec<(&String, Preview)>> {
        let mut previews = Vec::new();
        for (name, participant) in &self.participants {
            let preview = match participant.preview(subject).await {
                Err(_) if blockers.iter().any(|blocker| blocker.participant == *name) => Preview::default(),
                other => other.within(name)?,
            };
            previews.push((name, preview));
        }
        Ok(previews)
    }

    pub async fn stored_plan(&self, connection: &mut PgConnection, digest: &str) -> Result<Arc<Plan>> {
        let cache = || self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = cache().get(digest) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(jobs::plan(connection, digest).await?);
        let mut plans = cache();
        if plans.len() >= CACHED_PLANS {
            plans.clear();
        }
        plans.insert(digest.to_owned(), plan.clone());
        Ok(plan)
    }
}
