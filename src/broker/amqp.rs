//! The broker that uses RabbitMQ's quorum queues.
//!
//! Publishing and consuming each have their own connection. During a memory or disk alarm, RabbitMQ stops reading from
//! any connection that publishes, which would also hold up a consumer's acks.
//!
//! A broken connection is replaced on its next use, at any node. lapin's own recovery is not used, because it does not
//! reopen a channel that RabbitMQ has closed.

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
    publisher: Mutex<Option<Publisher>>,
    consumer: Mutex<Option<(Node, Connection)>>,
}

/// The open connection on which messages are published.
struct Publisher {
    node: Node,
    connection: Connection,
    channel: Channel,
}

impl RabbitMq {
    pub async fn connect(url: &str, deployment: &Name, settings: &Queues, queues: &[Queue]) -> Result<Self> {
        let nodes = Nodes::parse(url)?;
        version::require(&nodes).await?;
        let broker = Self {
            nodes,
            deployment: deployment.clone(),
            settings: settings.clone(),
            queues: queues.to_vec(),
            publisher: Mutex::default(),
            consumer: Mutex::default(),
        };
        // Publishing nothing opens the connection and declares the queues.
        broker.publish(&[]).await?;
        Ok(broker)
    }

    fn name(&self, queue: &Queue) -> String {
        self.settings.name(&self.deployment, queue)
    }

    async fn open_connection(&self, uri: AMQPUri, purpose: &str) -> lapin::Result<Connection> {
        let name = format!("tenant-purge {} {purpose}", self.deployment);
        Connection::connect_uri(uri, ConnectionProperties::default().with_connection_name(name.into())).await
    }

    async fn declare(&self, channel: &Channel, queue: &Queue) -> lapin::Result<()> {
        let mut arguments = FieldTable::default();
        let mut set = |name: &str, value: &str| {
            arguments.insert(name.into(), AMQPValue::LongString(value.into()));
        };
        set("x-queue-type", "quorum");
        if *queue != Queue::DeadLetter {
            set("x-dead-letter-exchange", "");
            set("x-dead-letter-routing-key", &self.name(&Queue::DeadLetter));
            // Under the default `x-overflow`, RabbitMQ would silently fall back to at-most-once dead-lettering.
            set("x-dead-letter-strategy", "at-least-once");
            set("x-overflow", "reject-publish");
        }
        let limit = self.settings.settings(queue).delivery_limit.get();
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongLongInt(limit.into()));
        let durable = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::default() };
        channel.queue_declare(self.name(queue).into(), durable, arguments).await.map(drop)
    }

    async fn open_publisher(&self, uri: AMQPUri) -> lapin::Result<(Connection, Channel)> {
        let connection = self.open_connection(uri, "publisher").await?;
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
            let routing_key = self.name(queue).into();
            confirms.push(channel.basic_publish("".into(), routing_key, mandatory, body.as_bytes(), properties).await?);
        }
        // RabbitMQ acknowledges even a message that reached no queue. `mandatory` makes it return such a message with
        // the ack, so only an ack without a message is a success.
        let confirmed = futures_util::future::try_join_all(confirms).await?;
        Ok(confirmed.iter().all(|confirmation| matches!(confirmation, Confirmation::Ack(None))))
    }

    async fn consume(&self, connection: &Connection, queue: &Queue) -> lapin::Result<(Channel, lapin::Consumer)> {
        let channel = connection.create_channel().await?;
        self.declare(&channel, queue).await?;
        channel.basic_qos(self.settings.settings(queue).concurrency.get(), BasicQosOptions::default()).await?;
        let name = self.name(queue).into();
        let consumer =
            channel.basic_consume(name, "".into(), BasicConsumeOptions::default(), FieldTable::default()).await?;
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
        // The publisher is taken out of the slot, and put back only after a success. So after a failure, the next call
        // opens a new connection, which declares the queues again.
        let publisher = match slot.take().filter(|publisher| publisher.channel.status().connected()) {
            Some(open) => open,
            None => {
                let (node, (connection, channel)) = self.nodes.first_available(|uri| self.open_publisher(uri)).await?;
                Publisher { node, connection, channel }
            }
        };
        if !self.nodes.with_timeout(publisher.node, self.send(&publisher.channel, messages)).await? {
            return Err(Fault::transient("RabbitMQ refused a message, or its queue is gone"));
        }
        *slot = Some(publisher);
        Ok(())
    }

    async fn subscribe(&self, queue: &Queue) -> Result<BoxStream<'static, Delivery>> {
        let mut slot = self.consumer.lock().await;
        // If this call fails, it drops its handle to the connection. That does not close the connection while other
        // subscriptions use it.
        let (node, connection) = match slot.take().filter(|(_, connection)| connection.status().connected()) {
            Some(open) => open,
            None => self.nodes.first_available(|uri| self.open_connection(uri, "consumer")).await?,
        };
        let (channel, consumer) =
            self.nodes.with_timeout(node, self.consume(&connection, queue)).await.within(self.name(queue))?;
        *slot = Some((node, connection));
        let until_disconnected = consumer.scan((), |(), delivery| std::future::ready(delivery.ok()));
        Ok(until_disconnected.map(move |received| delivery(received, channel.clone())).boxed())
    }

    async fn close(&self) {
        let publisher = self.publisher.lock().await.take().map(|publisher| (publisher.node, publisher.connection));
        let consumer = self.consumer.lock().await.take();
        for (node, connection) in publisher.into_iter().chain(consumer) {
            self.nodes.with_timeout(node, connection.close(NORMAL_CLOSE, "stopping".into())).await.ok();
        }
    }
}

/// Wraps a received message. It holds on to its `channel`, which must stay open until the message is settled.
fn delivery(received: lapin::message::Delivery, channel: Channel) -> Delivery {
    let lapin::message::Delivery { data, acker, .. } = received;
    let settle = move |verdict| {
        async move {
            let was_sent = match verdict {
                Verdict::Handled => acker.ack(BasicAckOptions::default()).await,
                Verdict::Unreadable => acker.reject(BasicRejectOptions { requeue: false }).await,
            };
            if !was_sent.unwrap_or(false) {
                tracing::debug!(channel = channel.id(), "the channel closed; the message will come again");
            }
        }
        .boxed()
    };
    Delivery { body: data, settle: Box::new(settle) }
}
