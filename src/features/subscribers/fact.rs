//! The forms that a fact takes on its way to a receiver, and the memory limits that apply to it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{
    config::Selection,
    event::{
        Entry, Fact, FactHeader, SUBSCRIBER_TYPE, Seq,
        json::{self, Json},
    },
    features::keys::Access,
    runtime::memory::{Ceiling, Reservation, Share},
    storage::{
        lists::{List, ListItem},
        log::Lineage,
    },
};

/// A subscriber's first fact never waits for memory if it has at most this size.
const UNCOUNTED_BYTES: usize = 16 << 10;
/// While a subscriber's facts total at most this many bytes, they may use the half of the node's
/// pool that is kept in reserve.
const RESERVED_BYTES: usize = 256 << 10;

/// A lane is identified by a hash of its subject. The hash has 63 bits, so two subjects of one
/// subscriber are very unlikely to share a lane.
pub type Lane = i64;

pub(super) fn lane_of(subject: &str) -> Lane {
    xxhash_rust::xxh3::xxh3_64(subject.as_bytes()).cast_signed() & Lane::MAX
}

/// The content from which a fact is made. Its JSON is the body of an item in a subscriber's list.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Content {
    Entry(Arc<Entry>),
    /// A finished fact that came from a queue or a dead letter.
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
        FactHeader::parse(body).map(|(header, json)| Self { header, json })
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

    /// Facts of format 1 do not name their subject. A ready fact without a subject therefore gets
    /// the empty subject, so that all such facts share a lane and keep their order.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::Entry(entry) => entry.processed.subject.as_deref(),
            Self::Fact(fact) => fact.header.subject.as_deref().or(Some("")),
        }
    }

    pub fn is_notice(&self) -> bool {
        match self {
            Self::Entry(entry) => entry.raw.type_name == SUBSCRIBER_TYPE,
            Self::Fact(fact) => fact.header.kind == SUBSCRIBER_TYPE,
        }
    }

    /// Returns the entry. For a ready fact, the entry is rebuilt from the fields that the fact has.
    pub fn entry(&self) -> Arc<Entry> {
        match self {
            Self::Entry(entry) => entry.clone(),
            Self::Fact(fact) => Arc::new(Entry::of_fact(fact.json.view())),
        }
    }

    /// Every fact passes this check before it is sent: the subscriber's current selection must want
    /// the fact, and the key of a pulling worker must allow it. A resent, replayed or migrated fact
    /// may have been chosen by an earlier filter, and must not reach the wrong customer.
    pub fn clear_for(&self, selection: &Selection, recipient: &Access) -> Option<Cleared<'_>> {
        let entry = self.entry();
        (selection.wants(&entry) && recipient.may_see(&entry)).then_some(Cleared(self))
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Entry(entry) => entry.size(),
            Self::Fact(fact) => fact.json.view().get().len(),
        }
    }

    pub fn to_item(&self, list: List, position: u64) -> ListItem {
        ListItem { list, position, body: json::to_string(self) }
    }
}

/// Content that has passed [`Content::clear_for`]. Nothing else can become an [`Outgoing`].
#[derive(Clone, Copy)]
pub(super) struct Cleared<'a>(&'a Content);

/// A fact as it is sent.
pub(super) struct Outgoing {
    pub log: Uuid,
    pub seq: Seq,
    pub subject: Option<String>,
    pub traceparent: Option<Arc<str>>,
    pub json: String,
    pub memory: Option<Arc<Reservation>>,
}

/// Makes the facts of one subscriber, within its share of the node's memory.
///
/// A subscriber whose receiver hangs keeps its facts in memory until its requests time out. So
/// whatever a subscriber holds beyond `RESERVED_BYTES` must fit into one half of the pool. The
/// other half is left for the first facts of every subscriber, and the last quarter of the pool is
/// only for subscribers that are not failing.
pub(super) struct FactMaker {
    lineage: Arc<Lineage>,
    memory: Arc<Share>,
    pub is_failing: AtomicBool,
}

impl FactMaker {
    pub fn new(lineage: Arc<Lineage>, memory: Arc<Share>) -> Self {
        Self { lineage, memory, is_failing: AtomicBool::new(false) }
    }

    fn ceiling(&self, bytes: usize) -> Ceiling {
        match self.memory.held() {
            held if held > 0 && held + bytes > RESERVED_BYTES => Ceiling::Half,
            _ if self.is_failing.load(Relaxed) => Ceiling::ThreeQuarters,
            _ => Ceiling::Full,
        }
    }

    /// Reserves memory for optional work, such as reading ahead. The reservation never uses the
    /// half of the pool that is kept in reserve.
    pub fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        self.memory.try_reserve(bytes, Ceiling::Half)
    }

    /// Returns `None` if there is no room now.
    pub fn try_make(&self, Cleared(content): Cleared<'_>) -> Option<Arc<Outgoing>> {
        let memory = self.memory.try_reserve(content.size(), self.ceiling(content.size()))?;
        Some(self.make_with(content, Some(memory)))
    }

    /// Makes the fact without which the subscriber cannot go on. `reserved` is from an earlier call
    /// of [`Self::wait_for_room`]. Returns `None` if the caller has to wait for room first.
    pub fn try_make_first(
        &self,
        cleared: Cleared<'_>,
        reserved: Option<Reservation>,
    ) -> Option<Arc<Outgoing>> {
        let Cleared(content) = cleared;
        match reserved.filter(|reserved| reserved.bytes() >= content.size()) {
            Some(reserved) => Some(self.make_with(content, Some(reserved))),
            None if content.size() > UNCOUNTED_BYTES => self.try_make(cleared),
            None => self.try_make(cleared).or_else(|| Some(self.make_with(content, None))),
        }
    }

    /// Waits for memory. The wait always ends, since facts stay in memory only while requests or
    /// answers are in flight.
    pub async fn wait_for_room(&self, bytes: usize) -> Reservation {
        self.memory.reserve(bytes, || self.ceiling(bytes)).await
    }

    /// Returns a fact's JSON for a dead letter. The content need not be [`Cleared`], because
    /// parking sends the fact to nobody.
    pub fn letter_body(&self, content: &Content) -> String {
        self.make_with(content, None).json.clone()
    }

    fn make_with(&self, content: &Content, memory: Option<Reservation>) -> Arc<Outgoing> {
        let (log, traceparent, json) = match content {
            Content::Entry(entry) => {
                let log = self.lineage.log_of(entry.seq());
                (log, entry.processed.traceparent.clone(), Fact::new(log, entry).to_json())
            }
            Content::Fact(ReadyFact { header, json }) => (
                header.log,
                header.traceparent.as_deref().map(Into::into),
                json.view().get().into(),
            ),
        };
        let (seq, subject) = (content.seq(), content.subject().map(Into::into));
        Arc::new(Outgoing { log, seq, subject, traceparent, json, memory: memory.map(Arc::new) })
    }
}

/// Joins JSON texts into a JSON array.
pub(super) fn json_array(items: &[impl AsRef<str>]) -> String {
    let mut array =
        String::with_capacity(items.iter().map(|item| item.as_ref().len() + 1).sum::<usize>() + 2);
    array.push('[');
    for (index, item) in items.iter().enumerate() {
        array.extend([if index > 0 { "," } else { "" }, item.as_ref()]);
    }
    array + "]"
}
