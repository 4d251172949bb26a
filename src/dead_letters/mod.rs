//! Dead letters: moved from their queue into the store, where they can be listed, replayed and
//! discarded.

mod archive;
mod replay;
mod routes;

use std::sync::Arc;

use tokio::sync::Mutex;

use crate::{
    broker::{BacklogLimit, Broker},
    metrics::Metrics,
    storage::DeadLetterStore,
};

pub struct DeadLetters {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn DeadLetterStore>,
    pub metrics: Arc<Metrics>,
    /// The queues that a letter can go back to.
    pub queues: Vec<String>,
    pub backlog_limit: BacklogLimit,
    /// One letter can be 15 MiB, so requests read them in turn.
    pub reading: Mutex<()>,
}

/// Kept among a letter's headers, so that a pack that the broker dead-lettered is one again.
const CONTENT_TYPE: &str = "content-type";
