//! The search index and the running totals, which both follow the log.
//!
//! A database index on each filtered field would slow down every append. This index is written once
//! per [`Segment`] of the log, off the commit path, with one key for each distinct value in the
//! segment. The newest segments live in memory. Each has a [`Summary`] too, for words and counts.

mod columns;
mod rewrite;
mod search;
mod segment;
mod summary;
mod tally;
mod unstored;
mod word_filters;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{self, Notify},
    time::timeout,
};

use super::{LogRead, Tail};
use crate::{
    event::Seq,
    runtime::{memory::CacheShare, outage::TaskError},
    storage::{
        Result, Store, StoreError,
        state::{self, Totals},
    },
};
pub use columns::{Row, Rows};
pub use rewrite::Rewrite;
pub use search::Found;
pub use segment::{Keys, Segment};
use summary::SummaryBuilder;
pub use summary::{Summary, SummaryPart};
pub use tally::Tally;
use unstored::Unstored;

/// Whatever was indexed and counted since the last save is processed again after a restart.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
/// This many full segments trigger a save before the interval is over. In a long log, each key of a
/// segment is on a different page of the store's index, so saving segments together shares the page
/// writes.
const SAVE_THRESHOLD: usize = 32;

pub struct Index {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    unstored: sync::watch::Sender<Unstored>,
    totals: sync::watch::Sender<Totals>,
    /// Once set, no more segments are stored, and searches scan the log instead of using the stored
    /// ones.
    is_damaged: AtomicBool,
    memory: CacheShare,
    wants_reload: Notify,
    /// How often what is in memory has been loaded anew.
    loads: sync::watch::Sender<u64>,
}

impl Index {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>, memory: CacheShare) -> Self {
        let unstored = sync::watch::Sender::new(Unstored::after(0));
        Self {
            store,
            tail,
            unstored,
            totals: sync::watch::Sender::default(),
            is_damaged: false.into(),
            memory,
            wants_reload: Notify::new(),
            loads: sync::watch::Sender::default(),
        }
    }

    /// How many full segments are saved together.
    fn save_threshold(&self) -> usize {
        (self.memory.limit() / Unstored::SEGMENT_BYTES).clamp(1, SAVE_THRESHOLD)
    }

    /// Waits until the totals have reached `seq`.
    pub async fn totals_through(&self, seq: Seq) -> Option<Totals> {
        let mut totals = self.totals.subscribe();
        totals.wait_for(|totals| totals.seq >= seq).await.ok().map(|totals| totals.clone())
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let store = &*self.store;
        let totals = state::TOTALS.load(store).await?;
        let indexed = match self.unless_damaged(store.last_segment().await)? {
            Some(last) => last.map_or(0, |last| *Segment::seqs(last).end()),
            None => totals.seq,
        };
        let start = Segment::seqs(Segment::holding(indexed.min(totals.seq) + 1));
        let saved = totals.seq;
        // A search takes the types in the segments from the totals, so it must not come in between.
        self.unstored.send_modify(|unstored| {
            *unstored = Unstored::after(start.start() - 1);
            self.totals.send_replace(totals);
        });
        self.loads.send_modify(|loads| *loads += 1);
        tokio::select! {
            ended = self.follow() => ended,
            ended = self.save(saved) => ended,
            () = self.wants_reload.notified() => Err(TaskError::Restart),
        }
    }

    /// Drops the segments that are in memory, which are then built again from the log.
    pub async fn reload(&self) {
        let mut loads = self.loads.subscribe();
        self.wants_reload.notify_one();
        let _ = loads.changed().await;
    }

    /// The log works without its index, so damage there must not stop the totals or retention.
    fn unless_damaged<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        let Err(StoreError::Damaged(cause)) = outcome else { return outcome.map(Some) };
        if !self.is_damaged.swap(true, Relaxed) {
            tracing::error!(
                cause,
                "the search index is damaged, so searches scan: export and import"
            );
        }
        Ok(None)
    }

    async fn follow(&self) -> Result<(), TaskError> {
        let mut unstored = self.unstored.subscribe();
        let mut builder = SummaryBuilder::after(unstored.borrow().through());
        loop {
            let _ =
                unstored.wait_for(|segments| segments.weight() < 2 * self.save_threshold()).await;
            let cursor = unstored.borrow().through();
            match self.tail.next(cursor, usize::MAX).await? {
                LogRead::Entries { entries, .. } => {
                    self.totals.send_modify(|totals| {
                        let counted = totals.seq;
                        entries.iter().filter(|e| e.seq() > counted).for_each(|e| totals.count(e));
                    });
                    let summaries: Vec<_> = entries.iter().filter_map(|e| builder.add(e)).collect();
                    self.unstored.send_modify(|segments| {
                        entries.iter().for_each(|e| segments.add(e));
                        segments.summaries.extend(summaries);
                        self.memory.set_held(segments.weight() * Unstored::SEGMENT_BYTES);
                    });
                }
                LogRead::Damaged(through) => {
                    self.totals.send_modify(|totals| {
                        totals.damaged.add(&(cursor + 1..=through));
                        totals.seq = totals.seq.max(through);
                    });
                    self.unstored.send_modify(|segments| segments.skip_through(through));
                }
                // Another node has counted further than this one, and its totals are in the store.
                LogRead::Trimmed(through) if through > self.totals.borrow().seq => {
                    return Err(TaskError::Restart);
                }
                LogRead::Trimmed(through) => {
                    builder = SummaryBuilder::after(through);
                    self.unstored.send_replace(Unstored::after(through));
                }
            }
        }
    }

    async fn save(&self, mut saved: Seq) -> Result<(), TaskError> {
        let mut unstored = self.unstored.subscribe();
        loop {
            let _ = timeout(
                SAVE_INTERVAL,
                unstored.wait_for(|segments| segments.weight() >= self.save_threshold()),
            )
            .await;
            let (totals, full) = (self.totals.borrow().clone(), unstored.borrow().full.clone());
            let last = full.last().map(|last| last.number);
            if last.is_some() && !self.is_damaged.load(Relaxed) {
                // A segment is not built again once it is stored, so its summary goes first.
                // One that another node has stored may have been rewritten by an erasure since.
                let stored = self.unless_damaged(self.store.last_segment().await)?.flatten();
                let mut summaries = unstored.borrow().summaries.clone();
                summaries.retain(|summary| Some(summary.number) > stored);
                self.unless_damaged(self.store.put_summaries(summaries).await)?;
                self.unless_damaged(self.store.add_segments(full).await)?;
            }
            if totals.seq > saved {
                state::TOTALS.save(&*self.store, totals.seq, &totals).await?;
                saved = totals.seq;
            }
            // Only after that further write, since a store that has just held an election may not
            // show its last one yet.
            self.unstored.send_modify(|segments| {
                segments.full.retain(|full| Some(full.number) > last);
                segments.summaries.retain(|summary| Some(summary.number) > last);
                self.memory.set_held(segments.weight() * Unstored::SEGMENT_BYTES);
            });
        }
    }
}
