//! The newest segments of the index, which are built in memory and searched there.

use std::sync::Arc;

use super::{
    Keys, Segment, Summary,
    segment::{ENTRIES, keys_of, matching_all},
};
use crate::event::{Entry, Seq};

/// The newest segments, which are in memory and not yet known to be in the store.
pub(super) struct Unstored {
    pub full: Vec<Segment>,
    pub summaries: Vec<Arc<Summary>>,
    /// The postings of the segment that is being filled.
    postings: Vec<(i64, u16)>,
    through: Seq,
}

impl Unstored {
    /// The memory that one segment and its summary are assumed to take.
    pub const SEGMENT_BYTES: usize = 256 << 10;

    pub fn after(seq: Seq) -> Self {
        Self { full: Vec::new(), summaries: Vec::new(), postings: Vec::new(), through: seq }
    }

    /// How many segments are complete, which is also the number of the one that is being filled.
    pub fn sealed_segments(&self) -> u64 {
        Segment::holding(self.through + 1)
    }

    /// How much waits to be stored, in segments. One with a large summary counts as several.
    pub fn weight(&self) -> usize {
        self.full.len().max(
            self.summaries.iter().map(|summary| summary.size()).sum::<usize>()
                / Self::SEGMENT_BYTES,
        )
    }

    /// The last seq that the stored segments cover.
    pub fn stored_through(&self) -> Seq {
        self.full.first().map_or(self.sealed_segments(), |first| first.number) * ENTRIES
    }

    pub fn through(&self) -> Seq {
        self.through
    }

    /// Adds the log's next entry.
    pub fn add(&mut self, entry: &Entry) {
        let offset = ((entry.seq() - 1) % ENTRIES) as u16;
        self.postings.extend(keys_of(entry).map(|key| (key, offset)));
        self.through = entry.seq();
        if self.through.is_multiple_of(ENTRIES) {
            self.seal();
        }
    }

    /// Skips entries that cannot be read.
    pub fn skip_through(&mut self, seq: Seq) {
        let last = *Segment::seqs(self.sealed_segments()).end();
        if seq >= last {
            self.through = last;
            self.seal();
        }
        self.through = seq;
    }

    fn seal(&mut self) {
        // The offsets rise already, and a stable sort keeps them so.
        self.postings.sort_by_key(|(key, _)| *key);
        self.postings.dedup();
        let mut postings = Vec::new();
        for list in self.postings.chunk_by(|a, b| a.0 == b.0) {
            postings.extend(list[0].0.to_le_bytes());
            postings.extend((list.len() as u16).to_le_bytes());
            postings.extend(list.iter().flat_map(|(_, offset)| offset.to_le_bytes()));
        }
        self.full.push(Segment { number: Segment::holding(self.through), postings });
        self.postings.clear();
    }

    pub fn candidates(&self, conditions: &[Keys]) -> Vec<Seq> {
        let filling = matching_all(self.sealed_segments(), conditions, |keys| {
            self.postings.iter().filter(|(key, _)| keys.contains(*key)).map(|(_, offset)| *offset)
        });
        self.full.iter().flat_map(|full| full.candidates(conditions)).chain(filling).collect()
    }
}
