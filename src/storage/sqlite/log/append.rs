//! Appends entries. A small commit is one row, which is compressed later together with its
//! neighbours. A large commit is compressed at once, so that its text is never written plain.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use foldhash::HashMapExt;
use rusqlite::{Connection, ErrorCode};
use uuid::Uuid;

use super::{BlockRow, Content, Line, LogReader, RecordRow, block::text_bytes};
use crate::{
    event::{Entry, Seq},
    storage::{
        Clash, Inserted, Order, Result,
        sqlite::{
            SqliteStore,
            database::{DatabaseError, Growth, is_damage},
        },
    },
};

enum NewRow {
    Block(BlockRow),
    Record(RecordRow),
}

impl NewRow {
    fn entries(&self) -> usize {
        if let Self::Block(block) = self { block.entries } else { 1 }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Block(block) => block.bytes.len(),
            Self::Record(record) => record.text.len(),
        }
    }

    fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        match self {
            Self::Block(block) => block.insert(connection),
            Self::Record(record) => record.insert(connection),
        }
    }
}

/// Whether a block overlaps the seqs from the first to the second, or a record's entry has one.
fn is_any_taken(connection: &Connection, seqs: [Seq; 2]) -> rusqlite::Result<bool> {
    let sql = "SELECT 1 WHERE EXISTS (SELECT 1 FROM record_entries WHERE seq BETWEEN ?1 AND ?2)
               OR (SELECT first_seq FROM blocks WHERE last_seq >= ?1 ORDER BY last_seq LIMIT 1) <= ?2";
    connection.prepare_cached(sql)?.exists(seqs)
}

/// Stops at a row that a constraint or a trigger refuses, which only an operator can have added.
fn insert_rows(connection: &Connection, rows: &[NewRow]) -> rusqlite::Result<Inserted> {
    let mut count = 0;
    for row in rows {
        match row.insert(connection) {
            Ok(()) => count += row.entries(),
            Err(rusqlite::Error::SqliteFailure(error, Some(message)))
                if error.code == ErrorCode::ConstraintViolation && !connection.is_autocommit() =>
            {
                return Ok(Inserted { count, stopped_by: Some(Clash::Refused(message)) });
            }
            Err(error) => return Err(error),
        }
    }
    Ok(Inserted { count, stopped_by: None })
}

impl SqliteStore {
    /// `growth` says how much of the disk's reserve a write of so many bytes may use.
    pub(super) async fn append(
        &self,
        entries: &[&Entry],
        growth: fn(usize) -> Growth,
    ) -> Result<Inserted> {
        let mut count = 0;
        // The seqs of one block must rise.
        for rising in entries.chunk_by(|before, after| before.seq() < after.seq()) {
            let inserted = self.append_rising(rising, growth).await?;
            count += inserted.count;
            if inserted.stopped_by.is_some() {
                return Ok(Inserted { count, ..inserted });
            }
        }
        Ok(Inserted { count, stopped_by: None })
    }

    async fn append_rising(
        &self,
        entries: &[&Entry],
        growth: fn(usize) -> Growth,
    ) -> Result<Inserted> {
        let (count, clash) = self.first_clash(entries).await?;
        let new = &entries[..count];
        let mut inserted = self.write(new, usize::MAX, growth).await?;
        if let Some(Clash::Refused(_)) = inserted.stopped_by {
            // Only with a row for each entry does it show which one is refused.
            let rest = self.write(&new[inserted.count..], 1, growth).await?;
            inserted = Inserted { count: inserted.count + rest.count, ..rest };
        }
        Ok(Inserted { stopped_by: inserted.stopped_by.or(clash), ..inserted })
    }

    /// How many of the entries come before the first whose id is taken, and the clash if any is.
    ///
    /// An append that commits after this check takes the first entry's seq, so the write notices it.
    async fn first_clash(&self, entries: &[&Entry]) -> Result<(usize, Option<Clash>)> {
        let (mut count, mut clash) = (0, None);
        let mut places = foldhash::HashMap::with_capacity(entries.len());
        for entry in entries {
            if *places.entry(entry.raw.id).or_insert(count) != count {
                clash = Some(Clash::Id);
                break;
            }
            count += 1;
        }

        self.make_room_for_ids().await?;
        let ids: Vec<_> = entries[..count].iter().map(|entry| entry.raw.id).collect();
        // In a batch that is sent again, the first id spares the search for all the others.
        for ids in [&ids[..1], &ids[1..]] {
            if let Some(place) = self.first_stored(ids, &places).await? {
                return Ok((place, Some(Clash::Id)));
            }
        }
        Ok((count, clash))
    }

    /// The lowest of the `places` of those of `ids` that the log has.
    async fn first_stored(
        &self,
        ids: &[Uuid],
        places: &foldhash::HashMap<Uuid, usize>,
    ) -> Result<Option<usize>> {
        let mut candidates = self.id_candidates(ids).await?;
        if candidates.is_empty() {
            return Ok(None);
        }
        candidates.sort_by_key(|(id, _)| places.get(id).copied());
        let stored = self.database.read(move |connection| {
            let mut log = LogReader::new(connection, Order::OldestFirst, Content::IdsOnly)?;
            for (id, seq) in candidates {
                match log.get(seq) {
                    Ok(line) if line.is_none_or(|line| line.id != id) => {}
                    Err(error) if !is_damage(&error) => return Err(error),
                    // A damaged entry most likely has the id that the index gives it.
                    _ => return Ok(Some(id)),
                }
            }
            Ok(None)
        });
        Ok(stored.await?.and_then(|id| places.get(&id).copied()))
    }

    async fn write(
        &self,
        entries: &[&Entry],
        max_entries_per_row: usize,
        growth: fn(usize) -> Growth,
    ) -> Result<Inserted> {
        let Some((first, last)) = entries.first().zip(entries.last()) else {
            return Ok(Inserted { count: 0, stopped_by: None });
        };
        let seqs = [first.seq(), last.seq()];
        let rows = self.encode(entries, max_entries_per_row).map_err(DatabaseError::from)?;
        let bytes = rows.iter().map(NewRow::bytes).sum();
        let is_unsealed = |row: &&NewRow| matches!(row, NewRow::Block(block) if !block.is_sealed);
        let unsealed_bytes = rows.iter().filter(is_unsealed).map(NewRow::bytes).sum();
        let ids: Arc<[_]> = entries.iter().map(|entry| (entry.raw.id, entry.seq())).collect();

        // The ids are added before the commit, so that whoever sees an entry also finds its id.
        let added = Arc::new(AtomicUsize::new(0));
        let (index, new_ids, newly_added) = (self.ids.clone(), ids.clone(), added.clone());
        let insert = move |connection: &Connection| {
            if is_any_taken(connection, seqs)? {
                return Ok(Inserted { count: 0, stopped_by: Some(Clash::Seq) });
            }
            let inserted = insert_rows(connection, &rows)?;
            index.add(&new_ids[..inserted.count]);
            newly_added.fetch_max(inserted.count, Relaxed);
            Ok(inserted)
        };
        let index = self.ids.clone();
        let undo_if_failed = move |outcome: Result<Inserted, DatabaseError>| {
            outcome.inspect_err(|_| index.remove(&ids[..added.load(Relaxed)]))
        };
        let inserted = self.database.write_then(growth(bytes), insert, undo_if_failed).await?;

        self.note_unsealed(unsealed_bytes);
        Ok(inserted)
    }

    fn encode(&self, entries: &[&Entry], max_per_row: usize) -> rusqlite::Result<Vec<NewRow>> {
        let (mut rows, mut events) = (Vec::new(), Vec::with_capacity(entries.len()));
        let encode_events = |events: &mut Vec<Line<'_>>, rows: &mut Vec<NewRow>| {
            for lines in events.chunks(max_per_row) {
                if text_bytes(lines) < self.sizes.block_bytes / 2 {
                    rows.push(NewRow::Block(BlockRow::unsealed(lines)?));
                } else {
                    let blocks = BlockRow::sealed(lines, self.sizes.block_bytes)?;
                    rows.extend(blocks.into_iter().map(NewRow::Block));
                }
            }
            events.clear();
            Ok::<_, rusqlite::Error>(())
        };
        for entry in entries {
            let line = Line::of_entry(entry);
            let Some(change) = entry.record_change() else {
                events.push(line);
                continue;
            };
            encode_events(&mut events, &mut rows)?;
            rows.push(NewRow::Record(RecordRow::new(line, Some(change.key))));
        }
        encode_events(&mut events, &mut rows)?;
        Ok(rows)
    }
}
