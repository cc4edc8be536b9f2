//! The failure-consequence worker: stores each dead letter, and fails the request behind it.

use super::{Deployment, notices};
use crate::domain::event::EventKind;
use crate::domain::fault::{Failure, Result};
use crate::domain::message::Message;
use crate::domain::text::digest;
use crate::metrics::METRICS;
use crate::store::dead_letters::{self, DeadLetterKind};
use crate::store::jobs::{self, Job, JobState};
use crate::store::{events, requests};

/// A message alone fails nothing: only a job that PostgreSQL records as failed does.
pub async fn handle(deployment: &Deployment, body: &[u8]) -> Result<()> {
    let (message, mut tx) = (Message::read(body), deployment.begin().await?);
    let job = match &message {
        Ok(message) => jobs::get(&mut tx, message.job).await?,
        Err(_) => None,
    };
    if let Some(job) = job.as_ref().filter(|job| job.failure.is_some()) {
        tx.commit().await?;
        return draw(deployment, job).await;
    }
    let (kind, failure) = match message {
        Ok(message) => (
            DeadLetterKind::Stray,
            Failure::new(
                "a message came here though its job has not failed; nothing was changed",
                Some(message.step),
                0,
            ),
        ),
        Err(why) => (
            DeadLetterKind::Unreadable,
            Failure::new(format!("a message of {} bytes was set aside, because {why}", body.len()), None, 0),
        ),
    };
    let is_new = dead_letters::add(&mut tx, &digest(body), job.map(|job| job.id), kind, &failure).await?;
    tx.commit().await?;
    METRICS.dead_letters.inc_by(is_new.into());
    Ok(())
}

/// Draws the consequence of a failed job. Doing so again changes nothing.
pub(super) async fn draw(deployment: &Deployment, job: &Job) -> Result<()> {
    let Some(failure) = &job.failure else { return Ok(()) };
    let mut tx = deployment.begin().await?;
    let kind = if job.state == JobState::Exhausted { DeadLetterKind::Exhausted } else { DeadLetterKind::Blocked };
    let is_new = dead_letters::add(&mut tx, &job.id.to_string(), Some(job.id), kind, failure).await?;
    let failed = requests::fail(&mut tx, job.id).await?;
    if let Some(request) = &failed {
        events::add(&mut tx, request.id, EventKind::Failed, "the tenant stays locked until an operator retries")
            .await?;
        notices::announce(deployment, &mut tx, request).await?;
    }
    tx.commit().await?;
    deployment.debt_added.notify_one();
    METRICS.dead_letters.inc_by(is_new.into());
    METRICS.purges.with_label_values(&["failed"]).inc_by(failed.is_some().into());
    Ok(())
}
