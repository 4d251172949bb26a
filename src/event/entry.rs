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

use super::{
    json::{self, Json, JsonRef},
    time,
};

/// A position in the log: 1, 2, 3… in commit order. Zero is "before the first".
pub type Seq = u64;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub id: Uuid,
    #[schema(value_type = String, format = DateTime)]
    pub timestamp: Timestamp,
    pub source: String,
    #[serde(rename = "type")]
    pub type_name: String,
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
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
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
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Processed {
    #[schema(value_type = String, format = DateTime)]
    pub received_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    pub enriched_at: Timestamp,
    pub classification: Classification,
    pub tags: Vec<String>,
    /// What the event is about.
    #[schema(required)]
    pub subject: Option<String>,
    /// The W3C trace context of the request that brought the event.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub traceparent: Option<Arc<str>>,
}

/// When a request came in, and as part of which trace.
#[derive(Clone, Debug, PartialEq)]
pub struct Arrival {
    pub at: Timestamp,
    pub traceparent: Option<Arc<str>>,
}

impl Arrival {
    /// A malformed `traceparent` is ignored, as W3C Trace Context asks.
    pub fn new(at: Timestamp, traceparent: Option<&str>) -> Self {
        let well_formed = |text: &&str| {
            text.split('-').map(str::len).eq([2, 32, 16, 2])
                && text.bytes().all(|byte| matches!(byte, b'-' | b'0'..=b'9' | b'a'..=b'f'))
        };
        Self { at, traceparent: traceparent.filter(well_formed).map(Arc::from) }
    }

    pub fn now(traceparent: Option<&str>) -> Self {
        Self::new(time::now(), traceparent)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    #[schema(value_type = u64)]
    seq: Seq,
    pub raw: Event,
    pub processed: Processed,
    #[serde(skip)]
    frame: OnceLock<ByteString>,
}

/// An entry as a frame of the feed.
pub struct Framed {
    pub seq: Seq,
    pub text: ByteString,
}

impl Framed {
    /// From what [`Entry::json`] wrote.
    pub fn new(seq: Seq, json: &str) -> Self {
        Self { seq, text: [FRAME_OPENING, json, "}"].concat().into() }
    }
}

const FRAME_OPENING: &str = r#"{"type":"event","data":"#;

impl Entry {
    pub fn new(seq: Seq, raw: Event, processed: Processed) -> Self {
        Self { seq, raw, processed, frame: OnceLock::new() }
    }

    /// Reads what [`Self::json`] wrote.
    pub fn from_json(text: &str) -> serde_json::Result<Self> {
        let entry: Self = serde_json::from_str(text)?;
        Ok(Self { frame: Framed::new(entry.seq, text).text.into(), ..entry })
    }

    pub fn seq(&self) -> Seq {
        self.seq
    }

    pub fn renumber(&mut self, seq: Seq) {
        self.seq = seq;
        self.frame.take();
    }

    /// The entry as a frame of the feed. It is serialised once, for the store and all clients.
    pub fn frame(&self) -> &ByteString {
        self.frame.get_or_init(|| {
            let mut frame = json::write_after(FRAME_OPENING, self.size() + 64, self);
            frame.push('}');
            frame.into()
        })
    }

    pub fn framed(&self) -> Framed {
        Framed { seq: self.seq, text: self.frame().clone() }
    }

    pub fn json(&self) -> &str {
        let frame = self.frame();
        &frame[FRAME_OPENING.len()..frame.len() - 1]
    }

    /// About the length of [`Self::json`], found without serialising. Stored totals add it up.
    pub fn size(&self) -> usize {
        let (raw, processed) = (&self.raw, &self.processed);
        let texts = [&raw.source, &raw.type_name].into_iter().chain(&processed.tags);
        let texts: usize = texts.chain(&processed.subject).map(String::len).sum();
        280 + texts + raw.payload.view().get().len() + raw.attributes().get().len()
    }
}

/// A classified event that has no place in the log yet.
#[derive(Clone, Debug)]
pub struct Draft {
    pub entry: Entry,
    /// False if the timestamp is only the time of arrival, which differs for each repeat.
    pub dated_by_sender: bool,
}

impl Draft {
    /// Whether everything that the sender gave equals `stored`, as JSON values.
    pub fn repeats(&self, stored: &Event) -> bool {
        let sent = &self.entry.raw;
        (!self.dated_by_sender || sent.timestamp == stored.timestamp)
            && sent.source == stored.source
            && sent.type_name == stored.type_name
            && sent.payload.view() == stored.payload.view()
            && sent.attributes() == stored.attributes()
    }
}
