//! Finds a page of the entries that match a filter.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use super::{Index, Keys, Segment, SummaryPart, word_filters::likely_blocks};
use crate::{
    event::{Entry, Filter, Seq, WordQuery},
    runtime::read_scheduler::TURN_TIME,
    storage::{
        Order, PageLimit, Result, Select, Sifted, Store, StoreError,
        log::{
            damage::{Salvaged, read_consecutive},
            read::with_mark,
        },
        state,
    },
};

/// The maximum number of segment numbers per query.
const MAX_SEGMENTS: usize = 32;
/// The minimum number of candidates per read, since some may turn out not to match.
const MIN_READ_ENTRIES: usize = 32;
/// A page ends once this much has been read in vain, which is about 40,000 small entries.
const MAX_PASSED_OVER_BYTES: usize = 16 << 20;
/// Reading this many bytes of word filters costs about as much as one byte of entries.
const FILTER_BYTES_PER_ENTRY_BYTE: usize = 8;

#[derive(Debug, Default)]
pub struct Found {
    pub entries: Vec<Entry>,
    /// Another match may follow the last of these.
    pub more: bool,
    /// The search ended at these seqs, which cannot be read.
    pub damaged: Option<RangeInclusive<Seq>>,
    /// The search has done its share of work, and ended after this seq with the page not full.
    pub gave_up_at: Option<Seq>,
    /// The retention mark as it was after the search. The search says nothing of the seqs up to it.
    pub trimmed: Seq,
}

impl Found {
    /// The seq to go on from, unless the whole range has been searched.
    pub fn reached(&self) -> Option<Seq> {
        self.gave_up_at.or(self.entries.last().map(Entry::seq)).filter(|_| self.more)
    }

    /// Takes out whatever lies at or below the retention mark, which may have moved during the search.
    fn apply_mark(&mut self, trimmed: Seq, order: Order) {
        self.trimmed = trimmed;
        if let Some(damaged) = self.damaged.take_if(|damaged| *damaged.start() <= trimmed) {
            let rest = trimmed + 1..=*damaged.end();
            self.gave_up_at = rest.is_empty().then_some(trimmed);
            self.damaged = Some(rest).filter(|rest| !rest.is_empty());
        }
        if self.damaged.is_none() && self.reached().is_some_and(|reached| reached <= trimmed) {
            (self.more, self.gave_up_at) = (order == Order::OldestFirst, Some(trimmed));
        }
        self.entries.retain(|entry| entry.seq() > trimmed);
    }
}

/// The parts of the log, by how they are indexed.
enum Part {
    Stored(RangeInclusive<Seq>),
    Unstored(Vec<Seq>),
    Unindexed(RangeInclusive<Seq>),
}

impl Index {
    /// Finds a page of the matches in the part of `range` that retention has not taken.
    pub async fn search(
        &self,
        filter: &Filter,
        range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Found> {
        let range = self.untrimmed(range).await?;
        let search = self.search_range(filter, range, order, limit);
        let (mut found, trimmed) = with_mark(&*self.store, search).await?;
        found.apply_mark(trimmed, order);
        found.damaged.iter().for_each(|damaged| self.tail.record_damage(damaged));
        Ok(found)
    }

    pub(super) async fn untrimmed(
        &self,
        range: RangeInclusive<Seq>,
    ) -> Result<RangeInclusive<Seq>> {
        let trimmed = state::trimmed_through(&*self.store).await?;
        Ok((trimmed + 1).max(*range.start())..=*range.end())
    }

    async fn search_range(
        &self,
        filter: &Filter,
        mut range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Found> {
        range = *range.start()..=self.tail.committed().min(*range.end());
        let (conditions, skipped, parts) = {
            // The totals are counted first, so they know every type that these segments hold.
            let (unstored, totals) = (self.unstored.borrow(), self.totals.borrow());
            let conditions = Keys::of(filter, totals.all_types().as_deref());
            // The index has no keys for entries that were already damaged when it reached them.
            let skipped = totals.damaged.first_within(&range, order);
            let skipped = skipped.filter(|_| !conditions.is_empty());
            if let Some(skipped) = &skipped {
                range = order.before(&range, order.first(skipped));
            }
            let (first, last) = (*range.start(), *range.end());
            let parts = if conditions.is_empty() {
                vec![Part::Unindexed(range.clone())]
            } else {
                let has_unstored = last > unstored.stored_through();
                vec![
                    Part::Stored(first..=last.min(unstored.stored_through())),
                    Part::Unstored(if has_unstored {
                        unstored.candidates(&conditions)
                    } else {
                        Vec::new()
                    }),
                    Part::Unindexed(first.max(unstored.through() + 1)..=last),
                ]
            };
            (conditions, skipped, parts)
        };
        let (found, limit) = (Found::default(), PageLimit::new(limit));
        let mut search = Search {
            index: self,
            store: &*self.store,
            filter,
            range,
            order,
            limit,
            found,
            passed_over_bytes: 0,
            filter_time: Duration::ZERO,
        };
        for part in order.arrange(parts) {
            match part {
                Part::Stored(range) => {
                    if !self.is_damaged.load(Relaxed) {
                        self.unless_damaged(search.look_up(&conditions, range.clone()).await)?;
                    }
                    if self.is_damaged.load(Relaxed) {
                        let last = search.found.entries.last().map(Entry::seq);
                        let last = last.filter(|last| range.contains(last));
                        let rest = last.map(|last| order.rest(&range, last));
                        search.scan(rest.unwrap_or(range)).await?;
                    }
                }
                Part::Unstored(seqs) => search.fetch(seqs).await?,
                Part::Unindexed(range) => search.scan_for_words(range).await?,
            }
        }
        if let Some(skipped) = skipped.filter(|_| !search.found.more) {
            search.end_at(skipped);
        }
        Ok(search.found)
    }
}

struct Search<'a> {
    index: &'a Index,
    store: &'a dyn Store,
    filter: &'a Filter,
    range: RangeInclusive<Seq>,
    order: Order,
    limit: PageLimit,
    found: Found,
    /// The size of the entries that were read and did not match.
    passed_over_bytes: usize,
    /// The time that has gone into trying the filter, which a `where` can make long.
    filter_time: Duration,
}

impl Search<'_> {
    /// Intersects the conditions' stored segments with a leapfrog join, so that the most selective
    /// condition determines the cost.
    async fn look_up(&mut self, conditions: &[Keys], range: RangeInclusive<Seq>) -> Result<()> {
        let mut numbers = Segment::holding(*range.start())..=Segment::holding(*range.end());
        while !range.is_empty() && !numbers.is_empty() && !self.found.more {
            let mut lists = Vec::new();
            for keys in conditions {
                let list =
                    self.store.segments_with(keys, numbers.clone(), self.order, MAX_SEGMENTS);
                lists.push(list.await?);
            }
            let shared;
            (shared, numbers) = leapfrog(&lists, &numbers, self.order);
            self.visit(conditions, &shared).await?;
        }
        Ok(())
    }

    /// Loads segments in growing batches: a common value fills the page from one segment, while a
    /// rare one needs many.
    async fn visit(&mut self, conditions: &[Keys], mut numbers: &[u64]) -> Result<()> {
        let mut batch_size = 1;
        while !numbers.is_empty() && !self.found.more {
            let batch;
            (batch, numbers) = numbers.split_at(numbers.len().min(batch_size));
            let segments = self.store.segments(batch.to_vec()).await?;
            self.fetch(segments.iter().flat_map(|s| s.candidates(conditions)).collect()).await?;
            batch_size *= 4;
        }
        Ok(())
    }

    /// Reads the candidates, which are given oldest first, and keeps those that match.
    async fn fetch(&mut self, mut seqs: Vec<Seq>) -> Result<()> {
        seqs.retain(|seq| self.range.contains(seq));
        if let Some(words) = self.filter.words.as_ref().filter(|_| !self.found.more) {
            let mut numbers: Vec<u64> = seqs.iter().copied().map(Segment::holding).collect();
            numbers.dedup();
            let blocks = self.blocks_with(words, &numbers).await?;
            let block_of = |seq| blocks.get(blocks.partition_point(|(_, last)| *last < seq));
            seqs.retain(|seq| block_of(*seq).is_some_and(|(first, _)| first <= seq));
        }
        let seqs = self.order.arrange(seqs);
        let (mut rest, mut read_size) = (seqs.as_slice(), MIN_READ_ENTRIES);
        while !rest.is_empty() && !self.found.more {
            let batch = &rest[..rest.len().min(read_size.max(self.limit.items_left() + 1))];
            let done = match self.read_intact(batch).await? {
                Some(page) => self.keep_matches(page),
                None => {
                    for seq in batch {
                        self.scan(*seq..=*seq).await?;
                    }
                    batch.len()
                }
            };
            (rest, read_size) = (&rest[done..], (read_size * 2).min(1024));
        }
        Ok(())
    }

    /// Reads one page from the start of `seqs`. Returns `None` if an entry is damaged or missing.
    async fn read_intact(&self, seqs: &[Seq]) -> Result<Option<Vec<Entry>>> {
        let page = match self.store.read(Select::Seqs(seqs.into()), self.order, seqs.len()).await {
            Err(StoreError::Damaged(_)) => return Ok(None),
            page => page?,
        };
        let is_complete = PageLimit::reached(seqs.len(), page.iter().map(Entry::size))
            && page.iter().zip(seqs).all(|(entry, seq)| entry.seq() == *seq);
        Ok(is_complete.then_some(page))
    }

    /// The first and last seqs of the parts of these segments that may have the words, oldest first.
    async fn blocks_with(&mut self, words: &WordQuery, numbers: &[u64]) -> Result<Vec<(Seq, Seq)>> {
        let whole = |number: &u64| (*number, vec![Segment::seqs(*number).into_inner()]);
        let mut blocks: BTreeMap<_, _> = numbers.iter().map(whole).collect();
        let visit = |number, filters: &[u8]| {
            self.passed_over_bytes += filters.len() / FILTER_BYTES_PER_ENTRY_BYTE;
            let likely = likely_blocks(filters, *Segment::seqs(number).start(), words);
            blocks.extend(likely.map(|likely| (number, likely)));
            Ok::<_, StoreError>(())
        };
        self.index.each_summary(SummaryPart::Words, numbers, visit).await?;
        Ok(blocks.into_values().flatten().collect())
    }

    /// Scans only the blocks that may have the filter's words, if it has any.
    async fn scan_for_words(&mut self, mut range: RangeInclusive<Seq>) -> Result<()> {
        let Some(words) = &self.filter.words else { return self.scan(range).await };
        let mut batch_size = 1;
        while !range.is_empty() && !self.found.more {
            let (first, last) = (Segment::holding(*range.start()), Segment::holding(*range.end()));
            let numbers = match self.order {
                Order::OldestFirst => first..=last.min(first + batch_size - 1),
                Order::NewestFirst => first.max(last.saturating_sub(batch_size - 1))..=last,
            };
            let reached = self.order.last(&Segment::seqs(self.order.last(&numbers)));
            let blocks = self.blocks_with(words, &Vec::from_iter(numbers)).await?;
            for (first, last) in self.order.arrange(blocks) {
                self.scan(first.max(*range.start())..=last.min(*range.end())).await?;
            }
            (range, batch_size) =
                (self.order.rest(&range, reached), (batch_size * 4).min(MAX_SEGMENTS as u64));
            if !range.is_empty()
                && !self.found.more
                && self.passed_over_bytes > MAX_PASSED_OVER_BYTES
            {
                (self.found.more, self.found.gave_up_at) = (true, Some(reached));
            }
        }
        Ok(())
    }

    async fn scan(&mut self, mut range: RangeInclusive<Seq>) -> Result<()> {
        let mut count = self.limit.items_left() + 1;
        loop {
            if range.is_empty() || self.found.more {
                return Ok(());
            }
            if let Some(reached) = self.sift(range.clone()).await? {
                range = self.order.rest(&range, reached);
                continue;
            }
            match read_consecutive(self.store, range.clone(), self.order, count).await? {
                Salvaged::Intact(page) => {
                    let last = page.last().map_or(self.order.last(&range), Entry::seq);
                    self.keep_matches(page);
                    (range, count) = (self.order.rest(&range, last), 1024);
                }
                Salvaged::Damaged(damaged) => self.end_at(damaged),
            }
        }
    }

    /// Returns the seq that it has reached, or `None` if the entries must be read in full.
    async fn sift(&mut self, range: RangeInclusive<Seq>) -> Result<Option<Seq>> {
        let Some(words) = &self.filter.words else { return Ok(None) };
        let limit = MIN_READ_ENTRIES.max(self.limit.items_left() + 1);
        let sifted = match self.store.sift(range, self.order, words, limit).await {
            Err(StoreError::Damaged(_)) => None,
            sifted => sifted?,
        };
        let Some(Sifted { entries, reached, passed_over_bytes }) = sifted else { return Ok(None) };
        self.keep_matches(entries);
        self.passed_over_bytes += passed_over_bytes;
        if !self.found.more && self.passed_over_bytes > MAX_PASSED_OVER_BYTES {
            (self.found.more, self.found.gave_up_at) = (true, Some(reached));
        }
        Ok(Some(reached))
    }

    /// Returns how many entries it was given.
    fn keep_matches(&mut self, page: Vec<Entry>) -> usize {
        let (count, started) = (page.len(), Instant::now());
        let (is_costly, time_left) =
            (self.filter.reads_content(), TURN_TIME.saturating_sub(self.filter_time));
        for entry in page {
            let seq = entry.seq();
            if !self.filter.matches(&entry) {
                self.passed_over_bytes += entry.size();
            } else if self.limit.is_full() {
                self.found.more = true;
                break;
            } else {
                self.limit.count(entry.size());
                self.found.entries.push(entry);
            }
            let is_out_of_time = is_costly && started.elapsed() > time_left;
            if self.passed_over_bytes > MAX_PASSED_OVER_BYTES || is_out_of_time {
                (self.found.more, self.found.gave_up_at) = (true, Some(seq));
                break;
            }
        }
        self.filter_time += started.elapsed();
        count
    }

    fn end_at(&mut self, damaged: RangeInclusive<Seq>) {
        (self.found.more, self.found.damaged) = (true, Some(damaged));
    }
}

/// `lists` holds each condition's next segment numbers within `numbers`. Returns the numbers that
/// are in every list, and the range that remains to be searched.
fn leapfrog(
    lists: &[Vec<u64>],
    numbers: &RangeInclusive<u64>,
    order: Order,
) -> (Vec<u64>, RangeInclusive<u64>) {
    let mut shared = lists.first().cloned().unwrap_or_default();
    shared.retain(|number| lists.iter().all(|list| list.contains(number)));
    // A list that hit the limit may continue past its end, but no list has a match before its
    // start.
    let ends =
        lists.iter().filter(|list| list.len() == MAX_SEGMENTS).filter_map(|list| list.last());
    let starts = lists.iter().filter_map(|list| list.first().copied());
    let rest = match (order, ends.clone().min(), ends.max()) {
        _ if lists.iter().any(Vec::is_empty) => None,
        (Order::OldestFirst, Some(end), _) => Some(starts.fold(end + 1, u64::max)..=*numbers.end()),
        (Order::NewestFirst, _, Some(end @ 1..)) => {
            Some(*numbers.start()..=starts.fold(end - 1, u64::min))
        }
        _ => None,
    };
    (shared, rest.unwrap_or(RangeInclusive::new(1, 0)))
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_set, vec},
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn leapfrogging_meets_each_shared_segment_once(
            sets in vec(btree_set(0..300_u64, 0..200), 1..4),
            order in prop::sample::select(&[Order::OldestFirst, Order::NewestFirst][..]),
        ) {
            let (mut numbers, mut visited) = (0..=299, Vec::new());
            while !numbers.is_empty() {
                let within = sets.iter().map(|set| order.arrange(set.range(numbers.clone()).copied().collect()));
                let lists: Vec<Vec<_>> = within.map(|all| all.into_iter().take(MAX_SEGMENTS).collect()).collect();
                let (shared, rest) = leapfrog(&lists, &numbers, order);
                visited.extend(shared);
                numbers = rest;
            }
            let in_all = (0..300).filter(|number| sets.iter().all(|set| set.contains(number)));
            prop_assert_eq!(visited, order.arrange(in_all.collect()));
        }
    }
}
