//! Queues what is sent to the application: notices about a request, and the cache flush.
//!
//! Each is queued in the caller's transaction, and `deliveries` sends it after the commit.

use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::config::{self, Config};
use crate::domain::blocker::Blocker;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::store::events;
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::webhook::Endpoint;

/// The timeout of a webhook call. It must be shorter than the lease of a pending delivery.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Where `[notices]` and `[flush]` are sent.
pub struct Receivers {
    deployment: String,
    pub notices: Option<Endpoint>,
    pub flush: Option<Endpoint>,
    /// The channel, if the flush is a PostgreSQL `NOTIFY` instead of a call.
    flush_channel: Option<String>,
}

impl Receivers {
    pub fn new(config: &Config) -> Result<Self> {
        let mut receivers =
            Self { deployment: config.deployment.0.clone(), notices: None, flush: None, flush_channel: None };
        match &config.flush {
            None => {}
            Some(config::Flush { url: Some(url), secret: Some(secret), notify: None }) => {
                receivers.flush = Some(Endpoint::new(url, secret, TIMEOUT).within("[flush]")?);
            }
            Some(config::Flush { url: None, secret: None, notify: Some(channel) })
                if (1..64).contains(&channel.len()) =>
            {
                receivers.flush_channel = Some(channel.clone());
            }
            Some(_) => {
                return Err(Fault::blocked(
                    "[flush] takes either `url` and `secret`, or `notify` with a channel of up to 63 bytes",
                ));
            }
        }
        if let Some(notices) = &config.notices {
            receivers.notices = Some(Endpoint::new(&notices.url, &notices.secret, TIMEOUT).within("[notices]")?);
        }
        Ok(receivers)
    }

    pub fn addresses(&self) -> Vec<String> {
        self.notices.iter().chain(&self.flush).map(Endpoint::address).collect()
    }

    /// Queues a notice of the request's present state.
    pub async fn announce(&self, tx: &mut PgConnection, request: &Request) -> Result<()> {
        let Request { id, state, due_at, totals, failure, .. } = request;
        let data = json!({ "request": id, "state": state, "due_at": due_at, "removed": totals, "failure": failure });
        self.queue_notice(tx, &format!("purge.{state}"), &request.tenant, Some(*id), data).await
    }

    /// Adds an event that says why a request does not start, and queues a notice of that.
    pub async fn announce_wait(
        &self,
        tx: &mut PgConnection,
        request: &Request,
        why: &str,
        blockers: &[Blocker],
    ) -> Result<()> {
        events::add(tx, request.id, EventKind::Waiting, why).await?;
        let blockers: Vec<Blocker> = blockers.iter().map(Blocker::without_keys).collect();
        let Request { id, state, due_at, .. } = request;
        let data = json!({ "request": id, "state": state, "due_at": due_at, "waiting": why, "blockers": blockers });
        self.queue_notice(tx, "purge.waiting", &request.tenant, Some(*id), data).await
    }

    /// Queues a notice that a deleted tenant is back.
    pub async fn announce_restored(&self, tx: &mut PgConnection, tenant: &str) -> Result<()> {
        self.queue_notice(tx, "tenant.restored", tenant, None, json!({})).await
    }

    /// Submits the flush of cached access decisions, if one is configured. The purge does not wait for it. Returns true
    /// if a delivery was queued, which a flush by `NOTIFY` does not need.
    pub async fn submit_flush(&self, tx: &mut PgConnection, request: Uuid) -> Result<bool> {
        if self.flush.is_none() && self.flush_channel.is_none() {
            return Ok(false);
        }
        let tenant = requests::get(tx, request).await?.tenant;
        let body = self.body("cache.flush", &tenant, json!({ "request": request }));
        match &self.flush_channel {
            Some(channel) => {
                sqlx::query("SELECT pg_notify($1, $2)").bind(channel).bind(body.to_string()).execute(&mut *tx).await?;
            }
            None => pending_deliveries::add(tx, &tenant, Some(request), &Payload::Flush { body }).await?,
        }
        events::add(tx, request, EventKind::Flush, "the flush of cached access decisions is submitted").await?;
        Ok(self.flush.is_some())
    }

    /// Queues a notice, if `[notices]` is configured.
    async fn queue_notice(
        &self,
        tx: &mut PgConnection,
        kind: &str,
        tenant: &str,
        request: Option<Uuid>,
        data: Value,
    ) -> Result<()> {
        if self.notices.is_none() {
            return Ok(());
        }
        pending_deliveries::add(tx, tenant, request, &Payload::Notice { body: self.body(kind, tenant, data) }).await
    }

    fn body(&self, kind: &str, tenant: &str, mut data: Value) -> Value {
        data["deployment"] = self.deployment.as_str().into();
        data["tenant"] = tenant.into();
        json!({ "type": kind, "timestamp": Utc::now(), "data": data })
    }
}
