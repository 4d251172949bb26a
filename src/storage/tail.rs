//! The newest entries, in memory, for everything on this node that follows the log.
//!
//! A reader holds only its own cursor. One that falls off the ring reads on from the store, at
//! its own pace, and holds nobody up.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::sync::{Semaphore, watch};
use uuid::Uuid;

use super::{Order, PageLimit, Result, Select, Store, StoreError, state};
use crate::{
    event::{Entry, Framed, Seq},
    supervisor::Interruption,
};

/// Counted by [`Entry::size`]. With its frame, an entry takes about three times that.
const RING_BYTES: usize = 6 << 20;
const PAGE_ENTRIES: usize = 2048;
const HALF_PAGE: usize = PAGE_ENTRIES / 2;
/// The change stream may be backing off, or may have missed a commit.
const POLL: Duration = Duration::from_millis(500);
/// Further behind than this, the ring skips to the head rather than pass everything through.
const MOST_BEHIND: Seq = 50_000;
/// Bounds the memory and the load that any number of slow readers can cause.
const STORE_READS: usize = 4;

/// What comes next for a reader.
pub enum Stretch<T = Arc<Entry>> {
    /// Consecutive entries, beginning right after the reader's cursor.
    Entries(Vec<T>),
    /// Retention has removed everything from the cursor up to and including this seq.
    Trimmed(Seq),
}

pub struct Tail {
    store: Arc<dyn Store>,
    log: Uuid,
    ring: RwLock<Ring>,
    /// How far readers may go.
    head: watch::Sender<Seq>,
    /// The highest seq known to be committed, which is past `head` while the ring catches up.
    heard: watch::Sender<Seq>,
    lag_ms: AtomicU64,
    store_reads: Semaphore,
    /// Whether the last frames from the store were too large to be read in halves.
    large_frames: AtomicBool,
}

#[derive(Default)]
struct Ring {
    entries: BTreeMap<Seq, Arc<Entry>>,
    bytes: usize,
}

impl Ring {
    fn after(&self, cursor: Seq, most: usize) -> Vec<Arc<Entry>> {
        let (mut limit, mut entries) = (PageLimit::new(most), Vec::new());
        for ((seq, entry), wanted) in self.entries.range(cursor + 1..).zip(cursor + 1..) {
            if *seq != wanted || limit.is_full() {
                break;
            }
            limit.count(entry.size());
            entries.push(entry.clone());
        }
        entries
    }

    fn evict_while(&mut self, unwanted: impl Fn(Seq, usize) -> bool) {
        while let Some(oldest) = self.entries.first_entry()
            && unwanted(*oldest.key(), self.bytes)
        {
            self.bytes -= oldest.remove().size();
        }
    }
}

impl Tail {
    pub async fn open(store: Arc<dyn Store>) -> Result<Self> {
        let head = store.head().await?;
        Ok(Self {
            log: state::log_id(&*store).await?,
            store,
            ring: RwLock::default(),
            head: watch::Sender::new(head),
            heard: watch::Sender::new(head),
            lag_ms: AtomicU64::new(0),
            store_reads: Semaphore::new(STORE_READS),
            large_frames: AtomicBool::new(false),
        })
    }

    pub fn log(&self) -> Uuid {
        self.log
    }

    pub fn head(&self) -> Seq {
        *self.head.borrow()
    }

    pub(super) fn heard(&self) -> Seq {
        *self.heard.borrow()
    }

    /// How long the newest entry took from its classification to this node's readers.
    pub fn lag_ms(&self) -> u64 {
        self.lag_ms.load(Relaxed)
    }

    /// The head as the store has it now, which covers everything that any node has answered for.
    pub async fn fresh_head(&self) -> Result<Seq> {
        raise(&self.heard, self.store.head().await?);
        Ok(self.heard())
    }

    pub async fn grown_past(&self, seq: Seq) {
        let _ = self.head.subscribe().wait_for(|head| *head > seq).await;
    }

    /// Waits until there is something after `cursor`, and returns a page of `most` entries or fewer.
    pub async fn next(&self, cursor: Seq, most: usize) -> Result<Stretch> {
        let read =
            |range| async { Ok(self.read(range).await?.into_iter().map(Arc::new).collect()) };
        self.next_as(cursor, most, Arc::clone, |entry| entry.seq(), read).await
    }

    /// As [`Self::next`], for a reader that passes every entry on unread.
    pub async fn next_frames(&self, cursor: Seq, most: usize) -> Result<Stretch<Framed>> {
        let read = |range| self.read_frames(range);
        self.next_as(cursor, most, |entry| entry.framed(), |frame| frame.seq, read).await
    }

    async fn next_as<T, F: Future<Output = Result<Vec<T>>>>(
        &self,
        cursor: Seq,
        most: usize,
        from_ring: fn(&Arc<Entry>) -> T,
        seq_of: fn(&T) -> Seq,
        from_store: impl FnOnce(RangeInclusive<Seq>) -> F,
    ) -> Result<Stretch<T>> {
        self.grown_past(cursor).await;
        let most = most.min(PAGE_ENTRIES);
        let held = self.ring.read().after(cursor, most);
        if !held.is_empty() {
            return Ok(Stretch::Entries(held.iter().map(from_ring).collect()));
        }

        let _turn = self.store_reads.acquire().await;
        let page = from_store(cursor + 1..=self.head().min(cursor + most as Seq)).await?;
        let page = consecutive(page, cursor, seq_of);
        // Retention moves its mark before it removes anything, so the mark is read second.
        let trimmed = state::TRIMMED.load(&*self.store).await?.through;
        match page.is_empty() {
            _ if trimmed > cursor => Ok(Stretch::Trimmed(trimmed)),
            true => Err(StoreError::Unavailable(format!("entry {} cannot be read", cursor + 1))),
            false => Ok(Stretch::Entries(page)),
        }
    }

    async fn read(&self, range: RangeInclusive<Seq>) -> Result<Vec<Entry>> {
        self.store.read(Select::Range(range), Order::OldestFirst, PAGE_ENTRIES).await
    }

    /// With a turn to spare, it reads in two halves at once: one is framed while the store finds
    /// the other. Large entries would cut the first half short, and so waste the second.
    async fn read_frames(&self, range: RangeInclusive<Seq>) -> Result<Vec<Framed>> {
        let (first, last) = range.clone().into_inner();
        let read = |range| self.store.frames(range, PAGE_ENTRIES);
        let frames = if last >= first + HALF_PAGE as Seq
            && !self.large_frames.load(Relaxed)
            && let Ok(_turn) = self.store_reads.try_acquire()
        {
            let middle = first + HALF_PAGE as Seq;
            let halves = tokio::try_join!(read(first..=middle - 1), read(middle..=last))?;
            halves.0.into_iter().chain(halves.1).collect()
        } else {
            read(range).await?
        };
        let sizes = frames.iter().take(HALF_PAGE).map(|frame| frame.text.len());
        self.large_frames.store(PageLimit::reached(usize::MAX, sizes), Relaxed);
        Ok(frames)
    }

    /// Takes committed entries, and wakes the readers if none is missing before them.
    pub(super) fn extend(&self, committed: impl IntoIterator<Item = Entry>) {
        let committed: Vec<_> = committed.into_iter().map(Arc::new).collect();
        let Some(last) = committed.last().cloned() else { return };
        let mut ring = self.ring.write();
        for entry in committed {
            ring.bytes += entry.size();
            ring.bytes -= ring.entries.insert(entry.seq(), entry).map_or(0, |same| same.size());
        }
        let head = self.head();
        let ahead = ring.entries.range(head + 1..).zip(head + 1..);
        let head = head + ahead.take_while(|((seq, _), wanted)| *seq == wanted).count() as Seq;
        ring.evict_while(|_, bytes| bytes > RING_BYTES);
        drop(ring);

        let lag = jiff::Timestamp::now().duration_since(last.processed.enriched_at);
        self.lag_ms.store(lag.as_millis().try_into().unwrap_or(0), Relaxed);
        raise(&self.head, head);
        raise(&self.heard, last.seq());
    }

    pub(super) fn forget_through(&self, trimmed: Seq) {
        self.ring.write().evict_while(|seq, _| seq <= trimmed);
    }

    /// Listens to the store's change stream.
    pub async fn listen(self: Arc<Self>) -> Result<(), Interruption> {
        self.store.watch(&|seq| raise(&self.heard, seq)).await;
        Ok(())
    }

    /// Reads into the ring what other nodes have appended, once for all readers.
    pub async fn follow(self: Arc<Self>) -> Result<(), Interruption> {
        let mut heard = self.heard.subscribe();
        loop {
            let (head, target) = (self.head(), *heard.borrow_and_update());
            if target <= head {
                if tokio::time::timeout(POLL, heard.changed()).await.is_err() {
                    self.fresh_head().await?;
                }
                continue;
            }
            let held = self.ring.read().entries.range(head + 1..).next().map(|(seq, _)| *seq);
            let page = match target - head > MOST_BEHIND {
                true => Vec::new(),
                false => consecutive(
                    self.read(head + 1..=held.map_or(target, |seq| seq - 1)).await?,
                    head,
                    Entry::seq,
                ),
            };
            match page.is_empty() {
                true => raise(&self.head, target),
                false => self.extend(page),
            }
        }
    }
}

/// The start of a page that follows `cursor` without a hole.
fn consecutive<T>(mut page: Vec<T>, cursor: Seq, seq_of: fn(&T) -> Seq) -> Vec<T> {
    let whole =
        page.iter().zip(cursor + 1..).take_while(|(item, seq)| seq_of(item) == *seq).count();
    page.truncate(whole);
    page
}

fn raise(mark: &watch::Sender<Seq>, seq: Seq) {
    mark.send_if_modified(|mark| std::mem::replace(mark, seq.max(*mark)) < seq);
}
