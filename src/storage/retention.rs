//! Trims the oldest entries, in small steps. Every node may run it at once: each step is the same
//! wherever it is taken, and can be taken again.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Order, Result, Select, Store, Tail,
    index::Segment,
    state::{self, Trimmed},
};
use crate::{
    event::{Entry, Seq},
    supervisor::Interruption,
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

    pub async fn run(self: Arc<Self>) -> Result<(), Interruption> {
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
            // A step is one page, so what a crash left of it is one page at most.
            let unfinished = Select::Range(mark.removed + 1..=mark.through);
            self.remove(mark, &store.read(unfinished, Order::OldestFirst, STEP_ENTRIES).await?)
                .await?;
            return Ok(true);
        }

        // What the relay and the totals have yet to pass must stay, and so must the last entry,
        // from which the next seq follows.
        let totals = state::TOTALS.load(store).await?;
        let relayed = state::RELAYED.load(store).await?;
        let furthest = relayed.min(totals.seq).min(self.old_head().saturating_sub(1));
        let (now, policy) = (Timestamp::now(), self.policy);
        let is_due = |entry: &Entry, mark: &Trimmed| {
            let age = Duration::try_from(now.duration_since(entry.processed.enriched_at));
            let age = age.unwrap_or_default();
            let too_old = policy.max_age.is_some_and(|most| age > most);
            let kept = totals.bytes.saturating_sub(mark.bytes);
            let too_large = policy.max_bytes.is_some_and(|most| kept > most);
            entry.seq() == mark.through + 1 && (too_old || too_large)
        };
        let oldest = Select::Range(mark.through + 1..=furthest);
        let first = store.read(oldest.clone(), Order::OldestFirst, 1).await?;
        if !first.iter().any(|entry| is_due(entry, &mark)) {
            return Ok(false);
        }

        let mut due = Vec::new();
        for entry in store.read(oldest, Order::OldestFirst, STEP_ENTRIES).await? {
            if !is_due(&entry, &mark) {
                break;
            }
            mark.through = entry.seq();
            mark.bytes += entry.size() as u64;
            due.push(entry);
        }
        // The mark moves first: a reader that finds an entry missing must find out why.
        mark.save(store).await?;
        self.tail.forget_through(mark.through);
        self.remove(mark, &due).await?;
        Ok(true)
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
                self.store.remove_record_versions(versions).await?;
            }
        }
        self.store.remove_events(mark.removed + 1..=mark.through).await?;
        self.store.remove_segments_below(Segment::holding(mark.through + 1)).await?;
        Trimmed { removed: mark.through, ..mark }.save(&*self.store).await
    }
}
