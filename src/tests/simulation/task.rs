//! The tasks that a worker, an operator or the application may start. Each runs the real handler.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use futures_util::StreamExt;

use super::snapshot::Scope;
use crate::database;
use crate::domain::fault::{FaultKind, Result};
use crate::domain::message::{Message, Queue};
use crate::domain::request::{Decision, RequestOptions, Standing, State};
use crate::domain::step::Step;
use crate::domain::tenant::TenantKey;
use crate::operator::known_tenant::KnownTenant;
use crate::operator::reapply::Reapplication;
use crate::operator::request;
use crate::operator::revoke::Revocation;
use crate::operator::suspensions::{self, Change};
use crate::operator::{retry, standing};
use crate::purge::{Deployment, boundary, consequence, deliveries, lane, reconcile, recount, restores};
use crate::store::outbox;

const TENANT: &str = "1";
const KEY: TenantKey = TenantKey::Int4(1);

#[derive(Clone)]
pub struct Envelope {
    pub message: Message,
    /// True when the message is on the dead-letter queue.
    pub is_dead: bool,
}

/// The messages that are published and that no worker has received yet.
pub type Broker = RefCell<Vec<Envelope>>;

/// The hold or pause that a `release` or `resume` names.
#[derive(Clone)]
pub enum Target {
    Unnamed,
    InForce(String),
    /// The id of one that had been lifted already when the command was given.
    Stale(String),
}

impl Target {
    pub fn id(&self) -> Option<&str> {
        match self {
            Self::Unnamed => None,
            Self::InForce(id) | Self::Stale(id) => Some(id),
        }
    }
}

#[derive(Clone, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Task {
    Deliver(Envelope),
    Relay,
    Watch,
    Reconcile,
    DeliverPending,
    Recount,
    CompareLedger,
    Resend,
    /// What a process does before it takes any message.
    StartUp,
    Request {
        has_grace: bool,
    },
    Cancel,
    /// `hold` or `pause`, with its reason.
    Suspend(Scope, &'static str),
    /// `release` or `resume`.
    Lift(Scope, Target),
    Retry,
    Reapply,
    Revoke,
    AskStanding,
    /// The application adds a contact for the tenant. Its id is derived from this number.
    WriteLate(usize),
    /// The neighbour mentions one of the tenant's contacts, if any is left.
    AddBlocker,
    RemoveBlocker,
}

#[derive(Debug, PartialEq)]
pub enum Answer {
    Done,
    Taken,
    Ignored,
    Cancelled,
    TooLate,
    /// The tool declined a `cancel`, `release` or `resume`. A transient fault is an error instead.
    Refused,
    Standing(Standing),
}

impl Task {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Suspend(Scope::Hold, _) => "hold",
            Self::Suspend(Scope::Pause, _) => "pause",
            Self::Lift(Scope::Hold, _) => "release",
            Self::Lift(Scope::Pause, _) => "resume",
            other => other.into(),
        }
    }

    pub fn is_verification(&self) -> bool {
        matches!(self, Self::Deliver(envelope) if matches!(envelope.message.step, Step::Verify | Step::Finalize))
    }

    pub async fn run(self, deployment: &Deployment, broker: &Broker) -> Result<Answer> {
        match (self.call(deployment, broker).await, &self) {
            (Err(fault), Self::Cancel | Self::Lift(..)) if fault.kind == FaultKind::Blocked => Ok(Answer::Refused),
            (result, _) => result,
        }
    }

    async fn call(&self, deployment: &Deployment, broker: &Broker) -> Result<Answer> {
        let reason = if let Self::Suspend(_, reason) = self { reason } else { "the seed says so" };
        let decision = &Decision { by: "an operator".into(), reason: reason.into() };
        match self {
            Self::Deliver(Envelope { message, is_dead: false }) => {
                let is_taken = lane::handle(deployment, message).await?;
                return Ok(if is_taken { Answer::Taken } else { Answer::Ignored });
            }
            Self::Deliver(Envelope { message, .. }) => {
                consequence::handle(deployment, message.write().as_bytes()).await?
            }
            Self::Relay => relay(deployment, broker).await?,
            Self::Watch => boundary::start_due(deployment, None).await.map(drop)?,
            Self::Reconcile => reconcile::once(deployment).await.map(drop)?,
            Self::DeliverPending => deliveries::deliver_due(deployment, None).await.map(drop)?,
            Self::Recount => recount::once(deployment).await.map(drop)?,
            Self::CompareLedger => restores::Watch::default().once(deployment).await.map(drop)?,
            Self::Resend => reconcile::resend(deployment, None).await?,
            Self::StartUp => restores::catch_up_on_running(deployment).await?,
            Self::Request { has_grace } => {
                let tenant = KnownTenant::of(deployment, TENANT).await?;
                let row = tenant.row.ok_or_else(|| deployment.tenants.unknown_tenant(&KEY))?;
                let after = Duration::from_secs(if *has_grace { 1800 } else { 0 });
                request::submit(deployment, &row, decision, RequestOptions { after, ..RequestOptions::default() }, &[])
                    .await?;
            }
            Self::Cancel => {
                let is_cancelled = request::cancel(deployment, &KEY, decision).await?.state == State::Cancelled;
                return Ok(if is_cancelled { Answer::Cancelled } else { Answer::TooLate });
            }
            Self::Suspend(scope, _) => change(deployment, *scope, Change::Add, decision).await?,
            Self::Lift(scope, target) => change(deployment, *scope, Change::Lift(target.id()), decision).await?,
            Self::Retry => {
                retry::retry(deployment, &KEY, &deployment.full_plan().await?, &[], decision).await.map(drop)?
            }
            Self::Reapply => {
                Reapplication::prepare(deployment, &[], Some(decision.clone())).await?.reports().count().await;
            }
            Self::Revoke => {
                Revocation::prepare(deployment, TENANT).await?.apply(deployment, decision).await.map(drop)?
            }
            Self::AskStanding => return Ok(Answer::Standing(standing::standing(deployment, TENANT).await?.standing)),
            Self::WriteLate(number) => {
                write(deployment, &format!("INSERT INTO contacts VALUES ({}, 1)", 1100 + number % 900)).await?
            }
            Self::AddBlocker => {
                let sql =
                    "INSERT INTO mentions SELECT 2, id FROM contacts WHERE workspace_id = 1 ORDER BY id DESC LIMIT 1";
                write(deployment, sql).await?
            }
            Self::RemoveBlocker => {
                write(deployment, "DELETE FROM mentions WHERE workspace_id = 2 AND contact_id < 2000").await?
            }
        }
        Ok(Answer::Done)
    }
}

impl fmt::Display for Task {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Deliver(Envelope { is_dead: true, .. }) => out.write_str("deliver a dead letter"),
            Self::Deliver(Envelope { message, .. }) => write!(out, "deliver {} to lane {}", message.step, message.lane),
            Self::Suspend(_, reason) => write!(out, "{} for {reason}", self.name()),
            Self::Lift(_, Target::InForce(_)) => write!(out, "{} by id", self.name()),
            Self::Lift(_, Target::Stale(_)) => write!(out, "{} by a stale id", self.name()),
            Self::Request { has_grace: true } => out.write_str("request with a grace period"),
            other => out.write_str(other.name()),
        }
    }
}

async fn change(deployment: &Deployment, scope: Scope, change: Change<'_>, decision: &Decision) -> Result<()> {
    match scope {
        Scope::Hold => {
            let tenant = KnownTenant::of(deployment, TENANT).await?;
            suspensions::change_hold(deployment, &tenant, change, decision).await.map(drop)
        }
        Scope::Pause => suspensions::change_pause(deployment, change, decision).await.map(drop),
    }
}

/// Publishes the outbox as `worker::relay` does, to a broker that is just a list.
async fn relay(deployment: &Deployment, broker: &Broker) -> Result<()> {
    let mut tx = deployment.control.begin_checked().await?;
    let read = |due: outbox::Outgoing| Envelope {
        message: Message::read(due.body.as_bytes()).unwrap(),
        is_dead: due.queue == Queue::DeadLetter.to_string(),
    };
    let mut envelopes: Vec<Envelope> = outbox::claim(&mut tx, None, &[], None).await?.into_iter().map(read).collect();
    envelopes.sort_by_key(|envelope| (envelope.message.lane, envelope.message.seq));
    broker.borrow_mut().extend(envelopes);
    Ok(tx.commit().await?)
}

/// Writes as the application would. It uses a transaction, so that a write that has waited for a lock still commits in
/// a step of its own.
async fn write(deployment: &Deployment, sql: &str) -> Result<()> {
    let mut tx = deployment.control.begin_unchecked().await?;
    database::run(&mut tx, sql).await?;
    Ok(tx.commit().await?)
}
