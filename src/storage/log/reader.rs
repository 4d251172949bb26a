//! Follows the log through a filter, for a feed client, a subscriber or an alert.
//!
//! A reader sleeps until an entry may match. While it keeps up, it reads from memory on its caller's
//! thread. When it is behind, or its filter is costly, it reads through the scheduler.

use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use super::{
    LogRead, Tail,
    index::Index,
    watch::{Watch, Watches},
};
use crate::{
    event::{Entry, EntryJson, Filter, Seq},
    runtime::read_scheduler::{ReadClient, ReadScheduler, TURN_TIME},
    storage::{Order, Result},
};

/// The most entries in memory that one read tries a filter on.
const MAX_FROM_MEMORY: usize = 4096;
/// A `where` or a `q` is tried on the caller's thread only while a read takes less than this.
const MAX_INLINE_TIME: Duration = Duration::from_micros(500);

/// What all readers of one log share.
#[derive(Clone)]
pub struct Readers {
    pub tail: Arc<Tail>,
    pub index: Arc<Index>,
    pub watches: Arc<Watches>,
    pub scheduler: Arc<ReadScheduler>,
}

impl Readers {
    pub fn reader(&self, filter: Filter) -> Arc<Reader> {
        let filter = Arc::new(filter);
        Arc::new(Reader {
            tail: self.tail.clone(),
            index: self.index.clone(),
            watch: self.watches.add(&filter),
            filter,
            client: self.scheduler.client(),
            is_costly: AtomicBool::new(false),
        })
    }
}

/// A reader has no cursor of its own. Each call takes the caller's.
pub struct Reader {
    tail: Arc<Tail>,
    index: Arc<Index>,
    filter: Arc<Filter>,
    /// A reader without a watch wakes for every commit.
    watch: Option<Watch>,
    client: ReadClient,
    /// Whether the last read from memory took longer than [`MAX_INLINE_TIME`].
    is_costly: AtomicBool,
}

impl Reader {
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Runs other costly work on this reader's behalf.
    pub fn client(&self) -> &ReadClient {
        &self.client
    }

    /// A reader for a few reads with another filter, which take this reader's turns.
    pub fn with_filter(&self, filter: Filter) -> Arc<Self> {
        Arc::new(Self {
            tail: self.tail.clone(),
            index: self.index.clone(),
            filter: Arc::new(filter),
            watch: None,
            client: self.client.clone(),
            is_costly: AtomicBool::new(self.is_costly.load(Relaxed)),
        })
    }

    /// Returns once the tail has an entry after `cursor` that may match.
    pub async fn wait_past(&self, cursor: Seq) {
        if let Some(watch) = &self.watch {
            watch.wait_past(cursor).await;
        }
        self.tail.wait_past(cursor).await;
    }

    /// Moves `cursor` over the entries that are known not to match. It reads nothing.
    pub fn skip(&self, cursor: Seq) -> Seq {
        let hits = self.watch.as_ref().and_then(|watch| watch.hits_after(cursor, 0));
        hits.map_or(cursor, |(_, through)| through)
    }

    /// Reads a page from the start of `range`, which must not be empty or reach past the tail's head.
    pub async fn read(
        self: &Arc<Self>,
        range: RangeInclusive<Seq>,
        limit: usize,
    ) -> Result<LogRead> {
        // A read from memory waits for nothing, and other tasks share the thread.
        tokio::task::coop::consume_budget().await;
        if let Some((entries, through)) = self.read_inline(&range, limit) {
            return Ok(LogRead::Entries { entries, through });
        }
        let this = self.clone();
        self.client.run(async move { this.read_in_turn(range, limit).await }).await
    }

    /// Returns the next matches, and the seq up to which there is no other, if memory has them and
    /// the filter is cheap.
    pub fn read_inline(
        &self,
        range: &RangeInclusive<Seq>,
        limit: usize,
    ) -> Option<(Vec<Arc<Entry>>, Seq)> {
        if self.is_costly.load(Relaxed) {
            return None;
        }
        self.read_memory(range, limit, MAX_INLINE_TIME)
    }

    /// Reads the JSON of the matches after `cursor`. The caller must have a turn of [`Self::client`].
    pub async fn read_json_in_turn(&self, cursor: Seq, limit: usize) -> Result<LogRead<EntryJson>> {
        if self.filter.is_empty() {
            return self.tail.next_json(cursor, limit).await;
        }
        let range = cursor + 1..=self.tail.wait_past(cursor).await;
        Ok(self.read_in_turn(range, limit).await?.map(|entry| entry.to_json()))
    }

    async fn read_in_turn(&self, range: RangeInclusive<Seq>, limit: usize) -> Result<LogRead> {
        if let Some((entries, through)) = self.read_memory(&range, limit, TURN_TIME) {
            return Ok(LogRead::Entries { entries, through });
        }
        let cursor = range.start() - 1;
        if self.filter.is_empty() {
            return self.tail.next(cursor, limit.min(length(&range))).await;
        }
        let found =
            self.index.search(&self.filter, range.clone(), Order::OldestFirst, limit).await?;
        let through = match &found.damaged {
            _ if found.trimmed > cursor => return Ok(LogRead::Trimmed(found.trimmed)),
            Some(damaged) if *damaged.start() == cursor + 1 => {
                return Ok(LogRead::Damaged(*damaged.end()));
            }
            Some(damaged) => damaged.start() - 1,
            None => found.reached().unwrap_or(*range.end()),
        };
        Ok(LogRead::Entries { entries: found.entries.into_iter().map(Arc::new).collect(), through })
    }

    fn read_memory(
        &self,
        range: &RangeInclusive<Seq>,
        limit: usize,
        max_time: Duration,
    ) -> Option<(Vec<Arc<Entry>>, Seq)> {
        let (candidates, mut through) = self.candidates_in_memory(range, limit)?;
        // Without `where` or `q`, a filter costs less than reading the clock.
        let started = self.filter.reads_content().then(Instant::now);
        let has_taken = |time| started.is_some_and(|started| started.elapsed() > time);
        let mut entries = Vec::new();
        for entry in candidates {
            let seq = entry.seq();
            entries.extend(self.filter.matches(&entry).then_some(entry));
            if entries.len() == limit || has_taken(max_time) {
                through = seq;
                break;
            }
        }
        self.is_costly.store(has_taken(MAX_INLINE_TIME), Relaxed);
        Some((entries, through))
    }

    /// Returns every entry that may match, from the start of `range` up to the returned seq.
    fn candidates_in_memory(
        &self,
        range: &RangeInclusive<Seq>,
        limit: usize,
    ) -> Option<(Vec<Arc<Entry>>, Seq)> {
        let cursor = range.start() - 1;
        let all_match = self.filter.is_empty();
        let Some((mut hits, through)) =
            self.watch.as_ref().and_then(|watch| watch.hits_after(cursor, limit))
        else {
            let count = if all_match { limit } else { MAX_FROM_MEMORY };
            let entries = self.tail.in_memory(cursor, count.min(length(range)));
            let last = entries.last()?.seq();
            return Some((entries, last));
        };
        hits.retain(|seq| range.contains(seq));
        let entries = self.tail.each_in_memory(&hits);
        let through = hits.get(entries.len()).map_or(through, |left_out| left_out - 1);
        (through > cursor).then(|| (entries, through.min(*range.end())))
    }
}

fn length(range: &RangeInclusive<Seq>) -> usize {
    usize::try_from(range.end() + 1 - range.start()).unwrap_or(usize::MAX)
}
