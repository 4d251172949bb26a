//! Trims the oldest entries, in small steps. Every node may run it at once: each step is the same
//! wherever it is taken, and can be taken again.

use std::{
    collections::{HashMap, VecDeque},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Order, Result, Select, Store, StoreError, Tail,
    damage::{Salvaged, read_consecutive, salvage},
    index::Segment,
    state::{self, Trimmed},
};
use crate::{
    event::{Entry, Seq},
    outage::TaskError,
};

const STEP_ENTRIES: usize = 2000;
const IDLE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct RetentionPolicy {
    pub max_age: Option<Duration>,
    pub max_bytes: Option<u64>,
    /// Nothing is trimmed before this node has known of it for so long, whatever the others say.
    pub min_age: Duration,
}

/// A time, against the longest for which something is kept.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Age {
    Young,
    Old,
    /// It lies in the future, so the clock was wrong, then or now.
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
    tail: Arc<Tail>,
    policy: RetentionPolicy,
    /// The head as it was, about once a second. An entry's own times say nothing of when it was
    /// committed, which may have been after a long outage.
    heads: Mutex<VecDeque<(Instant, Seq)>>,
}

impl Retention {
    pub fn new(store: Arc<dyn Store>, tail: Arc<Tail>, policy: RetentionPolicy) -> Self {
        Self { store, tail, policy, heads: Mutex::default() }
    }

    /// The head of at least `min_age` ago.
    fn old_head(&self) -> Seq {
        let mut heads = self.heads.lock();
        if heads.back().is_none_or(|(at, _)| at.elapsed() >= IDLE) {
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
            // Half of the time is left to ingestion, however much there is to trim.
            sleep(if trimmed_some { started.elapsed() } else { IDLE }).await;
        }
    }

    /// Takes one step, and returns whether it found anything to trim.
    pub async fn step(&self) -> Result<bool> {
        let store = &*self.store;
        let mut mark = state::TRIMMED.load(store).await?;
        self.tail.forget_through(mark.through);
        if mark.removed < mark.through {
            self.remove(mark, &self.intact_entries(mark.removed + 1..=mark.through).await?).await?;
            return Ok(true);
        }

        // What the relay and the totals have yet to pass must stay. So must an entry whose event
        // can be delivered again, or it would be stored again, and so must the last entry, from
        // which the next seq follows.
        let totals = state::TOTALS.load(store).await?;
        let relayed = state::RELAYED.load(store).await?;
        let settled = state::SETTLED.load(store).await?;
        let furthest = relayed.min(totals.seq).min(settled).min(self.old_head().saturating_sub(1));
        let oldest = mark.through + 1..=furthest;
        let is_too_large = |mark: &Trimmed| {
            self.policy.max_bytes.is_some_and(|most| totals.bytes.saturating_sub(mark.bytes) > most)
        };
        if oldest.is_empty() {
            return Ok(false);
        }
        let old_through = self.old_through(mark.through).await?;
        if old_through == mark.through && !is_too_large(&mark) {
            return Ok(false);
        }

        let mut due = Vec::new();
        match read_consecutive(store, oldest, Order::OldestFirst, STEP_ENTRIES).await? {
            // Another node has just trimmed these, and counted their bytes.
            _ if state::TRIMMED.load(store).await?.through > mark.through => return Ok(true),
            Salvaged::Damaged(range) => {
                // Their sizes were counted and cannot be read again, so the mean stands in.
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
                    mark.bytes += entry.size() as u64;
                    due.push(entry);
                }
            }
        }
        // The mark moves first: a reader that finds an entry missing must find out why.
        mark.save(store).await?;
        self.tail.forget_through(mark.through);
        self.remove(mark, &due).await?;
        Ok(true)
    }

    fn age(&self, entry: &Entry) -> Age {
        let at = entry.processed.enriched_at;
        self.policy.max_age.map_or(Age::Young, |max_age| Age::of(at, max_age))
    }

    /// A seq up to which entries are past `max_age`, or `trimmed` if the oldest is not. An entry
    /// whose age is unknown is at least as old as a later one, which is looked for in doubling steps.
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

    /// A step is one page, so what a crash left of it is one page at most.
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
        // A tombstone goes last, or a crash in between would bring the old value back.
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
        // What lies on or beside a damaged page cannot be removed, and stays where no reader looks.
        if !unless_damaged(self.store.remove_events(mark.removed + 1..=mark.through).await)? {
            for seq in entries.iter().map(Entry::seq) {
                unless_damaged(self.store.remove_events(seq..=seq).await)?;
            }
        }
        unless_damaged(self.store.remove_segments_below(Segment::holding(mark.through + 1)).await)?;
        Trimmed { removed: mark.through, ..mark }.save(&*self.store).await
    }
}
