//! What the index keeps of a segment beside its postings: its word filters and its columns.
//!
//! A summary only makes answers faster. Where one is missing, unreadable or of another version, the
//! segment's entries are read, and [`Index::rebuild`] writes it in the background.

use std::sync::Arc;

use serde::Serialize;

use super::{Index, Segment, columns::ColumnsBuilder, word_filters::WordFiltersBuilder};
use crate::{
    event::{Entry, Seq},
    storage::{PageLimit, Result, StoreError},
};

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
    postcard::to_vec(value).expect("plain data")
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
        assert_eq!((Summary::VERSION, hashes), (1, [2765278340403069216, 18003315348105326042]));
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
