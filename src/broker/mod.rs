//! The queues between the planes: one trait, the topology as data, and two implementations.

mod consumer;
pub mod embedded;
mod message;
mod parking;
pub mod rabbitmq;
pub mod topology;

use async_trait::async_trait;

pub use consumer::{Consumer, Delivery};
pub use message::{Destination, Message, Properties};
pub use parking::{Parking, Reason};

#[derive(Clone, Debug, thiserror::Error)]
pub enum BrokerError {
    /// Try again later. A message may or may not have been queued.
    #[error("the broker is unavailable: {0}")]
    Unavailable(String),
    /// Other queues that the message is routed to may have taken it.
    #[error("the broker rejected a message, as it does when a queue that is bound to it is full")]
    Rejected,
}

/// A publish that did not go through whole.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct Unconfirmed {
    /// How many messages, from the first on, are known to be queued.
    pub confirmed: usize,
    pub error: BrokerError,
}

#[async_trait]
pub trait Broker: Send + Sync {
    /// Queues the messages in order. `Ok` means that each is durable in every queue that it is
    /// routed to, and that only facts went to no queue at all.
    async fn publish(&self, messages: &[Message]) -> Result<(), Unconfirmed>;

    /// How many publishes at once serve many small requests best.
    fn publishes_in_flight(&self) -> usize;

    /// Delivers at least once, in the queue's order, with at most `prefetch` unsettled.
    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError>;

    /// The messages that are waiting or in this node's hands.
    async fn depth(&self, queue: &str) -> Result<u64, BrokerError>;

    /// Whether a publish could be tried now.
    async fn ready(&self) -> Result<(), BrokerError>;

    async fn close(&self);
}
