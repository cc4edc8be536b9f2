//! RabbitMQ.
//!
//! Publishing and consuming have a connection each, because under an alarm the broker stops
//! reading from a publisher, acks included. A broken connection is simply replaced on next use, at
//! any node; lapin's own recovery would not bring back a channel that the broker closed.

use async_trait::async_trait;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use lapin::options::{
    BasicAckOptions, BasicConsumeOptions, BasicPublishOptions, BasicQosOptions, BasicRejectOptions,
    ConfirmSelectOptions, QueueDeclareOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::uri::AMQPUri;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties};
use tokio::sync::Mutex;

use super::nodes::{Node, Nodes};
use super::{Broker, Delivery, Verdict, version};
use crate::config::{Name, Queues};
use crate::domain::fault::{Fault, Result, Within};
use crate::domain::message::Queue;

const PERSISTENT: u8 = 2;
const NORMAL_CLOSE: u16 = 200;

pub struct RabbitMq {
    nodes: Nodes,
    deployment: Name,
    settings: Queues,
    queues: Vec<Queue>,
    publisher: Mutex<Option<(Node, (Connection, Channel))>>,
    consumer: Mutex<Option<(Node, Connection)>>,
}

impl RabbitMq {
    pub async fn connect(url: &str, deployment: &Name, settings: &Queues, queues: &[Queue]) -> Result<Self> {
        let nodes = Nodes::parse(url)?;
        version::require(&nodes).await?;
        let (deployment, settings, queues) = (deployment.clone(), settings.clone(), queues.to_vec());
        let broker =
            Self { nodes, deployment, settings, queues, publisher: Mutex::default(), consumer: Mutex::default() };
        broker.publish(&[]).await?;
        Ok(broker)
    }

    fn name(&self, queue: &Queue) -> String {
        self.settings.name(&self.deployment, queue)
    }

    async fn dial(&self, uri: AMQPUri, purpose: &str) -> lapin::Result<Connection> {
        let name = format!("tenant-purge {} {purpose}", self.deployment);
        Connection::connect_uri(uri, ConnectionProperties::default().with_connection_name(name.into())).await
    }

    async fn declare(&self, channel: &Channel, queue: &Queue) -> lapin::Result<()> {
        let mut arguments = FieldTable::default();
        let mut set = |name: &str, value: &str| _ = arguments.insert(name.into(), AMQPValue::LongString(value.into()));
        set("x-queue-type", "quorum");
        if *queue != Queue::DeadLetter {
            set("x-dead-letter-exchange", "");
            set("x-dead-letter-routing-key", &self.name(&Queue::DeadLetter));
            // At-least-once silently falls back to at-most-once under the default overflow.
            set("x-dead-letter-strategy", "at-least-once");
            set("x-overflow", "reject-publish");
        }
        let limit = self.settings.settings(queue).delivery_limit.get();
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongLongInt(limit.into()));
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(self.name(queue).into(), durable, arguments).await.map(drop)
    }

    async fn open_publisher(&self, uri: AMQPUri) -> lapin::Result<(Connection, Channel)> {
        let connection = self.dial(uri, "publisher").await?;
        let channel = connection.create_channel().await?;
        for queue in &self.queues {
            self.declare(&channel, queue).await?;
        }
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok((connection, channel))
    }

    /// Returns whether every message reached its queue.
    async fn send(&self, channel: &Channel, messages: &[(Queue, String)]) -> lapin::Result<bool> {
        let mandatory = BasicPublishOptions { mandatory: true, ..BasicPublishOptions::default() };
        let mut confirms = Vec::new();
        for (queue, body) in messages {
            let properties =
                BasicProperties::default().with_delivery_mode(PERSISTENT).with_content_type("application/json".into());
            confirms.push(
                channel
                    .basic_publish("".into(), self.name(queue).into(), mandatory, body.as_bytes(), properties)
                    .await?,
            );
        }
        // A message that no queue took is acknowledged too, but comes back with the ack.
        let confirmed = futures_util::future::try_join_all(confirms).await?;
        Ok(confirmed.iter().all(|confirmation| matches!(confirmation, Confirmation::Ack(None))))
    }

    async fn consume(&self, connection: &Connection, queue: &Queue) -> lapin::Result<(Channel, lapin::Consumer)> {
        let channel = connection.create_channel().await?;
        self.declare(&channel, queue).await?;
        channel.basic_qos(self.settings.settings(queue).concurrency.get(), BasicQosOptions::default()).await?;
        let (name, options) = (self.name(queue).into(), BasicConsumeOptions::default());
        let consumer = channel.basic_consume(name, "".into(), options, FieldTable::default()).await?;
        Ok((channel, consumer))
    }
}

#[async_trait]
impl Broker for RabbitMq {
    fn is_shared(&self) -> bool {
        true
    }

    async fn publish(&self, messages: &[(Queue, String)]) -> Result<()> {
        let mut slot = self.publisher.lock().await;
        // It goes back into the slot only after a success. A new one declares the queues again.
        let (node, (connection, channel)) = match slot.take().filter(|(_, (_, channel))| channel.status().connected()) {
            Some(open) => open,
            None => self.nodes.first(|uri| self.open_publisher(uri)).await?,
        };
        if !self.nodes.bounded(node, self.send(&channel, messages)).await? {
            return Err(Fault::transient("RabbitMQ refused a message, or its queue is gone"));
        }
        *slot = Some((node, (connection, channel)));
        Ok(())
    }

    async fn subscribe(&self, queue: &Queue) -> Result<BoxStream<'static, Delivery>> {
        let mut slot = self.consumer.lock().await;
        // Other subscriptions keep their connection open, even if it does not go back into the slot.
        let (node, connection) = match slot.take().filter(|(_, connection)| connection.status().connected()) {
            Some(open) => open,
            None => self.nodes.first(|uri| self.dial(uri, "consumer")).await?,
        };
        let (channel, consumer) =
            self.nodes.bounded(node, self.consume(&connection, queue)).await.within(self.name(queue))?;
        *slot = Some((node, connection));
        let deliver = move |lapin::message::Delivery { data, acker, .. }| {
            // The channel must stay open until its last delivery is settled.
            let channel = channel.clone();
            let settle = move |verdict| {
                let settled = async move {
                    let settled = match verdict {
                        Verdict::Handled => acker.ack(BasicAckOptions::default()).await,
                        Verdict::Unreadable => acker.reject(BasicRejectOptions { requeue: false }).await,
                    };
                    if !settled.unwrap_or(false) {
                        tracing::debug!(channel = channel.id(), "the channel closed; the message will come again");
                    }
                };
                settled.boxed()
            };
            Delivery { body: data, settle: Box::new(settle) }
        };
        let until_broken = consumer.scan((), |(), delivery| std::future::ready(delivery.ok()));
        Ok(until_broken.map(deliver).boxed())
    }

    async fn close(&self) {
        let publisher = self.publisher.lock().await.take().map(|(node, (connection, _))| (node, connection));
        for (node, connection) in publisher.into_iter().chain(self.consumer.lock().await.take()) {
            self.nodes.bounded(node, connection.close(NORMAL_CLOSE, "stopping".into())).await.ok();
        }
    }
}
