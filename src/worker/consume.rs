//! Feeds one queue's messages to their handler.

use std::sync::Arc;

use futures_util::StreamExt;

use super::Worker;
use crate::broker::{Delivery, Verdict};
use crate::domain::fault::{Fault, Result};
use crate::domain::message::{Message, Queue};
use crate::metrics::METRICS;
use crate::purge::{consequence, lane};

/// Consumes a queue until the worker stops, and subscribes again whenever the subscription is lost.
pub async fn run(worker: Arc<Worker>, queue: Queue) {
    let concurrency = usize::from(worker.queues.settings(&queue).concurrency.get());
    let mut failures = 0;
    while !worker.stop.is_cancelled() {
        let fault = match worker.broker.subscribe(&queue).await {
            Ok(deliveries) => {
                failures = 0;
                let handle_in_task = |delivery| async {
                    // Each message gets a task of its own, so that the CPU work of one batch holds up no other.
                    let task = tokio::spawn(handle_and_acknowledge(worker.clone(), queue.clone(), delivery));
                    if let Err(panic) = task.await {
                        std::panic::resume_unwind(panic.into_panic());
                    }
                };
                deliveries.take_until(worker.stop.cancelled()).for_each_concurrent(concurrency, handle_in_task).await;
                Fault::transient(format!("lost the subscription to {queue}"))
            }
            Err(fault) => fault,
        };
        if !worker.stop.is_cancelled() {
            worker.back_off(&mut failures, &fault).await;
        }
    }
}

/// Handles one message, and acknowledges it only after the commit. While the control database is out of reach the
/// worker keeps the message, because each return to the broker would count toward its delivery limit.
async fn handle_and_acknowledge(worker: Arc<Worker>, queue: Queue, delivery: Delivery) {
    let mut failures = 0;
    loop {
        match handle(&worker, &queue, &delivery.body).await {
            Ok(verdict) => return (delivery.settle)(verdict).await,
            Err(_) if worker.stop.is_cancelled() => return,
            Err(fault) => worker.back_off(&mut failures, &fault).await,
        }
    }
}

async fn handle(worker: &Worker, queue: &Queue, body: &[u8]) -> Result<Verdict> {
    if *queue == Queue::DeadLetter {
        return consequence::handle(&worker.deployment, body).await.map(|()| Verdict::Handled);
    }
    let (outcome, verdict) = match Message::read(body) {
        Ok(message) if lane::handle(&worker.deployment, &message).await? => ("handled", Verdict::Handled),
        Ok(_) => ("ignored", Verdict::Handled),
        Err(_) => ("unreadable", Verdict::Unreadable),
    };
    METRICS.messages.with_label_values(&[outcome]).inc();
    Ok(verdict)
}
