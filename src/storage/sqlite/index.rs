//! The tables of the index.

use std::{ops::RangeInclusive, sync::Arc};

use async_trait::async_trait;
use rusqlite::{Connection, Row};

use super::{SqliteStore, direction, page};
use crate::{
    database::Growth,
    event::json,
    storage::{
        IndexStore, Order, Result,
        log::index::{Keys, Segment, Summary, SummaryPart},
    },
};

fn segment(row: &Row<'_>) -> rusqlite::Result<Segment> {
    Ok(Segment { number: row.get(0)?, postings: row.get(1)? })
}

fn add(connection: &Connection, segments: &[Segment]) -> rusqlite::Result<()> {
    let mut add = connection.prepare_cached("INSERT OR IGNORE INTO segments VALUES (?, ?)")?;
    let mut keys = Vec::new();
    for segment in segments {
        if add.execute((segment.number, &segment.postings))? > 0 {
            keys.extend(segment.keys().map(|key| (key, segment.number)));
        }
    }
    keys.sort_unstable();
    let mut add_key = connection.prepare_cached("INSERT INTO segment_keys VALUES (?, ?)")?;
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
        .query_map([first, end], segment)?
        .collect::<rusqlite::Result<_>>()?;
    let mut remove_key =
        connection.prepare_cached("DELETE FROM segment_keys WHERE key = ? AND segment = ?")?;
    for segment in &removed {
        segment.keys().try_for_each(|key| remove_key.execute((key, segment.number)).map(drop))?;
    }
    Ok(!removed.is_empty())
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
             WHERE {condition} AND segment BETWEEN ?3 AND ?4 ORDER BY segment {} LIMIT ?5",
            direction(order)
        );
        let read = self.database.read(move |connection| {
            let mut statement = connection.prepare_cached(&sql)?;
            let mut found = std::collections::BTreeSet::<u64>::new();
            for (low, high) in bounds {
                let parameters = (low, high, numbers.start(), numbers.end(), limit);
                for number in statement.query_map(parameters, |row| row.get(0))? {
                    found.insert(number?);
                }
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
                    put.execute((summary.number, Summary::VERSION, summary.part(part)))?;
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
                |row| row.try_into(),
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
