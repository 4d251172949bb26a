//! The `events` table.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use rusqlite::{Connection, ErrorCode, ffi};
use uuid::Uuid;

use super::{
    SqliteStore, direction, page,
    row::{SELECT, entry, entry_json, stored_json},
};
use crate::{
    database::Growth,
    event::{Entry, EntryJson, Seq, WordQuery, json},
    records::RecordKey,
    storage::{Clash, Inserted, LogStore, Order, PageLimit, Result, Select, Sifted},
};

/// Bounds the time for which one call holds a reader.
const MAX_SIFTED_BYTES: usize = 2 << 20;

struct NewRow {
    id: Uuid,
    record: Option<RecordKey>,
    seq: Seq,
    json: String,
}

/// A user may have added a unique index of their own, and the error code does not say which index
/// was violated.
fn has_id(connection: &Connection, id: Uuid) -> rusqlite::Result<bool> {
    connection.prepare_cached("SELECT 1 FROM events WHERE id = ?")?.exists([id.as_bytes()])
}

fn insert(connection: &Connection, rows: &[NewRow]) -> rusqlite::Result<Inserted> {
    let mut statement = connection.prepare_cached(
        "INSERT INTO events (seq, id, record_kind, record_id, entry) VALUES (?, ?, ?, ?, ?)",
    )?;
    for (count, row) in rows.iter().enumerate() {
        let (kind, id) = row.record.as_ref().map(|key| (&key.kind, &key.id)).unzip();
        let clash = match statement.execute((row.seq, row.id.as_bytes(), kind, id, &*row.json)) {
            Ok(_) => continue,
            Err(rusqlite::Error::SqliteFailure(error, Some(message)))
                if error.code == ErrorCode::ConstraintViolation && !connection.is_autocommit() =>
            {
                match error.extended_code.get() {
                    ffi::SQLITE_CONSTRAINT_PRIMARYKEY => Clash::Seq,
                    ffi::SQLITE_CONSTRAINT_UNIQUE if has_id(connection, row.id)? => Clash::Id,
                    _ => Clash::Refused(message),
                }
            }
            Err(error) => return Err(error),
        };
        return Ok(Inserted { count, stopped_by: Some(clash) });
    }
    Ok(Inserted { count: rows.len(), stopped_by: None })
}

#[async_trait]
impl LogStore for SqliteStore {
    async fn head(&self) -> Result<Seq> {
        let read = self.database.read(|connection| {
            let sql = "SELECT coalesce(max(seq), 0) FROM events";
            connection.prepare_cached(sql)?.query_row([], |row| row.get(0))
        });
        Ok(read.await?)
    }

    async fn insert(&self, entries: &[&Entry]) -> Result<Inserted> {
        let rows = entries.iter().map(|entry| NewRow {
            seq: entry.seq(),
            id: entry.raw.id,
            record: entry.record_change().map(|change| change.key),
            json: stored_json(entry),
        });
        let rows: Vec<_> = rows.collect();
        let bytes = rows.iter().map(|row| row.json.len()).sum();
        // A record write comes straight from its sender, so it counts as intake.
        let growth = if rows.iter().all(|row| row.record.is_some()) {
            Growth::Intake { bytes, backlog: 0 }
        } else {
            Growth::Pipeline(bytes)
        };
        Ok(self.database.write(growth, move |connection| insert(connection, &rows)).await?)
    }

    async fn read(&self, select: Select, order: Order, limit: usize) -> Result<Vec<Entry>> {
        let sorted = format!("ORDER BY seq {}", direction(order));
        let read = self.database.read(move |connection| match select {
            Select::Range(range) => {
                let sql = format!("{SELECT} WHERE seq BETWEEN ? AND ? {sorted}");
                page(connection, (&sql, range.into_inner()), limit, entry, Entry::size)
            }
            Select::Seqs(seqs) => {
                let sql =
                    format!("{SELECT} WHERE seq IN (SELECT value FROM json_each(?)) {sorted}");
                page(connection, (&sql, [json::to_string(&seqs)]), limit, entry, Entry::size)
            }
            Select::Ids(ids) => {
                let sql =
                    format!("{SELECT} WHERE id IN (SELECT unhex(value, '-') FROM json_each(?))");
                page(connection, (&sql, [json::to_string(&ids)]), limit, entry, Entry::size)
            }
        });
        Ok(read.await?)
    }

    /// An entry is stored as JSON, so none needs to be parsed.
    async fn read_json(&self, range: RangeInclusive<Seq>, limit: usize) -> Result<Vec<EntryJson>> {
        let read = self.database.read(move |connection| {
            let sql = format!("{SELECT} WHERE seq BETWEEN ? AND ? ORDER BY seq");
            page(connection, (&sql, range.into_inner()), limit, entry_json, |json| json.text.len())
        });
        Ok(read.await?)
    }

    async fn sift(
        &self,
        range: RangeInclusive<Seq>,
        order: Order,
        words: &WordQuery,
        limit: usize,
    ) -> Result<Option<Sifted>> {
        let sql = format!("{SELECT} WHERE seq BETWEEN ? AND ? ORDER BY seq {}", direction(order));
        let mut may_match = words.sieve();
        let read = self.database.read(move |connection| {
            let mut statement = connection.prepare_cached(&sql)?;
            let mut rows = statement.query(range.clone().into_inner())?;
            let (mut entries, mut page, mut passed_over_bytes) =
                (Vec::new(), PageLimit::new(limit), 0);
            let (mut rest, mut reached) = (range, None);
            while !page.is_full()
                && passed_over_bytes < MAX_SIFTED_BYTES
                && let Some(row) = rows.next()?
                && row.get::<_, Seq>(1)? == order.first(&rest)
            {
                let json = row.get_ref(0)?.as_str()?;
                if may_match(json) {
                    page.count(json.len());
                    entries.push(entry(row)?);
                } else {
                    passed_over_bytes += json.len();
                }
                reached = Some(order.first(&rest));
                rest = order.rest(&rest, order.first(&rest));
            }
            Ok(reached.map(|reached| Sifted { entries, reached, passed_over_bytes }))
        });
        Ok(read.await?)
    }

    async fn replace(&self, entries: Vec<Entry>) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let sql =
                "UPDATE events SET record_kind = NULL, record_id = NULL, entry = ? WHERE seq = ?";
            let mut replace = connection.prepare_cached(sql)?;
            entries
                .iter()
                .try_for_each(|entry| replace.execute((stored_json(entry), entry.seq())).map(drop))
        });
        Ok(write.await?)
    }

    async fn remove_events(&self, range: RangeInclusive<Seq>) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let sql = "DELETE FROM events WHERE seq BETWEEN ? AND ? AND record_kind IS NULL";
            connection.prepare_cached(sql)?.execute((range.start(), range.end()))
        });
        Ok(write.await.map(drop)?)
    }

    /// There are no other nodes, so there is nothing to report.
    async fn watch(&self, _on_commit: &(dyn Fn(Seq) + Send + Sync)) {
        std::future::pending().await
    }
}
