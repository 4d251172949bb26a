//! Dead letters: moved from their queue into the store, where they can be listed, replayed and
//! discarded.

mod archive;
mod routes;

use std::sync::Arc;

use crate::{
    broker::{Broker, Destination, Message, Properties},
    http::Problem,
    metrics::Metrics,
    storage::{DeadLetter, DeadLetterStore},
};

pub struct DeadLetters {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn DeadLetterStore>,
    pub metrics: Arc<Metrics>,
    /// The queues that a letter can go back to.
    pub queues: Vec<String>,
}

/// Kept among a letter's headers, so that a pack that the broker dead-lettered is one again.
const CONTENT_TYPE: &str = "content-type";

impl DeadLetters {
    /// Sends each letter back to its own queue, with a fresh retry budget. A letter is only removed
    /// once the broker has it, so a replay that dies halfway repeats some and loses none.
    async fn replay(&self, letters: Vec<DeadLetter>) -> Result<(), Problem> {
        let ids = letters.iter().map(|letter| letter.id).collect();
        let message = |DeadLetter { id, queue, mut headers, body, .. }| {
            let content_type = headers.remove(CONTENT_TYPE);
            let properties =
                Properties { content_type, message_id: Some(id.into()), retry_count: 0, headers };
            Message { destination: Destination::Queue(queue), properties, body }
        };
        self.broker.publish(&letters.into_iter().map(message).collect::<Vec<_>>()).await?;
        self.store.remove_letters(ids).await?;
        Ok(())
    }
}
