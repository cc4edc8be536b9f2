//! After a restore: finds the deleted tenants that are back, and purges them again.

use std::collections::HashSet;

use chrono::{DateTime, Utc};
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
use crate::domain::tenant::{Fingerprint, Subject, TenantKey};
use crate::domain::text::time;
use crate::purge::verification::Verification;
use crate::purge::{Deployment, boundary, decisions, recount, recovery, retention};
use crate::store::requests::{self, Request};
use crate::store::{entries, events, settings, standings};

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
    /// Its request has not started, and waits for `--apply` or `ledger revoke`.
    Unconfirmed,
    /// Its request has not started, and is not due yet.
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

/// One tenant's files in the ledger.
pub struct Folder {
    /// Unless only the files can tell.
    key: Option<String>,
    /// The operator has named the tenant.
    is_named: bool,
    paths: Vec<String>,
}

impl Folder {
    /// Orders the folders, for paging.
    fn position(&self) -> String {
        self.paths.last().cloned().or(self.key.as_deref().map(entry::folder_of)).unwrap_or_default()
    }
}

/// Whether one tenant's files tell of a deletion, or of a request that is neither cancelled nor `settled` here.
fn needs_a_look(paths: &[String], settled: &HashSet<Uuid>) -> bool {
    let stem = |path: &'_ String, kind: Kind| path.strip_suffix(&format!(".{kind}.json")).map(str::to_owned);
    paths.iter().any(|path| match stem(path, Kind::Requested) {
        Some(request) => {
            let id = request.rsplit('/').next().and_then(|id| id.parse().ok());
            let is_cancelled = paths.iter().any(|other| stem(other, Kind::Cancelled).as_ref() == Some(&request));
            !is_cancelled && id.is_none_or(|id| !settled.contains(&id))
        }
        None => [Kind::Cancelled, Kind::Held, Kind::Released].into_iter().all(|kind| stem(path, kind).is_none()),
    })
}

/// A request that has never started, and that is lost or waits for an operator.
struct Unstarted<'a> {
    id: Option<Uuid>,
    fingerprint: &'a Fingerprint,
    due_at: DateTime<Utc>,
    /// It is known to be about this tenant table.
    is_bound: bool,
    doubt: &'a str,
}

impl<'a> Unstarted<'a> {
    fn find(history: &'a History, latest: Option<&'a Request>) -> Option<Self> {
        if let Some(entry) = recovery::lost_request(history, latest) {
            let (due_at, doubt) = (entry.due_at.unwrap_or(entry.at), "a restore has taken that request away");
            return Some(Self { id: entry.request, fingerprint: &entry.fingerprint, due_at, is_bound: true, doubt });
        }
        let request = latest.filter(|request| request.state == State::Scheduled && !history.has_started(request.id))?;
        Some(Self {
            id: Some(request.id),
            fingerprint: &request.fingerprint,
            due_at: request.due_at,
            is_bound: request.tenant_column.is_some(),
            doubt: request.unconfirmed.as_deref()?,
        })
    }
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
            let paths = deployment.ledger.list(&entry::folder_of(&key)).await?;
            folders.push(Folder { key: Some(key), is_named: true, paths });
        }
        let plan = deployment.full_plan().await?;
        if decision.is_some() {
            install::migrate(deployment).await?;
            decisions::catch_up_on_pauses(deployment).await?;
            let highest = all.iter().filter_map(|path| entry::tenant_in(path).parse::<i64>().ok()).max();
            deployment.tenants.move_sequence_past(&deployment.control, highest).await?;
        }
        let is_installed = deployment.is_installed().await?;
        if named.is_empty() {
            let (mut settled, mut unconfirmed) = (HashSet::new(), Vec::new());
            if is_installed {
                let mut tx = deployment.control.begin().await?;
                settled = requests::confirmed_ids(&mut tx).await?;
                unconfirmed = requests::unconfirmed(&mut tx).await?;
            }
            let same_folder = |a: &String, b: &String| {
                a.rsplit_once('/').map(|parts| parts.0) == b.rsplit_once('/').map(|parts| parts.0)
            };
            folders = all
                .chunk_by(same_folder)
                .filter(|paths| needs_a_look(paths, &settled))
                .map(|paths| Folder { key: None, is_named: false, paths: paths.to_vec() })
                .collect();
            // An earlier release wrote no entry for a scheduled request.
            for request in unconfirmed {
                let folder = entry::folder_of(&request.tenant);
                if folders.iter().all(|known| !known.paths.iter().any(|path| path.starts_with(&folder))) {
                    let paths = all.iter().filter(|path| path.starts_with(&folder)).cloned().collect();
                    folders.push(Folder { key: Some(request.tenant), is_named: false, paths });
                }
            }
            folders.sort_by_cached_key(Folder::position);
        }
        Ok(Self { deployment, plan, decision, is_installed, folders })
    }

    /// Narrows it to the tenants after `cursor`, and returns the cursor for the rest.
    pub fn keep_page(&mut self, cursor: Option<&str>, size: usize) -> Option<String> {
        self.folders.retain(|folder| Some(folder.position().as_str()) > cursor);
        let is_cut = self.folders.len() > size;
        self.folders.truncate(size);
        self.folders.last().filter(|_| is_cut).map(Folder::position)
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
        let tenant = folder.key.clone().or(history.0.first().map(|entry| entry.tenant.clone()));
        let tenant = tenant.unwrap_or_else(|| entry::tenant_in(&folder.paths[0]).to_owned());
        let mut report =
            Report { tenant, outcome: Outcome::Unreadable, detail: unreadable, request: None, uncounted: Vec::new() };
        // The entry that cannot be read may be a revocation or a hold.
        if report.detail.is_none() {
            report.outcome = self.examine(history, folder.is_named, &mut report).await.unwrap_or_else(|fault| {
                report.detail = Some(fault.summary);
                Outcome::Error
            });
        }
        report
    }

    async fn examine(&self, mut history: History, is_named: bool, report: &mut Report) -> Result<Outcome> {
        let (deployment, tenant) = (self.deployment, report.tenant.clone());
        let (key, mut tx) = (deployment.tenants.parse(&tenant)?, deployment.control.begin().await?);
        let (mut latest, mut was_stripped) = (None, false);
        if self.is_installed {
            history.0.extend(entries::history(&mut tx, &tenant).await?.0);
            was_stripped = requests::keeps_row(&mut tx, &tenant).await?;
            latest = requests::latest(&mut tx, &tenant).await?;
        }
        let open = latest.as_ref().filter(|request| request.state.is_under_way());
        let scheduled = latest.as_ref().filter(|request| request.state == State::Scheduled);
        let (row, mut deletions) = (deployment.tenants.find(&mut tx, &key).await?, Vec::new());
        for deletion in history.deletions() {
            deletions.push((deployment.tenants.likeness(&mut tx, &key, &deletion.fingerprint).await?, deletion));
        }
        tx.commit().await?;
        let with =
            |wanted| deletions.iter().rev().find(|(likeness, _)| *likeness == wanted).map(|(_, deletion)| *deletion);
        if with(Likeness::Same).is_none()
            && let Some(unstarted) = Unstarted::find(&history, latest.as_ref())
        {
            return self.confirm(&key, unstarted, is_named, report).await;
        }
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
        let completed = latest.as_ref().filter(|request| request.state == State::Completed);
        let served = retention::served(&history, &deletion.fingerprint);
        let subject = Subject { served, ..recount::subject(&key, completed) };
        if row.is_none() || (was_stripped && deployment.home().1.has_stripped_row(&subject).await?) {
            let counted = Verification::of(deployment, &subject).await?;
            if counted.left.is_empty() && scheduled.is_none_or(|request| request.unconfirmed.is_none()) {
                report.detail = counted.describe_uncounted();
                report.uncounted = counted.uncounted;
                return Ok(Outcome::StillDeleted);
            }
            report.detail = (!counted.left.is_empty()).then(|| counted.left.to_string());
        }
        if let Some(held) = history.suspended() {
            report.detail = Some(held);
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

    /// Lets a request that has never started take its usual way, with its grace period and its preflight.
    async fn confirm(
        &self,
        key: &TenantKey,
        unstarted: Unstarted<'_>,
        is_named: bool,
        report: &mut Report,
    ) -> Result<Outcome> {
        let (deployment, tenant) = (self.deployment, key.to_string());
        let mut tx = deployment.control.begin().await?;
        let likeness = deployment.tenants.likeness(&mut tx, key, unstarted.fingerprint).await?;
        let is_due = unstarted.due_at <= settings::now(&mut tx).await?;
        tx.commit().await?;
        report.detail =
            Some(format!("its purge is scheduled for {}, and {}", time(&unstarted.due_at), unstarted.doubt));
        let is_recognised = likeness != Likeness::Unclear && !unstarted.fingerprint.columns.is_empty();
        let decision = match &self.decision {
            _ if likeness == Likeness::Different => return Ok(Outcome::DifferentTenant),
            _ if !is_named && (!is_recognised || !unstarted.is_bound) => {
                report.detail =
                    report.detail.take().map(|why| why + "; if it is about this tenant, name that with --tenant");
                return Ok(Outcome::Ambiguous);
            }
            None => return Ok(Outcome::Unconfirmed),
            Some(decision) => decision,
        };
        recovery::align(deployment, &tenant).await?;
        let mut tx = deployment.begin().await?;
        standings::lock(&mut tx, &tenant).await?;
        let request = requests::latest(&mut tx, &tenant).await?.filter(|request| Some(request.id) == unstarted.id);
        let request = request.filter(|request| request.state.is_open());
        let request = request.ok_or_else(|| Fault::blocked("its request has just been cancelled or replaced"))?;
        if request.unconfirmed.is_some() {
            recovery::confirm(deployment, &mut tx, &request, decision).await?;
        }
        tx.commit().await?;
        report.detail = (!is_due).then(|| format!("its purge starts on {}", time(&request.due_at)));
        report.request = is_due.then_some(request.id);
        Ok(if is_due { Outcome::Reapplied } else { Outcome::Scheduled })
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
        if !history.holds().is_empty()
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
            None => requests::insert(&mut tx, &deployment.tenants, &tenant, fingerprint, decision, terms).await?,
        };
        requests::confirm(&mut tx, &deployment.tenants, request.id).await?;
        if let Some(earlier) = request.follows.or(deletion.request) {
            requests::set_follows(&mut tx, request.id, earlier).await?;
        }
        events::decided(&mut tx, None, Some(request.id), "reapplied", decision).await?;
        boundary::start(deployment, &mut tx, &request, &self.plan).await?;
        requests::exempt_from_brake(&mut tx, request.id).await?;
        entries::set_restored(&mut tx, &tenant, false).await?;
        deployment.commit(tx).await?;
        Ok(request.id)
    }
}
