//! Copies a store of format 1 or 2, whose log is a row for each entry, into an empty file of format 3.
//!
//! A damaged row is left out, so it costs what it did in the old file. The ids are left to the first
//! start, which builds their index as it would after damage.

use std::time::{Duration, Instant};

use rusqlite::{Connection, ErrorCode, OptionalExtension, Row, params_from_iter, types::Value};
use uuid::Uuid;

use super::{
    Sizes, index,
    log::{self, Block, BlockRow, Line, ROW_COLUMNS, RecordRow},
    salvage::first_readable,
};
use crate::{
    event::{RecordKey, Seq},
    storage::{log::index::Segment, sqlite::database::is_damage},
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// Format 1 lacks some of these tables, and a column of `audit`.
const UNCHANGED_TABLES: [&str; 5] =
    ["audit", "dead_letters", "messages", "subscriber_lists", "segment_words"];

pub fn copy_older_format(old: &Connection, new: &Connection) -> rusqlite::Result<()> {
    // No node can start without the state, so damage there fails the migration. Nothing that was
    // deleted is copied, so the new file needs no rewrite.
    let mut state = old.prepare("SELECT *, rowid FROM state WHERE key <> 'needs-vacuum'")?;
    state.query_map([], |row| copy_row(new, "state", row))?.collect::<rusqlite::Result<()>>()?;
    for table in UNCHANGED_TABLES {
        each_intact_row(old, table, "*", |row| {
            is_refused(table, copy_row(new, table, row)).map(drop)
        })?;
    }
    copy_log(old, new)?;
    copy_index(old, new)
}

/// Copies the row's columns by their names, except for the last, which is the rowid.
fn copy_row(new: &Connection, table: &str, row: &Row<'_>) -> rusqlite::Result<()> {
    let mut names: Vec<_> = row.as_ref().column_names().collect();
    names.pop();
    let values = (0..names.len()).map(|index| row.get::<_, Value>(index));
    let values = values.collect::<rusqlite::Result<Vec<_>>>()?;
    let (names, marks) = (names.join(", "), vec!["?"; names.len()].join(", "));
    let sql = format!("INSERT INTO {table} ({names}) VALUES ({marks})");
    new.prepare_cached(&sql)?.execute(params_from_iter(values)).map(drop)
}

/// Returns whether the new file has refused a row, which shows damage that SQLite did not notice in
/// the old one. In the log that stays an error, since one row there holds many entries.
fn is_refused(table: &str, inserted: rusqlite::Result<()>) -> rusqlite::Result<bool> {
    match inserted {
        Err(error) if error.sqlite_error_code() == Some(ErrorCode::ConstraintViolation) => {
            tracing::error!(table, %error, "a damaged row is left out");
            Ok(true)
        }
        inserted => inserted.map(|()| false),
    }
}

/// Visits the rows in order, each as `columns` and then its rowid, and passes over those that are
/// damaged. Returns whether any was. A table that does not exist has no rows.
fn each_intact_row(
    old: &Connection,
    table: &str,
    columns: &str,
    mut visit: impl FnMut(&Row<'_>) -> rusqlite::Result<()>,
) -> rusqlite::Result<bool> {
    if !old.table_exists(None, table)? {
        return Ok(false);
    }
    let sql = format!("SELECT {columns}, rowid FROM {table} WHERE rowid >= ? ORDER BY rowid");
    let (mut select, mut next, mut has_damage) = (old.prepare(&sql)?, Some(0), false);
    let rowid_column = select.column_count() - 1;
    while let Some(start) = next.take() {
        let (mut rows, mut failed_at) = (select.query([start])?, start);
        let mut visit_all = || {
            while let Some(row) = rows.next()? {
                failed_at = row.get(rowid_column)?;
                visit(row)?;
                failed_at += 1;
            }
            Ok(())
        };
        match visit_all() {
            Err(error) if is_damage(&error) => {
                tracing::error!(table, rowid = failed_at, %error, "damaged rows are left out");
                drop(rows);
                let read = |rowid| select.query_row([rowid], |_| Ok(())).optional().map(drop);
                // A damaged rowid must not send the scan back.
                next = first_readable(failed_at.max(start), i64::MAX as u64, read)?;
                has_damage = true;
            }
            visited => visited?,
        }
    }
    Ok(has_damage)
}

fn copy_log(old: &Connection, new: &Connection) -> rusqlite::Result<()> {
    let sql = "SELECT coalesce(max(seq), 0) FROM events";
    let head: Seq = old.query_row(sql, [], |row| row.get(0))?;
    let deleted = if has_deletion_marks(old)? { "record_deleted" } else { "NULL" };
    let columns = format!("{ROW_COLUMNS}, record_kind, record_id, {deleted}");

    let (mut events, mut reported_at) = (Block::default(), Instant::now());
    let has_damage = each_intact_row(old, "events", &columns, |row| {
        let line = Line::of_row(row)?;
        if let Some(kind) = row.get(3)? {
            let key = Some(RecordKey { kind, id: row.get(4)? });
            let is_deleted = row.get::<_, Option<bool>>(5)?.is_some();
            RecordRow { is_deleted, ..RecordRow::new(line, key) }.insert(new)?;
        } else {
            events.push(line);
        }
        if events.text_bytes() >= 16 * Sizes::default().block_bytes {
            seal(new, std::mem::take(&mut events))?;
        }
        if line.seq.is_multiple_of(256) && reported_at.elapsed() > PROGRESS_INTERVAL {
            tracing::info!(seq = line.seq, head, "migrating the log");
            reported_at = Instant::now();
        }
        Ok(())
    })?;
    seal(new, events)?;
    if has_damage { mark_lost_entries(old, new, head) } else { Ok(()) }
}

/// Format 1 has none.
fn has_deletion_marks(old: &Connection) -> rusqlite::Result<bool> {
    old.column_exists(None, "events", "record_deleted")
}

fn seal(new: &Connection, events: Block) -> rusqlite::Result<()> {
    let blocks = BlockRow::sealed(&Vec::from_iter(events.lines()), Sizes::default().block_bytes)?;
    blocks.iter().try_for_each(|block| block.insert(new))
}

/// Two kinds of damaged entry get an empty row, which also reads as damaged. Without its entry, a
/// record would silently have an older value. Without the head, its seq would be used again.
fn mark_lost_entries(old: &Connection, new: &Connection, head: Seq) -> rusqlite::Result<()> {
    let mark = |seq, key, is_deleted| {
        RecordRow { seq, id: Uuid::nil(), key, is_deleted, text: String::new() }.insert(new)
    };
    // The row cannot say whether its record was deleted, but the index of unmarked versions can.
    let sql = "SELECT 1 FROM events INDEXED BY events_by_unmarked_record
               WHERE record_deleted IS NULL AND record_kind = ? AND record_id = ? AND seq = ?";
    let mut is_unmarked = has_deletion_marks(old)?.then(|| old.prepare(sql)).transpose()?;
    let sql = "SELECT seq, record_kind, record_id FROM events INDEXED BY events_by_record
               WHERE record_kind IS NOT NULL";
    let mut is_copied = new.prepare("SELECT 1 FROM record_entries WHERE seq = ?")?;
    for version in old.prepare(sql)?.query_map([], |row| row.try_into())? {
        let (seq, kind, id): (Seq, _, _) = version?;
        if !is_copied.exists([seq])? {
            let is_live = match is_unmarked.as_mut().map(|sql| sql.exists((&kind, &id, seq))) {
                Some(Err(error)) if is_damage(&error) => true,
                found => found.unwrap_or(Ok(true))?,
            };
            mark(seq, Some(RecordKey { kind, id }), !is_live)?;
        }
    }
    if log::head(new)? < head { mark(head, None, false) } else { Ok(()) }
}

fn copy_index(old: &Connection, new: &Connection) -> rusqlite::Result<()> {
    let (mut shelf, mut has_refused) = (Vec::new(), false);
    let has_damage = each_intact_row(old, "segments", "number, postings", |row| {
        let segment = shelf.push_mut(Segment { number: row.get(0)?, postings: row.get(1)? });
        if (segment.number + 1).is_multiple_of(index::SEGMENTS_PER_SHELF) {
            has_refused |= is_refused("segments", index::add(new, &std::mem::take(&mut shelf)))?;
        }
        Ok(())
    })?;
    if has_damage || has_refused || is_refused("segments", index::add(new, &shelf))? {
        // A search would miss the entries of a lost segment. With no segment, all are built anew.
        return new.execute_batch(
            "DELETE FROM segments; DELETE FROM segment_keys; DELETE FROM segment_words",
        );
    }
    let has_damage = each_intact_row(old, "segment_columns", "number, version, bytes", |row| {
        let (number, version): (u64, i64) = (row.get(0)?, row.get(1)?);
        let columns = (number, version, index::compress(number, row.get_ref(2)?.as_blob()?)?);
        new.prepare_cached("INSERT INTO segment_columns VALUES (?, ?, ?)")?
            .execute(columns)
            .map(drop)
    })?;
    if has_damage {
        // A summary without its words is built anew.
        new.execute_batch(
            "DELETE FROM segment_words WHERE number NOT IN (SELECT number FROM segment_columns)",
        )?;
    }
    Ok(())
}
