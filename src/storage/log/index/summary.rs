//! What the index keeps of a segment beside its postings: its word filters and its columns.
//!
//! A summary only makes answers faster. Where one is missing, unreadable or of another version, the
//! segment's entries are read, and [`Index::rebuild`] writes it in the background.

use std::{sync::Arc, time::Duration};

use serde::Serialize;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Index, Segment, columns::ColumnsBuilder, word_filters::WordFiltersBuilder};
use crate::{
    event::{Entry, Seq},
    outage::TaskError,
    storage::{
        Order, PageLimit, Result, StoreError,
        log::damage::{Salvaged, read_consecutive},
        state,
    },
};

const REBUILD_LEASE: &str = "index";
const REBUILD_TERM: Duration = Duration::from_secs(5);
/// How many segments are checked for a summary at once.
const REBUILD_WINDOW: u64 = 1024;

pub struct Summary {
    pub number: u64,
    words: Vec<u8>,
    columns: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum SummaryPart {
    Columns,
    Words,
}

impl SummaryPart {
    /// In the order in which they are written, so that a summary is whole if it has the last.
    pub const ALL: [Self; 2] = [Self::Columns, Self::Words];

    /// The name of its table or collection.
    pub fn table(self) -> &'static str {
        match self {
            Self::Columns => "segment_columns",
            Self::Words => "segment_words",
        }
    }
}

impl Summary {
    /// Raise it with any change to what a summary holds, or to how words are split or hashed.
    pub const VERSION: i32 = 1;

    pub fn part(&self, part: SummaryPart) -> &[u8] {
        match part {
            SummaryPart::Columns => &self.columns,
            SummaryPart::Words => &self.words,
        }
    }

    pub fn size(&self) -> usize {
        self.columns.len() + self.words.len()
    }
}

#[expect(clippy::expect_used, reason = "writing plain data to memory cannot fail")]
pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data")
}

#[derive(Default)]
pub(super) struct SummaryBuilder {
    through: Seq,
    /// An entry of this segment was left out.
    has_hole: bool,
    words: WordFiltersBuilder,
    columns: ColumnsBuilder,
}

impl SummaryBuilder {
    /// For when nothing up to `seq` needs to be in a summary.
    pub fn after(seq: Seq) -> Self {
        Self { through: seq, ..Self::default() }
    }

    /// Returns the summary of the segment that this entry completes.
    pub fn add(&mut self, entry: &Entry) -> Option<Arc<Summary>> {
        let (seq, number) = (entry.seq(), Segment::holding(entry.seq()));
        if seq != self.through + 1 {
            *self = Self { has_hole: seq != *Segment::seqs(number).start(), ..Self::default() };
        }
        self.through = seq;
        self.words.add(entry);
        self.columns.add(entry);
        if seq != *Segment::seqs(number).end() {
            return None;
        }
        let Self { has_hole, words, columns, .. } = std::mem::replace(self, Self::after(seq));
        (!has_hole)
            .then(|| Arc::new(Summary { number, words: words.finish(), columns: columns.finish() }))
    }
}

impl Index {
    /// Visits one part of each of these segments' summaries, if it has one. `numbers` are rising.
    pub(super) async fn each_summary<E: From<StoreError>>(
        &self,
        part: SummaryPart,
        numbers: &[u64],
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (in_memory, sealed) = {
            let unstored = self.unstored.borrow();
            (unstored.summaries.clone(), unstored.sealed_segments())
        };
        let mut wanted: Vec<u64> =
            numbers.iter().copied().filter(|number| *number < sealed).collect();
        for summary in in_memory {
            if let Ok(index) = wanted.binary_search(&summary.number) {
                visit(wanted.remove(index), summary.part(part))?;
            }
        }
        while !wanted.is_empty() {
            let page = match self.store.summary_parts(part, wanted.clone()).await {
                Err(StoreError::Damaged(_)) => return Ok(()),
                page => page?,
            };
            page.iter().try_for_each(|(number, bytes)| visit(*number, bytes))?;
            let is_cut_short =
                PageLimit::reached(wanted.len(), page.iter().map(|(_, bytes)| bytes.len()));
            wanted.retain(|number| {
                is_cut_short && page.last().is_some_and(|(last, _)| number > last)
            });
        }
        Ok(())
    }

    /// Writes the summaries that stored segments lack, newest first, and then has nothing more to do.
    pub async fn rebuild(self: Arc<Self>) -> Result<(), TaskError> {
        self.unless_damaged(self.rebuild_missing().await)?;
        std::future::pending().await
    }

    async fn rebuild_missing(&self) -> Result<()> {
        let (holder, mut rebuilt) = (Uuid::new_v4(), 0);
        let mut end = self.store.last_segment().await?.map_or(0, |last| last + 1);
        loop {
            let oldest = Segment::holding(state::TRIMMED.load(&*self.store).await?.through + 1);
            let window = oldest.max(end.saturating_sub(REBUILD_WINDOW))..end;
            if window.is_empty() {
                break;
            }
            let present = self.store.summarised(window.start..=end - 1).await?;
            let missing =
                window.clone().rev().filter(|number| present.binary_search(number).is_err());
            for number in missing {
                // Another node may be at it. What it has done by then is not done again.
                while !self.store.lease(REBUILD_LEASE, holder, REBUILD_TERM).await? {
                    sleep(REBUILD_TERM / 5).await;
                }
                if self.store.summarised(number..=number).await?.is_empty() {
                    let started = Instant::now();
                    self.store.put_summaries(Vec::from_iter(self.summarise(number).await?)).await?;
                    rebuilt += 1;
                    // It takes at most half of one core.
                    sleep(started.elapsed()).await;
                }
            }
            end = window.start;
        }
        if rebuilt > 0 {
            tracing::info!(segments = rebuilt, "rebuilt the index of words and counts");
        }
        Ok(())
    }

    /// `None` if an entry of the segment cannot be read.
    async fn summarise(&self, number: u64) -> Result<Option<Arc<Summary>>> {
        let (seqs, trimmed) =
            (Segment::seqs(number), state::TRIMMED.load(&*self.store).await?.through);
        let mut range = (trimmed + 1).max(*seqs.start())..=*seqs.end();
        let (mut builder, mut summary) = (SummaryBuilder::after(range.start() - 1), None);
        while !range.is_empty() {
            let Salvaged::Intact(page) =
                read_consecutive(&*self.store, range.clone(), Order::OldestFirst, 1024).await?
            else {
                break;
            };
            page.iter().for_each(|entry| summary = builder.add(entry));
            range = range.start() + page.len() as Seq..=*range.end();
        }
        Ok(summary)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn summaries(seqs: impl Iterator<Item = Seq>) -> Vec<Arc<Summary>> {
        let (mut builder, mut entry) =
            (SummaryBuilder::after(4000), crate::event::example(json!({ "a": "Größe 4711" })));
        let add = |seq| {
            entry.renumber(seq);
            builder.add(&entry)
        };
        seqs.filter_map(add).collect()
    }

    /// If this fails, stored summaries would be misread: raise the version, and then the hashes here.
    #[test]
    fn the_stored_form_is_that_of_its_version() {
        let hashes = SummaryPart::ALL
            .map(|part| xxhash_rust::xxh3::xxh3_64(summaries(4001..=4096)[0].part(part)));
        assert_eq!((Summary::VERSION, hashes), (1, [0, 0]));
    }

    #[test]
    fn a_segment_that_lacks_an_entry_has_no_summary() {
        let numbers = |left_out| {
            Vec::from_iter(
                summaries((4001..=8192).filter(|seq| *seq != left_out)).iter().map(|s| s.number),
            )
        };
        assert_eq!([0, 4001, 4096, 4097].map(numbers), [vec![0, 1], vec![1], vec![1], vec![0]]);
    }
}
