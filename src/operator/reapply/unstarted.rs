//! What `reapply` does with a request that had not started when the database was restored or upgraded.

use chrono::{DateTime, Utc};
use uuid::Uuid;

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
    /// It is known to be about this tenant table.
    is_bound: bool,
    /// Only the ledger has it, and a watcher is yet to put it back.
    is_lost: bool,
    doubt: &'a str,
}

impl<'a> Unstarted<'a> {
    pub fn find(history: &'a History, latest: Option<&'a Request>) -> Option<Self> {
        if let Some(entry) = recovery::lost_request(history, latest) {
            let (due_at, doubt) = (entry.due_at.unwrap_or(entry.at), "a restore has taken that request away");
            return Some(Self {
                id: entry.request,
                fingerprint: &entry.fingerprint,
                due_at,
                is_bound: true,
                is_lost: true,
                doubt,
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

    /// With a `decision`, lets the request take its usual way, with its grace period and its preflight.
    pub async fn confirm(
        &self,
        deployment: &Deployment,
        key: &TenantKey,
        decision: Option<&Decision>,
        is_named: bool,
        report: &mut Report,
    ) -> Result<Outcome> {
        let tenant = key.to_string();
        let mut tx = deployment.control.begin().await?;
        let likeness = deployment.tenants.compare_fingerprint(&mut tx, key, self.fingerprint).await?;
        let is_due = self.due_at <= settings::now(&mut tx).await?;
        tx.commit().await?;
        report.detail = Some(format!("its purge is scheduled for {}, and {}", time(&self.due_at), self.doubt));
        let is_recognised = likeness != FingerprintMatch::Unclear && !self.fingerprint.columns.is_empty();
        let decision = match decision {
            _ if likeness == FingerprintMatch::Different => return Ok(Outcome::DifferentTenant),
            _ if !is_named && (!is_recognised || !self.is_bound) => {
                report.detail =
                    report.detail.take().map(|why| why + "; if it is about this tenant, name that with --tenant");
                return Ok(Outcome::Ambiguous);
            }
            None if self.is_lost && is_recognised && !is_due => {
                report.detail = report.detail.take().map(|why| why + "; a watcher puts it back, and `cancel` stops it");
                return Ok(Outcome::Scheduled);
            }
            None => return Ok(Outcome::Unconfirmed),
            Some(decision) => decision,
        };
        recovery::align(deployment, &tenant).await?;
        let mut tx = deployment.begin().await?;
        standings::lock(&mut tx, &tenant).await?;
        let request = requests::latest(&mut tx, &tenant).await?.filter(|request| Some(request.id) == self.id);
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
}
