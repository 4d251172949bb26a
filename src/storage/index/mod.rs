//! The search index and the running totals, which both follow the log.
//!
//! An index of the store's own on each filtered field would tax every append. This one is written
//! once for each [`Segment`] of the log, off the path of a commit, with one key for each distinct
//! value in it. The segment that is still filling lives in memory.

mod search;
mod segment;

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::{
    Store, Stretch, Tail,
    state::{self, Totals},
};
use crate::{event::Seq, supervisor::Interruption};
pub use search::Found;
use segment::OpenSegment;
pub use segment::{Keys, Segment};

/// What was counted since the last save is counted again after a restart.
const SAVE_EVERY: Duration = Duration::from_secs(2);

pub struct Index {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    /// Every segment before this one is in the store.
    open: RwLock<OpenSegment>,
    totals: watch::Sender<Totals>,
}

impl Index {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>) -> Self {
        let open = RwLock::new(OpenSegment::after(0));
        Self { store, tail, open, totals: watch::Sender::default() }
    }

    /// Waits until the totals have reached `seq`.
    pub async fn totals_through(&self, seq: Seq) -> Option<Totals> {
        let mut totals = self.totals.subscribe();
        totals.wait_for(|totals| totals.seq >= seq).await.ok().map(|totals| totals.clone())
    }

    pub async fn run(self: Arc<Self>) -> Result<(), Interruption> {
        let store = &*self.store;
        let totals = state::TOTALS.load(store).await?;
        let indexed = store.last_segment().await?.map_or(0, |last| *Segment::seqs(last).end());
        let start = Segment::seqs(Segment::holding(indexed.min(totals.seq) + 1));
        let (mut cursor, mut saved) = (start.start() - 1, totals.seq);
        *self.open.write() = OpenSegment::after(cursor);
        self.totals.send_replace(totals);

        let mut next_save = Instant::now() + SAVE_EVERY;
        loop {
            if timeout_at(next_save, self.tail.grown_past(cursor)).await.is_ok() {
                cursor = self.take(self.tail.next(cursor, usize::MAX).await?).await?;
            }
            if next_save <= Instant::now() {
                let totals = self.totals.borrow().clone();
                if totals.seq > saved {
                    state::TOTALS.save(store, totals.seq, &totals).await?;
                }
                (saved, next_save) = (totals.seq, Instant::now() + SAVE_EVERY);
            }
        }
    }

    /// Counts and indexes a stretch, and returns its last seq.
    async fn take(&self, stretch: Stretch) -> Result<Seq, Interruption> {
        let entries = match stretch {
            Stretch::Entries(entries) => entries,
            Stretch::Trimmed(through) if through > self.totals.borrow().seq => {
                return Err("another node has counted and trimmed further than this one".into());
            }
            Stretch::Trimmed(through) => {
                *self.open.write() = OpenSegment::after(through);
                return Ok(through);
            }
        };
        self.totals.send_modify(|totals| {
            let counted = totals.seq;
            entries.iter().filter(|entry| entry.seq() > counted).for_each(|e| totals.count(e));
        });
        for run in entries.chunk_by(|a, b| Segment::holding(a.seq()) == Segment::holding(b.seq())) {
            let full = self.open.write().add(run);
            if let Some(segment) = full {
                let end = *Segment::seqs(segment.number).end();
                self.store.add_segment(segment).await?;
                *self.open.write() = OpenSegment::after(end);
            }
        }
        Ok(self.open.read().through())
    }
}
