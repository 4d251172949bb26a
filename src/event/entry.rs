//! An event, and the entry that it becomes in the log.

use std::{
    str::FromStr,
    sync::{Arc, OnceLock},
};

use bytestring::ByteString;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::json::{self, Json, JsonRef};

/// A position in the log: 1, 2, 3… in commit order. Zero is "before the first".
pub type Seq = u64;

/// A text that is usually short enough to need no allocation.
pub type Label = compact_str::CompactString;

/// The highest seq that a store can hold, with room to add one.
pub const MAX_SEQ: Seq = i64::MAX as Seq - 1;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub id: Uuid,
    #[schema(value_type = String, format = DateTime)]
    pub timestamp: Timestamp,
    #[schema(value_type = String)]
    pub source: Label,
    #[serde(rename = "type")]
    #[schema(value_type = String)]
    pub type_name: Label,
    #[schema(value_type = Object)]
    pub payload: Json,
    /// The sender's other top-level members.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    pub attributes: Option<Json>,
}

impl Event {
    pub fn attributes(&self) -> JsonRef<'_> {
        self.attributes.as_ref().map_or(JsonRef::EMPTY_OBJECT, Json::view)
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Classification {
    #[default]
    Normal,
    Warning,
    Critical,
}

impl Classification {
    pub const ALL: [Self; 3] = [Self::Normal, Self::Warning, Self::Critical];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Normal => "normal",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

impl FromStr for Classification {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|known| known.as_str() == text);
        known.ok_or("must be normal, warning or critical")
    }
}

/// What the pipeline adds to an event.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Processed {
    #[schema(value_type = String, format = DateTime)]
    pub received_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    pub enriched_at: Timestamp,
    pub classification: Classification,
    #[schema(value_type = Vec<String>)]
    pub tags: Vec<Label>,
    /// What the event is about.
    #[schema(required, value_type = Option<String>)]
    pub subject: Option<Label>,
    /// The W3C trace context of the request that brought the event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub traceparent: Option<Arc<str>>,
    /// The name of the key that sent it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub sent_by: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[schema(required = false)]
    pub erased: bool,
    /// Of an erased entry: the size with which the log's totals count it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub former_size: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    #[schema(value_type = u64)]
    seq: Seq,
    pub raw: Event,
    pub processed: Processed,
    #[serde(skip)]
    pub(super) json: OnceLock<ByteString>,
}

/// The short values of an entry that many others share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Labels<'a> {
    pub type_name: &'a str,
    pub source: &'a str,
    pub classification: Classification,
    pub tags: &'a [Label],
}

/// An entry serialised as the JSON that readers receive.
pub struct EntryJson {
    pub seq: Seq,
    pub text: ByteString,
}

impl Entry {
    pub fn new(seq: Seq, raw: Event, processed: Processed) -> Self {
        Self { seq, raw, processed, json: OnceLock::new() }
    }

    /// Reads what [`Self::json`] wrote.
    pub fn from_json(text: String) -> serde_json::Result<Self> {
        let entry = serde_json::from_str(&text)?;
        Ok(Self { json: ByteString::from(text).into(), ..entry })
    }

    pub fn seq(&self) -> Seq {
        self.seq
    }

    pub fn labels(&self) -> Labels<'_> {
        let Processed { classification, tags, .. } = &self.processed;
        Labels {
            type_name: &self.raw.type_name,
            source: &self.raw.source,
            classification: *classification,
            tags,
        }
    }

    pub fn renumber(&mut self, seq: Seq) {
        self.seq = seq;
        self.json.take();
    }

    pub fn to_json(&self) -> EntryJson {
        EntryJson { seq: self.seq, text: self.json().clone() }
    }

    /// What is left of it after an erasure.
    pub fn erased(&self) -> Self {
        let (
            Event { id, timestamp, type_name, .. },
            Processed { received_at, enriched_at, classification, .. },
        ) = (self.raw.clone(), &self.processed);
        let payload = JsonRef::EMPTY_OBJECT.to_owned();
        let raw =
            Event { id, timestamp, source: "erased".into(), type_name, payload, attributes: None };
        let processed = Processed {
            received_at: *received_at,
            enriched_at: *enriched_at,
            classification: *classification,
            erased: true,
            former_size: Some(self.counted_size() as u32),
            ..Processed::default()
        };
        Self::new(self.seq, raw, processed)
    }

    /// Stored totals are sums of this, so it never changes.
    pub fn counted_size(&self) -> usize {
        self.processed.former_size.map_or_else(|| self.size(), |size| size as usize)
    }

    /// Estimates the length of [`Self::json`] without serialising.
    pub fn size(&self) -> usize {
        let (raw, processed) = (&self.raw, &self.processed);
        let texts = [&raw.source, &raw.type_name].into_iter().chain(&processed.tags);
        let texts: usize = texts.chain(&processed.subject).map(Label::len).sum();
        280 + texts + raw.payload.view().get().len() + raw.attributes().get().len()
    }
}

/// A classified event that has not been given a seq yet.
#[derive(Clone, Debug)]
pub struct Draft {
    pub entry: Entry,
    /// False if the timestamp defaulted to the arrival time, which differs on each resend.
    pub dated_by_sender: bool,
    /// It came from a webhook provider, whose redeliveries may differ in anything but their id.
    pub is_inbound: bool,
}

impl Draft {
    /// An event that Throughline writes itself.
    pub fn own(
        id: Uuid,
        timestamp: Timestamp,
        type_name: &str,
        payload: &impl Serialize,
    ) -> serde_json::Result<Self> {
        let payload = Json::parse(json::to_string(payload))?;
        let event = Event {
            id,
            timestamp,
            source: "throughline".into(),
            type_name: type_name.into(),
            payload,
            attributes: None,
        };
        let now = super::time::now();
        let processed = Processed {
            received_at: now,
            enriched_at: now,
            tags: vec![type_name.into()],
            ..Processed::default()
        };
        Ok(Self {
            entry: Entry::new(0, event, processed),
            dated_by_sender: true,
            is_inbound: false,
        })
    }

    /// Whether every field that the sender supplied equals that of `stored`, as JSON values.
    pub fn is_duplicate_of(&self, stored: &Entry) -> bool {
        // There is nothing to compare with, and a resend must not bring the content back as a conflict.
        if stored.processed.erased {
            return true;
        }
        let (sent, stored) = (&self.entry.raw, &stored.raw);
        if self.is_inbound {
            return sent.source == stored.source;
        }
        (!self.dated_by_sender || sent.timestamp == stored.timestamp)
            && sent.source == stored.source
            && sent.type_name == stored.type_name
            && sent.payload.view() == stored.payload.view()
            && sent.attributes() == stored.attributes()
    }
}

#[cfg(test)]
pub(crate) fn example(payload: serde_json::Value) -> Entry {
    let time = "2026-01-01T00:00:00Z";
    let entry = serde_json::json!({
        "seq": 1,
        "raw": { "id": Uuid::nil(), "timestamp": time, "source": "s", "type": "t", "payload": payload },
        "processed": { "receivedAt": time, "enrichedAt": time, "classification": "normal", "tags": [], "subject": null },
    });
    Entry::from_json(entry.to_string()).unwrap()
}
