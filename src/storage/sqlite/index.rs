//! The tables of the search index. Postings and columns are stored compressed.

use std::{ops::RangeInclusive, sync::Arc};

use async_trait::async_trait;
use rusqlite::{Connection, Row};

use super::{SqliteStore, checksum, direction, page};
use crate::{
    event::json,
    storage::{
        IndexStore, Order, Result,
        log::index::{Keys, Segment, Summary, SummaryPart},
        sqlite::database::{Growth, damaged, not_encoded},
    },
};

/// This is part of the stored format.
pub(super) const SEGMENTS_PER_SHELF: u64 = 128;

/// `number` is that of the segment.
pub(super) fn compress(number: u64, bytes: &[u8]) -> rusqlite::Result<Vec<u8>> {
    Ok(checksum::prepend(number, &zstd::bulk::compress(bytes, 1).map_err(not_encoded)?))
}

/// Reads a row of a segment's number and what [`compress`] wrote.
fn decompress(row: &Row<'_>) -> rusqlite::Result<Vec<u8>> {
    zstd::decode_all(checksum::verify(row.get(0)?, row.get_ref(1)?.as_blob()?)?).map_err(damaged)
}

/// Postings are mostly rising 16-bit offsets, so the differences between them compress well.
fn pack_postings(segment: &Segment) -> rusqlite::Result<Vec<u8>> {
    let (mut differences, mut previous) = (segment.postings.clone(), 0);
    for word in differences.as_chunks_mut().0 {
        let value = u16::from_le_bytes(*word);
        *word = value.wrapping_sub(std::mem::replace(&mut previous, value)).to_le_bytes();
    }
    compress(segment.number, &differences)
}

fn segment(row: &Row<'_>) -> rusqlite::Result<Segment> {
    let (mut postings, mut value) = (decompress(row)?, 0_u16);
    for word in postings.as_chunks_mut().0 {
        value = value.wrapping_add(u16::from_le_bytes(*word));
        *word = value.to_le_bytes();
    }
    Ok(Segment { number: row.get(0)?, postings })
}

pub(super) fn add(connection: &Connection, segments: &[Segment]) -> rusqlite::Result<()> {
    let mut add = connection.prepare_cached("INSERT OR IGNORE INTO segments VALUES (?, ?)")?;
    let mut keys = Vec::new();
    for segment in segments {
        if add.execute((segment.number, pack_postings(segment)?))? > 0 {
            let shelf = segment.number / SEGMENTS_PER_SHELF;
            keys.extend(segment.keys().map(|key| (shelf, key, segment.number)));
        }
    }
    keys.sort_unstable();
    let mut add_key = connection.prepare_cached("INSERT INTO segment_keys VALUES (?, ?, ?)")?;
    keys.into_iter().try_for_each(|key| add_key.execute(key).map(drop))
}

/// Removes the segments from `first` up to before `end`. Returns whether there were any.
fn remove(connection: &Connection, first: u64, end: u64) -> rusqlite::Result<bool> {
    for part in SummaryPart::ALL {
        let sql = format!("DELETE FROM {} WHERE number >= ? AND number < ?", part.table());
        connection.prepare_cached(&sql)?.execute([first, end])?;
    }
    let sql = "DELETE FROM segments WHERE number >= ? AND number < ? RETURNING number, postings";
    let removed: Vec<_> = connection
        .prepare_cached(sql)?
        .query_map([first, end], |row| Ok((row.get::<_, u64>(0)?, segment(row).ok())))?
        .collect::<rusqlite::Result<_>>()?;
    let sql = "DELETE FROM segment_keys WHERE shelf = ? AND key = ? AND segment = ?";
    let mut remove_key = connection.prepare_cached(sql)?;
    for (number, segment) in &removed {
        let shelf = number / SEGMENTS_PER_SHELF;
        match segment {
            Some(segment) => segment
                .keys()
                .try_for_each(|key| remove_key.execute((shelf, key, number)).map(drop))?,
            // The keys of a damaged segment are found by going through its shelf.
            None => {
                let sql = "DELETE FROM segment_keys WHERE shelf = ? AND segment = ?";
                connection.execute(sql, (shelf, number))?;
            }
        }
    }
    Ok(!removed.is_empty())
}

/// The shelves of those of the segments `numbers` that may be stored.
fn stored_shelves(
    connection: &Connection,
    numbers: &RangeInclusive<u64>,
) -> rusqlite::Result<RangeInclusive<u64>> {
    let sql = "SELECT (SELECT coalesce(min(shelf), 1) FROM segment_keys),
                      (SELECT coalesce(max(shelf), 0) FROM segment_keys)";
    let (first, last): (u64, u64) =
        connection.prepare_cached(sql)?.query_row([], |row| row.try_into())?;
    Ok(first.max(numbers.start() / SEGMENTS_PER_SHELF)
        ..=last.min(numbers.end() / SEGMENTS_PER_SHELF))
}

#[async_trait]
impl IndexStore for SqliteStore {
    async fn add_segments(&self, segments: Vec<Segment>) -> Result<()> {
        let growth = Growth::Pipeline(segments.iter().map(|segment| segment.postings.len()).sum());
        Ok(self.database.write(growth, move |connection| add(connection, &segments)).await?)
    }

    async fn replace_segment(&self, segment: Segment) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let was_stored = remove(connection, segment.number, segment.number + 1)?;
            if was_stored { add(connection, std::slice::from_ref(&segment)) } else { Ok(()) }
        });
        Ok(write.await?)
    }

    async fn last_segment(&self) -> Result<Option<u64>> {
        let read = self.database.read(|connection| {
            connection.query_row("SELECT max(number) FROM segments", [], |row| row.get(0))
        });
        Ok(read.await?)
    }

    async fn segments_with(
        &self,
        keys: &Keys,
        numbers: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<u64>> {
        // One query per key, because each reads its segments in order and can stop at the limit.
        let (condition, bounds) = match keys {
            Keys::AnyOf(keys) => ("key = ?1", keys.iter().map(|key| (*key, *key)).collect()),
            Keys::Between(range) => ("key BETWEEN ?1 AND ?2", vec![range.clone().into_inner()]),
        };
        let sql = format!(
            "SELECT DISTINCT segment FROM segment_keys
             WHERE shelf = ?6 AND {condition} AND segment BETWEEN ?3 AND ?4 ORDER BY segment {} LIMIT ?5",
            direction(order)
        );
        let read = self.database.read(move |connection| {
            let mut statement = connection.prepare_cached(&sql)?;
            let mut found = std::collections::BTreeSet::<u64>::new();
            let _snapshot = connection.unchecked_transaction()?;
            let mut shelves = stored_shelves(connection, &numbers)?;
            while found.len() < limit && !shelves.is_empty() {
                let shelf = order.first(&shelves);
                for (low, high) in &bounds {
                    let parameters = (low, high, numbers.start(), numbers.end(), limit, shelf);
                    for number in statement.query_map(parameters, |row| row.get(0))? {
                        found.insert(number?);
                    }
                }
                shelves = order.rest(&shelves, shelf);
            }
            Ok(found)
        });
        let mut found = order.arrange(read.await?.into_iter().collect());
        found.truncate(limit);
        Ok(found)
    }

    async fn segments(&self, numbers: Vec<u64>) -> Result<Vec<Segment>> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT number, postings FROM segments
                       WHERE number IN (SELECT value FROM json_each(?)) ORDER BY number";
            connection
                .prepare_cached(sql)?
                .query_map([json::to_string(&numbers)], segment)?
                .collect()
        });
        Ok(read.await?)
    }

    async fn put_summaries(&self, summaries: Vec<Arc<Summary>>) -> Result<()> {
        let growth = Growth::Pipeline(summaries.iter().map(|summary| summary.size()).sum());
        let write = self.database.write(growth, move |connection| {
            for part in SummaryPart::ALL {
                let mut put = connection
                    .prepare_cached(&format!("REPLACE INTO {} VALUES (?, ?, ?)", part.table()))?;
                for summary in &summaries {
                    // The filters of words would not compress.
                    let bytes = match part {
                        SummaryPart::Columns => compress(summary.number, summary.part(part))?,
                        SummaryPart::Words => summary.part(part).into(),
                    };
                    put.execute((summary.number, Summary::VERSION, bytes))?;
                }
            }
            Ok(())
        });
        Ok(write.await?)
    }

    async fn summary_parts(
        &self,
        part: SummaryPart,
        numbers: Vec<u64>,
    ) -> Result<Vec<(u64, Vec<u8>)>> {
        let read = self.database.read(move |connection| {
            let sql = format!(
                "SELECT number, bytes FROM {}
                 WHERE number IN (SELECT value FROM json_each(?)) AND version = ? ORDER BY number",
                part.table()
            );
            let query = (&*sql, (json::to_string(&numbers), Summary::VERSION));
            page(
                connection,
                query,
                numbers.len(),
                |row| match part {
                    SummaryPart::Columns => Ok((row.get(0)?, decompress(row)?)),
                    SummaryPart::Words => row.try_into(),
                },
                |(_, bytes): &(u64, Vec<u8>)| bytes.len(),
            )
        });
        Ok(read.await?)
    }

    async fn summarised(&self, numbers: RangeInclusive<u64>) -> Result<Vec<u64>> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT number FROM segment_words WHERE number BETWEEN ? AND ? AND version = ? ORDER BY number";
            let parameters = (numbers.start(), numbers.end(), Summary::VERSION);
            connection.prepare_cached(sql)?.query_map(parameters, |row| row.get(0))?.collect()
        });
        Ok(read.await?)
    }

    async fn remove_segments_below(&self, number: u64) -> Result<()> {
        Ok(self
            .database
            .write(Growth::None, move |connection| remove(connection, 0, number))
            .await
            .map(drop)?)
    }
}
