//! The failure worker: stores each dead letter, and marks the request of a failed job as failed.

use super::Deployment;
use crate::domain::event::EventKind;
use crate::domain::fault::{Failure, Result};
use crate::domain::message::Message;
use crate::domain::text::digest;
use crate::metrics::METRICS;
use crate::store::dead_letters::{self, DeadLetterKind};
use crate::store::jobs::{self, Job, JobState};
use crate::store::{events, requests};

/// Handles one message of the dead-letter queue. A message may be forged, so it fails a request only if the control
/// database records that request's job as failed.
pub async fn handle(deployment: &Deployment, body: &[u8]) -> Result<()> {
    let message = Message::read(body);
    let mut tx = deployment.control.begin_checked().await?;
    let job = match &message {
        Ok(message) => jobs::get(&mut tx, message.job).await?,
        Err(_) => None,
    };
    if let Some(job) = job.as_ref().filter(|job| job.failure.is_some()) {
        tx.commit().await?;
        return fail_request(deployment, job).await;
    }
    let (kind, failure) = match message {
        Ok(message) => {
            let summary =
                "a message reached the dead-letter queue although its job has not failed; nothing was changed";
            (DeadLetterKind::Stray, Failure::new(summary, Some(message.step), 0))
        }
        Err(why) => {
            let summary = format!("a message of {} bytes was set aside, because {why}", body.len());
            (DeadLetterKind::Unreadable, Failure::new(summary, None, 0))
        }
    };
    let is_new = dead_letters::add(&mut tx, &digest(body), job.map(|job| job.id), kind, &failure).await?;
    tx.commit().await?;
    METRICS.dead_letters.inc_by(is_new.into());
    Ok(())
}

/// Stores a failed job's dead letter, fails its request and queues the notice. Doing so again changes nothing.
#[tracing::instrument(name = "failure", level = "warn", skip_all, fields(request = %job.request_id, job = %job.id))]
pub(super) async fn fail_request(deployment: &Deployment, job: &Job) -> Result<()> {
    let Some(failure) = &job.failure else { return Ok(()) };
    let mut tx = deployment.control.begin_checked().await?;
    let kind = if job.state == JobState::Exhausted { DeadLetterKind::Exhausted } else { DeadLetterKind::Blocked };
    let is_new = dead_letters::add(&mut tx, &job.id.to_string(), Some(job.id), kind, failure).await?;
    let failed = requests::fail(&mut tx, job.id).await?;
    if let Some(request) = &failed {
        let message = "the tenant stays locked until an operator retries";
        events::add(&mut tx, request.id, EventKind::Failed, message).await?;
        deployment.receivers.announce(&mut tx, request).await?;
    }
    tx.commit().await?;
    deployment.wakeups.delivery_queued.notify_one();
    METRICS.dead_letters.inc_by(is_new.into());
    METRICS.purges.with_label_values(&["failed"]).inc_by(failed.is_some().into());
    Ok(())
}
