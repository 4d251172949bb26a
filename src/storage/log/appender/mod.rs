//! Gives entries their seqs: 1, 2, 3… with no holes, across all nodes, and without a lock between
//! them.
//!
//! An entry is only ever written at one above a seq that is committed or that the same ordered
//! insert has just written, and the store refuses a seq that is taken. The loser of a race reads
//! the head again, and goes on with the rest of its batch.

mod batch;
mod duplicates;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, MutexGuard},
    time::Instant,
};

use super::{Tail, head::head_at_least};
use crate::{
    event::{Draft, Entry, Seq},
    runtime::outage::TaskError,
    storage::{Clash, Inserted, Result, Store, StoreError, state},
};
pub use batch::{Batch, Outcome};

/// How long a cached head is trusted. After that, retention may have removed the seqs above it, so
/// an insert at those seqs would wrongly succeed.
const HEAD_LIFETIME: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
pub enum Landed {
    InLog,
    /// Retention had passed these seqs, so no reader will see the entries.
    BelowRetention,
}

pub struct Appender {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    /// The head after this node's last insert. Its lock serializes the node's writers.
    last_head: Mutex<Option<Head>>,
}

/// The log's last seq, and when it was read.
#[derive(Clone, Copy)]
pub struct Head {
    pub seq: Seq,
    read_at: Instant,
}

/// While it is held, nothing else on this node appends.
pub struct AppendLock<'a> {
    store: &'a dyn Store,
    tail: &'a Tail,
    last_head: MutexGuard<'a, Option<Head>>,
}

impl Appender {
    /// How long to keep losing the race against other nodes before failing as unavailable.
    pub const TIMEOUT: Duration = Duration::from_secs(5);

    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>) -> Self {
        Self { store, tail, last_head: Mutex::default() }
    }

    pub async fn lock(&self) -> AppendLock<'_> {
        AppendLock { store: &*self.store, tail: &self.tail, last_head: self.last_head.lock().await }
    }

    /// Appends events that Throughline has made itself, and returns how many were new. Their ids are
    /// derived from their causes, so an id that is taken shows an earlier append of the same event.
    pub async fn append_own(&self, drafts: Vec<Draft>) -> Result<u64, TaskError> {
        let (mut batch, mut stored) = (Batch::new(drafts), 0);
        self.append(&mut batch).await?;
        for outcome in batch.into_outcomes() {
            match outcome {
                Outcome::Stored(_) => stored += 1,
                Outcome::Duplicate(_) | Outcome::Conflict(_) | Outcome::OriginalDamaged => {}
                Outcome::Refused(cause) | Outcome::Damaged(cause) => {
                    return Err(TaskError::Blocked(format!(
                        "the store refuses an event of Throughline's own: {cause}"
                    )));
                }
            }
        }
        Ok(stored)
    }

    /// Gives every event in the batch its outcome. After an error, call it again.
    pub async fn append(&self, batch: &mut Batch) -> Result<()> {
        let mut lock = self.lock().await;
        let mut last_progress = Instant::now();
        while let pending @ 1.. = { batch.pending().len() } {
            lock.append_window(batch).await?;
            if batch.pending().len() < pending {
                last_progress = Instant::now();
            }
            Self::check_timeout(last_progress)?;
        }
        Ok(())
    }

    fn check_timeout(racing_since: Instant) -> Result<()> {
        if racing_since.elapsed() > Self::TIMEOUT {
            return Err(StoreError::Unavailable("other nodes keep taking the next seq".into()));
        }
        Ok(())
    }
}

impl AppendLock<'_> {
    /// Reads the head from the store.
    pub async fn read_head(&mut self) -> Result<Head> {
        *self.last_head = None;
        let read_at = Instant::now();
        Ok(Head { seq: head_at_least(self.store, self.tail.committed()).await?, read_at })
    }

    /// Reuses the cached head while this node keeps appending, which saves a read. A stale head
    /// only costs a clash.
    async fn likely_head(&mut self) -> Result<Head> {
        match self.last_head.take() {
            Some(last) if last.read_at.elapsed() < HEAD_LIFETIME => {
                Ok(Head { seq: last.seq.max(self.tail.committed()), read_at: Instant::now() })
            }
            _ => self.read_head().await,
        }
    }

    /// Appends entries numbered from `head.seq + 1`, up to the first whose seq is taken.
    pub async fn append_after(
        &mut self,
        head: Head,
        entries: &[Entry],
    ) -> Result<(Inserted, Landed)> {
        let inserted = self.store.insert_for_senders(&Vec::from_iter(entries)).await?;
        if self.is_below_retention(head).await? {
            return Ok((inserted, Landed::BelowRetention));
        }
        self.tail.extend(entries[..inserted.count].iter().cloned());
        Ok((inserted, Landed::InLog))
    }

    /// Runs one insert, and records the outcomes that it determines.
    async fn append_window(&mut self, batch: &mut Batch) -> Result<()> {
        let head = self.likely_head().await?;
        let are_senders_waiting = batch.are_senders_waiting;
        let entries = batch.number_after(head.seq);
        let attempted = entries.len();
        let insert = match are_senders_waiting {
            true => self.store.insert_for_senders(&entries),
            false => self.store.insert(&entries),
        };
        let Inserted { count, stopped_by } = match insert.await {
            Ok(inserted) => inserted,
            // Insert one event at a time, to find out which one hits the damage.
            Err(StoreError::Damaged(cause)) => {
                if attempted == 1 {
                    batch.settle_first(Outcome::Damaged(cause));
                }
                batch.window = 1;
                return Ok(());
            }
            // A disk that is nearly full may have room for fewer.
            Err(error) => {
                batch.window = attempted.div_ceil(4);
                return Err(error);
            }
        };
        if self.is_below_retention(head).await? {
            return Ok(());
        }

        self.tail.extend(batch.take_stored(count));
        match stopped_by {
            None => {
                *self.last_head = Some(Head { seq: head.seq + count as Seq, ..head });
                batch.window = batch.window.saturating_mul(4);
            }
            Some(Clash::Seq) => {}
            Some(Clash::Id) => {
                batch.settle(duplicates::find(self.store, batch).await?);
                batch.move_repeats_to_end();
            }
            Some(Clash::Refused(cause)) => {
                batch.settle_first(Outcome::Refused(cause));
                // A small window keeps a run of refused events from resending the whole batch for
                // each of them.
                batch.window = 4;
            }
        }
        Ok(())
    }

    /// Whether what was just written after `head` is in the trimmed part of the log.
    ///
    /// A node reads the head, 100, and is frozen. Other nodes append up to 900, and retention
    /// removes everything up to 500. The node thaws and inserts 101, which succeeds, since that seq
    /// is free again. But readers are given a gap up to 500, so the entry has to be appended once
    /// more.
    async fn is_below_retention(&self, head: Head) -> Result<bool> {
        Ok(head.read_at.elapsed() > HEAD_LIFETIME
            && state::trimmed_through(self.store).await? > head.seq)
    }
}
