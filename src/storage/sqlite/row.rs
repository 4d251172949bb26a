//! How an entry is laid out in a row of `events`.
//!
//! The column `entry` is the JSON that readers get, less the seq and the id, which have their own
//! columns. A row of format 1 has them there too.

use std::fmt::Write;

use rusqlite::Row;
use uuid::Uuid;

use crate::{
    database::damaged,
    event::{Entry, EntryJson, Seq},
};

/// What the functions here read.
pub(super) const SELECT: &str = "SELECT entry, seq, id FROM events";
const STORED_START: &str = r#"{"raw":{"#;
/// Of `{"seq":1,"raw":{"id":"…",`, with the longest seq.
const MAX_START_BYTES: usize = 80;

/// The value of the column `entry`.
pub(super) fn stored_json(entry: &Entry) -> String {
    let json = entry.json();
    // The seq and the id come first, and neither holds a comma.
    let rest = json.splitn(3, ',').last().unwrap_or(json);
    [STORED_START, rest].concat()
}

pub(super) fn entry(row: &Row<'_>) -> rusqlite::Result<Entry> {
    Entry::from_json(whole_json(row)?).map_err(damaged)
}

pub(super) fn entry_json(row: &Row<'_>) -> rusqlite::Result<EntryJson> {
    let json = whole_json(row)?;
    // SQLite does not notice when the last page of a long value has been zeroed.
    match memchr::memchr(0, json.as_bytes()) {
        None => Ok(EntryJson { seq: row.get(1)?, text: json.into() }),
        Some(_) => Err(damaged(std::io::Error::other("an entry holds a zero byte"))),
    }
}

fn whole_json(row: &Row<'_>) -> rusqlite::Result<String> {
    let stored = row.get_ref(0)?.as_str()?;
    let Some(rest) = stored.strip_prefix(STORED_START) else { return Ok(stored.into()) };
    let (seq, id): (Seq, _) = (row.get(1)?, Uuid::from_bytes(row.get(2)?));
    let mut json = String::with_capacity(MAX_START_BYTES + rest.len());
    let _ = write!(json, r#"{{"seq":{seq},"raw":{{"id":"{id}",{rest}"#);
    Ok(json)
}
