//! What a store must provide. A write that returns `Ok` is durable, a read sees only durable
//! writes, and every future may be dropped at any point.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{
    DeadLetterStore, Order, PageLimit, RecordStore, Result, StoreError,
    lists::ListStore,
    log::index::{Keys, Segment, Summary, SummaryPart},
};
use crate::event::{Entry, EntryJson, Seq, WordQuery, json::Json};

#[async_trait]
pub trait Store:
    LogStore
    + RecordStore
    + IndexStore
    + StateStore
    + LeaseStore
    + AuditStore
    + DeadLetterStore
    + ListStore
{
    /// Whether other nodes may write to this store, so that this node has to poll for their changes.
    fn is_shared(&self) -> bool;

    /// Returns a number that changes with every write, if this node sees all writes.
    fn write_count(&self) -> Option<u64> {
        None
    }

    /// Removes all data of an unfinished restore. The store must then be opened anew. Whatever a
    /// crash leaves of it is still empty or marked as unfinished.
    async fn clear(&self) -> Result<()>;

    /// Returns once every write that had reached the store, from any node, is durable and can be
    /// read, or has failed for good.
    async fn settle(&self) -> Result<()>;

    /// Checks that a sender's write would be accepted now.
    async fn check_writable(&self) -> Result<()>;

    /// Removes what has been deleted or replaced from the store's files too, as far as it can.
    async fn scrub(&self) -> Result<()>;

    /// The names of our indexes and tables that have been dropped.
    async fn missing_schema(&self) -> Result<Vec<String>>;

    async fn restore_schema(&self) -> Result<()>;

    /// Builds what the store keeps in memory, so that the first append need not wait for that.
    async fn recover(&self) -> Result<()> {
        Ok(())
    }

    /// Does the work that the store keeps off the path of a commit, as far as any is due.
    async fn compact(&self) -> Result<()> {
        Ok(())
    }

    /// Returns when [`Self::compact`] may have work to do.
    async fn wait_for_compaction(&self) {
        std::future::pending().await
    }

    async fn close(&self);
}

#[derive(Clone, Debug)]
pub enum Select {
    Range(RangeInclusive<Seq>),
    Seqs(Vec<Seq>),
    /// These come in no particular order.
    Ids(Vec<Uuid>),
}

pub struct Sifted {
    pub entries: Vec<Entry>,
    /// The last seq that was looked at.
    pub reached: Seq,
    pub passed_over_bytes: usize,
}

/// How far an ordered insert got.
#[derive(Debug, PartialEq)]
pub struct Inserted {
    pub count: usize,
    /// Why the insert stopped after `count` entries. No later entry was written.
    pub stopped_by: Option<Clash>,
}

#[derive(Debug, PartialEq)]
pub enum Clash {
    /// Another node has taken the seq.
    Seq,
    /// An entry with this event's id exists. Nothing else ever means "already stored".
    Id,
    /// The store rejects this entry, for the reason given.
    Refused(String),
}

#[async_trait]
pub trait LogStore: Send + Sync {
    /// The last seq, or 0 for an empty log.
    async fn head(&self) -> Result<Seq>;

    /// Writes entries under their own seqs, in order, up to the first that cannot be written. A
    /// store may stop some entries before one whose seq is taken.
    async fn insert(&self, entries: &[&Entry]) -> Result<Inserted>;

    /// Like [`Self::insert`], for entries whose senders have had no answer yet. A store that is
    /// nearly full refuses these first.
    async fn insert_for_senders(&self, entries: &[&Entry]) -> Result<Inserted> {
        self.insert(entries).await
    }

    /// Puts entries back below the retention mark, and skips those whose seqs are taken. The seqs
    /// are rising.
    async fn put_back(&self, entries: Vec<Entry>) -> Result<()>;

    /// One page of at most `limit` entries: see [`PageLimit`].
    async fn read(&self, select: Select, order: Order, limit: usize) -> Result<Vec<Entry>>;

    /// Like [`Self::read`], oldest first, for a reader that needs only each entry's JSON. A store
    /// that keeps entries as JSON can return them unparsed.
    async fn read_json(&self, range: RangeInclusive<Seq>, limit: usize) -> Result<Vec<EntryJson>> {
        let entries = self.read(Select::Range(range), Order::OldestFirst, limit).await?;
        Ok(entries.iter().map(Entry::to_json).collect())
    }

    /// Goes through the start of `range`, up to any missing entry, and returns a page of the entries that
    /// may have these words. `None` if the store cannot do that faster than it reads them all.
    async fn sift(
        &self,
        _range: RangeInclusive<Seq>,
        _order: Order,
        _words: &WordQuery,
        _limit: usize,
    ) -> Result<Option<Sifted>> {
        Ok(None)
    }

    /// Replaces the entries at these seqs, where there still are any. None is a record's afterwards.
    async fn replace(&self, entries: Vec<Entry>) -> Result<()>;

    /// Removes the entries in `range` that are not record changes.
    async fn remove_events(&self, range: RangeInclusive<Seq>) -> Result<()>;

    /// Removes these entries, whether they are record changes or not. The seqs are rising.
    async fn remove_entries(&self, seqs: Vec<Seq>) -> Result<()>;

    /// Calls `on_commit` with seqs that other nodes commit. It may miss some, and never returns.
    async fn watch(&self, on_commit: &(dyn Fn(Seq) + Send + Sync));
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

    /// Reads the first of `seqs`, in the order given, as far as they fit into a page. Returns how
    /// many it has covered, and the entries of those that are there.
    pub async fn read_in_order(&self, mut seqs: &[Seq]) -> Result<(usize, Vec<Entry>)> {
        loop {
            let mut page =
                self.read(Select::Seqs(seqs.into()), Order::OldestFirst, seqs.len()).await?;
            // A read is in seq order, so one that is cut short may lack the first that is wanted.
            if page.len() < seqs.len()
                && PageLimit::reached(seqs.len(), page.iter().map(Entry::size))
            {
                seqs = &seqs[..page.len()];
                continue;
            }
            let places: HashMap<_, _> = seqs.iter().zip(0_usize..).collect();
            page.sort_by_cached_key(|entry| places.get(&entry.seq()).copied());
            return Ok((seqs.len(), page));
        }
    }

    pub async fn find(&self, id: Uuid) -> Result<Option<Entry>> {
        Ok(self.read(Select::Ids(vec![id]), Order::OldestFirst, 1).await?.pop())
    }
}

#[async_trait]
pub trait IndexStore: Send + Sync {
    /// Adds the segments that are not stored yet. Even on failure, none is added before an earlier
    /// one.
    async fn add_segments(&self, segments: Vec<Segment>) -> Result<()>;

    /// Replaces a stored segment, and removes its summary.
    async fn replace_segment(&self, segment: Segment) -> Result<()>;

    async fn last_segment(&self) -> Result<Option<u64>>;

    /// The numbers of the segments that hold any of `keys`.
    async fn segments_with(
        &self,
        keys: &Keys,
        numbers: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<u64>>;

    /// The requested segments that exist, oldest first.
    async fn segments(&self, numbers: Vec<u64>) -> Result<Vec<Segment>>;

    /// Replaces those that are stored.
    async fn put_summaries(&self, summaries: Vec<Arc<Summary>>) -> Result<()>;

    /// One page of the requested summaries that exist in this release's version, oldest first.
    async fn summary_parts(
        &self,
        part: SummaryPart,
        numbers: Vec<u64>,
    ) -> Result<Vec<(u64, Vec<u8>)>>;

    /// The segments that have a whole summary of this release's version, oldest first.
    async fn summarised(&self, numbers: RangeInclusive<u64>) -> Result<Vec<u64>>;

    /// Removes their summaries too.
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

    /// The same without the values: each key, with its version.
    async fn state_versions(&self, prefix: &str) -> Result<Vec<(String, u64)>>;

    async fn state_value(&self, key: &str) -> Result<Option<StateValue>>;

    /// Does nothing if the key is stored with this version or a higher one.
    async fn advance_state(&self, value: StateValue) -> Result<()>;

    /// Stores `value` only if its key has the version `expected`, or is absent if that is `None`.
    async fn compare_and_set_state(
        &self,
        expected: Option<u64>,
        value: StateValue,
    ) -> Result<SaveOutcome>;

    async fn delete_state(&self, key: &str) -> Result<()>;

    /// Deletes the values whose keys begin with `prefix`, and whose versions are below `version`.
    async fn delete_state_below(&self, prefix: &str, version: u64) -> Result<()>;

    /// Returns a number that changes with every write of a key that begins with `prefix`, if this
    /// node sees all writes. The prefix must end at the key's first colon.
    fn state_write_count(&self, _prefix: &str) -> Option<u64> {
        None
    }
}

impl dyn StateStore + '_ {
    /// Returns the stored values of `keys`, which all begin with `prefix`, in the order of `keys`.
    pub async fn state_values(&self, prefix: &str, keys: &[String]) -> Result<Vec<StateValue>> {
        /// For more keys than this, all values of the prefix are read in one query.
        const MAX_SINGLE_READS: usize = 32;
        if keys.len() <= MAX_SINGLE_READS {
            let each = try_join_all(keys.iter().map(|key| self.state_value(key))).await?;
            return Ok(each.into_iter().flatten().collect());
        }
        let all = self.state(prefix).await?.into_iter();
        let mut all: HashMap<_, _> = all.map(|value| (value.key.clone(), value)).collect();
        Ok(keys.iter().filter_map(|key| all.remove(key)).collect())
    }
}

/// How a compare-and-set has ended.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SaveOutcome {
    Saved,
    /// Someone else had changed the value, so nothing was saved.
    Conflict,
}

impl SaveOutcome {
    pub(super) fn of_changed_rows(count: u64) -> Self {
        if count > 0 { Self::Saved } else { Self::Conflict }
    }
}

#[async_trait]
pub trait LeaseStore: Send + Sync {
    /// Takes or renews the lease `name` for `term`, unless another holder has it. The term is
    /// measured by the store's clock, and a term of zero releases the lease.
    async fn lease(&self, name: &str, holder: Uuid, term: Duration) -> Result<bool>;

    /// Deletes a lease that will not be needed again, whoever holds it.
    async fn delete_lease(&self, name: &str) -> Result<()>;
}

/// An audited fact. Its serialized form is a line of a backup.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AuditLine {
    pub seq: Seq,
    pub fact: Json,
    /// `None` in lines from format 1, which did not store it.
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
    /// Skips the seqs that are already stored.
    async fn add_audit(&self, lines: Vec<AuditLine>) -> Result<()>;

    async fn audit(
        &self,
        range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<AuditLine>>;

    async fn remove_audit(&self, range: RangeInclusive<Seq>) -> Result<()>;

    async fn remove_audit_lines(&self, seqs: Vec<Seq>) -> Result<()>;
}
