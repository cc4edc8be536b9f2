//! Runs purges in this process and follows them, with a progress bar if standard error is a terminal.
//!
//! A purge has *settled* when it has ended, or when it cannot start without an operator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use uuid::Uuid;

use super::Exit;
use super::output::{Output, note, printable};
use crate::domain::request::State;
use crate::domain::tenant::Subject;
use crate::operator::status::{self, Status};
use crate::purge::Deployment;
use crate::store::{pending_deliveries, requests};
use crate::worker::{Roles, Worker};

/// While at most this many purges are unsettled, their statuses are also read after each delivery attempt, and not
/// only at each poll. With more purges, that would cost too much.
const MAX_PURGES_TO_READ_EAGERLY: usize = 8;
/// How long the progress bar may spend on counting what there is to remove.
const COUNT_TIMEOUT: Duration = Duration::from_secs(3);
const INTERRUPTED: &str = "Stopped between batches. A tenant whose purge has started stays locked; \
                           `tenant-purge delete` resumes the purge.";

/// Returns a future that resolves on SIGINT or SIGTERM. The signals are caught from this call on.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Reads the status of each request in `ids`.
pub async fn read_statuses(deployment: &Deployment, ids: &[Uuid]) -> Result<Vec<Status>> {
    let mut tx = deployment.control.begin_unchecked().await?;
    let requests = requests::get_all(&mut tx, ids).await?;
    Ok(status::of(&mut tx, requests).await?)
}

/// Connects a worker that has every role. It fails if RabbitMQ is configured and cannot be reached.
pub async fn connect_worker(deployment: &Arc<Deployment>) -> Result<Worker> {
    let all_roles = Roles::new(&[], deployment)?;
    Ok(Worker::connect(deployment.clone(), all_roles).await?)
}

/// Runs `worker` until the requests in `ids` have settled, and prints their statuses. Succeeds if all have completed.
pub async fn run_until_settled(worker: Worker, deployment: &Deployment, ids: Vec<Uuid>, out: Output) -> Result<Exit> {
    let interrupted = interruption()?;
    let mut tx = deployment.control.begin_checked().await?;
    pending_deliveries::retry_now(&mut tx, &ids).await?;
    tx.commit().await?;
    let bar = progress_bar(deployment, &read_statuses(deployment, &ids).await?).await;
    let mut running = worker.start(Some(ids.clone())).await?;
    let why_stopped_early = tokio::select! {
        () = wait_until_settled(deployment, &ids, &bar) => None,
        () = interrupted => Some(INTERRUPTED.to_owned()),
        fault = running.crashed() => Some(fault.summary),
    };
    running.stop().await;
    bar.finish_and_clear();
    let statuses = read_statuses(deployment, &ids).await?;
    for status in &statuses {
        out.print_status(status);
    }
    if let Some(why) = why_stopped_early {
        note(why);
    }
    Ok(Exit::success_if(statuses.iter().all(|status| status.state == State::Completed)))
}

/// Polls the requests in `ids`, and reports their progress, until all have settled.
async fn wait_until_settled(deployment: &Deployment, ids: &[Uuid], bar: &ProgressBar) {
    let started = Instant::now();
    let mut unsettled = ids.to_vec();
    let mut removed_by_settled = 0;
    let mut last_reason_to_wait = None;
    while !unsettled.is_empty() {
        let read_started = Instant::now();
        // A failed read is ignored: the workers log that PostgreSQL is unreachable, and continue once it is back.
        if let Ok(statuses) = read_statuses(deployment, &unsettled).await {
            let (settled, running): (Vec<Status>, Vec<Status>) = statuses.into_iter().partition(Status::is_settled);
            removed_by_settled += total_removed(&settled);
            bar.set_position(removed_by_settled + total_removed(&running));
            bar.set_message(printable(&progress_message(&running, ids.len())));
            let reason_to_wait = running.iter().find_map(|status| status.waiting.clone());
            if let Some(why) = &reason_to_wait
                && bar.is_hidden()
                && reason_to_wait != last_reason_to_wait
            {
                note(format!("waiting: {why}"));
            }
            last_reason_to_wait = reason_to_wait;
            unsettled = running.iter().map(|status| status.request).collect();
        }
        let interval = poll_interval(read_started.elapsed(), started.elapsed());
        if unsettled.len() > MAX_PURGES_TO_READ_EAGERLY {
            tokio::time::sleep(interval).await;
        } else if !unsettled.is_empty() {
            // A purge that has ended settles once its deliveries have been attempted, so stop waiting as soon as this
            // process attempts one.
            tokio::time::timeout(interval, deployment.wakeups.delivery_attempted.notified()).await.ok();
        }
    }
}

/// Chooses the wait between two polls: 20 times as long as the last read took, so that polling adds little load, or an
/// eighth of the time since the start if that is longer, so that a short purge's end is noticed promptly. The result is
/// between 20 and 500 ms.
fn poll_interval(last_read: Duration, since_start: Duration) -> Duration {
    (last_read * 20).max(since_start / 8).clamp(Duration::from_millis(20), Duration::from_millis(500))
}

fn total_removed(statuses: &[Status]) -> u64 {
    statuses.iter().map(|status| status.removed.sum()).sum()
}

/// Says how many of the `total` purges have settled, and what the first of the `running` ones is doing.
fn progress_message(running: &[Status], total: usize) -> String {
    let activity = match running.first() {
        Some(Status { waiting: Some(why), .. }) => why.clone(),
        Some(Status { step: Some(step), .. }) => step.to_string(),
        _ => String::new(),
    };
    if total > 1 { format!("{} of {total} tenants, {activity}", total - running.len()) } else { activity }
}

/// Makes a progress bar, or a spinner if the total cannot be counted quickly. Without a terminal it counts nothing.
async fn progress_bar(deployment: &Deployment, statuses: &[Status]) -> ProgressBar {
    let style = |template| ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = ProgressBar::no_length().with_style(style("{spinner} {elapsed} {human_pos} removed  {wide_msg}"));
    if bar.is_hidden() {
        return bar;
    }
    bar.enable_steady_tick(Duration::from_millis(100));
    bar.set_message("counting");
    if let Ok(Ok(left)) = tokio::time::timeout(COUNT_TIMEOUT, count_left(deployment, statuses)).await {
        bar.set_length(total_removed(statuses) + left);
        bar.set_style(style("{elapsed} [{bar:30}] {human_pos}/{human_len}  {wide_msg}").progress_chars("=> "));
    }
    bar
}

/// Counts what these purges have yet to remove, in all participants.
async fn count_left(deployment: &Deployment, statuses: &[Status]) -> Result<u64> {
    let mut left = 0;
    for status in statuses {
        let subject = Subject::of(deployment.tenants.parse(&status.tenant)?);
        for (_, participant) in &deployment.participants {
            left += participant.inventory(&subject).await?.left.sum();
        }
    }
    Ok(left)
}
