//! Copying the write-ahead log back stops the writer for tens of milliseconds. So another thread
//! begins shortly before the writer would, and leaves it the newest pages and the sync.

use std::{
    path::PathBuf,
    thread::{self, JoinHandle},
};

use rusqlite::Connection;

use super::Database;

/// A little below `wal_autocheckpoint` in [`Database::WRITER_SETTINGS`].
const EARLY_PAGES: i64 = 15_360;

pub(super) struct EarlyCheckpoint {
    path: PathBuf,
    /// Kept until the log starts over, so that there is one try for each time round.
    begun: Option<JoinHandle<rusqlite::Result<()>>>,
}

impl EarlyCheckpoint {
    pub fn new(path: PathBuf) -> Self {
        Self { path, begun: None }
    }

    /// If anything here fails, the writer's own checkpoint does all of the work.
    pub fn begin_if_due(&mut self, writer: &Connection) {
        if !is_due(writer).unwrap_or(false) {
            self.finish();
        } else if self.begun.is_none() {
            let path = self.path.clone();
            let copy = move || {
                let connection = Connection::open(path)?;
                connection.execute_batch(Database::WRITER_SETTINGS)?;
                connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")
            };
            self.begun = thread::Builder::new().name("sqlite-copier".into()).spawn(copy).ok();
        }
    }

    pub fn finish(&mut self) {
        drop(self.begun.take().map(JoinHandle::join));
    }
}

fn is_due(writer: &Connection) -> rusqlite::Result<bool> {
    let mut sizes = writer.prepare_cached("PRAGMA wal_checkpoint(NOOP)")?;
    sizes.query_row([], |row| Ok(row.get::<_, i64>("log")? >= EARLY_PAGES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_log_is_copied_back_before_the_writer_would_do_it() {
        const BYTES: i64 = (EARLY_PAGES + 100) * 4096;
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path()).unwrap();
        let fill = format!("CREATE TABLE filler AS SELECT zeroblob({BYTES})");
        database.write(move |connection| connection.execute_batch(&fill)).await.unwrap();
        let copied = async {
            while database.path.metadata().unwrap().len() < BYTES as u64 {
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), copied).await.unwrap();
        database.close().await;
        assert!(!folder.path().join("throughline.db-wal").exists());
    }
}
