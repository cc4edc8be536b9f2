//! What the application is told: notices of a request's fate, and the flush of its caches.

use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::Deployment;
use crate::config::{self, Config};
use crate::domain::blocker::Blocker;
use crate::domain::event::EventKind;
use crate::domain::fault::{Fault, Result, Within};
use crate::store::events;
use crate::store::pending_deliveries::{self, Payload};
use crate::store::requests::{self, Request};
use crate::webhook::Endpoint;

/// Within the lease of a debt.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Receivers {
    pub notices: Option<Endpoint>,
    pub flush: Option<Endpoint>,
    /// The channel for a flush by `NOTIFY`.
    pub channel: Option<String>,
}

impl Receivers {
    pub fn new(config: &Config) -> Result<Self> {
        let notices = config.notices.as_ref().map(|notices| Endpoint::new(&notices.url, &notices.secret, TIMEOUT));
        let (flush, channel) = match &config.flush {
            None => (None, None),
            Some(config::Flush { url: Some(url), secret: Some(secret), notify: None }) => {
                (Some(Endpoint::new(url, secret, TIMEOUT).within("[flush]")?), None)
            }
            Some(config::Flush { url: None, secret: None, notify: Some(channel) })
                if (1..64).contains(&channel.len()) =>
            {
                (None, Some(channel.clone()))
            }
            Some(_) => {
                return Err(Fault::blocked(
                    "[flush] takes either `url` and `secret`, or `notify` with a channel of up to 63 bytes",
                ));
            }
        };
        Ok(Self { notices: notices.transpose().within("[notices]")?, flush, channel })
    }

    pub fn addresses(&self) -> Vec<String> {
        self.notices.iter().chain(&self.flush).map(Endpoint::address).collect()
    }
}

fn message(deployment: &Deployment, kind: &str, tenant: &str, mut data: Value) -> Value {
    data["deployment"] = deployment.name().into();
    data["tenant"] = tenant.into();
    json!({ "type": kind, "timestamp": Utc::now(), "data": data })
}

/// Owes a notice of the request's present state, if anyone listens.
pub async fn announce(deployment: &Deployment, tx: &mut PgConnection, request: &Request) -> Result<()> {
    let Request { id, state, due_at, totals, failure, .. } = request;
    let data = json!({ "request": id, "state": state, "due_at": due_at, "removed": totals, "failure": failure });
    owe(deployment, tx, &format!("purge.{state}"), &request.tenant, Some(*id), data).await
}

/// Records that a request does not start, and owes a notice of that.
pub async fn announce_wait(
    deployment: &Deployment,
    tx: &mut PgConnection,
    request: &Request,
    why: &str,
    blockers: &[Blocker],
) -> Result<()> {
    events::add(tx, request.id, EventKind::Waiting, why).await?;
    let blockers: Vec<Blocker> = blockers.iter().map(Blocker::without_keys).collect();
    let Request { id, state, due_at, .. } = request;
    let data = json!({ "request": id, "state": state, "due_at": due_at, "waiting": why, "blockers": blockers });
    owe(deployment, tx, "purge.waiting", &request.tenant, Some(*id), data).await
}

pub async fn owe(
    deployment: &Deployment,
    tx: &mut PgConnection,
    kind: &str,
    tenant: &str,
    request: Option<uuid::Uuid>,
    data: Value,
) -> Result<()> {
    match deployment.receivers.notices {
        Some(_) => {
            pending_deliveries::add(
                tx,
                tenant,
                request,
                &Payload::Notice { body: message(deployment, kind, tenant, data) },
            )
            .await
        }
        None => Ok(()),
    }
}

/// Commits together with the message that starts the removal, and is not waited for.
pub async fn submit_flush(deployment: &Deployment, tx: &mut PgConnection, request: uuid::Uuid) -> Result<()> {
    if deployment.config.flush.is_none() {
        return Ok(());
    }
    let request = requests::get(tx, request).await?;
    let body = message(deployment, "cache.flush", &request.tenant, json!({ "request": request.id }));
    match &deployment.receivers.channel {
        Some(channel) => {
            sqlx::query("SELECT pg_notify($1, $2)").bind(channel).bind(body.to_string()).execute(&mut *tx).await?;
        }
        None => pending_deliveries::add(tx, &request.tenant, Some(request.id), &Payload::Flush { body }).await?,
    }
    events::add(tx, request.id, EventKind::Flush, "the flush of cached access decisions is submitted").await
}
