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
    storage::{
        AuditLine, DeadLetter,
        state::{Totals, Trimmed},
    },
};
pub use export::{Exported, export};
pub use import::{Import, NOT_EMPTY, check_empty, read_header};
pub use spool::Spool;

const FORMAT: usize = 2;

pub type BackupError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Line {
    Header(Header),
    /// Those above `trimmed` in order, and then the records' values below it.
    Entry(Entry),
    /// In place of entries that could not be read.
    Damaged {
        from: Seq,
        to: Seq,
    },
    Audit(AuditLine),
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
    /// The log has lost its end or its id, so whoever has read it must be told that it is another.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_new_log_id: bool,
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
