//! Decides whether one deleted tenant is back, and starts its purge again.

use uuid::Uuid;

use super::folder::Folder;
use super::unstarted::Unstarted;
use super::{Outcome, Reapplication, Report};
use crate::domain::entry::{Entry, EntryKind};
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::{FingerprintMatch, History};
use crate::domain::request::{Decision, RequestOptions, State};
use crate::domain::tenant::{Fingerprint, Subject, TenantKey};
use crate::purge::verification::Verification;
use crate::purge::{ControlSchema, Deployment, binding, boundary, decisions, recount, retention};
use crate::store::requests::{self, Request};
use crate::store::tenant_table::Tenant;
use crate::store::{entries, events, standings};

/// What the ledger and the control database have under one tenant key.
struct TenantRecords {
    history: History,
    latest: Option<Request>,
    row: Option<Tenant>,
    /// True when a purge has left the tenant's row, stripped, for retained records.
    was_stripped: bool,
    /// Each deletion that has not been revoked, with how its fingerprint compares with the row.
    deletions: Vec<(FingerprintMatch, Entry)>,
}

impl TenantRecords {
    async fn read(
        deployment: &Deployment,
        schema: ControlSchema,
        tenant: &str,
        key: &TenantKey,
        from_ledger: History,
    ) -> Result<Self> {
        let tenants = &deployment.tenants;
        let mut tx = deployment.control.begin_unchecked().await?;
        let history = schema.merged_history(&mut tx, tenant, from_ledger).await?;
        let was_stripped = schema == ControlSchema::Installed && requests::keeps_row(&mut tx, tenant).await?;
        let latest = schema.latest_request(&mut tx, tenant).await?;
        let row = tenants.find(&mut tx, key).await?;
        let mut deletions = Vec::new();
        for deletion in binding::own_deletions(tenants, &mut tx, schema, &history).await? {
            let row_match = tenants.compare_fingerprint(&mut tx, key, &deletion.entry.fingerprint).await?;
            deletions.push((row_match, deletion.entry.clone()));
        }
        tx.commit().await?;
        Ok(Self { history, latest, row, was_stripped, deletions })
    }

    fn last_deletion(&self, wanted: FingerprintMatch) -> Option<&Entry> {
        self.deletions.iter().rfind(|(row_match, _)| *row_match == wanted).map(|(_, deletion)| deletion)
    }

    fn latest_if(&self, state: State) -> Option<&Request> {
        self.latest.as_ref().filter(|request| request.state == state)
    }
}

impl Reapplication<'_> {
    /// Returns the tenant's outcome, and fills in the rest of its `report`.
    pub(super) async fn examine(&self, from_ledger: History, folder: &Folder, report: &mut Report) -> Result<Outcome> {
        let deployment = self.deployment;
        let key = deployment.tenants.parse(&report.tenant)?;
        let records = TenantRecords::read(deployment, self.schema, &report.tenant, &key, from_ledger).await?;
        let deletion_of_this_row = records.last_deletion(FingerprintMatch::Same);
        if deletion_of_this_row.is_none()
            && let Some(unstarted) = Unstarted::find(&records.history, records.latest.as_ref())
        {
            return unstarted.examine(deployment, &key, self.decision.as_ref(), folder, report).await;
        }
        if records.deletions.is_empty() {
            if records.history.0.iter().any(|entry| entry.kind == EntryKind::Revoked) {
                report.detail = Some("its deletion was revoked".to_owned());
            }
            return Ok(Outcome::NoEntry);
        }
        let certain_deletion = deletion_of_this_row.or(records.last_deletion(FingerprintMatch::NoRow));
        let Some(deletion) = certain_deletion.or(records.last_deletion(FingerprintMatch::Unclear)) else {
            return Ok(Outcome::DifferentTenant);
        };
        if let Some(executing) = records.latest_if(State::Executing) {
            report.request = Some(executing.id);
            return Ok(Outcome::AlreadyDeleting);
        }
        if records.latest_if(State::Failed).is_some() {
            report.detail = Some("its purge has failed, and needs `retry`".to_owned());
            return Ok(Outcome::AlreadyDeleting);
        }
        // If no fingerprint identifies the row, it counts as the deleted tenant's only if the operator has named it
        // with `--tenant`, or if an earlier purge has left it there for retained records.
        let is_identified_otherwise = folder.is_named || records.was_stripped;
        if certain_deletion.is_none() && !is_identified_otherwise {
            let advice = "no fingerprint tells whether this is the deleted tenant or a new one; if it is the former, \
                          name it with --tenant";
            report.detail = Some(advice.to_owned());
            return Ok(Outcome::Ambiguous);
        }
        if self.is_still_deleted(&key, &records, deletion, report).await? {
            return Ok(Outcome::StillDeleted);
        }
        if let Some(held) = records.history.suspended() {
            report.detail = Some(held);
            return Ok(Outcome::Held);
        }
        let Some(decision) = &self.decision else { return Ok(Outcome::Back) };
        decisions::import(deployment, &report.tenant, &records.history.0).await?;
        // A new tenant may take the key at any moment. So the new request matches only the row that was identified
        // here, or else no row at all.
        let fingerprint = match &records.row {
            Some(_) if deletion_of_this_row.is_some() => deletion.fingerprint.clone(),
            Some(row) if is_identified_otherwise && certain_deletion.is_none() => row.fingerprint.clone(),
            _ => deletion.fingerprint.matching_no_row(),
        };
        report.request = Some(self.start(&key, &fingerprint, deletion, decision).await?);
        Ok(Outcome::Reapplied)
    }

    /// Whether the tenant has no row, or only a stripped one, and no participant has anything else of it. What was
    /// counted goes into the `report`.
    async fn is_still_deleted(
        &self,
        key: &TenantKey,
        records: &TenantRecords,
        deletion: &Entry,
        report: &mut Report,
    ) -> Result<bool> {
        let participants = &self.deployment.participants;
        let retained_for = retention::time_retained(&records.history, &deletion.fingerprint);
        let subject = Subject { retained_for, ..recount::subject(key, records.latest_if(State::Completed)) };
        let is_row_gone = records.row.is_none()
            || (records.was_stripped && participants.tenant_database.has_stripped_row(&subject).await?);
        if !is_row_gone {
            return Ok(false);
        }
        let counted = Verification::of(participants, &subject).await?;
        if !counted.left.is_empty() {
            report.detail = Some(counted.left.to_string());
            return Ok(false);
        }
        // An unconfirmed request waits for this command, even if it has nothing left to remove.
        if records.latest_if(State::Scheduled).is_some_and(|request| request.unconfirmed.is_some()) {
            return Ok(false);
        }
        report.detail = counted.describe_uncounted();
        report.uncounted = counted.uncounted;
        Ok(true)
    }

    /// Starts the tenant's purge again, and returns the request's id. No grace period, `refuse_if` or rate limit
    /// applies, because the original purge has passed all of those.
    async fn start(
        &self,
        key: &TenantKey,
        fingerprint: &Fingerprint,
        deletion: &Entry,
        decision: &Decision,
    ) -> Result<Uuid> {
        let deployment = self.deployment;
        let tenants = &deployment.tenants;
        let tenant = key.to_string();
        let mut tx = deployment.control.begin_checked().await?;
        standings::lock(&mut tx, &tenant).await?;
        let history = entries::history(&mut tx, &tenant).await?;
        let is_revoked = deletion.request.is_some()
            && history.deletions().iter().all(|in_force| in_force.request != deletion.request);
        if is_revoked || !history.holds().is_empty() {
            return Err(Fault::blocked("the tenant has just been held, or its deletion revoked"));
        }
        let terms = RequestOptions {
            with_parent: deletion.with_parent && tenants.config.parent.is_some(),
            ..RequestOptions::default()
        };
        let request = match requests::latest(&mut tx, &tenant).await?.filter(|request| request.state.is_open()) {
            Some(open) if open.state == State::Scheduled => open,
            Some(running) => return Ok(running.id),
            None => requests::insert(&mut tx, tenants, &tenant, fingerprint, decision, terms).await?,
        };
        requests::confirm(&mut tx, tenants, request.id).await?;
        if let Some(earlier) = request.follows.or(deletion.request) {
            requests::set_follows(&mut tx, request.id, earlier).await?;
        }
        events::add_decision(&mut tx, None, Some(request.id), EventKind::Reapplied, decision).await?;
        boundary::start(deployment, &mut tx, &request, &self.plan).await?;
        requests::exempt_from_rate_limit(&mut tx, request.id).await?;
        entries::set_restored(&mut tx, &tenant, false).await?;
        tx.commit().await?;
        deployment.wakeups.message_queued.notify_one();
        Ok(request.id)
    }
}
