//! The message broker: RabbitMQ, or queues inside this process.
//!
//! A broker may lose, repeat or reorder messages. That is safe, because a message only wakes a lane whose state is in
//! the control database.

mod amqp;
mod in_process;
mod nodes;
mod version;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;

use crate::config::{Name, Queues};
use crate::domain::fault::Result;
use crate::domain::message::Queue;

/// What a consumer tells the broker about a message that it has received.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    /// The message is acknowledged.
    Handled,
    /// The message is rejected, and goes to the dead-letter queue.
    Unreadable,
}

/// A message that a consumer has received.
pub struct Delivery {
    pub body: Vec<u8>,
    /// Acknowledges or rejects the message. If this is never called, RabbitMQ delivers the message again.
    pub settle: Box<dyn FnOnce(Verdict) -> BoxFuture<'static, ()> + Send>,
}

#[async_trait]
pub trait Broker: Send + Sync {
    /// Whether other processes can receive what this one publishes.
    fn is_shared(&self) -> bool;

    /// Publishes the messages, and returns once the broker has confirmed every one.
    async fn publish(&self, messages: &[(Queue, String)]) -> Result<()>;

    /// Returns the queue's messages. The stream ends when the connection is lost, and the caller must subscribe again.
    async fn subscribe(&self, queue: &Queue) -> Result<BoxStream<'static, Delivery>>;

    async fn close(&self);
}

/// Connects to RabbitMQ if `AMQP_URL` is set, and otherwise makes queues inside this process.
pub async fn open(deployment: &Name, settings: &Queues, queues: &[Queue]) -> Result<Arc<dyn Broker>> {
    Ok(match std::env::var("AMQP_URL").ok().filter(|url| !url.trim().is_empty()) {
        Some(url) => Arc::new(amqp::RabbitMq::connect(url.trim(), deployment, settings, queues).await?),
        None => Arc::new(in_process::InProcess::new(queues)),
    })
}
