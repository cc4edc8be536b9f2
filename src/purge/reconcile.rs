//! Makes up for lost messages and dead workers.

use std::time::Duration;

use uuid::Uuid;

use super::transition::send;
use super::{Deployment, consequence};
use crate::domain::event::EventKind;
use crate::domain::fault::Result;
use crate::domain::message::Queue;
use crate::metrics::METRICS;
use crate::store::lanes::{self, LaneState};
use crate::store::{events, jobs, outbox};

/// Revives one job's overdue lanes, or else draws the consequences that were lost. Returns whether
/// there may be more to do.
pub async fn once(deployment: &Deployment) -> Result<bool> {
    let mut tx = deployment.begin().await?;
    let Some(job) = jobs::lock_overdue(&mut tx).await? else {
        let lost = jobs::without_consequence(&mut tx, deployment.limits().lost_after).await?;
        tx.commit().await?;
        for job in &lost {
            consequence::draw(deployment, job).await?;
        }
        return Ok(false);
    };
    for mut lane in lanes::lock_overdue(&mut tx, job.id).await? {
        let why = match lane.state {
            LaneState::Taken => "its worker has gone quiet",
            _ => "no worker has taken its message",
        };
        lane.progress.revivals += u32::from(lane.state != LaneState::Taken);
        lane.progress.waiting = Some(format!("{}: {why}", lane.step));
        send(&mut tx, deployment.limits(), &lane, Duration::ZERO).await?;
        events::add(&mut tx, job.request_id, EventKind::Revived, &format!("{} is queued again: {why}", lane.step))
            .await?;
        METRICS.revivals.inc();
    }
    deployment.commit(tx).await?;
    Ok(true)
}

/// Sends the current message of each queued lane again, in case it died with a process's own
/// queue. If it did not, the repeat changes nothing.
pub async fn resend(deployment: &Deployment, only: Option<&[Uuid]>) -> Result<()> {
    let mut tx = deployment.begin().await?;
    for lane in lanes::queued(&mut tx, only).await? {
        outbox::put(&mut tx, &Queue::of(&lane.step), &lane).await?;
    }
    deployment.commit(tx).await
}
