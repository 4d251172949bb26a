//! Tells each waiting reader of the new entries that may match its filter.
//!
//! Ten thousand readers that each woke for every commit would cost more than ingestion does. So one
//! task looks each new entry up among the filters, and wakes only the readers that it concerns.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{LogRead, Tail};
use crate::{
    event::{Entry, Filter, FilterIndex, Seq},
    runtime::outage::TaskError,
};

/// A reader that is more hits behind than this searches the log instead.
const MAX_HITS: usize = 256;

pub struct Watches {
    tail: Arc<Tail>,
    watchers: Mutex<FilterIndex<Arc<Watcher>>>,
    /// Every entry up to this seq has been looked up. It changes only while `watchers` is locked.
    through: AtomicU64,
    has_watchers: Notify,
}

struct Watcher {
    filter: Arc<Filter>,
    hits: Mutex<Hits>,
    has_hit: Notify,
}

/// A hit is an entry that meets all conditions of the filter except `where` and `q`, which are left
/// to the reader.
#[derive(Default)]
struct Hits {
    /// `seqs` has every hit after this seq. Nothing is known of the entries up to it.
    complete_after: Seq,
    seqs: VecDeque<Seq>,
    /// The cursor with which the reader last began to wait.
    waiting_after: Seq,
    /// From any cursor in this range, there is no hit up to the range's end. It outlasts a burst that
    /// overflows `seqs`, so that a reader that has slept long is not sent to search what it slept
    /// through, which retention may have taken.
    slept_through: Range<Seq>,
}

impl Watcher {
    fn offer(&self, entry: &Entry) {
        if !self.filter.matches_apart_from_content(entry) {
            return;
        }
        let mut hits = self.hits.lock();
        if hits.seqs.back() != Some(&entry.seq()) {
            hits.seqs.push_back(entry.seq());
        }
        if hits.seqs.len() > MAX_HITS
            && let Some(oldest) = hits.seqs.pop_front()
        {
            if (hits.complete_after..oldest).contains(&hits.waiting_after) {
                hits.slept_through = hits.waiting_after..oldest - 1;
            }
            hits.complete_after = hits.complete_after.max(oldest);
        }
        drop(hits);
        self.has_hit.notify_waiters();
    }
}

impl Watches {
    pub fn new(tail: Arc<Tail>) -> Arc<Self> {
        let (watchers, through, has_watchers) = Default::default();
        Arc::new(Self { tail, watchers, through, has_watchers })
    }

    /// Returns `None` if the filter lists no value by which an entry could be looked up.
    pub(super) fn add(self: &Arc<Self>, filter: &Arc<Filter>) -> Option<Watch> {
        if !filter.can_be_indexed() {
            return None;
        }
        let mut watchers = self.watchers.lock();
        if watchers.is_empty() {
            self.through.fetch_max(self.tail.head(), Release);
            self.has_watchers.notify_one();
        }
        let hits = Hits { complete_after: self.through.load(Acquire), ..Hits::default() };
        let watcher = Arc::new(Watcher {
            filter: filter.clone(),
            hits: Mutex::new(hits),
            has_hit: Notify::new(),
        });
        Some(Watch { watches: self.clone(), id: watchers.insert(filter, watcher.clone()), watcher })
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            if self.watchers.lock().is_empty() {
                self.has_watchers.notified().await;
                continue;
            }
            match self.tail.next(self.through.load(Acquire), usize::MAX).await? {
                LogRead::Entries { entries, through } => self.look_up(&entries, through),
                LogRead::Trimmed(through) | LogRead::Damaged(through) => self.pass_gap(through),
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn look_up(&self, entries: &[Arc<Entry>], through: Seq) {
        let watchers = self.watchers.lock();
        let looked_up = self.through.load(Acquire);
        for entry in entries.iter().filter(|entry| entry.seq() > looked_up) {
            watchers.for_each_filed(entry, |watcher| watcher.offer(entry));
        }
        self.through.fetch_max(through, Release);
    }

    /// Any entry in the gap may have matched, so every reader is woken to find the gap by itself.
    fn pass_gap(&self, through: Seq) {
        let watchers = self.watchers.lock();
        for watcher in watchers.filed() {
            let mut hits = watcher.hits.lock();
            hits.complete_after = hits.complete_after.max(through);
            watcher.has_hit.notify_waiters();
        }
        self.through.fetch_max(through, Release);
    }
}

/// One reader's place among the watches. Dropping it takes the reader out.
pub(super) struct Watch {
    watches: Arc<Watches>,
    watcher: Arc<Watcher>,
    id: u64,
}

impl Watch {
    /// Returns once an entry after `cursor` may match.
    pub async fn wait_past(&self, cursor: Seq) {
        self.watcher.hits.lock().waiting_after = cursor;
        loop {
            let has_hit = self.watcher.has_hit.notified();
            if let hits = self.watcher.hits.lock()
                && (cursor < hits.complete_after || hits.seqs.back() > Some(&cursor))
            {
                return;
            }
            has_hit.await;
        }
    }

    /// Returns up to `limit` hits after `cursor`, and the seq up to which there is no other. Returns
    /// `None` if the watch knows nothing of the entry that follows `cursor`.
    pub fn hits_after(&self, cursor: Seq, limit: usize) -> Option<(Vec<Seq>, Seq)> {
        // The hits up to `through` were added before it moved, so it has to be loaded first.
        let through = self.watches.through.load(Acquire);
        let hits = self.watcher.hits.lock();
        if hits.slept_through.contains(&cursor) {
            return Some((Vec::new(), hits.slept_through.end));
        }
        let mut later = hits.seqs.range(hits.seqs.partition_point(|seq| *seq <= cursor)..).copied();
        let seqs: Vec<Seq> = later.by_ref().take(limit).collect();
        let through = match later.next() {
            Some(left_out) => left_out - 1,
            None => seqs.last().map_or(through, |last| through.max(*last)),
        };
        (hits.complete_after..through).contains(&cursor).then_some((seqs, through))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.watches.watchers.lock().remove(&self.watcher.filter, self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::{
        event::example,
        runtime::memory::MemoryBudget,
        storage::sqlite::{SqliteStore, database::Database},
    };

    #[tokio::test]
    async fn a_reader_sleeps_through_other_entries_and_skips_them_even_after_a_burst() {
        let (folder, memory) = (tempfile::tempdir().unwrap(), MemoryBudget::default());
        let store = SqliteStore::new(Arc::new(Database::open(folder.path()).unwrap()), &memory);
        let watches =
            Watches::new(Arc::new(Tail::open(Arc::new(store), memory.tail()).await.unwrap()));
        let watch = watches
            .add(&Arc::new(Filter { sources: vec!["a".into()], ..Filter::default() }))
            .unwrap();
        let commit = |seqs: Range<Seq>, source: &str| {
            for seq in seqs {
                let mut entry = example(json!({}));
                entry.raw.source = source.into();
                entry.renumber(seq);
                watches.look_up(&[Arc::new(entry)], seq);
            }
        };
        commit(1..3, "a");
        commit(3..100, "b");
        assert_eq!(watch.hits_after(0, 10), Some((vec![1, 2], 99)));
        assert_eq!(watch.hits_after(0, 1), Some((vec![1], 1)));
        assert!(watch.wait_past(2).now_or_never().is_none());

        commit(100..1000, "a");
        assert!(watch.wait_past(2).now_or_never().is_some());
        assert_eq!(watch.hits_after(2, 10), Some((Vec::new(), 99)));
        assert_eq!(watch.hits_after(99, 10), None);
    }
}
