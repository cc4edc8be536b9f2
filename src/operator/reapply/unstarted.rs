//! What `reapply` does with a request that had not started when the database was restored or upgraded.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::folder::Folder;
use super::{Outcome, Report};
use crate::domain::fault::{Fault, Result};
use crate::domain::gate::{FingerprintMatch, History};
use crate::domain::request::{Decision, State};
use crate::domain::tenant::{Fingerprint, TenantKey};
use crate::domain::text::time;
use crate::purge::{Deployment, recovery};
use crate::store::requests::{self, Request};
use crate::store::{settings, standings};

/// A request that has never started, and that is lost or waits for an operator.
pub struct Unstarted<'a> {
    id: Option<Uuid>,
    fingerprint: &'a Fingerprint,
    due_at: DateTime<Utc>,
    /// True when the request is known to be about this tenant table.
    is_bound: bool,
    /// True when only the ledger has the request, and no watcher has recovered it yet.
    is_lost: bool,
    /// Why the request is in doubt, for the report.
    doubt: &'a str,
}

impl<'a> Unstarted<'a> {
    pub fn find(history: &'a History, latest: Option<&'a Request>) -> Option<Self> {
        if let Some(entry) = recovery::lost_request(history, latest) {
            return Some(Self {
                id: entry.request,
                fingerprint: &entry.fingerprint,
                due_at: entry.due_at.unwrap_or(entry.at),
                is_bound: true,
                is_lost: true,
                doubt: "a restore has taken that request away",
            });
        }
        let request = latest.filter(|request| request.state == State::Scheduled && !history.has_started(request.id))?;
        Some(Self {
            id: Some(request.id),
            fingerprint: &request.fingerprint,
            due_at: request.due_at,
            is_bound: request.tenant_column.is_some(),
            is_lost: false,
            doubt: request.unconfirmed.as_deref()?,
        })
    }

    /// Reports on the request. With a `decision`, also confirms it, so that it starts in the usual way: after its grace
    /// period and its preflight.
    pub async fn examine(
        &self,
        deployment: &Deployment,
        key: &TenantKey,
        decision: Option<&Decision>,
        folder: &Folder,
        report: &mut Report,
    ) -> Result<Outcome> {
        let mut tx = deployment.control.begin_unchecked().await?;
        let row_match = deployment.tenants.compare_fingerprint(&mut tx, key, self.fingerprint).await?;
        let is_due = self.due_at <= settings::now(&mut tx).await?;
        tx.commit().await?;
        let detail = format!("its purge is scheduled for {}, and {}", time(&self.due_at), self.doubt);
        report.detail = Some(detail.clone());
        if row_match == FingerprintMatch::Different {
            return Ok(Outcome::DifferentTenant);
        }
        let has_conclusive_fingerprint = row_match != FingerprintMatch::Unclear && !self.fingerprint.columns.is_empty();
        let is_certain = has_conclusive_fingerprint && self.is_bound;
        if !is_certain && !folder.is_named {
            report.detail = Some(format!("{detail}; if it is about this tenant, name that with --tenant"));
            return Ok(Outcome::Ambiguous);
        }
        let Some(decision) = decision else {
            if self.is_lost && has_conclusive_fingerprint && !is_due {
                report.detail = Some(format!("{detail}; a watcher puts it back, and `cancel` stops it"));
                return Ok(Outcome::Scheduled);
            }
            return Ok(Outcome::Unconfirmed);
        };
        let request = self.confirm(deployment, &key.to_string(), decision).await?;
        if is_due {
            report.detail = None;
            report.request = Some(request.id);
            Ok(Outcome::Reapplied)
        } else {
            report.detail = Some(format!("its purge starts on {}", time(&request.due_at)));
            Ok(Outcome::Scheduled)
        }
    }

    async fn confirm(&self, deployment: &Deployment, tenant: &str, decision: &Decision) -> Result<Request> {
        recovery::sync_with_ledger(deployment, tenant).await?;
        let mut tx = deployment.control.begin_checked().await?;
        standings::lock(&mut tx, tenant).await?;
        let request = requests::latest(&mut tx, tenant).await?.filter(|request| Some(request.id) == self.id);
        let request = request.filter(|request| request.state.is_open());
        let request = request.ok_or_else(|| Fault::blocked("its request has just been cancelled or replaced"))?;
        if request.unconfirmed.is_some() {
            recovery::confirm(deployment, &mut tx, &request, decision).await?;
        }
        tx.commit().await?;
        Ok(request)
    }
}
