//! A Bloom filter of the words in each block of a segment. A search for a word reads only the
//! blocks that may have it.

use fastbloom::BloomFilter;
use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::event::{Entry, Seq, WordQuery};

/// A block ends at either of these, so that one of large entries is not much more to read.
const BLOCK_ENTRIES: Seq = 256;
const BLOCK_WORDS: usize = 4096;
/// About one block in 1,700 then seems to have a word that it lacks.
const BITS_PER_WORD: usize = 16;
const HASHES: u32 = 8;
/// Past this, a segment's further blocks have no filter, and are read by every search.
const MAX_BYTES: usize = 4 << 20;

/// The blocks of a segment are stored one after the other.
#[derive(Serialize, Deserialize)]
struct Block<'a> {
    last: Seq,
    /// The filter's 64-bit words, little-endian. Empty if it has none.
    #[serde(with = "serde_bytes")]
    bits: &'a [u8],
}

fn hash(word: &str) -> u64 {
    xxh3_64(word.as_bytes())
}

#[derive(Default)]
pub(super) struct WordFiltersBuilder {
    blocks: Vec<u8>,
    /// Of the block that is being filled.
    hashes: HashSet<u64>,
}

impl WordFiltersBuilder {
    /// A segment's last entry also ends a block.
    pub fn add(&mut self, entry: &Entry) {
        let has_room = self.blocks.len() < MAX_BYTES;
        if has_room {
            entry.each_word(|word| _ = self.hashes.insert(hash(word)));
        }
        if !entry.seq().is_multiple_of(BLOCK_ENTRIES) && self.hashes.len() < BLOCK_WORDS {
            return;
        }
        let mut filter =
            BloomFilter::with_num_bits(BITS_PER_WORD * self.hashes.len().max(1)).hashes(HASHES);
        self.hashes.drain().for_each(|hash| _ = filter.insert_hash(hash));
        let bits: Vec<u8> = filter.iter().filter(|_| has_room).flat_map(u64::to_le_bytes).collect();
        self.blocks.extend(super::summary::encode(&Block { last: entry.seq(), bits: &bits }));
    }

    pub fn finish(self) -> Vec<u8> {
        self.blocks
    }
}

/// The first and last seqs of the blocks that may have all of the words, in the segment that
/// begins at `first`. `None` if the filters cannot be read.
pub(super) fn likely_blocks(
    mut blocks: &[u8],
    mut first: Seq,
    query: &WordQuery,
) -> Option<Vec<(Seq, Seq)>> {
    let (hashes, mut likely): (Vec<_>, _) = (query.words().map(hash).collect(), Vec::new());
    while !blocks.is_empty() {
        let block: Block<'_>;
        (block, blocks) = postcard::take_from_bytes(blocks).ok()?;
        let bits: Vec<u64> =
            block.bits.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let filter = (!bits.is_empty()).then(|| BloomFilter::from_vec(bits).hashes(HASHES));
        if filter.is_none_or(|filter| hashes.iter().all(|hash| filter.contains_hash(*hash))) {
            likely.push((first, block.last));
        }
        first = block.last + 1;
    }
    Some(likely)
}
