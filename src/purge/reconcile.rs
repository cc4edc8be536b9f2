//! The reconciler: queues a lane again when its message was lost or its worker has died.

use std::time::Duration;

use sqlx::PgConnection;
use uuid::Uuid;

use super::transition::queue_lane;
use super::{Deployment, consequence};
use crate::config::Limits;
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::message::Queue;
use crate::metrics::METRICS;
use crate::store::jobs::{self, Job};
use crate::store::lanes::{self, LaneState};
use crate::store::{events, outbox};

/// Queues one job's overdue lanes again. If no job has any, fails the requests whose dead letter was lost. Returns
/// whether there may be more to do.
pub async fn once(deployment: &Deployment) -> Result<bool> {
    let mut tx = deployment.control.begin_checked().await?;
    if let Some(job) = jobs::lock_overdue(&mut tx).await? {
        requeue_overdue_lanes(&mut tx, deployment.limits(), &job).await?;
        tx.commit().await?;
        deployment.wakeups.message_queued.notify_one();
        return Ok(true);
    }
    let failed_jobs = jobs::with_lost_dead_letter(&mut tx, deployment.limits().lost_after).await?;
    tx.commit().await?;
    for job in &failed_jobs {
        consequence::fail_request(deployment, job).await?;
    }
    Ok(false)
}

#[tracing::instrument(name = "reconcile", level = "warn", skip_all, fields(request = %job.request_id, job = %job.id))]
async fn requeue_overdue_lanes(tx: &mut PgConnection, limits: &Limits, job: &Job) -> Result<()> {
    for mut lane in lanes::lock_overdue(tx, job.id).await? {
        let why = if lane.state == LaneState::Taken {
            "its worker has stopped renewing the lease"
        } else {
            lane.progress.revivals += 1;
            "no worker has taken its message"
        };
        lane.progress.waiting = Some(format!("{}: {why}", lane.step));
        queue_lane(tx, limits, &lane, Duration::ZERO).await?;
        events::add(tx, job.request_id, EventKind::Revived, &format!("{} is queued again: {why}", lane.step)).await?;
        METRICS.revivals.inc();
    }
    Ok(())
}

/// Sends the current message of each queued lane again, in case it was lost with an in-process queue. If it was not,
/// the repeat changes nothing.
pub async fn resend(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<()> {
    let mut tx = deployment.control.begin_checked().await?;
    for lane in lanes::queued(&mut tx, only).await? {
        outbox::put(&mut tx, &Queue::of(&lane.step), &lane).await?;
    }
    tx.commit().await?;
    deployment.wakeups.message_queued.notify_one();
    Ok(())
}
