//! A backup is JSON lines that either store can write and either can read.

mod export;
mod import;
mod spool;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    broker::Properties,
    event::{Entry, Seq},
    features::{keys::StoredKey, subscribers::definition::Saved},
    storage::{
        AuditLine, DeadLetter, StateValue,
        lists::ListItem,
        state::{Totals, Trimmed},
    },
};
pub use export::{Exported, export};
pub use import::{Import, check_empty, read_header};
pub use spool::Spool;

const FORMAT: usize = 3;

pub type BackupError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Line {
    Header(Header),
    /// These come first, so that the facts further on find their subscriber.
    Subscriber(Saved),
    /// An alert's settings or progress, an erasure, or one of retention's holds.
    State(StateValue),
    /// A key that was made over HTTP, as its hash.
    Key(StoredKey),
    /// The entries above `trimmed` come first, in order, then those that have stayed up to it.
    Entry(Entry),
    /// Stands in for a range of entries that could not be read.
    Damaged {
        from: Seq,
        to: Seq,
    },
    Audit(AuditLine),
    DeadLetter(DeadLetter<Body>),
    /// A fact that a subscriber has set aside, or a part of its delivery log.
    Item(ListItem),
    /// A message that is waiting in an embedded queue.
    Message {
        queue: String,
        properties: Properties,
        body: Body,
    },
    /// Holds the number of lines before it. A backup without it is truncated.
    End {
        lines: u64,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    format: usize,
    exported_at: Timestamp,
    #[serde(flatten)]
    pub contents: Contents,
    pub log: Uuid,
    pub head: Seq,
    /// The log has lost its newest entries or its id. An import must then assign a new log id, so
    /// that existing readers notice that it is a different log.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_new_log_id: bool,
    relayed: Seq,
    trimmed: Trimmed,
    totals: Totals,
}

/// A backup is of one stream.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    #[serde(default = "main_stream")]
    pub stream: String,
    #[serde(default)]
    pub lacks_streams: Vec<String>,
}

/// Format 1 had no other.
fn main_stream() -> String {
    crate::config::MAIN_STREAM.into()
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Body {
    Text(String),
    Base64(String),
}

impl Body {
    fn new(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).map_or_else(
            |_| Self::Base64(BASE64_STANDARD.encode(bytes)),
            |text| Self::Text(text.into()),
        )
    }

    fn to_bytes(&self) -> Result<Bytes, BackupError> {
        Ok(match self {
            Self::Text(text) => text.clone().into(),
            Self::Base64(encoded) => BASE64_STANDARD.decode(encoded)?.into(),
        })
    }
}
