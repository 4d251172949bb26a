//! An entry as the file holds it: the JSON that readers get, with the seq and the id kept apart.

use rusqlite::{Connection, Row};
use uuid::Uuid;

use crate::{
    event::{Entry, RecordKey, Seq},
    storage::sqlite::database::damaged,
};

/// The columns that [`Line::of_row`] reads.
pub const ROW_COLUMNS: &str = "entry, seq, id";
/// In a row, this stands in for the seq and the id, so that the row holds valid JSON.
const ROW_START: &str = r#"{"raw":{"#;
/// The length of `{"seq":1,"raw":{"id":"…",` with the longest seq.
const MAX_START_BYTES: usize = 80;

#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub seq: Seq,
    pub id: Uuid,
    /// The entry's JSON from the member after the id on. It holds no line break.
    pub rest: &'a str,
}

/// The seq and the id come first in an entry's JSON, and neither holds a comma.
fn rest_of(json: &str) -> &str {
    json.splitn(3, ',').last().unwrap_or(json)
}

impl<'a> Line<'a> {
    pub fn of_entry(entry: &'a Entry) -> Self {
        Self { seq: entry.seq(), id: entry.raw.id, rest: rest_of(entry.json()) }
    }

    /// A row of format 1 holds the whole JSON.
    pub fn of_row(row: &'a Row<'_>) -> rusqlite::Result<Self> {
        let stored = row.get_ref(0)?.as_str()?;
        // SQLite does not notice when the last page of a long value has been zeroed.
        if memchr::memchr2(0, b'\n', stored.as_bytes()).is_some() || !stored.ends_with('}') {
            return Err(damaged(std::io::Error::other("an entry's row holds no entry")));
        }
        let rest = stored.strip_prefix(ROW_START).unwrap_or_else(|| rest_of(stored));
        Ok(Self { seq: row.get(1)?, id: Uuid::from_bytes(row.get(2)?), rest })
    }

    /// The value of a row's column `entry`.
    pub fn to_row_text(self) -> String {
        [ROW_START, self.rest].concat()
    }

    /// Appends the JSON that readers get.
    pub fn write_json(self, json: &mut String) {
        json.reserve(MAX_START_BYTES + self.rest.len());
        Entry::write_json_start(json, self.seq, self.id);
        json.push_str(self.rest);
    }

    pub fn to_entry(self) -> rusqlite::Result<Entry> {
        let mut json = String::new();
        self.write_json(&mut json);
        Entry::from_json(json).map_err(damaged)
    }
}

/// A row of `record_entries`.
pub struct RecordRow {
    pub seq: Seq,
    pub id: Uuid,
    pub key: Option<RecordKey>,
    pub is_deleted: bool,
    pub text: String,
}

impl RecordRow {
    pub fn new(line: Line<'_>, key: Option<RecordKey>) -> Self {
        Self { seq: line.seq, id: line.id, key, is_deleted: false, text: line.to_row_text() }
    }

    pub fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        let (kind, id) = self.key.as_ref().map(|key| (&key.kind, &key.id)).unzip();
        let row =
            (self.seq, self.id.as_bytes(), kind, id, self.is_deleted.then_some(true), &self.text);
        let sql = "INSERT INTO record_entries VALUES (?, ?, ?, ?, ?, ?)";
        connection.prepare_cached(sql)?.execute(row).map(drop)
    }
}
