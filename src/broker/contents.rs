//! Reading queues without consuming them, for a backup.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use bytes::Bytes;

use super::Properties;
use crate::storage::StoreError;

#[derive(Clone)]
pub struct QueuedMessage {
    /// Increases in publish order, across all queues.
    pub id: u64,
    pub queue: String,
    pub properties: Properties,
    pub body: Bytes,
}

/// Only queues that are kept in the store can be read like this.
#[async_trait]
pub trait QueueContents: Send + Sync {
    /// The range from the lowest to the highest message id, across all queues.
    async fn message_ids(&self) -> Result<RangeInclusive<u64>, StoreError>;

    /// One page of the messages in all queues.
    async fn messages(
        &self,
        ids: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<QueuedMessage>, StoreError>;
}
