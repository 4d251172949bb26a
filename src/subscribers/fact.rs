//! A fact between its source and its receiver.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

use super::{List, ListItem};
use crate::event::{
    Entry, Fact, FactHeader, Seq,
    json::{self, Compact, Json},
};

/// The facts that all of a node's subscribers hold in memory.
const MAX_BYTES: usize = 64 << 20;
/// A request is never held up for a fact of at most this size.
const UNCOUNTED_BYTES: usize = 16 << 10;
/// Above any depth that the limits let into the log.
const MAX_DEPTH: usize = 120;

/// Stands for a subject. It is 63 bits wide, so that no two of a subscriber's subjects share one.
pub type Lane = i64;

pub(super) fn lane_of(subject: &str) -> Lane {
    xxhash_rust::xxh3::xxh3_64(subject.as_bytes()).cast_signed() & Lane::MAX
}

/// What a fact is made from. Serialised, it is the body of an item in a subscriber's list.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Content {
    Entry(Arc<Entry>),
    /// One that came from a queue or a dead letter.
    Fact(ReadyFact),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "Json", into = "Json")]
pub(super) struct ReadyFact {
    pub header: FactHeader,
    json: Json,
}

impl ReadyFact {
    pub fn parse(body: &[u8]) -> Result<Self, String> {
        let parse = || -> Result<Self, Box<dyn std::error::Error>> {
            let json = Compact::new(serde_json::from_slice(body)?, MAX_DEPTH)?;
            Ok(json.view().to_owned().try_into()?)
        };
        parse().map_err(|error| format!("it is not a fact: {error}"))
    }
}

impl TryFrom<Json> for ReadyFact {
    type Error = serde_json::Error;

    fn try_from(json: Json) -> serde_json::Result<Self> {
        Ok(Self { header: serde_json::from_str(json.view().get())?, json })
    }
}

impl From<ReadyFact> for Json {
    fn from(fact: ReadyFact) -> Self {
        fact.json
    }
}

impl Content {
    pub fn seq(&self) -> Seq {
        match self {
            Self::Entry(entry) => entry.seq(),
            Self::Fact(fact) => fact.header.seq,
        }
    }

    /// Facts of format 1 do not name their subject, so they all share one, and keep their order.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::Entry(entry) => entry.processed.subject.as_deref(),
            Self::Fact(fact) => fact.header.subject.as_deref().or(Some("")),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Entry(entry) => entry.size(),
            Self::Fact(fact) => fact.json.view().get().len(),
        }
    }

    pub fn to_item(&self, list: List, position: u64) -> ListItem {
        ListItem { list, position, lane: self.subject().map(lane_of), body: json::to_string(self) }
    }
}

/// A fact as it is sent.
pub(super) struct Outgoing {
    pub log: Uuid,
    pub seq: Seq,
    pub subject: Option<String>,
    pub traceparent: Option<Arc<str>>,
    pub json: String,
    /// False for a replayed one, which its subscriber's filter may no longer select.
    pub is_from_entry: bool,
    _memory: Option<OwnedSemaphorePermit>,
}

/// The memory for facts, which all streams of a node share.
#[derive(Clone)]
pub struct FactBudget(Arc<Semaphore>);

impl Default for FactBudget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_BYTES)))
    }
}

/// Makes the facts of one log, within the node's budget of memory.
pub(super) struct FactMaker {
    log: Uuid,
    memory: Arc<Semaphore>,
}

impl FactMaker {
    pub fn new(log: Uuid, FactBudget(memory): FactBudget) -> Self {
        Self { log, memory }
    }

    /// `None` if there is no room now.
    pub fn try_make(&self, content: &Content) -> Option<Arc<Outgoing>> {
        let memory = self.memory.clone().try_acquire_many_owned(content.size() as u32).ok()?;
        Some(self.make_with(content, Some(memory)))
    }

    /// Room is sure to come, since subscribers hold facts only while they have requests in flight.
    pub async fn make(&self, content: &Content) -> Arc<Outgoing> {
        let memory = match content.size() {
            ..=UNCOUNTED_BYTES => None,
            bytes => self.memory.clone().acquire_many_owned(bytes as u32).await.ok(),
        };
        self.make_with(content, memory)
    }

    /// For a fact that is dropped again at once.
    pub fn make_uncounted(&self, content: &Content) -> Arc<Outgoing> {
        self.make_with(content, None)
    }

    fn make_with(&self, content: &Content, memory: Option<OwnedSemaphorePermit>) -> Arc<Outgoing> {
        let (log, traceparent, json) = match content {
            Content::Entry(entry) => (
                self.log,
                entry.processed.traceparent.clone(),
                Fact::new(self.log, entry).to_json(),
            ),
            Content::Fact(ReadyFact { header, json }) => (
                header.log,
                header.traceparent.as_deref().map(Into::into),
                json.view().get().into(),
            ),
        };
        let (seq, subject) = (content.seq(), content.subject().map(Into::into));
        let is_from_entry = matches!(content, Content::Entry(_));
        Arc::new(Outgoing { log, seq, subject, traceparent, json, is_from_entry, _memory: memory })
    }
}

/// A JSON array of these JSON texts.
pub(super) fn json_array(items: &[impl AsRef<str>]) -> String {
    let mut array =
        String::with_capacity(items.iter().map(|item| item.as_ref().len() + 1).sum::<usize>() + 2);
    array.push('[');
    for (index, item) in items.iter().enumerate() {
        array.extend([if index > 0 { "," } else { "" }, item.as_ref()]);
    }
    array + "]"
}
