//! The queues between the planes: one trait, the topology as data, and two implementations.

mod confirmation;
mod consumer;
mod contents;
mod depth;
pub mod embedded;
mod error;
mod message;
pub mod rabbitmq;
pub mod roll_call;
pub mod topology;

use async_trait::async_trait;

use crate::runtime::outage::TaskError;
pub use confirmation::Confirmation;
pub use consumer::{Consumer, Delivery, Keeper};
pub use contents::{QueueContents, QueuedMessage};
pub use depth::{BacklogLimit, Depth};
pub use error::{BrokerError, Unconfirmed};
pub use message::{Destination, Message, NewWork, Properties};
use topology::{DEAD_QUEUE, Queue, WORK_QUEUE};

#[async_trait]
pub trait Broker: Send + Sync {
    /// Queues the messages in order. `Ok` means that each is durable in every
    /// queue that it is routed to. Only a fact may be routed to no queue at all.
    async fn publish(&self, messages: &[Message]) -> Result<(), Unconfirmed>;

    /// Like [`Self::publish`], for events whose senders wait for the outcome. An exclusive broker
    /// hands them to the consumer in memory, drafts included, and returns once that has acked them.
    async fn publish_work(&self, work: Vec<NewWork>) -> Result<(), BrokerError> {
        let messages: Vec<_> = work.into_iter().map(|work| work.message).collect();
        self.publish(&messages).await.map_err(|failure| failure.error)
    }

    /// False only if a fact with this routing key is sure to reach no queue.
    fn may_route_fact(&self, _key: &str) -> bool {
        true
    }

    /// Delivers at least once, in queue order, with at most `prefetch` deliveries unsettled, or
    /// fewer if the messages are well above 1 MiB each.
    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError>;

    /// Whether no other node can consume these queues.
    fn is_exclusive(&self) -> bool;

    async fn depth(&self, queue: &str) -> Result<Depth, BrokerError>;

    /// How many messages wait to return to this queue after a delay.
    async fn delayed(&self, queue: &str) -> Result<u64, BrokerError>;

    /// Whether a publish could be tried now.
    async fn ready(&self) -> Result<(), BrokerError>;

    /// Whether a sender's events would be queued now. It may leave an empty message in the work
    /// queue.
    async fn check_writable(&self) -> Result<(), BrokerError>;

    /// Recreates any part of the topology that has been removed. A subscriber is skipped if
    /// `declared` gives it different bindings, since that means a node with a newer configuration
    /// has started.
    async fn restore_topology(&self, declared: &topology::Bindings) -> Result<(), BrokerError>;

    /// Gives `keeper` what waits in a queue that is no longer in the topology, or in its delay
    /// queues, and then deletes them. What is routed to the queue meanwhile may be dropped.
    async fn retire_queue(&self, queue: &Queue, keeper: &dyn Keeper) -> Result<(), TaskError>;

    async fn close(&self);
}

impl dyn Broker + '_ {
    /// The work queue's depth. Its bytes include the rejected events in the dead-letter queue.
    pub async fn backlog(&self) -> Result<Depth, BrokerError> {
        let (work, dead) = tokio::try_join!(self.depth(WORK_QUEUE), self.depth(DEAD_QUEUE))?;
        Ok(Depth { bytes: work.bytes + dead.bytes, ..work })
    }
}
