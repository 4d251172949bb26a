//! The newest entries, in memory, for everything on this node that follows the log.
//!
//! A reader holds only its own cursor. One that falls behind the ring continues from the store, at
//! its own pace, without blocking other readers.

use std::{collections::BTreeMap, ops::RangeInclusive, sync::Arc, time::Duration};

use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use uuid::Uuid;

use super::{
    damage::{DamagedRanges, Salvaged, read_consecutive},
    head::head_at_least,
};
use crate::{
    event::{Entry, EntryJson, Seq},
    runtime::outage::TaskError,
    storage::{Order, PageLimit, Result, Select, Store, StoreError, state},
};

/// Counted by [`Entry::size`]. With its JSON, an entry takes about three times that.
const RING_BYTES: usize = 6 << 20;
const PAGE_ENTRIES: usize = 2048;
/// The head is also polled, since the change stream may be backing off or may have missed a commit.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// When the ring is further behind than this, it skips to the head instead of loading every entry.
const MAX_BEHIND: Seq = 50_000;
/// Bounds the memory and the load that any number of slow readers can cause.
const MAX_STORE_READS: usize = 4;

/// What comes next for a reader.
pub enum TailRead<T = Arc<Entry>> {
    /// Consecutive entries, beginning right after the reader's cursor.
    Entries(Vec<T>),
    /// Retention has removed everything from the cursor up to and including this seq.
    Trimmed(Seq),
    /// Nothing can be read from the cursor up to and including this seq.
    Damaged(Seq),
}

pub struct Tail {
    store: Arc<dyn Store>,
    log: Uuid,
    ring: RwLock<Ring>,
    /// How far readers may go.
    head: watch::Sender<Seq>,
    /// The highest seq known to be committed, which is past `head` while the ring catches up.
    committed: watch::Sender<Seq>,
    /// When `committed` last went ahead of `head`.
    fell_behind_at: Mutex<Instant>,
    /// The damage that readers on this node have found.
    damaged: Mutex<DamagedRanges>,
    store_reads: Semaphore,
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
    pub async fn open(store: Arc<dyn Store>) -> Result<Self> {
        let head = head_at_least(&*store, state::reached(&*store).await?).await?;
        Ok(Self {
            log: state::LOG_ID.load_or_create(&*store).await?,
            store,
            ring: RwLock::default(),
            head: watch::Sender::new(head),
            committed: watch::Sender::new(head),
            fell_behind_at: Mutex::new(Instant::now()),
            damaged: Mutex::default(),
            store_reads: Semaphore::new(MAX_STORE_READS),
        })
    }

    pub fn log(&self) -> Uuid {
        self.log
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

    /// Waits until there is something after `cursor`, and returns a page of `limit` entries or
    /// fewer.
    pub async fn next(&self, cursor: Seq, limit: usize) -> Result<TailRead> {
        let read =
            |range| async { Ok(self.read(range).await?.into_iter().map(Arc::new).collect()) };
        self.next_as(cursor, limit, Arc::clone, |entry| entry.seq(), read).await
    }

    /// Like [`Self::next`], for a reader that forwards each entry's JSON without parsing it.
    pub async fn next_json(&self, cursor: Seq, limit: usize) -> Result<TailRead<EntryJson>> {
        let read = |range| self.store.read_json(range, PAGE_ENTRIES);
        self.next_as(cursor, limit, |entry| entry.to_json(), |json| json.seq, read).await
    }

    async fn next_as<T, F: Future<Output = Result<Vec<T>>>>(
        &self,
        cursor: Seq,
        limit: usize,
        from_ring: fn(&Arc<Entry>) -> T,
        seq_of: fn(&T) -> Seq,
        from_store: impl FnOnce(RangeInclusive<Seq>) -> F,
    ) -> Result<TailRead<T>> {
        self.wait_past(cursor).await;
        let limit = limit.min(PAGE_ENTRIES);
        let cached = self.in_memory(cursor, limit);
        if !cached.is_empty() {
            return Ok(TailRead::Entries(cached.iter().map(from_ring).collect()));
        }

        let _permit = self.store_reads.acquire().await;
        let page = from_store(cursor + 1..=self.head().min(cursor + limit as Seq)).await;
        let (mut page, mut damaged) = (consecutive(page, cursor, seq_of)?, None);
        if page.is_empty() {
            let rest = cursor + 1..=self.head();
            match read_consecutive(&*self.store, rest, Order::OldestFirst, limit).await? {
                Salvaged::Intact(entries) => {
                    page.extend(entries.into_iter().map(|entry| from_ring(&Arc::new(entry))));
                }
                Salvaged::Damaged(range) => damaged = Some(range),
            }
        }
        // Retention moves its mark before it removes anything, so the mark is read second.
        let trimmed = state::TRIMMED.load(&*self.store).await?.through;
        Ok(match damaged {
            _ if trimmed > cursor => TailRead::Trimmed(trimmed),
            Some(range) => {
                self.record_damage(&range);
                TailRead::Damaged(*range.end())
            }
            None => TailRead::Entries(page),
        })
    }

    async fn read(&self, range: RangeInclusive<Seq>) -> Result<Vec<Entry>> {
        self.store.read(Select::Range(range), Order::OldestFirst, PAGE_ENTRIES).await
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
        let erased_through = ring.erased_through;
        ring.evict_while(|seq, bytes| bytes > RING_BYTES || seq <= erased_through);
        drop(ring);

        raise(&self.head, head);
        self.record_committed(last);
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
                    self.fresh_head().await?;
                }
                continue;
            }
            let cached = self.ring.read().entries.range(head + 1..).next().map(|(seq, _)| *seq);
            let page = if target - head > MAX_BEHIND {
                Vec::new()
            } else {
                let page = self.read(head + 1..=cached.map_or(target, |seq| seq - 1)).await;
                consecutive(page, head, Entry::seq)?
            };
            // What lies below the retention mark may be a frozen node's write, and no part of the log.
            if page.is_empty() || state::TRIMMED.load(&*self.store).await?.through > head {
                raise(&self.head, target);
            } else {
                self.extend(page);
            }
        }
    }
}

/// The prefix of `page` that follows `cursor` without a gap. Empty if the page is damaged.
fn consecutive<T>(page: Result<Vec<T>>, cursor: Seq, seq_of: fn(&T) -> Seq) -> Result<Vec<T>> {
    let mut page = match page {
        Err(StoreError::Damaged(_)) => Vec::new(),
        page => page?,
    };
    let count =
        page.iter().zip(cursor + 1..).take_while(|(item, seq)| seq_of(item) == *seq).count();
    page.truncate(count);
    Ok(page)
}

fn raise(mark: &watch::Sender<Seq>, seq: Seq) {
    mark.send_if_modified(|mark| std::mem::replace(mark, seq.max(*mark)) < seq);
}

#[cfg(test)]
mod tests;
