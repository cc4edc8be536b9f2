//! After a restore: finds the deleted tenants that are back, and purges them again.

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use uuid::Uuid;

use super::install;
use super::standing::spell;
use crate::domain::entry::{self, Entry, Kind, TENANTS};
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::{History, Likeness};
use crate::domain::plan::Plan;
use crate::domain::request::{Decision, State, Terms};
use crate::domain::tenant::{Fingerprint, TenantKey};
use crate::purge::{Deployment, boundary, decisions, recount, retention};
use crate::store::{entries, events, requests, standings};

const AT_ONCE: usize = 4;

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
}

impl Report {
    pub fn needs_a_person(&self) -> bool {
        matches!(
            self.outcome,
            Outcome::Back | Outcome::Held | Outcome::Ambiguous | Outcome::Unreadable | Outcome::Error
        )
    }
}

/// One tenant's files in the ledger. `named` is its key, if the operator gave it.
pub struct Folder {
    named: Option<String>,
    paths: Vec<String>,
}

pub struct Reapplication<'a> {
    deployment: &'a Deployment,
    plan: Plan,
    /// Without one, nothing is written.
    decision: Option<Decision>,
    is_installed: bool,
    pub folders: Vec<Folder>,
}

impl<'a> Reapplication<'a> {
    /// Lists the ledger, or the folders of the `named` tenants, and fails if it cannot.
    pub async fn prepare(deployment: &'a Deployment, named: &[String], decision: Option<Decision>) -> Result<Self> {
        let all =
            if named.is_empty() || decision.is_some() { deployment.ledger.list(TENANTS).await? } else { Vec::new() };
        let mut folders = Vec::new();
        for typed in named {
            let key = spell(deployment, &mut *deployment.control.begin().await?, typed).await?.to_string();
            folders.push(Folder { paths: deployment.ledger.list(&entry::folder_of(&key)).await?, named: Some(key) });
        }
        let plan = deployment.full_plan().await?;
        if decision.is_some() {
            install::migrate(deployment).await?;
            let highest = all.iter().filter_map(|path| entry::tenant_in(path).parse::<i64>().ok()).max();
            deployment.tenants.move_sequence_past(&deployment.control, highest).await?;
        }
        if named.is_empty() {
            let same_folder = |a: &String, b: &String| {
                a.rsplit_once('/').map(|parts| parts.0) == b.rsplit_once('/').map(|parts| parts.0)
            };
            let tells_of_a_deletion = |path: &String| {
                ![Kind::Cancelled, Kind::Held, Kind::Released]
                    .iter()
                    .any(|kind| path.ends_with(&format!(".{kind}.json")))
            };
            folders = all
                .chunk_by(same_folder)
                .filter(|paths| paths.iter().any(tells_of_a_deletion))
                .map(|paths| Folder { named: None, paths: paths.to_vec() })
                .collect();
        }
        let is_installed = deployment.is_installed().await?;
        Ok(Self { deployment, plan, decision, is_installed, folders })
    }

    /// Narrows it to the tenants after `cursor`, and returns the cursor for the rest.
    pub fn keep_page(&mut self, cursor: Option<&str>, size: usize) -> Option<String> {
        self.folders.retain(|folder| folder.paths.first().map(String::as_str) > cursor);
        let is_cut = self.folders.len() > size;
        self.folders.truncate(size);
        self.folders.last().filter(|_| is_cut).and_then(|folder| folder.paths.last().cloned())
    }

    /// One tenant's trouble stops no other.
    pub fn reports(&self) -> impl Stream<Item = Report> {
        stream::iter(0..self.folders.len()).map(|at| self.report(&self.folders[at])).buffered(AT_ONCE)
    }

    async fn report(&self, folder: &Folder) -> Report {
        let (mut history, mut unreadable) = (History::default(), None);
        for path in &folder.paths {
            match self.deployment.ledger.read(path).await {
                Ok(entry) => history.0.push(entry),
                Err(fault) => unreadable = Some(fault.summary),
            }
        }
        let tenant = folder.named.clone().or(history.0.first().map(|entry| entry.tenant.clone()));
        let tenant = tenant.unwrap_or_else(|| entry::tenant_in(&folder.paths[0]).to_owned());
        let mut report = Report { tenant, outcome: Outcome::Unreadable, detail: unreadable, request: None };
        // The entry that cannot be read may be a revocation or a hold.
        if report.detail.is_none() {
            report.outcome = self.examine(history, folder.named.is_some(), &mut report).await.unwrap_or_else(|fault| {
                report.detail = Some(fault.summary);
                Outcome::Error
            });
        }
        report
    }

    async fn examine(&self, mut history: History, is_named: bool, report: &mut Report) -> Result<Outcome> {
        let (deployment, tenant) = (self.deployment, report.tenant.clone());
        let (key, mut tx) = (deployment.tenants.parse(&tenant)?, deployment.control.begin().await?);
        let (mut open, mut was_stripped) = (None, false);
        if self.is_installed {
            history.0.extend(entries::history(&mut tx, &tenant).await?.0);
            was_stripped = requests::keeps_row(&mut tx, &tenant).await?;
            open = requests::latest(&mut tx, &tenant).await?.filter(|request| request.state.is_under_way());
        }
        let (row, mut deletions) = (deployment.tenants.find(&mut tx, &key).await?, Vec::new());
        for deletion in history.deletions() {
            deletions.push((deployment.tenants.likeness(&mut tx, &key, &deletion.fingerprint).await?, deletion));
        }
        tx.commit().await?;
        let with =
            |wanted| deletions.iter().rev().find(|(likeness, _)| *likeness == wanted).map(|(_, deletion)| *deletion);
        let deletion = match (with(Likeness::Same).or(with(Likeness::NoRow)), with(Likeness::Unclear)) {
            _ if deletions.is_empty() => {
                report.detail = history
                    .0
                    .iter()
                    .any(|entry| entry.kind == Kind::Revoked)
                    .then(|| "its deletion was revoked".to_owned());
                return Ok(Outcome::NoEntry);
            }
            (None, None) => return Ok(Outcome::DifferentTenant),
            _ if open.is_some() => {
                report.request = open.filter(|request| request.state == State::Executing).map(|request| request.id);
                report.detail = report.request.is_none().then(|| "its purge has failed, and needs `retry`".to_owned());
                return Ok(Outcome::AlreadyDeleting);
            }
            (Some(deletion), _) => deletion,
            (None, Some(deletion)) if is_named || was_stripped => deletion,
            (None, Some(_)) => {
                report.detail = Some("no fingerprint tells whether this is the deleted tenant or a new one; if it is the former, name it with --tenant".into());
                return Ok(Outcome::Ambiguous);
            }
        };
        let subject = retention::subject(&key, &history, &deletion.fingerprint);
        if row.is_none() || (was_stripped && deployment.home().1.has_stripped_row(&subject).await?) {
            let left = recount::count(deployment, &subject).await?;
            if left.is_empty() {
                return Ok(Outcome::StillDeleted);
            }
            report.detail = Some(left.to_string());
        }
        if history.hold().is_some() {
            report.detail = decisions::describe_brake(history.hold().map(|entry| &entry.decision), None);
            return Ok(Outcome::Held);
        }
        let Some(decision) = &self.decision else { return Ok(Outcome::Back) };
        decisions::take_in(deployment, &tenant, &history.0).await?;
        // A new tenant may take the key at any moment, so the row vouches only for itself, and only if named.
        let fingerprint = match row {
            Some(_) if with(Likeness::Same).is_some() => deletion.fingerprint.clone(),
            Some(row) if (is_named || was_stripped) && with(Likeness::NoRow).is_none() => row.fingerprint,
            _ => deletion.fingerprint.of_nobody(),
        };
        report.request = Some(self.start(&key, &fingerprint, deletion, decision).await?);
        Ok(Outcome::Reapplied)
    }

    /// The boundary again, without a grace period, `refuse_if` or the hourly brake: all that was decided once.
    async fn start(
        &self,
        key: &TenantKey,
        fingerprint: &Fingerprint,
        deletion: &Entry,
        decision: &Decision,
    ) -> Result<Uuid> {
        let (deployment, tenant) = (self.deployment, key.to_string());
        let mut tx = deployment.begin().await?;
        standings::lock(&mut tx, &tenant).await?;
        let history = entries::history(&mut tx, &tenant).await?;
        if history.hold().is_some()
            || deletion
                .request
                .is_some_and(|request| history.deletions().iter().all(|other| other.request != Some(request)))
        {
            return Err(Fault::blocked("it has just been held, or its deletion revoked"));
        }
        let terms = Terms {
            with_parent: deletion.with_parent && deployment.tenants.config.parent.is_some(),
            ..Terms::default()
        };
        let request = match requests::latest(&mut tx, &tenant).await?.filter(|request| request.state.is_open()) {
            Some(open) if open.state == State::Scheduled => open,
            Some(running) => return Ok(running.id),
            None => requests::insert(&mut tx, &tenant, fingerprint, decision, terms).await?,
        };
        events::decided(&mut tx, None, Some(request.id), "reapplied", decision).await?;
        boundary::start(deployment, &mut tx, &request, &self.plan).await?;
        requests::exempt_from_brake(&mut tx, request.id).await?;
        entries::set_restored(&mut tx, &tenant, false).await?;
        deployment.commit(tx).await?;
        Ok(request.id)
    }
}
