//! Finds the entries that an erasure is for. A dry run goes the same way.

use std::collections::HashSet;

use super::{Erasures, job::Request};
use crate::{
    event::{ERASED_TYPE, Entry, Filter, MAX_SEQ, RECORD_TYPE, RecordKey, Seq},
    storage::{
        LogStore, Order, Result, Select, StoreError,
        log::damage::{Salvaged, salvage},
        state,
    },
};

/// Also the most seqs that one `throughline.erased` event lists.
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
    pub through: Seq,
}

impl Target {
    pub fn new(request: Request) -> Result<Self> {
        let damaged = |_| StoreError::Damaged("the filter of an erasure".into());
        Ok(Self { filter: request.filter.compile_stored().map_err(damaged)?, request })
    }

    /// Whether the entry was accepted before the request, and still has content.
    pub fn covers(&self, entry: &Entry) -> bool {
        let is_earlier = (1..=self.request.head).contains(&entry.seq())
            || entry.processed.received_at <= self.request.at;
        is_earlier && !entry.processed.erased && entry.raw.type_name != ERASED_TYPE
    }

    /// The same for an entry of the log. A record's write waits in no queue, so its seq tells
    /// without any node's clock.
    fn covers_in_log(&self, entry: &Entry) -> bool {
        let is_later_write = entry.raw.type_name == RECORD_TYPE && entry.seq() > self.request.head;
        self.covers(entry) && !is_later_write
    }
}

impl Erasures {
    /// The next matches after `after`, up to `through`.
    pub(super) async fn next_page(
        &self,
        target: &Target,
        after: Seq,
        through: Seq,
    ) -> Result<Page> {
        let trimmed = state::TRIMMED.load(&*self.store).await?.through.min(through);
        let (entries, through) = if after < trimmed {
            self.retained_records(&target.filter, after, trimmed).await?
        } else {
            let found = self
                .index
                .search(&target.filter, after + 1..=through, Order::OldestFirst, PAGE_ENTRIES)
                .await?;
            // The search passes over what retention has taken meanwhile, but a record's value stays.
            if state::TRIMMED.load(&*self.store).await?.through > after {
                return Ok(Page { through: after, ..Page::default() });
            }
            let reached = found.damaged.as_ref().map(|damaged| *damaged.end()).or(found.reached());
            (found.entries, reached.unwrap_or(through))
        };
        let mut page = Page { through, ..Page::default() };
        for entry in entries.iter().filter(|entry| target.covers_in_log(entry)) {
            match entry.record_change() {
                Some(change) if page.records.contains(&change.key) => {}
                Some(change) => page.records.push(change.key),
                None => page.events.push(entry.seq()),
            }
        }
        Ok(page)
    }

    /// Below the retention mark there are only records' values, which the index does not cover.
    async fn retained_records(
        &self,
        filter: &Filter,
        after: Seq,
        trimmed: Seq,
    ) -> Result<(Vec<Entry>, Seq)> {
        let (mut entries, mut through) = (Vec::new(), trimmed);
        if !filter.subjects.is_empty() {
            for (kind, id) in filter.subjects.iter().filter_map(|subject| subject.split_once('/')) {
                let key = RecordKey { kind: kind.into(), id: id.into() };
                entries.extend(self.readable_version(&key, trimmed).await?);
            }
        } else if filter.allows_type(RECORD_TYPE) && filter.allows_source(RecordKey::SOURCE) {
            let read =
                |range, limit| self.store.read(Select::Range(range), Order::OldestFirst, limit);
            match salvage(after + 1..=trimmed, Order::OldestFirst, PAGE_ENTRIES, read).await? {
                Salvaged::Intact(page) => {
                    (through, entries) = (page.last().map_or(trimmed, Entry::seq), page)
                }
                Salvaged::Damaged(range) => through = *range.end(),
            }
        }
        entries.retain(|entry| filter.matches(entry));
        Ok((entries, through))
    }

    /// The record's newest entry up to `through` that is not damaged.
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

    /// Oldest first. If the newest were erased first, the record would have an older value for a while.
    pub(super) async fn versions(&self, target: &Target, record: &RecordKey) -> Result<Vec<Seq>> {
        let (mut seqs, mut through) = (Vec::new(), MAX_SEQ);
        while let Some(version) = self.readable_version(record, through).await? {
            seqs.extend(target.covers_in_log(&version).then(|| version.seq()));
            through = version.seq() - 1;
        }
        seqs.reverse();
        Ok(seqs)
    }

    /// How many entries the erasure would change now.
    pub(super) async fn count(&self, target: &Target) -> Result<u64> {
        let (mut count, mut after, mut records) = (0, 0, HashSet::new());
        while after < target.request.head {
            let page = self.next_page(target, after, target.request.head).await?;
            (count, after) = (count + page.events.len(), page.through);
            for record in page.records.iter().filter(|record| records.insert(hash(record))) {
                count += self.versions(target, record).await?.len();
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
