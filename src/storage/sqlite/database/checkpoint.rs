//! When the write-ahead log is copied back into the file. Only the writer's connection does that,
//! because SQLite refuses a checkpoint at once while another one is running.

use std::time::Duration;

use rusqlite::Connection;

/// A checkpoint stops the writer, for a time that grows with this size.
pub(super) const MAX_LOG_BYTES: u64 = 8 << 20;
pub(super) const PAGE_BYTES: u64 = 4096;
/// The default of rusqlite.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn limit_settings(limit: u64) -> String {
    let (pages, kept) = (limit / PAGE_BYTES, 2 * limit);
    format!("PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {kept};")
}

/// Gives the log's room back to the disk, unless a reader is in the way.
pub(super) fn truncate_log(writer: &Connection) {
    let _ = truncate_log_within(writer, Duration::ZERO);
}

/// Returns false if a reader was in the way for all of `wait`.
pub(super) fn truncate_log_within(writer: &Connection, wait: Duration) -> rusqlite::Result<bool> {
    writer.busy_timeout(wait)?;
    let is_busy =
        writer.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
    writer.busy_timeout(BUSY_TIMEOUT)?;
    Ok(!is_busy?)
}
