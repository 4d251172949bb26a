//! The broker on RabbitMQ, with quorum queues and publisher confirms.

mod addresses;
mod census;
mod consume;
mod declare;
mod dialer;
mod link;
mod namespace;
mod owner;
mod properties;
mod publish;
mod release;
mod restore;
mod retire;
mod sanitize;
mod sizes;
mod transport;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use lapin::{
    ErrorKind,
    options::QueueDeclareOptions,
    types::{FieldTable, ShortString},
};
use parking_lot::Mutex;

use super::{
    Broker, BrokerError, Consumer, Depth, Keeper, Message, Unconfirmed,
    topology::{Bindings, Queue, Topology},
};
use crate::runtime::outage::{OpenError, TaskError};
pub use addresses::Addresses;
pub use census::{QueueCount, census};
use dialer::Dialer;
use link::Link;
use namespace::Namespace;
pub use owner::Owner;
pub use release::release;

/// The timeout for each broker operation, once connected.
const OPERATION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct RabbitBroker {
    /// A memory or disk alarm stops all writes on a connection that publishes, acks included, so
    /// consuming has a connection of its own.
    publishing: Link,
    consuming: Link,
    queues: HashMap<String, Arc<QueueState>>,
    topology: Topology,
    rebinder: restore::Rebinder,
}

/// What this node tracks about a queue because RabbitMQ does not report it.
#[derive(Default)]
struct QueueState {
    /// The deliveries that this node holds unacked, which RabbitMQ's count leaves out.
    unacked: AtomicU64,
    sizes: Mutex<sizes::Sizes>,
    /// The queue's messages are so large that its consumer uses a reduced prefetch.
    has_large_messages: AtomicBool,
}

impl From<OpenError> for BrokerError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Unreachable(cause) | OpenError::Locked(cause) => Self::Unavailable(cause),
            OpenError::Refused(cause) => Self::Denied(cause),
            OpenError::OtherLog(cause) => Self::OtherLog(cause),
        }
    }
}

impl From<lapin::Error> for BrokerError {
    fn from(error: lapin::Error) -> Self {
        Self::Unavailable(format!("RabbitMQ: {error}"))
    }
}

const NOT_FOUND: u16 = 404;
const PRECONDITION_FAILED: u16 = 406;

fn reply_code(error: &lapin::Error) -> Option<u16> {
    match error.kind() {
        ErrorKind::ProtocolError(refusal) => Some(refusal.get_id()),
        _ => None,
    }
}

/// RabbitMQ refuses a connection or a queue over one of its limits with the code of a wrong vhost or
/// of other arguments, so only the text tells them apart.
fn is_over_limit(error: &lapin::Error) -> bool {
    let ErrorKind::ProtocolError(refusal) = error.kind() else { return false };
    let text = refusal.get_message().as_str();
    text.contains(" limit ") && (text.contains(" is reached") || text.contains(" has reached"))
}

/// A name or a routing key, which AMQP limits to 255 bytes.
fn short(text: &str) -> lapin::Result<ShortString> {
    ShortString::try_new(text).map_err(|error| std::io::Error::other(error.to_string()).into())
}

async fn with_timeout<T>(
    work: impl Future<Output = Result<T, BrokerError>>,
) -> Result<T, BrokerError> {
    let timed_out =
        || BrokerError::Unavailable(format!("RabbitMQ gave no answer in {OPERATION_TIMEOUT:?}"));
    tokio::time::timeout(OPERATION_TIMEOUT, work).await.unwrap_or_else(|_| Err(timed_out()))
}

async fn inspect_queue(link: &Link, queue: &str) -> Result<lapin::Queue, BrokerError> {
    let channel = link.borrow_channel().await?;
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let found = link.check(
        channel.queue_declare(link.names().name(queue)?, passive, FieldTable::default()).await,
    )?;
    channel.give_back();
    Ok(found)
}

impl RabbitBroker {
    /// Connects, claims the vhost for `owner`, and declares the topology.
    pub async fn open(
        addresses: Addresses,
        topology: Topology,
        owner: Option<Owner>,
    ) -> Result<Self, OpenError> {
        let dialer = Dialer::new("consuming", addresses).declaring(topology.clone(), owner);
        let broker = Self {
            publishing: Link::new(dialer.also_for("publishing")),
            consuming: Link::new(dialer),
            queues: topology.queues.iter().map(|q| (q.name.clone(), Arc::default())).collect(),
            rebinder: restore::Rebinder::of(&topology.queues),
            topology,
        };
        let connection = broker.consuming.connection().await?;
        let unbound =
            declare::unbind_stale(&connection, broker.names(), &broker.topology.queues).await;
        unbound.map_err(|error| OpenError::Unreachable(format!("RabbitMQ: {error}")))?;
        broker.publishing.connection().await?;
        Ok(broker)
    }

    fn names(&self) -> &Namespace {
        self.consuming.names()
    }

    fn queue(&self, name: &str) -> Arc<QueueState> {
        self.queues.get(name).cloned().unwrap_or_default()
    }
}

#[async_trait]
impl Broker for RabbitBroker {
    async fn publish(&self, messages: &[Message]) -> Result<(), Unconfirmed> {
        self.publish_in_windows(messages).await
    }

    fn is_exclusive(&self) -> bool {
        false
    }

    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError> {
        with_timeout(self.open_consumer(queue, prefetch)).await
    }

    async fn depth(&self, queue: &str) -> Result<Depth, BrokerError> {
        let state = self.queue(queue);
        let published = state.sizes.lock().published_so_far();
        let found = with_timeout(inspect_queue(&self.consuming, queue)).await?;
        let messages = u64::from(found.message_count()) + state.unacked.load(Relaxed);
        let bytes = state.sizes.lock().estimate(messages, published);
        Ok(Depth { messages, bytes, consumers: found.consumer_count() as usize })
    }

    async fn delayed(&self, queue: &str) -> Result<u64, BrokerError> {
        let (known, mut messages) =
            (self.topology.queues.iter().filter(|known| known.name == queue), 0);
        for delay in known.flat_map(|known| &known.retry_delays) {
            let found =
                with_timeout(inspect_queue(&self.consuming, &declare::retry_queue(queue, *delay)))
                    .await?;
            messages += u64::from(found.message_count());
        }
        Ok(messages)
    }

    async fn ready(&self) -> Result<(), BrokerError> {
        with_timeout(self.publishing.unblocked_connection()).await.map(drop)
    }

    async fn check_writable(&self) -> Result<(), BrokerError> {
        self.publish(&[Message::empty_pack()]).await.map_err(|failure| failure.error)
    }

    async fn restore_topology(&self, declared: &Bindings) -> Result<(), BrokerError> {
        with_timeout(self.restore(declared)).await
    }

    async fn retire_queue(&self, queue: &Queue, keeper: &dyn Keeper) -> Result<(), TaskError> {
        self.retire(queue, keeper).await
    }

    async fn close(&self) {
        tokio::join!(self.publishing.close(), self.consuming.close());
    }
}
