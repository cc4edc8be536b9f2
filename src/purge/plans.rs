//! Builds the plan for this process's configuration, and caches the stored plans of the jobs that it works on.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::json;
use sqlx::PgConnection;

use crate::config::{Config, Tenants};
use crate::domain::fault::Result;
use crate::domain::plan::{Manifest, Plan, Planned};
use crate::ledger::Ledger;
use crate::participants::{Participant, Participants};
use crate::store::jobs;

const MAX_CACHED_PLANS: usize = 16;

/// Builds a configuration's plan, without manifests.
pub fn from_configuration(config: &Config, tenants: &Tenants, ledger: &Ledger, participants: &Participants) -> Plan {
    let mut sections = BTreeMap::from([("tenants".into(), json!(tenants)), ("ledger".into(), json!(ledger.url))]);
    // The plan says that there is a receiver but not where, so that a receiver may move while a purge runs.
    if config.notices.is_some() {
        sections.insert("notices".into(), json!(true));
    }
    if config.flush.is_some() {
        sections.insert("flush".into(), json!(true));
    }
    if config.receipts.signing_key.is_some() {
        sections.insert("receipts".into(), json!("signed"));
    }
    let participants = participants
        .iter()
        .map(|(name, participant)| Planned { name: name.clone(), rules: participant.rules(), manifest: None })
        .collect();
    Plan { sections, participants }
}

/// Reads a participant's manifest, and fails at once if the store is unreachable. Use it where a person is waiting.
pub async fn probe_and_read_manifest(participant: &dyn Participant) -> Result<Manifest> {
    participant.probe().await?;
    participant.manifest().await
}

/// The stored plans that this process has read lately, by digest. A stored plan never changes.
#[derive(Default)]
pub struct PlanCache(Mutex<HashMap<String, Arc<Plan>>>);

impl PlanCache {
    pub async fn get(&self, connection: &mut PgConnection, digest: &str) -> Result<Arc<Plan>> {
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(plan) = lock().get(digest) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(jobs::plan(connection, digest).await?);
        let mut cached = lock();
        if cached.len() >= MAX_CACHED_PLANS {
            cached.clear();
        }
        cached.insert(digest.to_owned(), plan.clone());
        Ok(plan)
    }
}
