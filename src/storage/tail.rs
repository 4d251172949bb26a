//! The newest entries, in memory, for everything on this node that follows the log.
//!
//! A reader holds only its own cursor. One that falls off the ring reads on from the store, at
//! its own pace, and holds nobody up.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use uuid::Uuid;

use super::{
    Order, PageLimit, Result, Select, Store, StoreError,
    damage::{DamagedRanges, Salvaged, read_consecutive},
    integrity::head_at_least,
    state,
};
use crate::{
    event::{Entry, Framed, Seq},
    outage::TaskError,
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
    /// Nothing can be read from the cursor up to and including this seq.
    Damaged(Seq),
}

impl<T> Stretch<T> {
    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Stretch<U> {
        match self {
            Self::Entries(entries) => Stretch::Entries(entries.into_iter().map(convert).collect()),
            Self::Trimmed(through) => Stretch::Trimmed(through),
            Self::Damaged(through) => Stretch::Damaged(through),
        }
    }
}

pub struct Tail {
    store: Arc<dyn Store>,
    log: Uuid,
    ring: RwLock<Ring>,
    /// How far readers may go.
    head: watch::Sender<Seq>,
    /// The highest seq known to be committed, which is past `head` while the ring catches up.
    heard: watch::Sender<Seq>,
    /// When `heard` last went ahead of `head`.
    fell_behind_at: Mutex<Instant>,
    /// What readers on this node have met.
    damaged: Mutex<DamagedRanges>,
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
        let head = head_at_least(&*store, state::reached(&*store).await?).await?;
        Ok(Self {
            log: state::LOG_ID.load_or_make(&*store).await?,
            store,
            ring: RwLock::default(),
            head: watch::Sender::new(head),
            heard: watch::Sender::new(head),
            fell_behind_at: Mutex::new(Instant::now()),
            damaged: Mutex::default(),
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

    fn hear(&self, seq: Seq) {
        if self.heard() <= self.head() {
            *self.fell_behind_at.lock() = Instant::now();
        }
        raise(&self.heard, seq);
    }

    /// For how long this node has known of entries that its readers cannot have yet.
    pub fn lag(&self) -> Duration {
        let is_behind = self.heard() > self.head();
        if is_behind { self.fell_behind_at.lock().elapsed() } else { Duration::ZERO }
    }

    /// The head as the store has it now, which covers everything that any node has answered for.
    pub async fn fresh_head(&self) -> Result<Seq> {
        let head = head_at_least(&*self.store, self.heard()).await?;
        self.hear(head);
        Ok(head)
    }

    /// Counts damage that a reader has met, and logs it the first time.
    pub(super) fn note_damage(&self, range: &RangeInclusive<Seq>) {
        if self.damaged.lock().add(range) {
            let (from, to) = (range.start(), range.end());
            tracing::error!(from, to, "these entries are damaged, and readers are given a gap");
        }
    }

    pub fn damaged_entries(&self) -> u64 {
        self.damaged.lock().count()
    }

    pub async fn grown_past(&self, seq: Seq) {
        let _ = self.head.subscribe().wait_for(|head| *head > seq).await;
    }

    /// The entries right after `cursor`, if they are in the ring.
    pub fn in_memory(&self, cursor: Seq, most: usize) -> Vec<Arc<Entry>> {
        self.ring.read().after(cursor, most)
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
        let held = self.in_memory(cursor, most);
        if !held.is_empty() {
            return Ok(Stretch::Entries(held.iter().map(from_ring).collect()));
        }

        let _turn = self.store_reads.acquire().await;
        let page = from_store(cursor + 1..=self.head().min(cursor + most as Seq)).await;
        let (mut page, mut damaged) = (consecutive(page, cursor, seq_of)?, None);
        if page.is_empty() {
            let rest = cursor + 1..=self.head();
            match read_consecutive(&*self.store, rest, Order::OldestFirst, most).await? {
                Salvaged::Intact(entries) => {
                    page.extend(entries.into_iter().map(|entry| from_ring(&Arc::new(entry))));
                }
                Salvaged::Damaged(range) => damaged = Some(range),
            }
        }
        // Retention moves its mark before it removes anything, so the mark is read second.
        let trimmed = state::TRIMMED.load(&*self.store).await?.through;
        Ok(match damaged {
            _ if trimmed > cursor => Stretch::Trimmed(trimmed),
            Some(range) => {
                self.note_damage(&range);
                Stretch::Damaged(*range.end())
            }
            None => Stretch::Entries(page),
        })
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

        raise(&self.head, head);
        self.hear(last.seq());
    }

    pub(super) fn forget_through(&self, trimmed: Seq) {
        self.ring.write().evict_while(|seq, _| seq <= trimmed);
        self.damaged.lock().forget_through(trimmed);
    }

    /// Listens to the store's change stream.
    pub async fn listen(self: Arc<Self>) -> Result<(), TaskError> {
        self.store.watch(&|seq| self.hear(seq)).await;
        Ok(())
    }

    /// Reads into the ring what other nodes have appended, once for all readers.
    pub async fn follow(self: Arc<Self>) -> Result<(), TaskError> {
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
                false => {
                    let page = self.read(head + 1..=held.map_or(target, |seq| seq - 1)).await;
                    consecutive(page, head, Entry::seq)?
                }
            };
            match page.is_empty() {
                true => raise(&self.head, target),
                false => self.extend(page),
            }
        }
    }
}

/// The start of a page that follows `cursor` without a hole. Of a damaged page, that is nothing.
fn consecutive<T>(page: Result<Vec<T>>, cursor: Seq, seq_of: fn(&T) -> Seq) -> Result<Vec<T>> {
    let mut page = match page {
        Err(StoreError::Damaged(_)) => Vec::new(),
        page => page?,
    };
    let whole =
        page.iter().zip(cursor + 1..).take_while(|(item, seq)| seq_of(item) == *seq).count();
    page.truncate(whole);
    Ok(page)
}

fn raise(mark: &watch::Sender<Seq>, seq: Seq) {
    mark.send_if_modified(|mark| std::mem::replace(mark, seq.max(*mark)) < seq);
}
