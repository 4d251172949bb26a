//! When the write-ahead log is copied back into the file.
//!
//! That stops the writer for tens of milliseconds. So another thread begins shortly before the
//! writer would, and leaves it the newest pages and the sync.

use std::{
    path::PathBuf,
    thread::{self, JoinHandle},
    time::Duration,
};

use rusqlite::Connection;

use super::Database;

/// Checkpoints are far apart where the disk allows, so that a page of the id index that many
/// commits touch is copied back once.
pub(super) const MAX_LOG_BYTES: u64 = 64 << 20;
const PAGE_BYTES: u64 = 4096;
/// rusqlite's own.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Checkpoints {
    path: PathBuf,
    /// The size of the log at which the writer copies it back, as SQLite was last told.
    limit: u64,
    /// Kept until the log starts over, so that there is one try for each time round.
    begun: Option<JoinHandle<rusqlite::Result<()>>>,
}

impl Checkpoints {
    pub fn new(path: PathBuf) -> Self {
        Self { path, limit: 0, begun: None }
    }

    /// If the other thread fails, the writer's own checkpoint does all of the work.
    pub fn after_commit(&mut self, writer: &Connection, limit: u64) {
        if limit != self.limit && writer.execute_batch(&limit_settings(limit)).is_ok() {
            self.limit = limit;
        }
        if log_bytes(writer).unwrap_or(0) < limit - limit / 16 {
            self.finish();
        } else if self.begun.is_none() {
            let path = self.path.clone();
            let copy = move || {
                let connection = Connection::open(path)?;
                connection.execute_batch(&Database::writer_settings())?;
                connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")
            };
            self.begun = thread::Builder::new().name("sqlite-copier".into()).spawn(copy).ok();
        }
    }

    pub fn finish(&mut self) {
        drop(self.begun.take().map(JoinHandle::join));
    }
}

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

fn log_bytes(writer: &Connection) -> rusqlite::Result<u64> {
    let mut sizes = writer.prepare_cached("PRAGMA wal_checkpoint(NOOP)")?;
    sizes.query_row([], |row| Ok(row.get::<_, u64>("log")? * PAGE_BYTES))
}

#[cfg(test)]
mod tests {
    use super::{super::Growth, *};

    #[tokio::test]
    async fn the_log_is_copied_back_before_the_writer_would_do_it() {
        const BYTES: u64 = MAX_LOG_BYTES - MAX_LOG_BYTES / 32;
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open_on(folder.path(), |_| Ok(1 << 40)).unwrap();
        let fill = format!("CREATE TABLE filler AS SELECT zeroblob({BYTES})");
        database
            .write(Growth::None, move |connection| connection.execute_batch(&fill))
            .await
            .unwrap();
        let copied = async {
            while database.path.metadata().unwrap().len() < BYTES {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), copied).await.unwrap();
        database.close().await;
        assert!(!folder.path().join("throughline.db-wal").exists());
    }
}
