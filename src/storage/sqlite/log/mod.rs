//! The log: events lie in compressed blocks, and records' entries in rows of their own.

mod append;
mod block;
mod line;
mod reader;
mod rewrite;
mod seal;

use std::{ops::RangeInclusive, sync::Arc};

use async_trait::async_trait;
use bytestring::ByteString;
use foldhash::HashSet;
use rusqlite::Connection;
use uuid::Uuid;

use super::SqliteStore;
use crate::{
    event::{Entry, EntryJson, Seq, WordQuery},
    storage::{
        Inserted, LogStore, Order, PageLimit, Result, Select, Sifted, sqlite::database::Growth,
    },
};
pub(super) use block::{Block, BlockRow, Content};
pub(super) use line::{Line, ROW_COLUMNS, RecordRow};
pub(super) use reader::{LogReader, head};

/// Bounds the time for which one call holds a reader.
const MAX_SIFTED_BYTES: usize = 2 << 20;

/// A page of the entries in `ranges`, which follow each other in this order. If `ids` is given, the
/// entries with other ids are left out.
fn read_page(
    connection: &Connection,
    ranges: impl IntoIterator<Item = RangeInclusive<Seq>>,
    ids: Option<&HashSet<Uuid>>,
    order: Order,
    limit: usize,
) -> rusqlite::Result<Vec<Entry>> {
    let mut log = LogReader::new(connection, order, Content::Whole)?;
    let (mut entries, mut page) = (Vec::new(), PageLimit::new(limit));
    for mut range in ranges {
        while !page.is_full()
            && let Some(line) = log.next(&mut range)?
        {
            if ids.is_none_or(|ids| ids.contains(&line.id)) {
                page.count(entries.push_mut(line.to_entry()?).size());
            }
        }
    }
    Ok(entries)
}

#[async_trait]
impl LogStore for SqliteStore {
    async fn head(&self) -> Result<Seq> {
        Ok(self.database.read(head).await?)
    }

    async fn insert(&self, entries: &[&Entry]) -> Result<Inserted> {
        self.append(entries, Growth::Dequeued).await
    }

    async fn insert_for_senders(&self, entries: &[&Entry]) -> Result<Inserted> {
        self.append(entries, Growth::Intake).await
    }

    async fn put_back(&self, entries: Vec<Entry>) -> Result<()> {
        let (block_bytes, bytes) = (self.sizes.block_bytes, entries.iter().map(Entry::size).sum());
        let records = entries.iter().filter(|entry| entry.record_change().is_some());
        let record_ids: Vec<_> = records.map(|entry| (entry.raw.id, entry.seq())).collect();
        let put_back = move |db: &Connection| rewrite::put_back(db, &entries, block_bytes);
        self.database.write(Growth::Dequeued(bytes), put_back).await?;
        // Below the retention mark, only a record's value is found by its id.
        self.ids.add(&record_ids);
        self.make_room_for_ids().await
    }

    async fn read(&self, select: Select, order: Order, limit: usize) -> Result<Vec<Entry>> {
        let (mut seqs, ids) = match select {
            Select::Range(range) => {
                let read = move |db: &Connection| read_page(db, [range], None, order, limit);
                return Ok(self.database.read(read).await?);
            }
            Select::Seqs(seqs) => (seqs, None),
            Select::Ids(ids) => {
                let candidates = self.id_candidates(&ids).await?;
                (candidates.iter().map(|(_, seq)| *seq).collect(), Some(HashSet::from_iter(ids)))
            }
        };
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        seqs.sort_unstable();
        seqs.dedup();
        let ranges = order.arrange(seqs).into_iter().map(|seq| seq..=seq);
        Ok(self.database.read(move |db| read_page(db, ranges, ids.as_ref(), order, limit)).await?)
    }

    /// An entry is stored as JSON, so none needs to be parsed. The page's texts share one buffer.
    async fn read_json(
        &self,
        mut range: RangeInclusive<Seq>,
        limit: usize,
    ) -> Result<Vec<EntryJson>> {
        let read = self.database.read(move |connection| {
            let mut log = LogReader::new(connection, Order::OldestFirst, Content::Whole)?;
            let (mut text, mut places, mut page) =
                (String::new(), Vec::new(), PageLimit::new(limit));
            while !page.is_full()
                && let Some(line) = log.next(&mut range)?
            {
                let start = text.len();
                line.write_json(&mut text);
                page.count(text.len() - start);
                places.push((line.seq, start..text.len()));
            }
            let text = ByteString::from(text);
            let slice = |(seq, place): (Seq, std::ops::Range<usize>)| EntryJson {
                seq,
                text: text.slice_ref(&text[place]),
            };
            Ok(places.into_iter().map(slice).collect())
        });
        Ok(read.await?)
    }

    async fn sift(
        &self,
        mut range: RangeInclusive<Seq>,
        order: Order,
        words: &WordQuery,
        limit: usize,
    ) -> Result<Option<Sifted>> {
        let mut may_match = words.sieve();
        let read = self.database.read(move |connection| {
            let mut log = LogReader::new(connection, order, Content::Whole)?;
            let (mut entries, mut page) = (Vec::new(), PageLimit::new(limit));
            let (mut reached, mut passed_over_bytes) = (None, 0);
            while !page.is_full()
                && passed_over_bytes < MAX_SIFTED_BYTES
                && let expected = order.first(&range)
                && let Some(line) = log.next(&mut range)?.filter(|line| line.seq == expected)
            {
                if may_match(line.rest) {
                    page.count(line.rest.len());
                    entries.push(line.to_entry()?);
                } else {
                    passed_over_bytes += line.rest.len();
                }
                reached = Some(line.seq);
            }
            Ok(reached.map(|reached| Sifted { entries, reached, passed_over_bytes }))
        });
        Ok(read.await?)
    }

    async fn replace(&self, mut entries: Vec<Entry>) -> Result<()> {
        entries.sort_by_key(Entry::seq);
        let (entries, block_bytes) = (Arc::new(entries), self.sizes.block_bytes);
        let mut done = 0;
        while done < entries.len() {
            let entries = entries.clone();
            let replace =
                move |db: &Connection| rewrite::replace(db, &entries[done..], block_bytes);
            done += self.database.write(Growth::None, replace).await?;
        }
        Ok(())
    }

    async fn remove_events(&self, range: RangeInclusive<Seq>) -> Result<()> {
        let block_bytes = self.sizes.block_bytes;
        let ends = [*range.start(), *range.end()];
        let from_blocks =
            move |db: &Connection| rewrite::remove_from_blocks(db, &range, block_bytes);
        let erased_records = move |db: &Connection| {
            let sql =
                "DELETE FROM record_entries WHERE seq BETWEEN ? AND ? AND record_kind IS NULL";
            db.prepare_cached(sql)?.execute(ends).map(drop)
        };
        // These are two writes, so that damage in one table does not keep the other from being trimmed.
        let (blocks, rows) = tokio::join!(
            self.database.write(Growth::None, from_blocks),
            self.database.write(Growth::None, erased_records),
        );
        Ok(blocks.and(rows)?)
    }

    async fn remove_entries(&self, seqs: Vec<Seq>) -> Result<()> {
        let block_bytes = self.sizes.block_bytes;
        let remove = move |db: &Connection| rewrite::remove_entries(db, &seqs, block_bytes);
        Ok(self.database.write(Growth::None, remove).await?)
    }

    /// There are no other nodes, so there is nothing to report.
    async fn watch(&self, _on_commit: &(dyn Fn(Seq) + Send + Sync)) {
        std::future::pending().await
    }
}
