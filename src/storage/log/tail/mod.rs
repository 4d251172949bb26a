//! The newest entries, in memory, for everything on this node that follows the log.
//!
//! A reader holds only its own cursor. One that falls behind the ring continues from the store, at
//! its own pace, without blocking other readers.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock};
use tokio::{sync::watch, time::Instant};
use uuid::Uuid;

use super::{
    Lineage,
    damage::DamagedRanges,
    head::head_at_least,
    read::{LogRead, read_page, with_mark},
};
use crate::{
    event::{Entry, EntryJson, Seq},
    runtime::{memory::CacheShare, outage::TaskError},
    storage::{PageLimit, Result, Store, StoreError, state},
};

const PAGE_ENTRIES: usize = 2048;
/// A page from the store has one entry for this much of the ring's share of memory.
const BYTES_PER_PAGE_ENTRY: usize = 1024;
/// The head is also polled, since the change stream may be backing off or may have missed a commit.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// When the ring is further behind than this, it skips to the head instead of loading every entry.
const MAX_BEHIND: Seq = 50_000;

pub struct Tail {
    store: Arc<dyn Store>,
    lineage: Arc<Lineage>,
    ring: RwLock<Ring>,
    /// How far readers may go.
    head: watch::Sender<Seq>,
    /// The highest seq known to be committed, which is past `head` while the ring catches up.
    committed: watch::Sender<Seq>,
    /// When `committed` last went ahead of `head`.
    fell_behind_at: Mutex<Instant>,
    /// The damage that readers on this node have found.
    damaged: Mutex<DamagedRanges>,
    memory: CacheShare,
}

#[derive(Default)]
struct Ring {
    /// Each has its size beside it, so that a page is measured without touching the entries.
    entries: BTreeMap<Seq, (Arc<Entry>, usize)>,
    bytes: usize,
    /// Entries up to here may have been erased since they were read, and are not kept.
    erased_through: Seq,
    erasures: u64,
}

impl Ring {
    fn after(&self, cursor: Seq, limit: usize) -> Vec<Arc<Entry>> {
        let (mut limit, mut entries) = (PageLimit::new(limit), Vec::new());
        for ((seq, (entry, size)), wanted) in self.entries.range(cursor + 1..).zip(cursor + 1..) {
            if *seq != wanted || limit.is_full() {
                break;
            }
            limit.count(*size);
            entries.push(entry.clone());
        }
        entries
    }

    fn evict_while(&mut self, should_evict: impl Fn(Seq, usize) -> bool) {
        while let Some(oldest) = self.entries.first_entry()
            && should_evict(*oldest.key(), self.bytes)
        {
            self.bytes -= oldest.remove().1;
        }
    }
}

impl Tail {
    pub async fn open(store: Arc<dyn Store>, memory: CacheShare) -> Result<Self> {
        let head = head_at_least(&*store, state::reached(&*store).await?).await?;
        let id = state::LOG_ID.load_or_create(&*store).await?;
        Ok(Self {
            lineage: Arc::new(Lineage { id, ..Lineage::load(&*store).await? }),
            store,
            ring: RwLock::default(),
            head: watch::Sender::new(head),
            committed: watch::Sender::new(head),
            fell_behind_at: Mutex::new(Instant::now()),
            damaged: Mutex::default(),
            memory,
        })
    }

    pub fn log(&self) -> Uuid {
        self.lineage.id
    }

    pub fn lineage(&self) -> &Arc<Lineage> {
        &self.lineage
    }

    pub fn head(&self) -> Seq {
        *self.head.borrow()
    }

    /// Never below the head. A search ends here, while its reader moves on to the head that it saw.
    pub(super) fn committed(&self) -> Seq {
        self.head().max(*self.committed.borrow())
    }

    fn record_committed(&self, seq: Seq) {
        if self.committed() <= self.head() {
            *self.fell_behind_at.lock() = Instant::now();
        }
        raise(&self.committed, seq);
    }

    /// How long this node has known of committed entries that its readers cannot see yet.
    pub fn lag(&self) -> Duration {
        let is_behind = self.committed() > self.head();
        if is_behind { self.fell_behind_at.lock().elapsed() } else { Duration::ZERO }
    }

    /// Reads the current head from the store. It covers every write that any node has acknowledged.
    pub async fn fresh_head(&self) -> Result<Seq> {
        let head = head_at_least(&*self.store, self.committed()).await?;
        self.record_committed(head);
        Ok(head)
    }

    /// Records damage that a reader has found, and logs it the first time.
    pub(super) fn record_damage(&self, range: &RangeInclusive<Seq>) {
        if self.damaged.lock().add(range) {
            let (from, to) = (range.start(), range.end());
            tracing::error!(from, to, "these entries are damaged, and readers are given a gap");
        }
    }

    pub fn damaged_entries(&self) -> u64 {
        self.damaged.lock().count()
    }

    /// Returns the head.
    pub async fn wait_past(&self, seq: Seq) -> Seq {
        let _ = self.head.subscribe().wait_for(|head| *head > seq).await;
        self.head()
    }

    /// The entries right after `cursor`, if they are in the ring.
    pub fn in_memory(&self, cursor: Seq, limit: usize) -> Vec<Arc<Entry>> {
        self.ring.read().after(cursor, limit)
    }

    /// The entries that have the first of these seqs, as far as they are in the ring and fit a page.
    pub fn each_in_memory(&self, seqs: &[Seq]) -> Vec<Arc<Entry>> {
        let (ring, mut limit) = (self.ring.read(), PageLimit::new(seqs.len()));
        let within_page = |seq| {
            let (entry, size) = ring.entries.get(seq).filter(|_| !limit.is_full())?;
            limit.count(*size);
            Some(entry.clone())
        };
        seqs.iter().map_while(within_page).collect()
    }

    /// Waits until there is something after `cursor`, and returns a page of `limit` entries or
    /// fewer.
    pub async fn next(&self, cursor: Seq, limit: usize) -> Result<LogRead> {
        let (head, limit) = (self.wait_past(cursor).await, limit.min(PAGE_ENTRIES));
        let cached = self.in_memory(cursor, limit);
        if !cached.is_empty() {
            return Ok(LogRead::consecutive(cursor, cached));
        }
        // The index and the relay each hold a page, so with many streams the pages get smaller.
        let limit = limit.min((self.memory.limit() / BYTES_PER_PAGE_ENTRY).max(1));
        let page = read_page(&*self.store, cursor + 1..=head, limit).await?;
        if let LogRead::Damaged(through) = page {
            self.record_damage(&(cursor + 1..=through));
        }
        Ok(page.map(Arc::new))
    }

    /// Like [`Self::next`], for a reader that forwards each entry's JSON without parsing it.
    pub async fn next_json(&self, cursor: Seq, limit: usize) -> Result<LogRead<EntryJson>> {
        let (head, limit) = (self.wait_past(cursor).await, limit.min(PAGE_ENTRIES));
        if self.in_memory(cursor, 1).is_empty() {
            let read = self.store.read_json(cursor + 1..=head.min(cursor + limit as Seq), limit);
            let (mut page, trimmed) = match with_mark(&*self.store, read).await {
                Err(StoreError::Damaged(_)) => Default::default(),
                read => read?,
            };
            let in_place = page.iter().zip(cursor + 1..).take_while(|(json, seq)| json.seq == *seq);
            page.truncate(in_place.count());
            if !page.is_empty() && trimmed <= cursor {
                return Ok(LogRead::consecutive(cursor, page));
            }
        }
        // The entry is in memory, or else this read finds out why it is missing.
        Ok(self.next(cursor, limit).await?.map(|entry| entry.to_json()))
    }

    /// Adds committed entries to the ring, and wakes the readers if there is no gap before them.
    pub(super) fn extend(&self, entries: impl IntoIterator<Item = Entry>) {
        let sized = |entry: Entry| (entry.seq(), entry.size(), Arc::new(entry));
        let entries: Vec<_> = entries.into_iter().map(sized).collect();
        let Some(last) = entries.last().map(|(seq, ..)| *seq) else { return };
        let mut ring = self.ring.write();
        for (seq, size, entry) in entries {
            ring.bytes += size;
            ring.bytes -= ring.entries.insert(seq, (entry, size)).map_or(0, |(_, size)| size);
        }
        let head = self.head();
        let ahead = ring.entries.range(head + 1..).zip(head + 1..);
        let head = head + ahead.take_while(|((seq, _), wanted)| *seq == wanted).count() as Seq;
        self.shrink(&mut ring);
        drop(ring);

        raise(&self.head, head);
        self.record_committed(last);
    }

    /// Evicts erased entries, and as many of the oldest as the ring's share of memory requires.
    fn shrink(&self, ring: &mut Ring) {
        let (limit, erased_through) = (self.memory.limit(), ring.erased_through);
        ring.evict_while(|seq, bytes| bytes > limit || seq <= erased_through);
        self.memory.set_held(ring.bytes);
    }

    pub(super) fn forget_through(&self, trimmed: Seq) {
        self.ring.write().evict_while(|seq, _| seq <= trimmed);
        self.damaged.lock().forget_through(trimmed);
    }

    /// Says that entries up to `seq` have been erased in the store.
    pub fn forget_erased(&self, seq: Seq) {
        let mut ring = self.ring.write();
        (ring.erased_through, ring.erasures) = (seq.max(ring.erased_through), ring.erasures + 1);
        ring.evict_while(|kept, _| kept <= seq);
    }

    /// Whenever this changes, a reader must drop the entries that it has read ahead.
    pub fn erasures(&self) -> u64 {
        self.ring.read().erasures
    }

    /// Listens to the store's change stream.
    pub async fn listen(self: Arc<Self>) -> Result<(), TaskError> {
        self.store.watch(&|seq| self.record_committed(seq)).await;
        Ok(())
    }

    /// Reads into the ring what other nodes have appended, once for all readers.
    pub async fn follow(self: Arc<Self>) -> Result<(), TaskError> {
        let mut committed = self.committed.subscribe();
        loop {
            let (head, target) = (self.head(), *committed.borrow_and_update());
            if target <= head {
                if tokio::time::timeout(POLL_INTERVAL, committed.changed()).await.is_err() {
                    // An idle stream gives back the memory that busier streams have come to need.
                    self.shrink(&mut self.ring.write());
                    self.fresh_head().await?;
                }
                continue;
            }
            if target - head > MAX_BEHIND {
                raise(&self.head, target);
                continue;
            }
            let cached = self.ring.read().entries.range(head + 1..).next().map(|(seq, _)| *seq);
            let missing = head + 1..=cached.map_or(target, |seq| seq - 1);
            // A commit of this node may have filled the gap since the head was read.
            if missing.is_empty() {
                raise(&self.head, head + 1);
                continue;
            }
            match read_page(&*self.store, missing, PAGE_ENTRIES).await? {
                LogRead::Entries { entries, .. } => self.extend(entries),
                // Each reader finds these gaps by itself when it gets to them.
                LogRead::Trimmed(_) | LogRead::Damaged(_) => raise(&self.head, target),
            }
        }
    }
}

fn raise(mark: &watch::Sender<Seq>, seq: Seq) {
    mark.send_if_modified(|mark| std::mem::replace(mark, seq.max(*mark)) < seq);
}

#[cfg(test)]
mod tests;
