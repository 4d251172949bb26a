//! A run: the ids of a stretch of the log, as short hashes in sorted order, each with its seq.
//!
//! The top bits of a hash choose a bucket, which is a row of `id_buckets` with the key
//! `run << 32 | bucket`. Every bucket has a row, so a missing one is damage. After its checksum, a
//! row has eight bytes for each id, little-endian: the hash's low 32 bits, then the seq's distance
//! from the run's first seq.

use std::{io, ops::Range};

use rusqlite::Connection;
use uuid::Uuid;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{
    event::Seq,
    storage::sqlite::{checksum, database::damaged},
};

/// In a log of a billion entries, one new id in a thousand has a known hash, and costs a read.
pub const HASH_BITS: u32 = 40;
/// The bucket must give the bits of a hash that are not stored.
pub const MIN_BUCKET_BITS: u32 = HASH_BITS - 32;
/// Several buckets fit on a page, so that one is read with one page, and little room is wasted.
const MAX_MEAN_IDS_PER_BUCKET: u64 = 64;
/// The distance between a run's first and last seq must fit into 32 bits.
pub const MAX_SPAN: u64 = u32::MAX as u64;

/// The seed is random for each store, so that a sender cannot choose ids that crowd one bucket.
pub fn hash(id: &Uuid, seed: u32) -> u64 {
    xxh3_64_with_seed(id.as_bytes(), seed.into()) >> (64 - HASH_BITS)
}

/// An id's hash, and the seq of its entry.
pub type Posting = (u64, Seq);

/// The key and the bytes of a row of `id_buckets`.
pub type BucketRow = (u64, Vec<u8>);

/// A row of `id_runs`. A run is complete once it has that row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub number: u64,
    pub seed: u32,
    pub first_seq: Seq,
    pub last_seq: Seq,
    /// The run has no ids of entries up to here that retention had removed when it was written.
    pub purged_through: Seq,
    pub ids: u64,
    pub bucket_bits: u32,
}

impl Run {
    pub fn bucket_bits_for(ids: u64) -> u32 {
        ids.div_ceil(MAX_MEAN_IDS_PER_BUCKET).next_power_of_two().ilog2().max(MIN_BUCKET_BITS)
    }

    /// Oldest first.
    pub fn read_all(connection: &Connection) -> rusqlite::Result<Vec<Self>> {
        let mut statement = connection.prepare("SELECT * FROM id_runs ORDER BY first_seq")?;
        let runs = statement.query_map([], |row| {
            let (number, seed, first_seq, last_seq, purged_through, ids, bucket_bits) =
                row.try_into()?;
            if !(MIN_BUCKET_BITS..=32).contains(&bucket_bits) || ids > MAX_SPAN + 1 {
                return Err(damaged(io::Error::other("a run of ids has an impossible size")));
            }
            Ok(Self { number, seed, first_seq, last_seq, purged_through, ids, bucket_bits })
        });
        runs?.collect()
    }

    pub fn insert(self, connection: &Connection) -> rusqlite::Result<()> {
        let Self { number, seed, first_seq, last_seq, purged_through, ids, bucket_bits } = self;
        let row = (number, seed, first_seq, last_seq, purged_through, ids, bucket_bits);
        let sql = "INSERT INTO id_runs VALUES (?, ?, ?, ?, ?, ?, ?)";
        connection.prepare_cached(sql)?.execute(row).map(drop)
    }

    fn key_of(self, hash: u64) -> u64 {
        self.number << 32 | hash >> (HASH_BITS - self.bucket_bits)
    }

    /// The checksum also covers what is needed to read the row, so it notices a damaged `Run`.
    fn checksum_seed(self, key: u64) -> u64 {
        let fields =
            [key, self.seed.into(), self.first_seq, self.last_seq, self.bucket_bits.into()];
        xxh3_64(fields.map(u64::to_le_bytes).as_flattened())
    }

    /// Encodes the buckets of `hashes`, which begins and ends at the edges of buckets. `postings`
    /// are sorted, and lie within it.
    pub fn encode(self, hashes: Range<u64>, mut postings: &[Posting]) -> Vec<BucketRow> {
        let mut content = Vec::new();
        let bucket = |key| {
            let count = postings.iter().take_while(|(hash, _)| self.key_of(*hash) == key).count();
            content.clear();
            for (hash, seq) in postings.split_off(..count).unwrap_or_default() {
                content.extend((hash & 0xffff_ffff | (seq - self.first_seq) << 32).to_le_bytes());
            }
            (key, checksum::prepend(self.checksum_seed(key), &content))
        };
        (self.key_of(hashes.start)..=self.key_of(hashes.end - 1)).map(bucket).collect()
    }

    /// Visits the postings whose hashes are in `hashes`, in order.
    pub fn visit(
        self,
        connection: &Connection,
        hashes: Range<u64>,
        mut visit: impl FnMut(Posting),
    ) -> rusqlite::Result<()> {
        let keys = [self.key_of(hashes.start), self.key_of(hashes.end - 1)];
        let sql = "SELECT bytes FROM id_buckets WHERE key BETWEEN ? AND ? ORDER BY key";
        let mut statement = connection.prepare_cached(sql)?;
        let mut rows = statement.query(keys)?;
        for key in keys[0]..=keys[1] {
            let missing = || damaged(io::Error::other("a bucket of ids is missing"));
            let bytes = rows.next()?.ok_or_else(missing)?.get_ref(0)?.as_blob()?;
            let high_bits = (key & 0xffff_ffff) >> (self.bucket_bits - MIN_BUCKET_BITS) << 32;
            for stored in checksum::verify(self.checksum_seed(key), bytes)?.as_chunks().0 {
                let stored = u64::from_le_bytes(*stored);
                let hash = high_bits | stored & 0xffff_ffff;
                if hashes.contains(&hash) {
                    visit((hash, self.first_seq + (stored >> 32)));
                }
            }
        }
        Ok(())
    }
}

pub fn insert_buckets(connection: &Connection, buckets: &[BucketRow]) -> rusqlite::Result<()> {
    let mut insert = connection.prepare_cached("INSERT INTO id_buckets VALUES (?, ?)")?;
    buckets.iter().try_for_each(|(key, bytes)| insert.execute((key, bytes)).map(drop))
}

/// Splits all hashes into `1 << bits` ranges of the same size.
pub fn hash_ranges(bits: u32) -> impl Iterator<Item = Range<u64>> {
    let size = 1_u64 << (HASH_BITS - bits);
    (0..1 << bits).map(move |index| index * size..(index + 1) * size)
}
