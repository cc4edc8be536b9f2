//! A configuration, connected to its stores. `Deployment` only holds the parts, and a function that needs one or two of
//! them takes those instead.

use std::path::Path;
use std::sync::Arc;

use super::notices::Receivers;
use super::plans::{self, PlanCache};
use super::wakeups::Wakeups;
use super::{ControlDatabase, binding, control_database, copies};
use crate::config::{Config, Limits, Source};
use crate::database::Database;
use crate::domain::fault::{Result, Within};
use crate::domain::plan::Plan;
use crate::ledger::Ledger;
use crate::participants::{Participants, Sections};
use crate::receipt::Signer;
use crate::store::jobs;
use crate::store::schema::Version;
use crate::store::tenant_table::TenantTable;

pub struct Deployment {
    pub config: Config,
    pub control: ControlDatabase,
    pub tenants: Arc<TenantTable>,
    pub participants: Participants,
    pub ledger: Ledger,
    pub receivers: Receivers,
    pub signer: Option<Signer>,
    /// The plan built from this process's configuration. It has no manifests; see `full_plan`.
    pub own_plan: Plan,
    pub stored_plans: PlanCache,
    pub wakeups: Wakeups,
}

impl Deployment {
    /// Reads the configuration file and connects. Fails if the database is bound to a different tenant table, or if it
    /// is a copy and the configuration names any of the original's stores.
    pub async fn open(path: &Path) -> Result<Self> {
        let deployment = Self::open_for_rebinding(path).await?;
        let Self { control, tenants, .. } = &deployment;
        let version = control.schema_version().await?;
        if version != Version::Missing {
            let mut tx = control.begin_unchecked().await?;
            binding::require(control, tenants, &mut tx).await?;
            if version == Version::Current {
                copies::require_own_stores(&deployment, &jobs::inherited_plans(&mut tx).await?)?;
            }
            tx.commit().await?;
        }
        Ok(deployment)
    }

    /// Reads the configuration file and connects, whichever tenant table the database is bound to.
    pub async fn open_for_rebinding(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let config = Config::parse(&source)?;
        let sections = Sections::parse(&source)?;
        Self::connect(config, &sections, control_database().await?).await
    }

    pub async fn connect(config: Config, sections: &Sections, control: Database) -> Result<Self> {
        let name = &config.deployment.0;
        let ledger = Ledger::new(config.ledger.url.expose(), &config.folder, name)?;
        let (participants, tenants) = Participants::build(&config, sections, &control, &ledger).await?;
        Ok(Self {
            control: ControlDatabase::new(control, name),
            receivers: Receivers::new(&config)?,
            signer: config.receipts.signing_key.as_ref().map(|key| Signer::new(key.expose())).transpose()?,
            own_plan: plans::from_configuration(&config, &tenants.config, &ledger, &participants),
            stored_plans: PlanCache::default(),
            wakeups: Wakeups::default(),
            config,
            tenants,
            participants,
            ledger,
        })
    }

    pub fn name(&self) -> &str {
        &self.config.deployment.0
    }

    pub fn limits(&self) -> &Limits {
        &self.config.limits
    }

    /// Returns `own_plan` with each participant's live manifest. Fails if a store is unreachable or the rules do not
    /// fit it.
    pub async fn full_plan(&self) -> Result<Plan> {
        let mut plan = self.own_plan.clone();
        for planned in &mut plan.participants {
            let participant = self.participants.get(&planned.name)?;
            planned.manifest = Some(plans::probe_and_read_manifest(participant).await.within(&planned.name)?);
        }
        Ok(plan)
    }

    /// Stores the settings that the SQL functions need in the control database. Also stores the addresses of the
    /// participants and receivers, so that a later copy of the database can recognise the original's stores.
    pub async fn publish(&self) -> Result<()> {
        let mut tx = self.control.begin_checked().await?;
        binding::require(&self.control, &self.tenants, &mut tx).await?;
        self.tenants.publish(&mut tx, self.limits().grace_period).await?;
        jobs::store_plan(&mut tx, &copies::plan_with_receivers(&self.own_plan, &self.receivers)).await?;
        Ok(tx.commit().await?)
    }
}
