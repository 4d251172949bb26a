//! Gives the file's free pages back to the system.

use rusqlite::Connection;

use super::{Database, DatabaseError, Growth, checkpoint::PAGE_BYTES};

/// Free pages are reused, so some are kept: a sixteenth of the file, and at least this many.
const MIN_KEPT_PAGES: u64 = (1 << 20) / PAGE_BYTES;
/// The pages that one transaction moves from the end of the file into its holes.
const STEP_PAGES: u64 = 256;

/// The free pages beyond those that are worth keeping.
fn surplus(connection: &Connection) -> rusqlite::Result<u64> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
    let kept = (pragma("page_count")? / 16).max(MIN_KEPT_PAGES);
    Ok(pragma("freelist_count")?.saturating_sub(kept))
}

/// Returns whether the file has become shorter.
fn release_some(connection: &Connection) -> rusqlite::Result<bool> {
    let mut released = false;
    if surplus(connection)? > 0 {
        // The statement gives a row for each page, and only works as far as it is read.
        connection.pragma(None, "incremental_vacuum", STEP_PAGES, |_| {
            released = true;
            Ok(())
        })?;
    }
    Ok(released)
}

impl Database {
    /// Does one step, and returns whether more may be due.
    pub async fn shrink(&self) -> Result<bool, DatabaseError> {
        if self.read(surplus).await? == 0 {
            return Ok(false);
        }
        let has_released = match self.write(Growth::None, release_some).await {
            // A damaged page cannot be moved. The free pages before it are still reused.
            Err(DatabaseError::Damaged(_)) => return Ok(false),
            released => released?,
        };
        let is_more_due = has_released && self.read(surplus).await? > 0;
        if let Some(writer) = self.writer.as_ref().filter(|_| has_released && !is_more_due) {
            // Only a checkpoint cuts the file, and an idle node would not reach one.
            writer.after_next_commit(|connection, _| {
                let _ = connection.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
            });
            self.flush().await?;
        }
        Ok(is_more_due)
    }
}
