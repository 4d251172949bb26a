//! Dead letters: messages that are parked, and then moved from their queue into the store, where
//! they can be listed, replayed and discarded.

mod archive;
mod parking;
mod replay;
mod retention;
mod routes;

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::{
    broker::{BacklogLimit, Broker, roll_call::BeforeAnswer},
    features::subscribers::Subscribers,
    runtime::metrics::Metrics,
    storage::Store,
};
pub use archive::letter;
pub use parking::{Parking, Reason};
pub use replay::ReplayOutcome;
pub use retention::LetterRetention;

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
