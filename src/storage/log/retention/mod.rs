//! Trims the oldest entries, in small steps. All nodes may run it concurrently: each step has the
//! same result on any node, and is idempotent.
//!
//! Two kinds of entry stay in the store when the retention mark passes them: the value of a record,
//! and an entry that a subscriber is still owed. No other reader sees an entry below the mark.

mod holds;
mod removal;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Tail,
    index::Segment,
    read::{LogRead, read_kept, read_page},
};
use crate::{
    event::{Entry, Seq},
    runtime::outage::TaskError,
    storage::{
        Order, Result, Select, Store, StoreError,
        log::damage::unless_damaged,
        state::{self, Trimmed},
        trimming::Step,
    },
};

pub use holds::{HOLD_PREFIX, Hold};
use removal::STEP_ENTRIES;
pub use removal::{Claim, Claimants, Removal};

const HEAD_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct RetentionPolicy {
    pub max_age: Option<Duration>,
    pub max_bytes: Option<u64>,
    /// An entry is kept until this node has known of it for this long, regardless of the other
    /// limits.
    pub min_age: Duration,
}

/// How a timestamp compares with a maximum age.
#[derive(Clone, Copy, PartialEq)]
pub enum Age {
    Young,
    Old,
    /// The timestamp is in the future, so the clock was wrong either then or now.
    Unknown,
}

impl Age {
    pub fn of(at: Timestamp, max_age: Duration) -> Self {
        match Duration::try_from(Timestamp::now().duration_since(at)) {
            Ok(age) if age > max_age => Self::Old,
            Ok(_) => Self::Young,
            Err(_) => Self::Unknown,
        }
    }
}

pub struct Retention {
    store: Arc<dyn Store>,
    removal: Arc<Removal>,
    tail: Arc<Tail>,
    policy: RetentionPolicy,
    /// Samples of the head, taken about once a second. An entry's own timestamps do not show when
    /// it was committed, which may have been after a long outage.
    heads: Mutex<VecDeque<(Instant, Seq)>>,
}

impl Retention {
    pub fn new(removal: Arc<Removal>, tail: Arc<Tail>, policy: RetentionPolicy) -> Self {
        Self { store: removal.store.clone(), removal, tail, policy, heads: Mutex::default() }
    }

    /// The newest sampled head that is at least `min_age` old, or 0 if there is none.
    fn old_head(&self) -> Seq {
        let mut heads = self.heads.lock();
        if heads.back().is_none_or(|(at, _)| at.elapsed() >= HEAD_SAMPLE_INTERVAL) {
            heads.push_back((Instant::now(), self.tail.head()));
        }
        let old = heads.partition_point(|(at, _)| at.elapsed() >= self.policy.min_age);
        heads.drain(..old.saturating_sub(1));
        heads.front().filter(|_| old > 0).map_or(0, |(_, head)| *head)
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            let started = Instant::now();
            sleep(self.step().await?.pause_after(started.elapsed())).await;
        }
    }

    pub async fn step(&self) -> Result<Step> {
        let store = &*self.store;
        let mut mark = state::TRIMMED.load(store).await?;
        self.tail.forget_through(mark.through);
        if mark.removed < mark.through {
            // A step was interrupted.
            let mut rest = mark.removed + 1..=mark.through;
            while !rest.is_empty() {
                let (entries, through) = read_kept(store, rest.clone(), STEP_ENTRIES).await?;
                self.removal.remove(*rest.start()..=through, &entries, mark.through).await?;
                rest = through + 1..=mark.through;
            }
            self.finish(mark).await?;
            return Ok(Step::Progressed);
        }

        // Three things must stay: entries that the relay or the totals have not reached; entries
        // whose events can be redelivered, since they would be stored again; and the last entry,
        // which determines the next seq.
        let totals = state::TOTALS.load(store).await?;
        let relayed = state::RELAYED.load(store).await?;
        let settled = state::SETTLED.load(store).await?;
        let trim_limit =
            relayed.min(totals.seq).min(settled).min(self.old_head().saturating_sub(1));
        let oldest = mark.through + 1..=trim_limit;
        let is_too_large = |mark: &Trimmed| {
            self.policy.max_bytes.is_some_and(|max| totals.bytes.saturating_sub(mark.bytes) > max)
        };
        if oldest.is_empty() {
            return Ok(Step::Idle);
        }
        let old_through = self.old_through(mark.through).await?;
        if old_through == mark.through && !is_too_large(&mark) {
            return Ok(Step::Idle);
        }

        let mut expired = Vec::new();
        match read_page(store, oldest, STEP_ENTRIES).await? {
            // Another node has just trimmed these, and counted their bytes.
            LogRead::Trimmed(_) => return Ok(Step::Progressed),
            LogRead::Damaged(through) => {
                // Their sizes were counted but cannot be read again, so use the mean size.
                let counted = totals.damaged.count_outside(&(mark.through + 1..=through));
                let all_counted = totals.damaged.count_outside(&(mark.through + 1..=totals.seq));
                mark.bytes +=
                    totals.bytes.saturating_sub(mark.bytes) / all_counted.max(1) * counted;
                mark.through = through;
            }
            LogRead::Entries { entries, .. } => {
                for entry in entries {
                    let is_old = entry.seq() <= old_through || self.age(&entry) == Age::Old;
                    if !is_old && !is_too_large(&mark) {
                        break;
                    }
                    mark.through = entry.seq();
                    mark.bytes += entry.counted_size() as u64;
                    expired.push(entry);
                }
            }
        }
        // The holds are stored before the mark moves, and the mark moves before anything is removed.
        self.removal.hold_owed(&expired).await?;
        mark.save(store).await?;
        self.tail.forget_through(mark.through);
        self.removal.remove(mark.removed + 1..=mark.through, &expired, mark.through).await?;
        self.finish(mark).await?;
        Ok(Step::Progressed)
    }

    fn age(&self, entry: &Entry) -> Age {
        let at = entry.processed.enriched_at;
        self.policy.max_age.map_or(Age::Young, |max_age| Age::of(at, max_age))
    }

    /// A seq up to which entries are older than `max_age`, or `trimmed` if the oldest entry is not.
    /// An entry of unknown age is at least as old as any later one, so this probes ahead at
    /// doubling distances for an entry whose age is known.
    async fn old_through(&self, trimmed: Seq) -> Result<Seq> {
        let (head, mut distance) = (self.tail.head(), 1);
        while self.policy.max_age.is_some() {
            let seq = head.min(trimmed + distance);
            let age = match self.store.read(Select::Seqs(vec![seq]), Order::OldestFirst, 1).await {
                Err(StoreError::Damaged(_)) => Age::Unknown,
                page => page?.first().map_or(Age::Unknown, |entry| self.age(entry)),
            };
            match age {
                Age::Old => return Ok(seq),
                Age::Unknown if seq < head => distance *= 2,
                _ => break,
            }
        }
        Ok(trimmed)
    }

    /// Ends a step whose entries have been removed.
    async fn finish(&self, mark: Trimmed) -> Result<()> {
        let first_needed = Segment::holding(mark.through + 1);
        unless_damaged(self.store.remove_segments_below(first_needed).await)?;
        Trimmed { removed: mark.through, ..mark }.save(&*self.store).await
    }
}
