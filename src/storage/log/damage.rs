//! Reading around damaged data: a page of the file that the disk has lost, or a document that
//! someone has removed or rewritten. Retrying cannot help, so the damage is reported to readers,
//! which continue after it.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{
    event::{Entry, Seq},
    storage::{LogStore, Order, Result, Select, StoreError},
};

/// A longer run of damaged items is reported in several parts.
const MAX_PROBES: usize = 10_000;

/// Turns damage into `None`.
pub fn unless_damaged<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(StoreError::Damaged(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// What was found at the start of a range.
pub enum Salvaged<T> {
    Intact(Vec<T>),
    Damaged(RangeInclusive<u64>),
}

/// Reads a page of numbered items. One damaged item fails a whole read, so the page size is halved
/// until the page ends before the damage. If the first item is damaged, returns the damaged range
/// instead.
pub async fn salvage<T, F: Future<Output = Result<Vec<T>>>>(
    range: RangeInclusive<u64>,
    order: Order,
    mut limit: usize,
    read: impl Fn(RangeInclusive<u64>, usize) -> F,
) -> Result<Salvaged<T>> {
    while limit > 0 {
        match read(range.clone(), limit).await {
            Err(StoreError::Damaged(_)) => limit /= 2,
            page => return page.map(Salvaged::Intact),
        }
    }
    let mut rest = range.clone();
    for _ in 0..MAX_PROBES {
        rest = order.rest(&rest, order.first(&rest));
        if rest.is_empty() {
            return Ok(Salvaged::Damaged(range));
        }
        match read(rest.clone(), 1).await {
            Err(StoreError::Damaged(_)) => {}
            readable => {
                readable?;
                break;
            }
        }
    }
    Ok(Salvaged::Damaged(order.before(&range, order.first(&rest))))
}

/// Returns the consecutive entries at the start of `range`, or the seqs there that are unreadable
/// or missing. `range` must be non-empty and not past the head. Missing entries may have been
/// trimmed, which `read.rs` tells apart.
pub async fn read_consecutive(
    log: &dyn LogStore,
    range: RangeInclusive<Seq>,
    order: Order,
    limit: usize,
) -> Result<Salvaged<Entry>> {
    let read = |range, limit| log.read(Select::Range(range), order, limit);
    let mut salvaged = salvage(range.clone(), order, limit, read).await?;
    let first = order.first(&range);
    if matches!(&salvaged, Salvaged::Intact(page) if page.first().map(Entry::seq) != Some(first)) {
        // Just after an election, a store can be a moment behind.
        if log.head().await? < *range.end() {
            return Err(StoreError::Unavailable(format!("entry {first} cannot be read yet")));
        }
        salvaged = salvage(range.clone(), order, limit, read).await?;
    }
    let Salvaged::Intact(mut page) = salvaged else { return Ok(salvaged) };
    let Some(found) = page.first().map(Entry::seq) else { return Ok(Salvaged::Damaged(range)) };
    if found != first {
        return Ok(Salvaged::Damaged(order.before(&range, found)));
    }
    let is_in_place = |(entry, offset): &(&Entry, u64)| entry.seq().abs_diff(first) == *offset;
    page.truncate(page.iter().zip(0..).take_while(is_in_place).count());
    Ok(Salvaged::Intact(page))
}

/// Sorted ranges of seqs that neither overlap nor touch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DamagedRanges(Vec<(Seq, Seq)>);

impl DamagedRanges {
    /// Above this count, the two oldest ranges are merged, including the seqs between them.
    const MAX_RANGES: usize = 1000;

    /// Returns whether any of `range` is new.
    pub fn add(&mut self, range: &RangeInclusive<Seq>) -> bool {
        let (before, (mut from, mut to)) = (self.count(), range.clone().into_inner());
        self.0.retain(|&(start, end)| {
            let touches = start <= to + 1 && from <= end + 1;
            if touches {
                (from, to) = (from.min(start), to.max(end));
            }
            !touches
        });
        self.0.insert(self.0.partition_point(|(start, _)| *start < from), (from, to));
        if self.0.len() > Self::MAX_RANGES {
            self.0[0].1 = self.0.remove(1).1;
        }
        self.count() > before
    }

    pub fn forget_through(&mut self, trimmed: Seq) {
        self.0.retain(|(_, end)| *end > trimmed);
    }

    pub fn count(&self) -> u64 {
        self.0.iter().map(|(from, to)| to - from + 1).sum()
    }

    /// How many seqs of `range` are in none of these.
    pub fn count_outside(&self, range: &RangeInclusive<Seq>) -> u64 {
        let overlap = |(from, to): &(Seq, Seq)| {
            (to.min(range.end()) + 1).saturating_sub(*from.max(range.start()))
        };
        (range.end() + 1).saturating_sub(*range.start()) - self.0.iter().map(overlap).sum::<u64>()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first damaged range that a read of `range` in this order would hit.
    pub fn first_within(
        &self,
        range: &RangeInclusive<Seq>,
        order: Order,
    ) -> Option<RangeInclusive<Seq>> {
        let clipped =
            self.0.iter().map(|(from, to)| *from.max(range.start())..=*to.min(range.end()));
        let mut within = clipped.filter(|clipped| !clipped.is_empty());
        if order == Order::OldestFirst { within.next() } else { within.next_back() }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, future::ready};
    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 200, rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn salvage_gives_every_intact_item_and_names_every_other(
            is_damaged in vec(prop::bool::weighted(0.2), 1..200),
            limit in 1..50_usize,
            order in prop::sample::select(&[Order::OldestFirst, Order::NewestFirst][..]),
        ) {
            let read = |range: RangeInclusive<u64>, limit| {
                let page: Vec<_> = order.arrange(range.collect()).into_iter().take(limit).collect();
                let fails = page.iter().any(|number| is_damaged[*number as usize - 1]);
                ready(if fails { Err(StoreError::Damaged(String::new())) } else { Ok(page) })
            };
            let all = 1..=is_damaged.len() as u64;
            let (mut rest, mut intact, mut damaged) = (all.clone(), Vec::<u64>::new(), DamagedRanges::default());
            while !rest.is_empty() {
                let last = match salvage(rest.clone(), order, limit, read).now_or_never().unwrap().unwrap() {
                    Salvaged::Intact(page) => {
                        intact.extend(&page);
                        page[page.len() - 1]
                    }
                    Salvaged::Damaged(range) => {
                        prop_assert!(damaged.add(&range) && !damaged.add(&range));
                        order.last(&range)
                    }
                };
                rest = order.rest(&rest, last);
            }
            let (bad, good): (Vec<u64>, Vec<u64>) = all.partition(|number| is_damaged[*number as usize - 1]);
            prop_assert_eq!(order.arrange(good), intact);
            prop_assert_eq!(bad, damaged.0.iter().flat_map(|(from, to)| *from..=*to).collect::<Vec<_>>());
        }
    }
}
