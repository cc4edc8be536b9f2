//! Moves committed messages from the outbox to the broker.

use super::Worker;
use crate::domain::fault::Result;
use crate::domain::message::Queue;
use crate::store::outbox;

/// A message leaves the outbox only once the broker has confirmed it. Returns whether more
/// may be due.
pub async fn once(worker: &Worker) -> Result<bool> {
    let roles = &worker.roles;
    // A queue inside this process must get only what this process will handle.
    let (mut queues, mut except, mut only) = (None, Vec::new(), None);
    if !worker.broker.is_shared() {
        only = worker.only.as_deref();
        match roles.queues.contains(&Queue::Verifier) {
            true => {
                except = roles
                    .all_queues
                    .iter()
                    .filter(|queue| !roles.queues.contains(queue))
                    .map(Queue::to_string)
                    .collect()
            }
            false => queues = Some(roles.queues.iter().map(Queue::to_string).collect::<Vec<_>>()),
        }
    }
    // If a crash loses this commit, the messages are merely sent twice.
    let mut tx = worker.deployment.begin_lightly().await?;
    let due = outbox::claim(&mut tx, queues.as_deref(), &except, only).await?;
    let is_full = due.len() == outbox::CLAIM_LIMIT;
    if !due.is_empty() {
        // Nobody may consume for a participant that has left the configuration. The verifier hands
        // such a message back, and in the end fails the request.
        let known = |name: &str| {
            roles.all_queues.iter().find(|queue| queue.to_string() == name).cloned().unwrap_or(Queue::Verifier)
        };
        let messages: Vec<(Queue, String)> =
            due.into_iter().map(|message| (known(&message.queue), message.body)).collect();
        worker.broker.publish(&messages).await?;
    }
    tx.commit().await?;
    Ok(is_full)
}
