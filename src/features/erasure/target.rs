//! Finds the entries that an erasure must erase. A dry run counts them with the same search.

use std::collections::HashSet;

use super::{Erasures, job::Request};
use crate::{
    event::{ERASED_TYPE, Entry, Filter, MAX_SEQ, RECORD_TYPE, RecordKey, Seq},
    storage::{
        LogStore, Order, Result, StoreError,
        log::{read_kept, retention::HOLD_PREFIX},
        state,
    },
};

/// The page size of an erasure's reads. It is also the maximum number of seqs that one
/// `throughline.erased` event lists.
pub(super) const PAGE_ENTRIES: usize = 1000;

pub(super) struct Target {
    pub filter: Filter,
    request: Request,
}

/// The matches in one part of the log.
#[derive(Default)]
pub(super) struct Page {
    pub events: Vec<Seq>,
    pub records: Vec<RecordKey>,
    /// The matches below the retention mark that are kept only for a subscriber. They are removed
    /// outright instead of being erased in place, because other readers already get a gap there.
    pub held: Vec<Seq>,
    pub through: Seq,
}

/// The entries of one record.
pub(super) struct Versions {
    /// The versions that readers can see.
    pub visible: Vec<Seq>,
    /// Any version up to this seq has been replaced and lies below the retention mark, so it can
    /// exist only because retention has kept it for a subscriber.
    pub held_through: Option<Seq>,
}

impl Target {
    pub fn new(request: Request) -> Result<Self> {
        let damaged = |_| StoreError::Damaged("the filter of an erasure".into());
        Ok(Self { filter: request.filter.compile_stored().map_err(damaged)?, request })
    }

    /// Returns whether the entry was accepted before the request and still has content. The filter
    /// is not checked here.
    pub fn covers(&self, entry: &Entry) -> bool {
        let is_earlier = (1..=self.request.head).contains(&entry.seq())
            || entry.processed.received_at <= self.request.at;
        is_earlier && !entry.processed.erased && entry.raw.type_name != ERASED_TYPE
    }

    /// Works like [`Self::covers`], for an entry that was read from the log. A record's write
    /// passes through no queue, so its seq alone shows whether it came before the request, even if
    /// a node's clock is wrong.
    fn covers_in_log(&self, entry: &Entry) -> bool {
        let is_later_write = entry.raw.type_name == RECORD_TYPE && entry.seq() > self.request.head;
        self.covers(entry) && !is_later_write
    }
}

impl Erasures {
    /// Returns the next page of matches with seqs above `after` and up to `through`.
    pub(super) async fn next_page(
        &self,
        target: &Target,
        after: Seq,
        through: Seq,
    ) -> Result<Page> {
        let trimmed = state::trimmed_through(&*self.store).await?.min(through);
        let (mut entries, through) = if after < trimmed {
            self.kept_matches(&target.filter, after, trimmed).await?
        } else {
            let found = self
                .index
                .search(&target.filter, after + 1..=through, Order::OldestFirst, PAGE_ENTRIES)
                .await?;
            // Retention has moved its mark past `after` meanwhile. The search skips the range below
            // the mark, but some entries are kept there. An empty page makes the caller try again
            // from `after`, and that call uses `kept_matches`.
            if found.trimmed > after {
                return Ok(Page { through: after, ..Page::default() });
            }
            let reached = found.damaged.as_ref().map(|damaged| *damaged.end()).or(found.reached());
            (found.entries, reached.unwrap_or(through))
        };
        entries.retain(|entry| target.covers_in_log(entry));
        let mut page = Page { through, ..Page::default() };
        if after < trimmed {
            let keys = entries.iter().filter_map(|entry| Some(entry.record_change()?.key));
            let values = self.store.newest_seqs(keys.collect(), trimmed).await?;
            let values: HashSet<Seq> = values.into_values().collect();
            let held = entries.extract_if(.., |entry| !values.contains(&entry.seq()));
            page.held = held.map(|entry| entry.seq()).collect();
        }
        for entry in &entries {
            match entry.record_change() {
                Some(change) if page.records.contains(&change.key) => {}
                Some(change) => page.records.push(change.key),
                None => page.events.push(entry.seq()),
            }
        }
        Ok(page)
    }

    /// Finds the next matches among the entries that are kept below the retention mark, which the
    /// index does not cover. Unless a subscriber has a hold, the only such entries are records'
    /// values. Also returns the seq that the search has reached.
    async fn kept_matches(
        &self,
        filter: &Filter,
        after: Seq,
        trimmed: Seq,
    ) -> Result<(Vec<Entry>, Seq)> {
        let (mut entries, mut through) = (Vec::new(), trimmed);
        let has_holds = !self.store.state_versions(HOLD_PREFIX).await?.is_empty();
        if !has_holds && !filter.subjects.is_empty() {
            for (kind, id) in filter.subjects.iter().filter_map(|subject| subject.split_once('/')) {
                let key = RecordKey { kind: kind.into(), id: id.into() };
                entries.extend(self.readable_version(&key, trimmed).await?);
            }
        } else if has_holds
            || (filter.allows_type(RECORD_TYPE) && filter.allows_source(RecordKey::SOURCE))
        {
            (entries, through) = read_kept(&*self.store, after + 1..=trimmed, PAGE_ENTRIES).await?;
        }
        entries.retain(|entry| filter.matches(entry));
        Ok((entries, through))
    }

    /// Returns the record's newest undamaged entry at or below `through`.
    async fn readable_version(
        &self,
        record: &RecordKey,
        mut through: Seq,
    ) -> Result<Option<Entry>> {
        loop {
            match self.store.record(record, through).await {
                Err(StoreError::Damaged(_)) => {}
                found => return found,
            }
            let damaged = self.store.newest_seqs(vec![record.clone()], through).await?;
            let Some(seq) = damaged.get(record) else { return Ok(None) };
            through = seq - 1;
        }
    }

    /// Returns the versions of a record that the erasure covers, oldest first. They must be erased
    /// in that order: if the newest went first, readers would briefly get an older value.
    pub(super) async fn versions(&self, target: &Target, record: &RecordKey) -> Result<Versions> {
        let trimmed = state::trimmed_through(&*self.store).await?;
        let (mut visible, mut through) = (Vec::new(), MAX_SEQ);
        while let Some(version) = self.readable_version(record, through).await? {
            visible.extend(target.covers_in_log(&version).then(|| version.seq()));
            through = version.seq() - 1;
            if version.seq() <= trimmed {
                visible.reverse();
                return Ok(Versions { visible, held_through: Some(through) });
            }
        }
        visible.reverse();
        Ok(Versions { visible, held_through: None })
    }

    /// Returns how many entries the erasure would change if it ran now.
    pub(super) async fn count(&self, target: &Target) -> Result<u64> {
        let (mut count, mut after, mut records) = (0, 0, HashSet::new());
        while after < target.request.head {
            let page = self.next_page(target, after, target.request.head).await?;
            (count, after) = (count + page.events.len(), page.through);
            for record in page.records.iter().filter(|record| records.insert(hash(record))) {
                count += self.versions(target, record).await?.visible.len();
            }
        }
        Ok(count as u64)
    }

    pub(super) async fn is_erased(&self, seq: Seq) -> Result<bool> {
        let log: &dyn LogStore = &*self.store;
        Ok(!log.erased_among(&[seq]).await?.is_empty())
    }
}

pub(super) fn hash(RecordKey { kind, id }: &RecordKey) -> u64 {
    xxhash_rust::xxh3::xxh3_64(format!("{kind}/{id}").as_bytes())
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::json;

    use super::*;
    use crate::event::example;

    #[test]
    fn a_later_record_write_stays_even_if_its_nodes_clock_is_behind() {
        let request = Request { filter: Default::default(), at: Timestamp::MAX, head: 1 };
        let target = Target::new(request).unwrap();
        let covers = |type_name: &str, seq| {
            let mut entry = example(json!({}));
            entry.raw.type_name = type_name.into();
            entry.renumber(seq);
            target.covers_in_log(&entry)
        };
        assert!(covers(RECORD_TYPE, 1) && !covers(RECORD_TYPE, 2));
        assert!(covers("queued", 2));
    }
}
