//! The stored form of a message that could not be handled, and the store trait for it.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Order, Result};

/// Its serialized form is a line of a backup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeadLetter<Body = Bytes> {
    /// Time-ordered, and new for each parking, so that a replay that fails makes a new letter.
    pub id: Uuid,
    pub queue: String,
    pub reason: String,
    pub error: String,
    pub attempts: u32,
    pub parked_at: Timestamp,
    /// The headers that a replay restores on the message.
    pub headers: BTreeMap<String, String>,
    pub body: Body,
}

impl<Body> DeadLetter<Body> {
    pub fn with_body<Other>(self, body: Other) -> DeadLetter<Other> {
        let Self { id, queue, reason, error, attempts, parked_at, headers, .. } = self;
        DeadLetter { id, queue, reason, error, attempts, parked_at, headers, body }
    }
}

impl DeadLetter {
    /// This header lets a pack that the broker dead-lettered be replayed as a pack.
    pub const CONTENT_TYPE: &str = "content-type";
    /// This header keeps a later subscriber of the same name from getting the letter.
    pub const SUBSCRIBER_ID: &str = "x-subscriber-id";

    /// Whether its body is a whole message of the work queue.
    pub fn is_pack(&self) -> bool {
        self.headers
            .get(Self::CONTENT_TYPE)
            .is_some_and(|given| given == crate::event::pack::CONTENT_TYPE)
    }

    /// The id of the webhook or the workers that parked it. Letters of format 2 have none.
    pub fn subscriber_id(&self) -> Option<Uuid> {
        self.headers.get(Self::SUBSCRIBER_ID)?.parse().ok()
    }

    pub fn size(&self) -> usize {
        256 + self.error.len() + self.body.len()
    }
}

/// Selects the letters that meet every condition given.
#[derive(Clone, Debug, Default)]
pub struct LetterQuery {
    pub id: Option<Uuid>,
    pub queue: Option<String>,
    pub reason: Option<String>,
    pub after: Option<Uuid>,
    pub before: Option<Uuid>,
}

#[async_trait]
pub trait DeadLetterStore: Send + Sync {
    /// Skips the ids that are already stored.
    async fn add_letters(&self, letters: Vec<DeadLetter>) -> Result<()>;

    async fn letters(
        &self,
        query: &LetterQuery,
        order: Order,
        limit: usize,
    ) -> Result<Vec<DeadLetter>>;

    /// The first ids of the letters that `query` selects, oldest first.
    async fn letter_ids(&self, query: &LetterQuery, limit: usize) -> Result<Vec<Uuid>>;

    /// Returns how many letters were removed.
    async fn remove_letters(&self, ids: Vec<Uuid>) -> Result<u64>;

    async fn count_letters(&self, query: &LetterQuery) -> Result<u64>;
}

impl dyn DeadLetterStore + '_ {
    /// Removes one page of the letters that `query` selects. Returns how many it removed, or `None`
    /// if none is left.
    pub async fn remove_letter_page(&self, query: &LetterQuery) -> Result<Option<u64>> {
        let ids = self.letter_ids(query, 500).await?;
        if ids.is_empty() { Ok(None) } else { self.remove_letters(ids).await.map(Some) }
    }
}
