//! Finds what the control database knows under a tenant key that someone has typed.

use chrono::Utc;
use sqlx::PgConnection;

use crate::domain::fault::Result;
use crate::domain::request::State;
use crate::domain::tenant::{Subject, TenantKey};
use crate::purge::{ControlSchema, Deployment, retention};
use crate::store::requests::Request;
use crate::store::tenant_table::{Tenant, TenantTable};

/// Returns a typed tenant key as its row spells it, such as `7` for `007`. If there is no row, it is only parsed.
pub async fn canonical_key(tenants: &TenantTable, tx: &mut PgConnection, typed: &str) -> Result<TenantKey> {
    let key = tenants.parse(typed)?;
    Ok(tenants.find(tx, &key).await?.map_or(key, |row| row.key))
}

/// Whether a tenant's `latest` request prevents a new one. It does if it is still open, or if it has kept the tenant's
/// row for retained records, which get a purge of their own when they expire.
pub fn rules_out_a_new_request(latest: &Request) -> bool {
    latest.state.is_open() || latest.keeps_row()
}

/// A tenant that has a row, a request or a ledger entry.
pub struct KnownTenant {
    pub key: TenantKey,
    pub row: Option<Tenant>,
    /// The latest request, unless it is closed and was for an earlier tenant with this key.
    pub request: Option<Request>,
}

impl KnownTenant {
    /// Fails for a tenant key that has no row, no request and no entry. Works before `migrate`, too.
    pub async fn of(deployment: &Deployment, typed: &str) -> Result<Self> {
        Ok(Self::all(deployment, &[typed]).await?.remove(0))
    }

    pub async fn all(deployment: &Deployment, typed: &[impl AsRef<str>]) -> Result<Vec<Self>> {
        let schema = deployment.control.schema().await?;
        let mut tx = deployment.control.begin_unchecked().await?;
        let mut all = Vec::new();
        for typed in typed {
            all.push(Self::read(&deployment.tenants, &mut tx, typed.as_ref(), schema).await?);
        }
        Ok(all)
    }

    async fn read(tenants: &TenantTable, tx: &mut PgConnection, typed: &str, schema: ControlSchema) -> Result<Self> {
        let key = tenants.parse(typed)?;
        let row = tenants.find(tx, &key).await?;
        let key = row.as_ref().map_or(key, |row| row.key.clone());
        let mut request = schema.latest_request(tx, &key.to_string()).await?;
        if let Some(closed) = request.as_ref().filter(|request| !request.state.is_open())
            && tenants.is_about_another(tx, closed).await?
        {
            request = None;
        }
        if row.is_none() && request.is_none() && schema.history(tx, &key.to_string()).await?.0.is_empty() {
            return Err(tenants.unknown_tenant(&key));
        }
        Ok(Self { key, row, request })
    }

    /// Returns what a person must type to confirm a decision about this tenant.
    pub fn label(&self) -> String {
        self.row.as_ref().map_or_else(|| self.key.to_string(), |row| row.label.clone())
    }

    pub fn open_request(&self) -> Option<&Request> {
        self.request.as_ref().filter(|request| request.state.is_open())
    }

    /// Whether the tenant's last purge has retained records whose period has ended since.
    pub fn has_expired_records(&self) -> bool {
        self.request.as_ref().and_then(|request| request.expires_at).is_some_and(|at| at <= Utc::now())
    }

    /// Whether `delete` has a purge to start. If not, the purge has started already, or nothing is left to purge.
    pub fn has_purge_to_start(&self) -> bool {
        if let Some(open) = self.open_request() {
            return open.state == State::Scheduled;
        }
        let allows_new_request = !self.request.as_ref().is_some_and(rules_out_a_new_request);
        self.has_expired_records() || (self.row.is_some() && allows_new_request)
    }

    /// Describes the tenant as a purge would see it now. If a purge is under way, the data that its saved keys name
    /// counts as the tenant's too.
    pub fn subject(&self, with_parent: bool) -> Subject {
        let key = self.key.clone();
        match &self.request {
            None => Subject { with_parent, ..Subject::of(key) },
            Some(open) if open.state.is_open() => {
                Subject { with_parent: with_parent || open.with_parent, ..open.subject(key) }
            }
            Some(closed) => Subject {
                with_parent: with_parent || (self.has_expired_records() && retention::follow_up_takes_parent(closed)),
                retained_for: closed.retained_for_at(Utc::now()),
                was_purged: closed.state == State::Completed,
                ..Subject::of(key)
            },
        }
    }
}
