//! Messages to publish, with their destinations and properties.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::topology::{DEAD_EXCHANGE, FACTS_EXCHANGE, WORK_EXCHANGE};
use crate::event::{Arrival, Draft, json, pack, time};

#[derive(Clone, Debug)]
pub struct Message {
    pub destination: Destination,
    pub properties: Properties,
    pub body: Bytes,
}

impl Message {
    /// A work queue message that holds no events.
    pub fn empty_pack() -> Self {
        Self { destination: Destination::Work, properties: Properties::pack(), body: Bytes::new() }
    }
}

/// A message of senders' events, with what ingestion has already made of them.
pub struct NewWork {
    pub message: Message,
    /// One for each of the first events in the message. The others have to be parsed again.
    pub drafts: Vec<Draft>,
}

#[derive(Clone, Debug)]
pub enum Destination {
    Work,
    /// Every queue that is bound to this routing key. There may be none.
    Facts(String),
    /// The dead-letter queue. Holds the name of the queue that the message failed in.
    Dead(String),
    /// This queue, and no other.
    Queue(String),
    /// The back of this queue, after one of the delays that the topology gives it.
    Delayed(String, Duration),
}

impl Destination {
    /// The exchange and routing key. The unnamed exchange routes to the queue that the key names.
    pub(super) fn address(&self) -> (&'static str, &str) {
        match self {
            Self::Work => (WORK_EXCHANGE, "events.packed"),
            Self::Facts(key) => (FACTS_EXCHANGE, key),
            Self::Dead(queue) => (DEAD_EXCHANGE, queue),
            Self::Queue(queue) | Self::Delayed(queue, _) => ("", queue),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Properties {
    pub content_type: Option<String>,
    pub message_id: Option<String>,
    /// How many attempts have failed: the header `x-retry-count`.
    pub retry_count: u32,
    pub headers: BTreeMap<String, String>,
}

impl Properties {
    /// The W3C trace context of the request that caused the message.
    pub const TRACEPARENT: &str = "traceparent";
    /// When the event in the message first reached us.
    pub const RECEIVED_AT: &str = "x-received-at";
    /// Who sent the event in the message, as JSON.
    pub const SENDER: &str = "x-throughline-sender";
    /// The id to use if the event in the message has none.
    pub const EVENT_ID: &str = "x-event-id";
    /// The id of an event that should be stored before those in the message.
    pub const FOLLOWS: &str = "x-follows";

    pub fn pack() -> Self {
        let (content_type, id) = (pack::CONTENT_TYPE.into(), uuid::Uuid::now_v7().into());
        Self { content_type: Some(content_type), message_id: Some(id), ..Self::default() }
    }

    pub fn json() -> Self {
        Self { content_type: Some("application/json".into()), ..Self::default() }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn with_arrival(self, arrival: &Arrival) -> Self {
        self.with(Self::RECEIVED_AT, Some(arrival.at))
            .with(Self::TRACEPARENT, arrival.traceparent.as_ref())
            .with(Self::SENDER, arrival.sender.if_known().map(json::to_string))
    }

    /// Reads what [`Self::with_arrival`] wrote. Another program's message has arrived just now.
    pub fn arrival(headers: &BTreeMap<String, String>) -> Arrival {
        let header = |name| headers.get(name).map(String::as_str);
        let at = header(Self::RECEIVED_AT).and_then(time::parse).unwrap_or_else(time::now);
        let sender = header(Self::SENDER).and_then(|sender| serde_json::from_str(sender).ok());
        Arrival::new(at, header(Self::TRACEPARENT)).sent_by(sender)
    }

    pub fn with(mut self, name: &str, value: Option<impl ToString>) -> Self {
        self.headers.extend(value.map(|value| (name.to_owned(), value.to_string())));
        self
    }
}
