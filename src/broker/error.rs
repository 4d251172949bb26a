//! How a broker fails, by whether trying again can help.

use crate::runtime::outage::TaskError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum BrokerError {
    /// Try again later. A message may or may not have been queued.
    #[error("the broker is unavailable: {0}")]
    Unavailable(String),
    /// Other queues that the message is routed to may have taken it.
    #[error("the broker rejected a message, as it does when a queue that is bound to it is full")]
    Rejected,
    /// The broker is reachable, but refuses the operation until an operator fixes the cause.
    #[error("the broker refuses: {0}")]
    Denied(String),
    /// Try again later. The broker confirms senders' events only once they are in the log, and
    /// these may or may not be.
    #[error("the events cannot be stored: {0}")]
    NotStored(String),
    /// The vhost now belongs to another log.
    #[error("{0}")]
    OtherLog(String),
    /// Not a failure: the consumer ended to change its prefetch. Open a new one.
    #[error("the consumer has ended, to take another number of messages at once")]
    Resized,
}

impl From<BrokerError> for TaskError {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Unavailable(_) | BrokerError::NotStored(_) | BrokerError::Rejected => {
                Self::Outage(error.to_string())
            }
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

/// A publish that failed, possibly after some of its messages were queued.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct Unconfirmed {
    /// How many leading messages are known to be queued.
    pub confirmed: usize,
    pub error: BrokerError,
}
