//! Finds a page of the entries that match a filter.

use std::ops::RangeInclusive;

use super::{Index, Keys, Segment};
use crate::{
    event::{Entry, Filter, Seq},
    storage::{Order, PageLimit, Result, Select, Store},
};

/// The most segments that are asked for at once.
const SEGMENTS: usize = 32;
/// The fewest entries that are read at once, when not all of them need match.
const SIEVE: usize = 32;

#[derive(Debug)]
pub struct Found {
    pub entries: Vec<Entry>,
    /// Another match follows the last of these.
    pub more: bool,
}

/// The parts of the log, by how they are indexed.
enum Part {
    Stored(RangeInclusive<Seq>),
    Unstored(Vec<Seq>),
    Unindexed(RangeInclusive<Seq>),
}

impl Index {
    pub async fn search(
        &self,
        filter: &Filter,
        range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Found> {
        let conditions = Keys::of(filter);
        let (first, last) = (*range.start(), *range.end());
        let parts = if conditions.is_empty() {
            vec![Part::Unindexed(range.clone())]
        } else {
            let unstored = self.unstored.borrow();
            vec![
                Part::Stored(first..=last.min(unstored.stored_through())),
                Part::Unstored(unstored.candidates(&conditions)),
                Part::Unindexed(first.max(unstored.through() + 1)..=last),
            ]
        };
        let (found, limit) = (Found { entries: Vec::new(), more: false }, PageLimit::new(limit));
        let mut search = Search { store: &*self.store, filter, range, order, limit, found };
        for part in order.arrange(parts) {
            match part {
                Part::Stored(range) => search.look_up(&conditions, range).await?,
                Part::Unstored(seqs) => search.fetch(seqs).await?,
                Part::Unindexed(range) => search.scan(range).await?,
            }
        }
        Ok(search.found)
    }
}

struct Search<'a> {
    store: &'a dyn Store,
    filter: &'a Filter,
    range: RangeInclusive<Seq>,
    order: Order,
    limit: PageLimit,
    found: Found,
}

impl Search<'_> {
    /// Lets the conditions leapfrog each other through the stored segments, so that the rarest
    /// sets the cost.
    async fn look_up(&mut self, conditions: &[Keys], range: RangeInclusive<Seq>) -> Result<()> {
        let mut numbers = Segment::holding(*range.start())..=Segment::holding(*range.end());
        while !range.is_empty() && !numbers.is_empty() && !self.found.more {
            let mut lists = Vec::new();
            for keys in conditions {
                let list = self.store.segments_with(keys, numbers.clone(), self.order, SEGMENTS);
                lists.push(list.await?);
            }
            let shared;
            (shared, numbers) = leapfrog(&lists, &numbers, self.order);
            self.visit(conditions, &shared).await?;
        }
        Ok(())
    }

    /// One segment fills the page for a common value, and a rare one needs many.
    async fn visit(&mut self, conditions: &[Keys], mut numbers: &[u64]) -> Result<()> {
        let mut at_once = 1;
        while !numbers.is_empty() && !self.found.more {
            let some;
            (some, numbers) = numbers.split_at(numbers.len().min(at_once));
            let segments = self.store.segments(some.to_vec()).await?;
            self.fetch(segments.iter().flat_map(|s| s.candidates(conditions)).collect()).await?;
            at_once *= 4;
        }
        Ok(())
    }

    /// Considers candidates, which are given oldest first.
    async fn fetch(&mut self, mut seqs: Vec<Seq>) -> Result<()> {
        seqs.retain(|seq| self.range.contains(seq));
        let seqs = self.order.arrange(seqs);
        let (mut rest, mut sieve) = (seqs.as_slice(), SIEVE);
        while !rest.is_empty() && !self.found.more {
            let some = &rest[..rest.len().min(sieve.max(self.limit.items_left() + 1))];
            let cut_at = self.consider(Select::Seqs(some.to_vec()), some.len()).await?;
            let done = some.iter().position(|seq| Some(*seq) == cut_at).unwrap_or(some.len() - 1);
            (rest, sieve) = (&rest[done + 1..], (sieve * 2).min(1024));
        }
        Ok(())
    }

    async fn scan(&mut self, mut range: RangeInclusive<Seq>) -> Result<()> {
        let mut count = self.limit.items_left() + 1;
        while !range.is_empty() && !self.found.more {
            let Some(last) = self.consider(Select::Range(range.clone()), count).await? else {
                break;
            };
            (range, count) = (self.order.rest(&range, last), 1024);
        }
        Ok(())
    }

    /// Reads a page and keeps its matches. If the page was full, returns its last seq.
    async fn consider(&mut self, select: Select, count: usize) -> Result<Option<Seq>> {
        let page = self.store.read(select, self.order, count).await?;
        let full = PageLimit::reached(count, page.iter().map(Entry::size));
        let cut_at = page.last().map(Entry::seq).filter(|_| full);
        for entry in page.into_iter().filter(|entry| self.filter.matches(entry)) {
            if self.limit.is_full() {
                self.found.more = true;
                break;
            }
            self.limit.count(entry.size());
            self.found.entries.push(entry);
        }
        Ok(cut_at)
    }
}

/// From each condition's next segments within `numbers`: those that all of them share, and the
/// numbers that are still to be searched.
fn leapfrog(
    lists: &[Vec<u64>],
    numbers: &RangeInclusive<u64>,
    order: Order,
) -> (Vec<u64>, RangeInclusive<u64>) {
    let mut shared = lists.first().cloned().unwrap_or_default();
    shared.retain(|number| lists.iter().all(|list| list.contains(number)));
    // A list that was cut short says nothing of what lies past its end, and no list has anything
    // before its start.
    let ends = lists.iter().filter(|list| list.len() == SEGMENTS).filter_map(|list| list.last());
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
            let (mut numbers, mut met) = (0..=299, Vec::new());
            while !numbers.is_empty() {
                let within = sets.iter().map(|set| order.arrange(set.range(numbers.clone()).copied().collect()));
                let lists: Vec<Vec<_>> = within.map(|all| all.into_iter().take(SEGMENTS).collect()).collect();
                let (shared, rest) = leapfrog(&lists, &numbers, order);
                met.extend(shared);
                numbers = rest;
            }
            let in_all = (0..300).filter(|number| sets.iter().all(|set| set.contains(number)));
            prop_assert_eq!(met, order.arrange(in_all.collect()));
        }
    }
}
