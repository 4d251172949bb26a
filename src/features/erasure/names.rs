//! Removes the names that occurred only in erased entries. A name is an alert's key, or a subject
//! for which a subscriber has undelivered facts. A name that other entries still have, such as a
//! service's name, is kept.

use std::collections::{BTreeSet, HashMap};

use super::{
    Erasures,
    target::{PAGE_ENTRIES, Target},
};
use crate::{
    event::{ALERT_TYPE, Classification, Entry, Filter, MAX_SEQ, Seq, WordQuery},
    features::alerts::erasure::{self as alerts, StoredKeys},
    storage::{LogStore, Order, Result},
};

pub(super) struct Names<'a> {
    erasures: &'a Erasures,
    target: &'a Target,
    /// Caches, for each key, whether any entry in the log still has that key.
    remaining: HashMap<String, bool>,
    /// Caches whether the entry at each seq is erased, because many alerts may have seen a key at
    /// the same seq.
    is_erased: HashMap<Seq, bool>,
}

impl<'a> Names<'a> {
    pub fn new(erasures: &'a Erasures, target: &'a Target) -> Self {
        Self { erasures, target, remaining: HashMap::new(), is_erased: HashMap::new() }
    }

    /// Removes the alerts' keys and subscribers' subjects that no entry has any more, and returns
    /// how many names it has removed.
    pub async fn forget(&mut self) -> Result<usize> {
        let (Erasures { store, memory, .. }, mut count) = (self.erasures, 0);
        for name in alerts::names(&**store).await? {
            let (stored, mut gone) = (StoredKeys::load(store.clone(), &name).await?, Vec::new());
            let keys = stored.keys();
            self.look_up(keys.iter().map(|(_, seq)| *seq)).await?;
            for (key, seq) in keys {
                if self.is_gone(&key, seq).await? {
                    gone.push(key);
                }
            }
            count += gone.len();
            stored.forget(&gone).await?;
        }

        let mut gone = Vec::new();
        for subject in memory.subscribers.held_subjects().await? {
            if !self.exists(Filter { subjects: vec![subject.clone()], ..Filter::default() }).await?
            {
                gone.push(subject);
            }
        }
        memory.subscribers.forget_subjects(&gone).await?;
        Ok(count + gone.len())
    }

    /// Searches one page of alert events after the seq `after`. Returns the seqs of the events
    /// whose keys are gone, and the `after` of the next page if there is a next page.
    pub async fn alert_events(&mut self, after: Seq) -> Result<(Vec<Seq>, Option<Seq>)> {
        let filter = Filter { types: vec![ALERT_TYPE.into()], ..Filter::default() };
        let (found, next) = self.search(&filter, after, PAGE_ENTRIES).await?;
        let with_key = |event: &Entry| Some((event.seq(), alerts::key_of(event)?));
        let (events, mut seqs) = (Vec::from_iter(found.iter().filter_map(with_key)), Vec::new());
        self.look_up(events.iter().map(|(_, (_, cause))| *cause)).await?;
        for (seq, (key, cause)) in events {
            if self.is_gone(&key, cause).await? {
                seqs.push(seq);
            }
        }
        Ok((seqs, next))
    }

    /// Loads into `is_erased` which of these entries are erased, in a few reads. Call this before
    /// [`Self::is_gone`], which consults only that cache.
    async fn look_up(&mut self, seqs: impl Iterator<Item = Seq>) -> Result<()> {
        let unknown: BTreeSet<Seq> = seqs.filter(|seq| !self.is_erased.contains_key(seq)).collect();
        let (unknown, log) = (Vec::from_iter(unknown), &*self.erasures.store as &dyn LogStore);
        let erased = log.erased_among(&unknown).await?;
        self.is_erased
            .extend(unknown.into_iter().map(|seq| (seq, erased.binary_search(&seq).is_ok())));
        Ok(())
    }

    /// Returns whether `key` must be removed: an erasure has affected the key, and no entry has the
    /// key any more.
    ///
    /// `seq` is the seq of an entry that had the key. The key is affected if that entry is erased.
    /// Retention may have removed that entry, so the key is also affected if the filter names it.
    async fn is_gone(&mut self, key: &str, seq: Seq) -> Result<bool> {
        let (filter, one) = (&self.target.filter, vec![key.to_owned()]);
        let is_subject = filter.subjects.contains(&one[0]);
        let is_named = is_subject
            || filter.sources.contains(&one[0])
            || filter.words.as_ref().is_some_and(|words| words.is_in(&[key]));
        if key.is_empty()
            || key.parse::<Classification>().is_ok()
            || !(is_named || self.is_erased.get(&seq) == Some(&true))
        {
            return Ok(false);
        }
        if let Some(remains) = self.remaining.get(key) {
            return Ok(!remains);
        }
        // The key may be a type, a tag, a subject, a source or a value from the event's content. A
        // tag search also finds types, and a word search also finds subjects and sources.
        let remains = if is_subject {
            self.exists(Filter { subjects: one, ..Filter::default() }).await?
        } else {
            self.exists(Filter { tags: one, ..Filter::default() }).await?
                || self
                    .exists(Filter { words: WordQuery::phrase(key), ..Filter::default() })
                    .await?
        };
        self.remaining.insert(key.into(), remains);
        Ok(!remains)
    }

    /// Returns whether any entry matches `filter`. Alert events are ignored, because they repeat
    /// the key that is being looked for.
    async fn exists(&self, filter: Filter) -> Result<bool> {
        let mut next = Some(0);
        while let Some(after) = next {
            let found;
            (found, next) = self.search(&filter, after, 16).await?;
            if found.iter().any(|entry| entry.raw.type_name != ALERT_TYPE) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn search(
        &self,
        filter: &Filter,
        after: Seq,
        limit: usize,
    ) -> Result<(Vec<Entry>, Option<Seq>)> {
        let found = self
            .erasures
            .index
            .search(filter, after + 1..=MAX_SEQ, Order::OldestFirst, limit)
            .await?;
        let next = found.damaged.as_ref().map(|damaged| *damaged.end()).or(found.reached());
        Ok((found.entries, next))
    }
}
