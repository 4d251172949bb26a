//! Tells a reader of the new entries that may match its filter.
//!
//! A thousand readers that each tried their filter on every entry would cost more than ingestion.
//! So each entry's index keys are looked up once, among the keys that the readers wait for.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Keys, Matches, segment::keys_of};
use crate::{
    event::{Entry, Filter, Seq},
    storage::log::Tail,
};

/// A reader that is further behind than this reads the log instead.
const MAX_HITS: usize = 256;

#[derive(Default)]
pub(super) struct Watches(Mutex<Registry>);

#[derive(Default)]
struct Registry {
    by_key: HashMap<i64, Vec<Weak<Hits>>>,
    /// The last seq that was looked up.
    through: Seq,
}

struct Hits {
    recent: Mutex<RecentHits>,
    added: Notify,
}

struct RecentHits {
    /// Every later seq that has one of the keys is in `seqs`.
    complete_after: Seq,
    seqs: VecDeque<Seq>,
}

impl Hits {
    fn add(&self, seq: Seq) {
        let mut recent = self.recent.lock();
        if recent.seqs.back() != Some(&seq) {
            recent.seqs.push_back(seq);
        }
        if recent.seqs.len() > MAX_HITS
            && let Some(oldest) = recent.seqs.pop_front()
        {
            recent.complete_after = recent.complete_after.max(oldest);
        }
        self.added.notify_waiters();
    }
}

impl Watches {
    /// Takes consecutive entries. Any that were left out before them may have matched.
    pub fn observe(&self, entries: &[Arc<Entry>]) {
        let Registry { by_key, through } = &mut *self.0.lock();
        let new = &entries[entries.partition_point(|entry| entry.seq() <= *through)..];
        let Some((first, last)) = new.first().zip(new.last()) else { return };
        if first.seq() > *through + 1 {
            for hits in by_key.values().flatten().filter_map(Weak::upgrade) {
                hits.recent.lock().complete_after = first.seq() - 1;
                hits.added.notify_waiters();
            }
        }
        *through = last.seq();
        for entry in new.iter().filter(|_| !by_key.is_empty()) {
            let waiting = keys_of(entry).filter_map(|key| by_key.get(&key)).flatten();
            waiting.filter_map(Weak::upgrade).for_each(|hits| hits.add(entry.seq()));
        }
    }

    /// `None` if no condition of the filter lists exact values.
    pub fn add(self: &Arc<Self>, filter: &Filter, tail: Arc<Tail>) -> Option<Watch> {
        let Keys::AnyOf(keys) = Keys::of(filter, None).into_iter().next()? else { return None };
        let mut registry = self.0.lock();
        let recent = RecentHits { complete_after: registry.through, seqs: VecDeque::new() };
        let hits = Arc::new(Hits { recent: Mutex::new(recent), added: Notify::new() });
        for key in &keys {
            registry.by_key.entry(*key).or_default().push(Arc::downgrade(&hits));
        }
        Some(Watch { watches: self.clone(), tail, filter: filter.clone(), keys, hits })
    }
}

pub struct Watch {
    watches: Arc<Watches>,
    tail: Arc<Tail>,
    filter: Filter,
    keys: Vec<i64>,
    hits: Arc<Hits>,
}

impl Watch {
    /// Returns once an entry after `cursor` may match.
    pub async fn wait_past(&self, cursor: Seq) {
        loop {
            let added = self.hits.added.notified();
            if let recent = self.hits.recent.lock()
                && cursor < recent.seqs.back().map_or(0, |last| *last).max(recent.complete_after)
            {
                return;
            }
            added.await;
        }
    }

    /// The matches after `cursor`, if they can be told without going through the log.
    pub fn matches(&self, cursor: Seq, limit: usize) -> Option<Matches> {
        let through = self.watches.0.lock().through;
        let recent = self.hits.recent.lock();
        if !(recent.complete_after..through).contains(&cursor) {
            return None;
        }
        let seqs: Vec<Seq> = recent
            .seqs
            .iter()
            .copied()
            .filter(|seq| (cursor + 1..=through).contains(seq))
            .collect();
        drop(recent);
        let entries = seqs.iter().map(|seq| self.tail.in_memory(seq - 1, 1).pop());
        Some(Matches::among(entries.collect::<Option<_>>()?, through, &self.filter, limit))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let by_key = &mut self.watches.0.lock().by_key;
        for key in &self.keys {
            let Some(waiting) = by_key.get_mut(key) else { continue };
            waiting.retain(|hits| !std::ptr::eq(hits.as_ptr(), &*self.hits));
            if waiting.is_empty() {
                by_key.remove(key);
            }
        }
    }
}
