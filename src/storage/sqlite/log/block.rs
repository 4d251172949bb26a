//! A block: some entries in seq order, stored as one row of `blocks`.
//!
//! The row's `bytes` are a checksum and then a [`Stored`], encoded with postcard. The seqs and the
//! ids lie beside the text, because they would hardly compress, and are also read without it.

use std::{io, ops::RangeInclusive};

use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Line;
use crate::{
    event::Seq,
    storage::sqlite::{
        checksum,
        database::{damaged, not_encoded},
    },
};

const ZSTD_LEVEL: i32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    /// The first and the last seq of each stretch of consecutive entries.
    seqs: Vec<(Seq, Seq)>,
    /// Sixteen bytes for each entry.
    #[serde(with = "serde_bytes")]
    ids: &'a [u8],
    /// The length of the text before it was compressed. `None` if it is not compressed.
    plain_bytes: Option<usize>,
    /// One [`Line::rest`] and a line break for each entry. Compressed, it is one zstd frame.
    #[serde(with = "serde_bytes")]
    text: &'a [u8],
}

/// How much of a block a reader needs.
#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Whole,
    /// Each line's text is left empty.
    IdsOnly,
}

/// Entries in memory, in the order in which they were added.
#[derive(Default)]
pub struct Block {
    seqs: Vec<Seq>,
    ids: Vec<Uuid>,
    text: String,
    /// The position of each line's break in `text`.
    ends: Vec<usize>,
}

impl Block {
    pub fn push(&mut self, line: Line<'_>) {
        self.seqs.push(line.seq);
        self.ids.push(line.id);
        self.text.push_str(line.rest);
        self.ends.push(self.text.len());
        self.text.push('\n');
    }

    pub fn seqs(&self) -> &[Seq] {
        &self.seqs
    }

    pub fn text_bytes(&self) -> usize {
        self.text.len()
    }

    pub fn line(&self, index: usize) -> Line<'_> {
        let rest = self.ends.get(index).map_or("", |end| {
            let start = index.checked_sub(1).map_or(0, |before| self.ends[before] + 1);
            &self.text[start..*end]
        });
        Line { seq: self.seqs[index], id: self.ids[index], rest }
    }

    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        (0..self.seqs.len()).map(|index| self.line(index))
    }

    /// The first block that ends at or after `start`, unless it begins after `end`. Also returns
    /// whether it is sealed.
    pub fn read_first(
        connection: &Connection,
        [start, end]: [Seq; 2],
        content: Content,
    ) -> rusqlite::Result<Option<(Self, bool)>> {
        // The CASE keeps SQLite from reading the pages of a block that lies beyond the range.
        let sql = "SELECT last_seq, CASE WHEN first_seq <= ?2 THEN bytes END, is_sealed FROM blocks
                   WHERE last_seq >= ?1 ORDER BY last_seq LIMIT 1";
        let found = connection.prepare_cached(sql)?.query_row([start, end], |row| {
            let Some(bytes) = row.get_ref(1)?.as_blob_or_null()? else { return Ok(None) };
            Ok(Some((Self::decode(row.get(0)?, bytes, content)?, row.get(2)?)))
        });
        found.optional().map(Option::flatten)
    }

    /// Reads the row of `blocks` that has this key.
    pub fn decode(last_seq: Seq, bytes: &[u8], content: Content) -> rusqlite::Result<Self> {
        let stored: Stored<'_> =
            postcard::from_bytes(checksum::verify(last_seq, bytes)?).map_err(damaged)?;
        let seqs: Vec<_> = stored.seqs.iter().flat_map(|(first, last)| *first..=*last).collect();
        let ids: Vec<_> = stored.ids.as_chunks().0.iter().copied().map(Uuid::from_bytes).collect();
        if content == Content::IdsOnly {
            return Ok(Self { seqs, ids, ..Self::default() });
        }
        let text = match stored.plain_bytes {
            Some(length) => zstd::bulk::decompress(stored.text, length).map_err(damaged)?,
            None => stored.text.into(),
        };
        let ends: Vec<_> = memchr::memchr_iter(b'\n', &text).collect();
        if ends.len() != seqs.len() {
            return Err(damaged(io::Error::other("a block does not have one line for each seq")));
        }
        Ok(Self { seqs, ids, text: String::from_utf8(text).map_err(damaged)?, ends })
    }
}

/// A block that is ready to be inserted.
pub struct BlockRow {
    pub seqs: RangeInclusive<Seq>,
    pub entries: usize,
    pub is_sealed: bool,
    pub bytes: Vec<u8>,
}

impl BlockRow {
    /// Encodes lines with rising seqs as one block that is not compressed.
    pub fn unsealed(lines: &[Line<'_>]) -> rusqlite::Result<Self> {
        Self::encode(lines, None)
    }

    /// Compresses lines with rising seqs into blocks with about `block_bytes` of text each. A line
    /// above that size is alone in its block, so that reading its neighbours stays cheap.
    pub fn sealed(mut lines: &[Line<'_>], block_bytes: usize) -> rusqlite::Result<Vec<Self>> {
        let total = text_bytes(lines);
        let target = total.div_ceil(((total + block_bytes / 2) / block_bytes).max(1));
        let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL).map_err(not_encoded)?;
        let mut blocks = Vec::new();
        while let Some(first) = lines.first() {
            let mut filled =
                if first.rest.len() < block_bytes { first.rest.len() + 1 } else { total };
            let has_room = |line: &&Line<'_>| {
                let has_room = filled < target && line.rest.len() < block_bytes;
                filled += line.rest.len() + 1;
                has_room
            };
            let block;
            (block, lines) = lines.split_at(1 + lines[1..].iter().take_while(has_room).count());
            blocks.push(Self::encode(block, Some(&mut compressor))?);
        }
        Ok(blocks)
    }

    fn encode(
        lines: &[Line<'_>],
        compressor: Option<&mut zstd::bulk::Compressor<'_>>,
    ) -> rusqlite::Result<Self> {
        let mut text = Vec::with_capacity(text_bytes(lines));
        let mut ids = Vec::with_capacity(16 * lines.len());
        for line in lines {
            text.extend_from_slice(line.rest.as_bytes());
            text.push(b'\n');
            ids.extend_from_slice(line.id.as_bytes());
        }
        let stretches = lines.chunk_by(|before, after| before.seq + 1 == after.seq);
        let seqs: Vec<_> = stretches.map(|all| (all[0].seq, all[all.len() - 1].seq)).collect();
        let range = seqs.first().map_or(0, |first| first.0)..=seqs.last().map_or(0, |last| last.1);

        let plain_bytes = compressor.is_some().then_some(text.len());
        if let Some(compressor) = compressor {
            text = compressor.compress(&text).map_err(not_encoded)?;
        }
        let stored = Stored { seqs, ids: &ids, plain_bytes, text: &text };
        let encoded = postcard::to_vec(&stored).map_err(not_encoded)?;
        let bytes = checksum::prepend(*range.end(), &encoded);
        Ok(Self { seqs: range, entries: lines.len(), is_sealed: plain_bytes.is_some(), bytes })
    }

    pub fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        let row = (self.seqs.end(), self.seqs.start(), self.is_sealed, &self.bytes);
        connection.prepare_cached("INSERT INTO blocks VALUES (?, ?, ?, ?)")?.execute(row).map(drop)
    }
}

pub fn text_bytes(lines: &[Line<'_>]) -> usize {
    lines.iter().map(|line| line.rest.len() + 1).sum()
}
