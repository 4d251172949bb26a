//! The queues between the planes: one trait, the topology as data, and two implementations.

mod consumer;
mod depth;
pub mod embedded;
mod message;
mod parking;
pub mod rabbitmq;
pub mod topology;

use async_trait::async_trait;

use crate::outage::TaskError;
pub use consumer::{Consumer, Delivery};
pub use depth::{BacklogLimit, Depth};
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
    /// The broker answers, and will not do it until someone changes something.
    #[error("the broker refuses: {0}")]
    Denied(String),
    /// The vhost has been given to another log.
    #[error("{0}")]
    OtherLog(String),
    /// Nothing is wrong: consume anew.
    #[error("the consumer has ended, to take another number of messages at once")]
    Resized,
}

impl From<BrokerError> for TaskError {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Unavailable(_) | BrokerError::Rejected => Self::Outage(error.to_string()),
            BrokerError::Denied(_) => Self::Blocked(error.to_string()),
            BrokerError::OtherLog(_) => Self::Fatal(error.to_string()),
            BrokerError::Resized => Self::Restart,
        }
    }
}

impl From<Unconfirmed> for TaskError {
    fn from(unconfirmed: Unconfirmed) -> Self {
        unconfirmed.error.into()
    }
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

    /// Delivers at least once, in the queue's order, with at most `prefetch` unsettled, and
    /// with fewer where they are well above 1 MiB each.
    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError>;

    async fn depth(&self, queue: &str) -> Result<Depth, BrokerError>;

    /// Whether a publish could be tried now.
    async fn ready(&self) -> Result<(), BrokerError>;

    /// Whether a sender's events would be queued now. It may leave an empty message in the work queue.
    async fn check_writable(&self) -> Result<(), BrokerError>;

    /// Puts back what has been removed of the topology. A subscriber is left alone if `declared`
    /// gives it other bindings, since a node with a newer configuration has then started.
    async fn restore_topology(&self, declared: &topology::Bindings) -> Result<(), BrokerError>;

    async fn close(&self);
}
