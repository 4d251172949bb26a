//! The lines of an export, which either store can write and either can read. The continuous backup
//! stores the same lines.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::BackupError;
use crate::{
    broker::{Properties, QueuedMessage},
    event::{Entry, Seq, time},
    features::{keys::StoredKey, subscribers::definition::Saved},
    storage::{
        AuditLine, DeadLetter, StateStore, StateValue, StoreError,
        lists::ListItem,
        log::{Ancestor, Lineage},
        state::{self, Totals, Trimmed},
    },
};

pub(super) const FORMAT: usize = 3;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub(super) enum Line {
    Header(Header),
    /// These come first, so that the facts further on find their subscriber.
    Subscriber(Saved),
    /// An alert's settings or progress, an erasure, or one of retention's holds. The continuous
    /// backup stores subscribers and keys in this form too.
    State(StateValue),
    /// The key of a state value that an earlier line of the continuous backup has stored.
    Deleted(String),
    /// A key prefix. The state values that earlier lines have stored under it are deleted.
    Cleared(String),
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

impl Line {
    pub fn of_letter(letter: DeadLetter) -> Self {
        let body = Body::new(&letter.body);
        Self::DeadLetter(letter.with_body(body))
    }

    pub fn of_message(QueuedMessage { queue, properties, body, .. }: QueuedMessage) -> Self {
        Self::Message { queue, properties, body: Body::new(&body) }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header {
    pub(super) format: usize,
    pub exported_at: Timestamp,
    #[serde(flatten)]
    pub contents: Contents,
    /// The id is nil if it could not be read.
    pub log: Uuid,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) ancestors: Vec<Ancestor>,
    pub head: Seq,
    #[serde(flatten)]
    pub(super) marks: Marks,
}

/// How far the relay, retention and the totals have come. None of them is past the head.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Marks {
    pub relayed: Seq,
    pub trimmed: Trimmed,
    pub totals: Totals,
}

impl Marks {
    /// The order matters on a live store: each value is read before any that must not be behind it,
    /// and the caller reads the head last.
    pub async fn load(store: &dyn StateStore) -> Result<Self, StoreError> {
        Ok(Self {
            trimmed: state::TRIMMED.load(store).await?,
            totals: state::TOTALS.load(store).await?,
            relayed: state::RELAYED.load(store).await?,
        })
    }
}

impl Header {
    pub(super) fn new(contents: Contents, lineage: Lineage, head: Seq, marks: Marks) -> Self {
        let Marks { relayed, mut trimmed, mut totals } = marks;
        if head < trimmed.through {
            trimmed = Trimmed { through: head, removed: head, ..trimmed };
        }
        if head < totals.seq {
            // If nothing was trimmed, reset the totals so that they are recounted from the log.
            totals = if trimmed.through == 0 {
                Totals::default()
            } else {
                Totals { seq: head, ..totals }
            };
        }
        Self {
            format: FORMAT,
            exported_at: time::now(),
            contents,
            log: lineage.id,
            ancestors: lineage.ancestors,
            head,
            marks: Marks { relayed: relayed.min(head), trimmed, totals },
        }
    }

    pub fn lineage(&self) -> Lineage {
        Lineage { id: self.log, ancestors: self.ancestors.clone() }
    }
}

/// A header is of one stream.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Contents {
    #[serde(default = "main_stream")]
    pub stream: String,
    #[serde(default)]
    pub lacks_streams: Vec<String>,
    /// The streams whose exports follow this one in the same file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub followed_by: Vec<String>,
}

impl Contents {
    pub fn of(stream: &str) -> Self {
        Self { stream: stream.into(), lacks_streams: Vec::new(), followed_by: Vec::new() }
    }
}

/// Format 1 had no other.
fn main_stream() -> String {
    crate::config::MAIN_STREAM.into()
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Body {
    Text(String),
    Base64(String),
}

impl Body {
    pub fn new(bytes: &[u8]) -> Self {
        str::from_utf8(bytes).map_or_else(
            |_| Self::Base64(BASE64_STANDARD.encode(bytes)),
            |text| Self::Text(text.into()),
        )
    }

    pub fn to_bytes(&self) -> Result<Bytes, BackupError> {
        Ok(match self {
            Self::Text(text) => text.clone().into(),
            Self::Base64(encoded) => BASE64_STANDARD.decode(encoded)?.into(),
        })
    }
}
