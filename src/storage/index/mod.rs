//! The search index and the running totals, which both follow the log.
//!
//! An index of the store's own on each filtered field would tax every append. This one is written
//! once for each [`Segment`] of the log, off the path of a commit, with one key for each distinct
//! value in it. The newest segments live in memory.

mod search;
mod segment;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{sync::watch, time::timeout};

use super::{
    Result, Store, StoreError, Stretch, Tail,
    state::{self, Totals},
};
use crate::{event::Seq, outage::TaskError};
pub use search::Found;
use segment::Unstored;
pub use segment::{Keys, Segment};

/// What was indexed and counted since the last save is gone through again after a restart.
const SAVE_EVERY: Duration = Duration::from_secs(2);
/// This many full segments are saved without waiting for that. In a long log, each key of a segment
/// lies on another page of the store's index, and segments that are saved together share the pages.
const SAVE_AT: usize = 32;

pub struct Index {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    unstored: watch::Sender<Unstored>,
    totals: watch::Sender<Totals>,
    /// No more segments are stored, and searches scan the log in place of the stored ones.
    is_damaged: AtomicBool,
}

impl Index {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>) -> Self {
        let unstored = watch::Sender::new(Unstored::after(0));
        Self { store, tail, unstored, totals: watch::Sender::default(), is_damaged: false.into() }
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
        self.unstored.send_replace(Unstored::after(start.start() - 1));
        self.totals.send_replace(totals);
        tokio::try_join!(self.follow(), self.save(saved)).map(drop)
    }

    /// The log can do without its index, so damage there must not stop the totals, or retention.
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
        loop {
            let _ = unstored.wait_for(|held| held.full.len() < 2 * SAVE_AT).await;
            let cursor = unstored.borrow().through();
            match self.tail.next(cursor, usize::MAX).await? {
                Stretch::Entries(entries) => {
                    self.totals.send_modify(|totals| {
                        let counted = totals.seq;
                        entries.iter().filter(|e| e.seq() > counted).for_each(|e| totals.count(e));
                    });
                    self.unstored.send_modify(|held| entries.iter().for_each(|e| held.add(e)));
                }
                Stretch::Damaged(through) => {
                    self.totals.send_modify(|totals| {
                        totals.damaged.add(&(cursor + 1..=through));
                        totals.seq = totals.seq.max(through);
                    });
                    self.unstored.send_modify(|held| held.skip_through(through));
                }
                // Another node has counted further than this one, and its totals are in the store.
                Stretch::Trimmed(through) if through > self.totals.borrow().seq => {
                    return Err(TaskError::Restart);
                }
                Stretch::Trimmed(through) => {
                    _ = self.unstored.send_replace(Unstored::after(through))
                }
            }
        }
    }

    async fn save(&self, mut saved: Seq) -> Result<(), TaskError> {
        let mut unstored = self.unstored.subscribe();
        loop {
            let _ = timeout(SAVE_EVERY, unstored.wait_for(|held| held.full.len() >= SAVE_AT)).await;
            let (totals, full) = (self.totals.borrow().clone(), unstored.borrow().full.clone());
            if let Some(last) = full.last().map(|last| last.number) {
                if !self.is_damaged.load(Relaxed) {
                    self.unless_damaged(self.store.add_segments(full).await)?;
                }
                self.unstored.send_modify(|held| held.full.retain(|full| full.number > last));
            }
            if totals.seq > saved {
                state::TOTALS.save(&*self.store, totals.seq, &totals).await?;
                saved = totals.seq;
            }
        }
    }
}
