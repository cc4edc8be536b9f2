//! After a restore: finds the deleted tenants that are back, and purges them again.

mod folder;
mod unstarted;

use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use uuid::Uuid;

use self::folder::Folder;
use self::unstarted::Unstarted;
use super::install;
use super::standing::spell;
use crate::domain::entry::{self, Entry, EntryKind, TENANTS};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::{FingerprintMatch, History};
use crate::domain::plan::Plan;
use crate::domain::request::{Decision, State, Terms};
use crate::domain::tenant::{Fingerprint, Subject, TenantKey};
use crate::purge::verification::Verification;
use crate::purge::{Deployment, binding, boundary, decisions, recount, retention};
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
            folders = Folder::all_in_doubt(deployment, &all, is_installed).await?;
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
        let on_record = match self.is_installed {
            true => binding::own_deletions(deployment, &mut tx, &history).await?,
            false => history.deletions(),
        };
        for deletion in on_record {
            deletions
                .push((deployment.tenants.compare_fingerprint(&mut tx, &key, &deletion.fingerprint).await?, deletion));
        }
        tx.commit().await?;
        let with =
            |wanted| deletions.iter().rev().find(|(likeness, _)| *likeness == wanted).map(|(_, deletion)| *deletion);
        if with(FingerprintMatch::Same).is_none()
            && let Some(unstarted) = Unstarted::find(&history, latest.as_ref())
        {
            return unstarted.confirm(deployment, &key, self.decision.as_ref(), is_named, report).await;
        }
        let deletion = match (
            with(FingerprintMatch::Same).or(with(FingerprintMatch::NoRow)),
            with(FingerprintMatch::Unclear),
        ) {
            _ if deletions.is_empty() => {
                report.detail = history
                    .0
                    .iter()
                    .any(|entry| entry.kind == EntryKind::Revoked)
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
            Some(_) if with(FingerprintMatch::Same).is_some() => deletion.fingerprint.clone(),
            Some(row) if (is_named || was_stripped) && with(FingerprintMatch::NoRow).is_none() => row.fingerprint,
            _ => deletion.fingerprint.matching_no_row(),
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
        events::add_decision(&mut tx, None, Some(request.id), EventKind::Reapplied, decision).await?;
        boundary::start(deployment, &mut tx, &request, &self.plan).await?;
        requests::exempt_from_rate_limit(&mut tx, request.id).await?;
        entries::set_restored(&mut tx, &tenant, false).await?;
        deployment.commit(tx).await?;
        Ok(request.id)
    }
}
