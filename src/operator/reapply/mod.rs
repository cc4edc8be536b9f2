//! After a restore: finds the deleted tenants that are back, and purges them again.

mod examine;
mod folder;
mod unstarted;

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use uuid::Uuid;

use self::folder::Folder;
use super::install;
use super::known_tenant::canonical_key;
use crate::domain::entry::{self, TENANTS};
use crate::domain::fault::Result;
use crate::domain::gate::History;
use crate::domain::plan::Plan;
use crate::domain::request::Decision;
use crate::purge::{ControlSchema, Deployment, decisions};

const CONCURRENT_TENANTS: usize = 4;

#[derive(Clone, Copy, PartialEq, Serialize, utoipa::ToSchema, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    StillDeleted,
    Back,
    Reapplied,
    AlreadyDeleting,
    Held,
    DifferentTenant,
    Ambiguous,
    NoEntry,
    /// Its request has not started, and waits for `--apply` or `ledger revoke`.
    Unconfirmed,
    /// Its request has not started, is not due yet, and needs no operator.
    Scheduled,
    Unreadable,
    Error,
}

#[derive(Serialize, utoipa::ToSchema)]
pub struct Report {
    pub tenant: String,
    pub outcome: Outcome,
    pub detail: Option<String>,
    /// The request that now purges it.
    pub request: Option<Uuid>,
    /// The participants that could not look for everything, because the purge's saved keys are gone.
    pub uncounted: Vec<String>,
}

impl Report {
    pub fn needs_a_person(&self) -> bool {
        matches!(
            self.outcome,
            Outcome::Back
                | Outcome::Unconfirmed
                | Outcome::Held
                | Outcome::Ambiguous
                | Outcome::Unreadable
                | Outcome::Error
        )
    }
}

/// One run of `reapply`.
pub struct Reapplication<'a> {
    deployment: &'a Deployment,
    plan: Plan,
    /// The decision behind `--apply`. Without one, nothing is written.
    decision: Option<Decision>,
    schema: ControlSchema,
    pub folders: Vec<Folder>,
}

impl<'a> Reapplication<'a> {
    /// Chooses the tenants to examine: the `named` ones, or else all that the ledger's listing puts in doubt. Fails if
    /// the ledger cannot be listed.
    ///
    /// With a `decision`, this also runs `migrate`, and moves the tenant key's sequence past all keys in the ledger,
    /// because a restore rewinds that sequence.
    pub async fn prepare(deployment: &'a Deployment, named: &[String], decision: Option<Decision>) -> Result<Self> {
        let Deployment { control, tenants, ledger, .. } = deployment;
        let all = if named.is_empty() || decision.is_some() { ledger.list(TENANTS).await? } else { Vec::new() };
        let mut folders = Vec::new();
        for typed in named {
            let key = canonical_key(tenants, &mut *control.begin_unchecked().await?, typed).await?.to_string();
            let paths = ledger.list(&entry::folder_of(&key)).await?;
            folders.push(Folder { key: Some(key), is_named: true, paths });
        }
        let plan = deployment.full_plan().await?;
        if decision.is_some() {
            install::migrate(deployment).await?;
            decisions::catch_up_on_pauses(deployment).await?;
            let highest = all.iter().filter_map(|path| entry::tenant_in(path).parse::<i64>().ok()).max();
            tenants.move_sequence_past(&control.database, highest).await?;
        }
        let schema = control.schema().await?;
        if named.is_empty() {
            folders = Folder::all_in_doubt(control, &all, schema).await?;
        }
        Ok(Self { deployment, plan, decision, schema, folders })
    }

    /// Keeps only one page of the tenants after `cursor`. Returns the cursor of the next page, if there is one.
    pub fn keep_page(&mut self, cursor: Option<&str>, size: usize) -> Option<String> {
        self.folders.retain(|folder| Some(folder.position().as_str()) > cursor);
        let has_more = self.folders.len() > size;
        self.folders.truncate(size);
        self.folders.last().filter(|_| has_more).map(Folder::position)
    }

    /// Examines each tenant, and with a decision purges those that are back. A fault goes into that tenant's report,
    /// and stops no other.
    pub fn reports(&self) -> impl Stream<Item = Report> {
        stream::iter(0..self.folders.len()).map(|index| self.report(&self.folders[index])).buffered(CONCURRENT_TENANTS)
    }

    async fn report(&self, folder: &Folder) -> Report {
        let mut history = History::default();
        let mut unreadable = None;
        for path in &folder.paths {
            match self.deployment.ledger.read(path).await {
                Ok(entry) => history.0.push(entry),
                Err(fault) => unreadable = Some(fault.summary),
            }
        }
        let tenant = folder.key.clone().or(history.0.first().map(|entry| entry.tenant.clone()));
        let tenant = tenant.unwrap_or_else(|| entry::tenant_in(&folder.paths[0]).to_owned());
        let mut report =
            Report { tenant, outcome: Outcome::Unreadable, detail: unreadable, request: None, uncounted: Vec::new() };
        // Nothing is decided while an entry cannot be read, because that entry may be a revocation or a hold.
        if report.detail.is_none() {
            report.outcome = self.examine(history, folder, &mut report).await.unwrap_or_else(|fault| {
                report.detail = Some(fault.summary);
                Outcome::Error
            });
        }
        report
    }
}
