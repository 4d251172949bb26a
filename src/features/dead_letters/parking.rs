//! Parking a message is a confirmed publish to the dead-letter exchange, with the reason in
//! headers.

use bytes::Bytes;
use uuid::Uuid;

use crate::{
    broker::{Destination, Message, Properties, topology::subscriber_queue},
    event::{excerpt, time},
    storage::DeadLetter,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// It can never work as it is.
    Invalid,
    /// Its id is already stored with different content.
    IdConflict,
    RetriesExhausted,
    /// Handling it panicked.
    Defect,
    /// Storing it, or comparing it with the stored event, hit damaged data.
    Damaged,
    /// Someone has told its subscriber to go on without it.
    Skipped,
    /// A worker has asked for it to be parked.
    Rejected,
}

impl Reason {
    pub const ALL: [Self; 7] = [
        Self::Invalid,
        Self::IdConflict,
        Self::RetriesExhausted,
        Self::Defect,
        Self::Damaged,
        Self::Skipped,
        Self::Rejected,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Invalid => "invalid",
            Self::IdConflict => "id_conflict",
            Self::RetriesExhausted => "retries_exhausted",
            Self::Defect => "defect",
            Self::Damaged => "damaged",
            Self::Skipped => "skipped",
            Self::Rejected => "rejected",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Parking {
    pub reason: Reason,
    pub error: String,
    pub attempts: u32,
}

impl Parking {
    pub const QUEUE: &str = "x-queue";
    pub const REASON: &str = "x-reason";
    pub const ERROR: &str = "x-error";
    pub const ATTEMPTS: &str = "x-attempts";
    /// A time-ordered id, so it also records when the message was parked.
    pub const LETTER_ID: &str = "x-letter-id";

    /// All of a message's headers must fit into one AMQP frame.
    const MAX_ERROR_BYTES: usize = 2000;

    /// The message that parks `body`, which failed in `queue`.
    pub fn message(&self, queue: &str, properties: Properties, body: Bytes) -> Message {
        let error = &self.error[..self.error.floor_char_boundary(Self::MAX_ERROR_BYTES)];
        let properties = properties
            .with(Self::QUEUE, Some(queue))
            .with(Self::REASON, Some(self.reason.as_str()))
            .with(Self::ERROR, Some(error))
            .with(Self::ATTEMPTS, Some(self.attempts))
            .with(Self::LETTER_ID, Some(Uuid::now_v7()));
        Message { destination: Destination::Dead(queue.into()), properties, body }
    }

    /// The letter of a webhook or of workers, which is written straight into the store.
    pub fn letter(&self, subscriber: &str, id: Uuid, body: Bytes) -> DeadLetter {
        DeadLetter {
            id: Uuid::now_v7(),
            queue: subscriber_queue(subscriber),
            reason: self.reason.as_str().into(),
            error: excerpt(&self.error, Self::MAX_ERROR_BYTES).into(),
            attempts: self.attempts,
            parked_at: time::now(),
            headers: [(DeadLetter::SUBSCRIBER_ID.into(), id.into())].into(),
            body,
        }
    }

    /// Logs the parking, within the caller's span.
    pub fn log(&self, seq: Option<u64>) {
        let Self { reason, error, attempts } = self;
        tracing::warn!(seq, reason = reason.as_str(), error, attempts, "parked");
    }

    /// The error for [`Reason::Defect`].
    pub fn describe_panic(panic: &(dyn std::any::Any + Send)) -> String {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        format!(
            "panicked: {}",
            text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
        )
    }
}
