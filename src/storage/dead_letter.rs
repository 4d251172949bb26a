//! A message that could not be handled, as it is kept.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Serialised, it is a line of a backup.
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
    /// What a replay gives back to the message.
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
