//! Moves committed messages from the outbox to the broker.

use uuid::Uuid;

use super::Worker;
use crate::domain::fault::Result;
use crate::domain::message::Queue;
use crate::store::outbox;

/// Publishes the messages that are due, and returns whether there may be more. A message leaves the outbox only once
/// the broker has confirmed it.
pub async fn once(worker: &Worker) -> Result<bool> {
    let roles = &worker.roles;
    let MessageFilter { queues, except, requests } = MessageFilter::of(worker);
    // If a crash loses this commit, the messages are merely sent twice.
    let mut tx = worker.deployment.control.begin_checked_asynchronous().await?;
    let due = outbox::claim(&mut tx, queues.as_deref(), &except, requests).await?;
    let is_full = due.len() == outbox::CLAIM_LIMIT;
    if !due.is_empty() {
        // A participant that has left the configuration may have no consumer, so its messages go to the verifier. The
        // verifier hands them back, and fails the job once the limit `rollout` has passed.
        let queue_named = |name: &str| {
            roles.all_queues.iter().find(|queue| queue.to_string() == name).cloned().unwrap_or(Queue::Verifier)
        };
        let messages: Vec<(Queue, String)> =
            due.into_iter().map(|message| (queue_named(&message.queue), message.body)).collect();
        worker.broker.publish(&messages).await?;
    }
    tx.commit().await?;
    Ok(is_full)
}

/// Selects the messages that one process relays. The default selects all of them.
#[derive(Default)]
struct MessageFilter<'a> {
    /// If set, only the messages for these queues.
    queues: Option<Vec<String>>,
    /// The queues whose messages are left out.
    except: Vec<String>,
    /// If set, only the messages of these requests.
    requests: Option<&'a [Uuid]>,
}

impl<'a> MessageFilter<'a> {
    /// With a shared broker, any process relays any message. An in-process queue must get only those that this process
    /// will handle.
    fn of(worker: &'a Worker) -> Self {
        if worker.broker.is_shared() {
            return Self::default();
        }
        let roles = &worker.roles;
        let mut filter = Self { requests: worker.only.as_deref(), ..Self::default() };
        if roles.queues.contains(&Queue::Verifier) {
            // The verifier also takes the messages for queues that are not in the configuration.
            let others = roles.all_queues.iter().filter(|queue| !roles.queues.contains(queue));
            filter.except = others.map(Queue::to_string).collect();
        } else {
            filter.queues = Some(roles.queues.iter().map(Queue::to_string).collect());
        }
        filter
    }
}
