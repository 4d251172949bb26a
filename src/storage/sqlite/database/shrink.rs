//! Gives the file's free pages back to the system.

use rusqlite::Connection;

use super::{Database, DatabaseError, Growth, checkpoint::PAGE_BYTES};
use crate::storage::trimming::Step;

/// Free pages are reused, so some are kept: a sixteenth of the file, and at least this many.
const MIN_KEPT_PAGES: u64 = (1 << 20) / PAGE_BYTES;
/// The pages that one transaction moves from the end of the file into its holes.
const STEP_PAGES: u64 = 256;

fn pages(connection: &Connection, pragma: &str) -> rusqlite::Result<u64> {
    connection.pragma_query_value(None, pragma, |row| row.get(0))
}

/// The free pages beyond those that are worth keeping.
fn surplus(connection: &Connection) -> rusqlite::Result<u64> {
    let kept = (pages(connection, "page_count")? / 16).max(MIN_KEPT_PAGES);
    Ok(pages(connection, "freelist_count")?.saturating_sub(kept))
}

fn release_some(connection: &Connection) -> rusqlite::Result<Step> {
    let mut step = Step::Idle;
    if surplus(connection)? > 0 {
        // The statement gives a row for each page, and only works as far as it is read.
        connection.pragma(None, "incremental_vacuum", STEP_PAGES, |_| {
            step = Step::Progressed;
            Ok(())
        })?;
    }
    Ok(step)
}

impl Database {
    /// Gives some free pages back to the file system, if there are too many.
    pub async fn shrink(&self) -> Result<Step, DatabaseError> {
        if self.read(surplus).await? > 0 {
            match self.write(Growth::None, release_some).await {
                Ok(Step::Progressed) => return Ok(Step::Progressed),
                // A damaged page cannot be moved. The free pages before it are still reused.
                Ok(Step::Idle) | Err(DatabaseError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        self.cut_released_pages().await.map(|()| Step::Idle)
    }

    /// Only a checkpoint cuts the file, and an idle node would not reach one. A reader of an older
    /// snapshot prevents the cut, so it is tried for as long as the file is longer than its pages.
    async fn cut_released_pages(&self) -> Result<(), DatabaseError> {
        let pages = self.read(|connection| pages(connection, "page_count")).await?;
        let is_too_long = self.path.metadata().is_ok_and(|file| file.len() > pages * PAGE_BYTES);
        let Some(writer) = self.writer.as_ref().filter(|_| is_too_long) else { return Ok(()) };
        writer.after_next_commit(|connection, _| {
            let _ = connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
        });
        self.flush().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_cut_that_a_reader_prevented_is_made_later() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path()).unwrap();
        let write = |sql| database.write(Growth::None, move |writer| writer.execute_batch(sql));
        let shrunk_bytes = async || {
            while database.shrink().await.unwrap() == Step::Progressed {}
            database.flush().await.unwrap();
            database.path.metadata().unwrap().len()
        };
        write("INSERT INTO state VALUES ('a', 1, hex(zeroblob(5000000)))").await.unwrap();
        let reader = Connection::open(&database.path).unwrap();
        reader.execute_batch("BEGIN; SELECT count(*) FROM state").unwrap();
        write("DELETE FROM state").await.unwrap();
        assert!(shrunk_bytes().await > 9 << 20);
        reader.execute_batch("COMMIT").unwrap();
        assert!(shrunk_bytes().await < 2 << 20);
    }
}
