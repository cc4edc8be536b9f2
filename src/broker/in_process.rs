//! The broker that keeps its queues in memory, for deployments without RabbitMQ.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Broker, Delivery, Verdict};
use crate::domain::fault::Result;
use crate::domain::message::Queue;

/// One queue. It needs no limit on its length, because each lane has one message at a time.
struct Channel {
    sender: UnboundedSender<Vec<u8>>,
    receiver: Arc<Mutex<UnboundedReceiver<Vec<u8>>>>,
}

pub struct InProcess(HashMap<Queue, Channel>);

impl InProcess {
    pub fn new(queues: &[Queue]) -> Self {
        let channel = |queue: &Queue| {
            let (sender, receiver) = unbounded_channel();
            (queue.clone(), Channel { sender, receiver: Arc::new(Mutex::new(receiver)) })
        };
        Self(queues.iter().map(channel).collect())
    }
}

#[async_trait]
impl Broker for InProcess {
    fn is_shared(&self) -> bool {
        false
    }

    async fn publish(&self, messages: &[(Queue, String)]) -> Result<()> {
        for (queue, body) in messages {
            self.0[queue].sender.send(body.clone().into_bytes()).expect("the receiver lives as long as the sender");
        }
        Ok(())
    }

    async fn subscribe(&self, queue: &Queue) -> Result<BoxStream<'static, Delivery>> {
        let dead_letters = self.0[&Queue::DeadLetter].sender.clone();
        let bodies = stream::unfold(self.0[queue].receiver.clone(), |receiver| async {
            let body = receiver.lock().await.recv().await?;
            Some((body, receiver))
        });
        let deliver = move |body: Vec<u8>| {
            let dead_letters = dead_letters.clone();
            let copy = body.clone();
            let settle = move |verdict| {
                if verdict == Verdict::Unreadable {
                    dead_letters.send(copy).ok();
                }
                async {}.boxed()
            };
            Delivery { body, settle: Box::new(settle) }
        };
        Ok(bodies.map(deliver).boxed())
    }

    async fn close(&self) {}
}
