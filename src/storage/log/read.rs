//! Reads the log from the store, and tells entries that retention has taken from damaged ones.
//!
//! Retention moves its mark before it removes anything. So a reader that has missed an entry loads
//! the mark after its read. If the mark has passed the entry, the entry was trimmed, and otherwise
//! it is damaged. The mark also hides the entries that stay below it, such as records' values.

use std::{ops::RangeInclusive, sync::Arc};

use super::damage::{Salvaged, read_consecutive, salvage};
use crate::{
    event::{Entry, Seq},
    storage::{LogStore, Order, Result, Select, Store, StoreError, state},
};

/// What comes next for a reader, from just after its cursor.
pub enum LogRead<T = Arc<Entry>> {
    /// Every entry that the reader wants, up to and including `through`. There may be none.
    Entries { entries: Vec<T>, through: Seq },
    /// Retention has removed everything up to and including this seq.
    Trimmed(Seq),
    /// Nothing can be read up to and including this seq.
    Damaged(Seq),
}

impl<T> LogRead<T> {
    /// For entries that follow `cursor` without a gap.
    pub(super) fn consecutive(cursor: Seq, entries: Vec<T>) -> Self {
        Self::Entries { through: cursor + entries.len() as Seq, entries }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> LogRead<U> {
        match self {
            Self::Entries { entries, through } => {
                LogRead::Entries { entries: entries.into_iter().map(convert).collect(), through }
            }
            Self::Trimmed(through) => LogRead::Trimmed(through),
            Self::Damaged(through) => LogRead::Damaged(through),
        }
    }
}

/// Runs `read`, and returns its result with the retention mark as it is afterwards. The result says
/// nothing about the seqs up to that mark.
pub(super) async fn with_mark<T>(
    store: &dyn Store,
    read: impl Future<Output = Result<T>>,
) -> Result<(T, Seq)> {
    let result = read.await?;
    Ok((result, state::trimmed_through(store).await?))
}

/// Reads a page from the start of `range`, which must not be empty or reach past the head.
pub(super) async fn read_page(
    store: &dyn Store,
    range: RangeInclusive<Seq>,
    limit: usize,
) -> Result<LogRead<Entry>> {
    let cursor = range.start() - 1;
    let read = read_consecutive(store, range, Order::OldestFirst, limit);
    Ok(match with_mark(store, read).await? {
        (_, trimmed) if trimmed > cursor => LogRead::Trimmed(trimmed),
        (Salvaged::Damaged(range), _) => LogRead::Damaged(*range.end()),
        (Salvaged::Intact(entries), _) => LogRead::consecutive(cursor, entries),
    })
}

/// Reads a page of the entries that the store still has in `range`, which lies below the retention
/// mark. Also returns the seq that the page reaches to. Damaged entries are passed over.
pub async fn read_kept(
    log: &dyn LogStore,
    range: RangeInclusive<Seq>,
    limit: usize,
) -> Result<(Vec<Entry>, Seq)> {
    let read = |range, limit| log.read(Select::Range(range), Order::OldestFirst, limit);
    Ok(match salvage(range.clone(), Order::OldestFirst, limit, read).await? {
        Salvaged::Intact(page) => {
            let through = page.last().map_or(*range.end(), Entry::seq);
            (page, through)
        }
        Salvaged::Damaged(damaged) => (Vec::new(), *damaged.end()),
    })
}

/// Reads a page from the start of `seqs`, on either side of the retention mark. Returns an item for
/// at least the first seq, which is `None` if that entry is gone or damaged.
pub async fn read_seqs(log: &dyn LogStore, mut seqs: &[Seq]) -> Result<Vec<Option<Entry>>> {
    let (count, found) = loop {
        match log.read_in_order(seqs).await {
            Err(StoreError::Damaged(_)) if seqs.len() > 1 => seqs = &seqs[..seqs.len() / 2],
            Err(StoreError::Damaged(_)) => return Ok(vec![None]),
            page => break page?,
        }
    };
    let mut found = found.into_iter().peekable();
    let in_place = seqs[..count].iter().map(|seq| found.next_if(|entry| entry.seq() == *seq));
    Ok(in_place.collect())
}

impl dyn LogStore + '_ {
    /// Returns the seqs among `seqs` whose entries are erased. A damaged or missing entry is not.
    pub async fn erased_among(&self, seqs: &[Seq]) -> Result<Vec<Seq>> {
        let mut erased = Vec::new();
        for mut rest in seqs.chunks(1000) {
            while !rest.is_empty() {
                let page = read_seqs(self, rest).await?;
                rest = &rest[page.len()..];
                let found = page.into_iter().flatten().filter(|entry| entry.processed.erased);
                erased.extend(found.map(|entry| entry.seq()));
            }
        }
        Ok(erased)
    }
}
