//! Trims the oldest entries, in small steps. All nodes may run it concurrently: each step has the
//! same result on any node, and is idempotent.

use std::{
    collections::{HashMap, VecDeque},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Tail,
    damage::{Salvaged, read_consecutive, salvage},
    index::Segment,
};
use crate::{
    event::{Entry, Seq},
    runtime::outage::TaskError,
    storage::{
        Order, Result, Select, Store, StoreError,
        state::{self, Trimmed},
    },
};

const STEP_ENTRIES: usize = 2000;
const IDLE_PAUSE: Duration = Duration::from_secs(1);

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

/// Whoever must not lose entries to retention.
#[async_trait]
pub trait BeforeTrim: Send + Sync {
    /// The entries are trimmed only once this has succeeded. It may be given them again.
    async fn before_trim(&self, entries: &[Entry]) -> Result<()>;
}

pub struct Retention {
    before_trim: Option<Arc<dyn BeforeTrim>>,
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    policy: RetentionPolicy,
    /// Samples of the head, taken about once a second. An entry's own timestamps do not show when
    /// it was committed, which may have been after a long outage.
    heads: Mutex<VecDeque<(Instant, Seq)>>,
}

impl Retention {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>, policy: RetentionPolicy) -> Self {
        Self { before_trim: None, store, tail, policy, heads: Mutex::default() }
    }

    pub fn notifying(self, before_trim: Arc<dyn BeforeTrim>) -> Self {
        Self { before_trim: Some(before_trim), ..self }
    }

    /// The newest sampled head that is at least `min_age` old, or 0 if there is none.
    fn old_head(&self) -> Seq {
        let mut heads = self.heads.lock();
        if heads.back().is_none_or(|(at, _)| at.elapsed() >= IDLE_PAUSE) {
            heads.push_back((Instant::now(), self.tail.head()));
        }
        let old = heads.partition_point(|(at, _)| at.elapsed() >= self.policy.min_age);
        heads.drain(..old.saturating_sub(1));
        heads.front().filter(|_| old > 0).map_or(0, |(_, head)| *head)
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            let started = Instant::now();
            let trimmed_some = self.step().await?;
            // Sleep as long as the step took, which leaves half of the time to ingestion.
            sleep(if trimmed_some { started.elapsed() } else { IDLE_PAUSE }).await;
        }
    }

    /// Runs one step, and returns whether it found anything to trim.
    pub async fn step(&self) -> Result<bool> {
        let store = &*self.store;
        let mut mark = state::TRIMMED.load(store).await?;
        self.tail.forget_through(mark.through);
        if mark.removed < mark.through {
            self.remove(mark, &self.intact_entries(mark.removed + 1..=mark.through).await?).await?;
            return Ok(true);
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
            return Ok(false);
        }
        let old_through = self.old_through(mark.through).await?;
        if old_through == mark.through && !is_too_large(&mark) {
            return Ok(false);
        }

        let mut expired = Vec::new();
        match read_consecutive(store, oldest, Order::OldestFirst, STEP_ENTRIES).await? {
            // Another node has just trimmed these, and counted their bytes.
            _ if state::TRIMMED.load(store).await?.through > mark.through => return Ok(true),
            Salvaged::Damaged(range) => {
                // Their sizes were counted but cannot be read again, so use the mean size.
                let counted = totals.damaged.count_outside(&range);
                let all_counted = totals.damaged.count_outside(&(mark.through + 1..=totals.seq));
                mark.bytes +=
                    totals.bytes.saturating_sub(mark.bytes) / all_counted.max(1) * counted;
                mark.through = *range.end();
            }
            Salvaged::Intact(entries) => {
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
        if let Some(keeper) = &self.before_trim {
            keeper.before_trim(&expired).await?;
        }
        // Move the mark first, so that a reader that misses an entry can tell that it was trimmed.
        mark.save(store).await?;
        self.tail.forget_through(mark.through);
        self.remove(mark, &expired).await?;
        Ok(true)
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

    /// Reads what an interrupted step left behind. A step covers one page, so one read is enough.
    async fn intact_entries(&self, range: RangeInclusive<Seq>) -> Result<Vec<Entry>> {
        let read = |range, limit| self.store.read(Select::Range(range), Order::OldestFirst, limit);
        Ok(match salvage(range, Order::OldestFirst, STEP_ENTRIES, read).await? {
            Salvaged::Intact(entries) => entries,
            Salvaged::Damaged(_) => Vec::new(),
        })
    }

    /// A record's value stays until the change that replaces it is trimmed too.
    async fn remove(&self, mark: Trimmed, entries: &[Entry]) -> Result<()> {
        let (mut replaced, mut tombstones) = (HashMap::new(), Vec::new());
        for entry in entries {
            let Some(change) = entry.record_change() else { continue };
            if change.value.is_none() {
                tombstones.push((change.key.clone(), entry.seq()));
            }
            replaced.insert(change.key, entry.seq() - 1);
        }
        // Remove tombstones last, or a crash in between would bring the old value back.
        for versions in [replaced.into_iter().collect(), tombstones] {
            if !versions.is_empty() {
                match self.store.remove_record_versions(versions).await {
                    Err(StoreError::Damaged(_)) => break,
                    removed => removed?,
                }
            }
        }
        let unless_damaged = |removed| match removed {
            Err(StoreError::Damaged(_)) => Ok(false),
            removed => removed.map(|()| true),
        };
        // Entries on or next to a damaged page cannot be removed. They stay below the retention
        // mark, where no reader sees them.
        if !unless_damaged(self.store.remove_events(mark.removed + 1..=mark.through).await)? {
            for seq in entries.iter().map(Entry::seq) {
                unless_damaged(self.store.remove_events(seq..=seq).await)?;
            }
        }
        unless_damaged(self.store.remove_segments_below(Segment::holding(mark.through + 1)).await)?;
        Trimmed { removed: mark.through, ..mark }.save(&*self.store).await
    }
}
