//! A backup is JSON lines that either store can write and either can read.

mod export;
mod import;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    broker::Properties,
    event::{Entry, Seq, json::Json},
    storage::{
        DeadLetter,
        state::{Totals, Trimmed},
    },
};
pub use export::export;
pub use import::{Import, NOT_EMPTY, read_header};

const FORMAT: usize = 1;

pub type BackupError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Line {
    Header(Header),
    /// Those above `trimmed` in order, and then the records' values below it.
    Entry(Entry),
    Audit {
        seq: Seq,
        fact: Json,
    },
    DeadLetter(DeadLetter<Body>),
    /// One that waits in an embedded queue.
    Message {
        queue: String,
        properties: Properties,
        body: Body,
    },
    /// Counts the lines before it. A backup that lacks it was cut short.
    End {
        lines: u64,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    format: usize,
    exported_at: Timestamp,
    pub log: Uuid,
    pub head: Seq,
    relayed: Seq,
    trimmed: Trimmed,
    totals: Totals,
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
