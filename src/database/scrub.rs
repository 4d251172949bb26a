//! Clears deleted data out of the files. The file's own pages are overwritten as they are freed, which
//! leaves the write-ahead log.

use std::time::Duration;

use rusqlite::Connection;
use tokio::sync::oneshot;

use super::{Database, DatabaseError, checkpoint::truncate_log_within, closed};

/// Writes wait meanwhile. Our own readers are done well within it, and an export is tried again.
const READER_WAIT: Duration = Duration::from_millis(200);

impl Database {
    pub async fn scrub(&self) -> Result<(), DatabaseError> {
        let (done, outcome) = oneshot::channel();
        let writer = self.writer.as_ref().ok_or_else(|| closed(()))?;
        writer.after_next_commit(move |connection| _ = done.send(scrub(connection)));
        self.flush().await?;
        if outcome.await.map_err(closed)?? {
            return Ok(());
        }
        Err(DatabaseError::Unavailable(
            "a reader, such as an export, still uses the write-ahead log".into(),
        ))
    }
}

/// Once a delete has not overwritten what it frees, the next erasure has to rewrite the file.
pub(super) fn set_overwriting(writer: &Connection, overwrites: bool) -> rusqlite::Result<()> {
    if !overwrites {
        writer.execute("INSERT OR IGNORE INTO state VALUES ('needs-vacuum', 0, 'true')", [])?;
    }
    writer.pragma_update(None, "secure_delete", overwrites)
}

/// Returns whether the log is empty.
fn scrub(connection: &Connection) -> rusqlite::Result<bool> {
    if connection.prepare("SELECT 1 FROM state WHERE key = 'needs-vacuum'")?.exists([])? {
        // The copy that it makes must not be in memory.
        let vacuumed = connection.execute_batch(
            "PRAGMA temp_store = FILE; VACUUM; DELETE FROM state WHERE key = 'needs-vacuum'",
        );
        connection.execute_batch("PRAGMA temp_store = MEMORY")?;
        vacuumed?;
    }
    truncate_log_within(connection, READER_WAIT)
}
