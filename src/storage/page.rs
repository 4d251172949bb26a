//! Reads come in pages that are bounded in bytes as well as in number.

use std::ops::RangeInclusive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    OldestFirst,
    NewestFirst,
}

impl Order {
    /// Puts what is sorted oldest first into this order.
    pub fn arrange<T>(self, mut oldest_first: Vec<T>) -> Vec<T> {
        if self == Self::NewestFirst {
            oldest_first.reverse();
        }
        oldest_first
    }

    /// The end of `range` at which a read begins.
    pub fn first(self, range: &RangeInclusive<u64>) -> u64 {
        if self == Self::OldestFirst { *range.start() } else { *range.end() }
    }

    /// The end of `range` at which a read ends.
    pub fn last(self, range: &RangeInclusive<u64>) -> u64 {
        if self == Self::OldestFirst { *range.end() } else { *range.start() }
    }

    /// The part of `range` that a read covers before it reaches `seq`.
    pub fn before(self, range: &RangeInclusive<u64>, seq: u64) -> RangeInclusive<u64> {
        match self {
            Self::OldestFirst => Self::NewestFirst.rest(range, seq),
            Self::NewestFirst => Self::OldestFirst.rest(range, seq),
        }
    }

    /// What is left of `range` once it has been read up to and including `last`.
    pub fn rest(self, range: &RangeInclusive<u64>, last: u64) -> RangeInclusive<u64> {
        match (self, last.checked_sub(1)) {
            (Self::OldestFirst, _) => last + 1..=*range.end(),
            (Self::NewestFirst, Some(before)) => *range.start()..=before,
            (Self::NewestFirst, None) => RangeInclusive::new(1, 0),
        }
    }
}

/// Counts what goes into a page. A page always has room for its first item.
#[derive(Clone, Copy, Debug)]
pub struct PageLimit {
    items: usize,
    bytes: usize,
}

impl PageLimit {
    const BYTES: usize = 2 << 20;

    pub fn new(items: usize) -> Self {
        Self { items, bytes: Self::BYTES }
    }

    pub fn items_left(self) -> usize {
        self.items
    }

    pub fn is_full(self) -> bool {
        self.items == 0 || self.bytes == 0
    }

    pub fn count(&mut self, bytes: usize) {
        self.items = self.items.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes);
    }

    /// Whether a read of up to `items` that gave these sizes may have left some out.
    pub fn reached(items: usize, sizes: impl IntoIterator<Item = usize>) -> bool {
        let mut limit = Self::new(items);
        sizes.into_iter().for_each(|size| limit.count(size));
        limit.is_full()
    }
}
