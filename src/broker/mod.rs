//! Carries messages. It may lose, repeat or reorder them: PostgreSQL holds the truth.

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

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Handled,
    /// Goes to the dead-letter queue.
    Unreadable,
}

pub struct Delivery {
    pub body: Vec<u8>,
    /// If this is never called, RabbitMQ delivers the message again.
    pub settle: Box<dyn FnOnce(Verdict) -> BoxFuture<'static, ()> + Send>,
}

#[async_trait]
pub trait Broker: Send + Sync {
    /// Whether other processes can receive what this one publishes.
    fn is_shared(&self) -> bool;

    /// Returns once the broker has taken charge of every message.
    async fn publish(&self, messages: &[(Queue, String)]) -> Result<()>;

    /// The stream ends when the connection is lost. Subscribe again then.
    async fn subscribe(&self, queue: &Queue) -> Result<BoxStream<'static, Delivery>>;

    async fn close(&self);
}

/// RabbitMQ if `AMQP_URL` is set, and otherwise queues inside this process.
pub async fn open(deployment: &Name, settings: &Queues, queues: &[Queue]) -> Result<Arc<dyn Broker>> {
    Ok(match std::env::var("AMQP_URL").ok().filter(|url| !url.trim().is_empty()) {
        Some(url) => Arc::new(amqp::RabbitMq::connect(url.trim(), deployment, settings, queues).await?),
        None => Arc::new(in_process::InProcess::new(queues)),
    })
}
