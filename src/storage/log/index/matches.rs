//! Reads on through the log with a filter, for a feed client or a subscriber: from memory while it
//! keeps up, and through the index while it is behind.

use std::{ops::RangeInclusive, sync::Arc};

use super::{Index, TimeSlice};
use crate::{
    event::{Entry, Filter, Seq},
    storage::{Order, Result, log::TailRead, state},
};

/// The most entries in memory that one read goes through.
const MAX_FROM_MEMORY: usize = 4096;

/// What comes next for a reader with a filter.
pub enum Matches<T = Arc<Entry>> {
    /// Every match up to and including `through`. There may be none.
    Entries { entries: Vec<T>, through: Seq },
    /// Retention has removed everything up to and including this seq.
    Trimmed(Seq),
    /// Nothing can be read up to and including this seq.
    Damaged(Seq),
}

impl<T> Matches<T> {
    pub fn all_of(read: TailRead<T>, cursor: Seq) -> Self {
        match read {
            TailRead::Entries(entries) => {
                Self::Entries { through: cursor + entries.len() as Seq, entries }
            }
            TailRead::Trimmed(through) => Self::Trimmed(through),
            TailRead::Damaged(through) => Self::Damaged(through),
        }
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Matches<U> {
        match self {
            Self::Entries { entries, through } => {
                Matches::Entries { entries: entries.into_iter().map(convert).collect(), through }
            }
            Self::Trimmed(through) => Matches::Trimmed(through),
            Self::Damaged(through) => Matches::Damaged(through),
        }
    }
}

impl Matches {
    /// Up to `limit` matches among `candidates`, which are all that can match up to `through`.
    pub(super) fn among(
        candidates: Vec<Arc<Entry>>,
        mut through: Seq,
        filter: &Filter,
        limit: usize,
    ) -> Self {
        let (mut entries, time_slice) = (Vec::new(), TimeSlice::for_filter(filter));
        for entry in candidates {
            let seq = entry.seq();
            entries.extend(filter.matches(&entry).then_some(entry));
            if entries.len() == limit || time_slice.is_over() {
                through = seq;
                break;
            }
        }
        Self::Entries { entries, through }
    }
}

impl Index {
    /// One page from the start of `range`, which is not empty, and which the tail has reached.
    pub async fn read_matches(
        &self,
        filter: &Filter,
        range: RangeInclusive<Seq>,
        limit: usize,
    ) -> Result<Matches> {
        let cursor = range.start() - 1;
        let length = usize::try_from(range.end() - cursor).unwrap_or(usize::MAX);
        if filter.is_empty() {
            return Ok(Matches::all_of(self.tail.next(cursor, limit.min(length)).await?, cursor));
        }
        let in_memory = self.tail.in_memory(cursor, MAX_FROM_MEMORY.min(length));
        if let Some(last) = in_memory.last().map(|last| last.seq()) {
            // Nothing here waits, and other tasks share the thread.
            tokio::task::yield_now().await;
            return Ok(Matches::among(in_memory, last, filter, limit));
        }

        let _permit = self.reader_searches.acquire().await;
        let found = self.search(filter, range.clone(), Order::OldestFirst, limit).await?;
        // Retention moves its mark before it removes anything, so the mark is read second.
        let trimmed = state::TRIMMED.load(&*self.store).await?.through;
        let through = match &found.damaged {
            _ if trimmed > cursor => return Ok(Matches::Trimmed(trimmed)),
            Some(damaged) if *damaged.start() == cursor + 1 => {
                return Ok(Matches::Damaged(*damaged.end()));
            }
            Some(damaged) => damaged.start() - 1,
            None => found.reached().unwrap_or(*range.end()),
        };
        Ok(Matches::Entries { entries: found.entries.into_iter().map(Arc::new).collect(), through })
    }
}
