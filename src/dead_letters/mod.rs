//! Dead letters: messages that are parked, and then moved from their queue into the store, where
//! they can be listed, replayed and discarded.

mod archive;
mod parking;
mod replay;
mod retention;
mod routes;
mod store;

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::{
    broker::{BacklogLimit, Broker},
    metrics::Metrics,
    roll_call::BeforeAnswer,
    storage::Store,
    subscribers::Subscribers,
};
pub use parking::{Parking, Reason};
pub use replay::ReplayOutcome;
pub use retention::LetterRetention;
pub use store::{DeadLetter, DeadLetterStore, LetterQuery};

pub struct DeadLetters {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn Store>,
    pub before_answer: Arc<dyn BeforeAnswer>,
    pub subscribers: Arc<Subscribers>,
    pub metrics: Arc<Metrics>,
    /// The queues that a letter can go back to.
    pub queues: Vec<String>,
    pub backlog_limit: BacklogLimit,
    /// One letter can be 15 MiB, so only one request at a time reads letters.
    pub reading: Mutex<()>,
}

/// Stored among a letter's headers, so that a pack that the broker dead-lettered is replayed as a
/// pack.
const CONTENT_TYPE: &str = "content-type";
/// Stored among a letter's headers, so that a later subscriber of the same name does not get it.
const SUBSCRIBER_ID: &str = "x-subscriber-id";
