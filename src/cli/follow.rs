//! Waits for purges to settle, with a progress bar on a terminal.

use std::sync::Arc;
use std::time::Duration;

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
use crate::worker::Worker;

/// So many purges may be read again whenever one of them ends.
const FEW: usize = 8;

/// Resolves on SIGINT or SIGTERM. The signals are caught from this call on.
pub fn interruption() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

pub async fn read(deployment: &Deployment, ids: &[Uuid]) -> Result<Vec<Status>> {
    let mut tx = deployment.control.begin().await?;
    let requests = requests::get_all(&mut tx, ids).await?;
    Ok(status::of(&mut tx, requests).await?)
}

/// Works in this process until these requests settle, and prints how each ended.
pub async fn work(worker: Worker, deployment: &Arc<Deployment>, ids: Vec<Uuid>, out: &Output) -> Result<Exit> {
    let interrupted = interruption()?;
    let mut tx = deployment.begin().await?;
    pending_deliveries::retry_now(&mut tx, &ids).await?;
    tx.commit().await?;
    let bar = progress_bar(deployment, &read(deployment, &ids).await?).await;
    let mut running = worker.start(Some(ids.clone())).await?;
    let ended = tokio::select! {
        () = settle(deployment, ids.clone(), &bar) => None,
        () = interrupted => Some("Stopped between batches. A tenant whose purge has started stays locked; `tenant-purge delete` resumes the purge.".to_owned()),
        fault = running.crashed() => Some(fault.summary),
    };
    running.stop().await;
    bar.finish_and_clear();
    let statuses = read(deployment, &ids).await?;
    statuses.iter().for_each(|status| out.status(status));
    ended.into_iter().for_each(note);
    Ok(Exit::of(statuses.iter().all(|status| status.state == State::Completed)))
}

async fn settle(deployment: &Deployment, mut open: Vec<Uuid>, bar: &ProgressBar) {
    let (all, mut removed_by_settled, mut told) = (open.len(), 0, None);
    let began = std::time::Instant::now();
    while !open.is_empty() {
        let started = std::time::Instant::now();
        // While PostgreSQL is away the workers say so, and the purge goes on once it is back.
        if let Ok(statuses) = read(deployment, &open).await {
            let (settled, running): (Vec<Status>, Vec<Status>) = statuses.into_iter().partition(Status::is_settled);
            removed_by_settled += settled.iter().map(|status| status.removed.sum()).sum::<u64>();
            bar.set_position(removed_by_settled + running.iter().map(|status| status.removed.sum()).sum::<u64>());
            let waiting = running.iter().find_map(|status| status.waiting.clone());
            if let Some(why) = waiting.as_ref().filter(|_| bar.is_hidden() && waiting != told) {
                note(format!("waiting: {why}"));
            }
            told = waiting;
            let doing = running
                .first()
                .and_then(|status| status.waiting.clone().or(status.step.as_ref().map(ToString::to_string)));
            let done = if all > 1 { format!("{} of {all} tenants, ", all - running.len()) } else { String::new() };
            bar.set_message(printable(&format!("{done}{}", doing.unwrap_or_default())));
            open = running.iter().map(|status| status.request).collect();
        }
        // Often enough to add little to the wait for another process, and no more.
        let rest = (started.elapsed() * 20)
            .max(began.elapsed() / 8)
            .clamp(Duration::from_millis(20), Duration::from_millis(500));
        match open.len() {
            0 => {}
            1..=FEW => _ = tokio::time::timeout(rest, deployment.debt_tried.notified()).await,
            _ => tokio::time::sleep(rest).await,
        }
    }
}

/// Counts what there is to remove only if someone is looking.
async fn progress_bar(deployment: &Deployment, statuses: &[Status]) -> ProgressBar {
    let style = |template| ProgressStyle::with_template(template).expect("the templates are valid");
    let bar = ProgressBar::no_length().with_style(style("{spinner} {elapsed} {human_pos} removed  {wide_msg}"));
    if bar.is_hidden() {
        return bar;
    }
    bar.enable_steady_tick(Duration::from_millis(100));
    bar.set_message("counting");
    let count = async {
        let mut total = 0;
        for status in statuses {
            let subject = Subject::of(deployment.tenants.parse(&status.tenant).ok()?);
            total += status.removed.sum();
            for (_, participant) in &deployment.participants {
                total += participant.inventory(&subject).await.ok()?.left.sum();
            }
        }
        Some(total)
    };
    if let Ok(Some(total)) = tokio::time::timeout(Duration::from_secs(3), count).await {
        bar.set_length(total);
        bar.set_style(style("{elapsed} [{bar:30}] {human_pos}/{human_len}  {wide_msg}").progress_chars("=> "));
    }
    bar
}
