//! What a store must provide. A write that returns `Ok` is durable, a read sees only durable
//! writes, and every future may be dropped at any point.

use std::{collections::HashSet, ops::RangeInclusive, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    DeadLetter, LetterQuery, Order, PageLimit, Result, StoreError,
    index::{Keys, Segment},
};
use crate::event::{Entry, Framed, RecordKey, Seq, json::Json};

#[async_trait]
pub trait Store:
    LogStore + RecordStore + IndexStore + StateStore + LeaseStore + AuditStore + DeadLetterStore
{
    /// Returns once every write that had reached the store, from any node, is durable and can be
    /// read, or has failed for good.
    async fn settle(&self) -> Result<()>;

    /// Whether a sender's write would be taken now.
    async fn check_writable(&self) -> Result<()>;

    /// Names the indexes and tables of ours that have been dropped.
    async fn missing_schema(&self) -> Result<Vec<String>>;

    async fn restore_schema(&self) -> Result<()>;

    async fn close(&self);
}

#[derive(Clone, Debug)]
pub enum Select {
    Range(RangeInclusive<Seq>),
    Seqs(Vec<Seq>),
    /// These come in no particular order.
    Ids(Vec<Uuid>),
}

/// How far an ordered insert came.
#[derive(Debug, PartialEq)]
pub struct Inserted {
    pub count: usize,
    /// Why the entry after those was not written. Nor was any later one.
    pub stopped_by: Option<Clash>,
}

#[derive(Debug, PartialEq)]
pub enum Clash {
    /// Another node has taken the seq.
    Seq,
    /// An entry with this event's id exists. Nothing else ever means "already stored".
    Id,
    /// The store will not take this entry, for the reason given.
    Refused(String),
}

#[async_trait]
pub trait LogStore: Send + Sync {
    /// The last seq, or 0 for an empty log.
    async fn head(&self) -> Result<Seq>;

    /// Writes entries under their own seqs, in order, up to the first that cannot be written.
    async fn insert(&self, entries: &[&Entry]) -> Result<Inserted>;

    /// One page of at most `limit` entries: see [`PageLimit`].
    async fn read(&self, select: Select, order: Order, limit: usize) -> Result<Vec<Entry>>;

    /// As [`Self::read`], oldest first, for a reader that needs only each entry's frame.
    async fn frames(&self, range: RangeInclusive<Seq>, limit: usize) -> Result<Vec<Framed>>;

    /// Removes the entries in `range` that are not record changes.
    async fn remove_events(&self, range: RangeInclusive<Seq>) -> Result<()>;

    /// Tells `heard` of seqs that other nodes commit. It may miss some, and never returns.
    async fn watch(&self, heard: &(dyn Fn(Seq) + Send + Sync));
}

impl dyn LogStore + '_ {
    /// Visits the stored entries that have one of `ids`, a page at a time. Returns the ids whose
    /// entries are damaged.
    pub async fn find_each(&self, ids: &[Uuid], mut visit: impl FnMut(Entry)) -> Result<Vec<Uuid>> {
        let mut damaged = Vec::new();
        for chunk in ids.chunks(1000) {
            let mut wanted: HashSet<Uuid> = chunk.iter().copied().collect();
            match self.find_wanted(&mut wanted, &mut visit).await {
                Err(StoreError::Damaged(_)) => {}
                other => {
                    other?;
                    continue;
                }
            }
            for id in wanted {
                match self.find(id).await {
                    Err(StoreError::Damaged(_)) => damaged.push(id),
                    found => found?.into_iter().for_each(&mut visit),
                }
            }
        }
        Ok(damaged)
    }

    async fn find_wanted(
        &self,
        wanted: &mut HashSet<Uuid>,
        visit: &mut impl FnMut(Entry),
    ) -> Result<()> {
        let mut more = true;
        while more && !wanted.is_empty() {
            let select = Select::Ids(wanted.iter().copied().collect());
            let page = self.read(select, Order::OldestFirst, wanted.len()).await?;
            more = PageLimit::reached(wanted.len(), page.iter().map(Entry::size));
            for entry in page {
                wanted.remove(&entry.raw.id);
                visit(entry);
            }
        }
        Ok(())
    }

    pub async fn find(&self, id: Uuid) -> Result<Option<Entry>> {
        Ok(self.read(Select::Ids(vec![id]), Order::OldestFirst, 1).await?.pop())
    }
}

#[async_trait]
pub trait RecordStore: Send + Sync {
    /// The record's newest entry up to `through`, which may be a tombstone.
    async fn record(&self, key: &RecordKey, through: Seq) -> Result<Option<Entry>>;

    /// Ids above `after` with their seqs up to `through`: by id, and newest first within one.
    async fn record_versions(
        &self,
        kind: &str,
        after: &str,
        through: Seq,
        limit: usize,
    ) -> Result<Vec<(String, Seq)>>;

    /// Removes each record's entries up to and including the seq given with it.
    async fn remove_record_versions(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()>;
}

#[async_trait]
pub trait IndexStore: Send + Sync {
    /// Adds those that are not there yet. Whatever fails, none is added before an earlier one.
    async fn add_segments(&self, segments: Vec<Segment>) -> Result<()>;

    async fn last_segment(&self) -> Result<Option<u64>>;

    /// The numbers of the segments that hold any of `keys`.
    async fn segments_with(
        &self,
        keys: &Keys,
        numbers: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<u64>>;

    /// Those of the segments that exist, oldest first.
    async fn segments(&self, numbers: Vec<u64>) -> Result<Vec<Segment>>;

    async fn remove_segments_below(&self, number: u64) -> Result<()>;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StateValue {
    pub key: String,
    pub version: u64,
    /// JSON.
    pub value: String,
}

#[async_trait]
pub trait StateStore: Send + Sync {
    /// The values whose keys begin with `prefix`.
    async fn state(&self, prefix: &str) -> Result<Vec<StateValue>>;

    /// Does nothing if the key is stored with this version or a higher one.
    async fn advance_state(&self, value: StateValue) -> Result<()>;

    /// Removes the values whose keys begin with `prefix`, and whose versions are below `version`.
    async fn remove_state(&self, prefix: &str, version: u64) -> Result<()>;
}

#[async_trait]
pub trait LeaseStore: Send + Sync {
    /// Takes or renews the relay's lease for `term`, unless another node holds it. The term runs
    /// by the store's clock, and a term of zero gives the lease up.
    async fn lease(&self, node: Uuid, term: Duration) -> Result<bool>;
}

/// Serialised, it is a line of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditLine {
    pub seq: Seq,
    pub fact: Json,
    /// Format 1 did not keep it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub added_at: Option<Timestamp>,
}

impl AuditLine {
    pub fn text(&self) -> &str {
        self.fact.view().get()
    }
}

#[async_trait]
pub trait AuditStore: Send + Sync {
    /// Skips the seqs that are there already.
    async fn add_audit(&self, lines: Vec<AuditLine>) -> Result<()>;

    async fn audit(
        &self,
        range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<AuditLine>>;

    async fn remove_audit(&self, range: RangeInclusive<Seq>) -> Result<()>;
}

#[async_trait]
pub trait DeadLetterStore: Send + Sync {
    /// Skips the ids that are there already.
    async fn add_letters(&self, letters: Vec<DeadLetter>) -> Result<()>;

    async fn letters(
        &self,
        query: &LetterQuery,
        order: Order,
        limit: usize,
    ) -> Result<Vec<DeadLetter>>;

    /// The first ids of the letters that `query` selects, oldest first.
    async fn letter_ids(&self, query: &LetterQuery, limit: usize) -> Result<Vec<Uuid>>;

    /// Returns how many of them there were.
    async fn remove_letters(&self, ids: Vec<Uuid>) -> Result<u64>;

    async fn count_letters(&self) -> Result<u64>;
}

impl dyn DeadLetterStore + '_ {
    /// Removes one page of the letters that `query` selects, and returns how many that was, or
    /// `None` if none is left.
    pub async fn remove_some_letters(&self, query: &LetterQuery) -> Result<Option<u64>> {
        let ids = self.letter_ids(query, 500).await?;
        if ids.is_empty() { Ok(None) } else { self.remove_letters(ids).await.map(Some) }
    }
}
