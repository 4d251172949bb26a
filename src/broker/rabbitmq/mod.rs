//! The broker on RabbitMQ, with quorum queues and publisher confirms.

mod census;
mod consume;
mod declare;
mod link;
mod properties;
mod publish;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use lapin::{
    options::QueueDeclareOptions,
    types::{FieldTable, ShortString},
};

use super::{Broker, BrokerError, Consumer, Message, Unconfirmed, topology::Topology};
use crate::outage::OpenError;
pub use census::{QueueCount, census};
pub use link::Addresses;
use link::Link;

/// For anything that we wait on the broker for, once connected.
const DEADLINE: Duration = Duration::from_secs(5);

pub struct RabbitBroker {
    /// A memory or disk alarm stops all writes on a connection that publishes, acks included, so
    /// consuming has a connection of its own.
    publishing: Link,
    consuming: Link,
    /// For each queue, the deliveries in this node's hands, which RabbitMQ's count leaves out.
    in_hand: HashMap<String, Arc<AtomicU64>>,
}

impl From<lapin::Error> for BrokerError {
    fn from(error: lapin::Error) -> Self {
        Self::Unavailable(format!("RabbitMQ: {error}"))
    }
}

/// A name or a routing key, which AMQP limits to 255 bytes.
fn short(text: &str) -> lapin::Result<ShortString> {
    ShortString::try_new(text).map_err(|error| std::io::Error::other(error.to_string()).into())
}

async fn in_time<T>(work: impl Future<Output = Result<T, BrokerError>>) -> Result<T, BrokerError> {
    let silent = || BrokerError::Unavailable(format!("RabbitMQ gave no answer in {DEADLINE:?}"));
    tokio::time::timeout(DEADLINE, work).await.unwrap_or_else(|_| Err(silent()))
}

async fn look_at(link: &Link, queue: &str) -> Result<lapin::Queue, BrokerError> {
    let channel = link.borrow_channel().await?;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let found =
        link.check(channel.queue_declare(short(queue)?, passive, FieldTable::default()).await)?;
    channel.give_back();
    Ok(found)
}

impl RabbitBroker {
    /// Connects, and declares the topology.
    pub async fn open(addresses: Addresses, topology: Topology) -> Result<Self, OpenError> {
        let in_hand = topology.queues.iter().map(|q| (q.name.clone(), Arc::default())).collect();
        let broker = Self {
            publishing: Link::new("publishing", addresses.clone(), Some(topology.clone())),
            consuming: Link::new("consuming", addresses, Some(topology.clone())),
            in_hand,
        };
        let connection = broker.consuming.connection().await?;
        let unbound = declare::unbind_stale(&connection, &topology).await;
        unbound.map_err(|error| OpenError::Unreachable(format!("RabbitMQ: {error}")))?;
        broker.publishing.connection().await?;
        Ok(broker)
    }
}

#[async_trait]
impl Broker for RabbitBroker {
    async fn publish(&self, messages: &[Message]) -> Result<(), Unconfirmed> {
        self.publish_in_windows(messages).await
    }

    /// Each message costs RabbitMQ far more than each event in it.
    fn publishes_in_flight(&self) -> usize {
        1
    }

    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError> {
        in_time(self.open_consumer(queue, prefetch)).await
    }

    async fn depth(&self, queue: &str) -> Result<u64, BrokerError> {
        let ready = u64::from(in_time(look_at(&self.consuming, queue)).await?.message_count());
        Ok(ready + self.in_hand.get(queue).map_or(0, |count| count.load(Relaxed)))
    }

    async fn ready(&self) -> Result<(), BrokerError> {
        in_time(self.publishing.unblocked_connection()).await.map(drop)
    }

    async fn close(&self) {
        tokio::join!(self.publishing.close(), self.consuming.close());
    }
}
