//! Clears deleted data out of the files. The file's own pages are overwritten as they are freed, which
//! leaves the write-ahead log. A file in which that was not always so is rewritten once.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rusqlite::{Connection, MAIN_DB, backup::Progress};
use tokio::sync::oneshot;

use super::{Database, DatabaseError, checkpoint::truncate_log_within, closed, space::Space};

/// Writes wait meanwhile. Our own readers are done well within it, and an export is tried again.
const READER_WAIT: Duration = Duration::from_millis(200);
/// Writes also wait during a rewrite, so one that fails is not tried again for this many times as
/// long as it took.
const PAUSE_AFTER_FAILED_REWRITE: u32 = 100;

impl Database {
    /// An `Unavailable` error says what is in the way. Call it again later.
    pub async fn scrub(&self) -> Result<(), DatabaseError> {
        let (done, outcome) = oneshot::channel();
        let (writer, path) = (self.writer.as_ref().ok_or_else(|| closed(()))?, self.path.clone());
        writer.after_next_commit(move |connection, space| {
            let _ = done.send(scrub(connection, space, &path));
        });
        self.flush().await?;
        outcome.await.map_err(closed)?
    }
}

fn scrub(connection: &mut Connection, space: &mut Space, path: &Path) -> Result<(), DatabaseError> {
    empty_log(connection)?;
    if !connection.prepare("SELECT 1 FROM state WHERE key = 'needs-vacuum'")?.exists([])? {
        return Ok(());
    }
    space.admit_rewrite(connection)?;
    let started = Instant::now();
    let rewritten = rewrite(connection, path);
    let removed = remove_copy(path).map_err(|error| DatabaseError::Unavailable(error.to_string()));
    if let Err(error) = rewritten.map_err(DatabaseError::from).and(removed) {
        space.refuse_rewrites(started.elapsed() * PAUSE_AFTER_FAILED_REWRITE, error.clone());
        let _ = empty_log(connection);
        return Err(error);
    }
    connection.execute("DELETE FROM state WHERE key = 'needs-vacuum'", [])?;
    empty_log(connection)
}

fn empty_log(connection: &Connection) -> Result<(), DatabaseError> {
    if truncate_log_within(connection, READER_WAIT)? {
        return Ok(());
    }
    Err(DatabaseError::Unavailable(
        "a reader, such as an export, still uses the write-ahead log".into(),
    ))
}

/// Does what a plain `VACUUM` does, but with the copy beside the file. `VACUUM` would put it in the
/// temporary directory, which may be read-only, or small, or in memory. The copy replaces the
/// file's pages in one transaction, so a crash loses nothing.
fn rewrite(connection: &mut Connection, path: &Path) -> rusqlite::Result<()> {
    let copy = copy_path(path);
    connection.execute("VACUUM INTO CAST(? AS TEXT)", [copy.as_os_str().as_encoded_bytes()])?;
    connection.restore(MAIN_DB, copy, None::<fn(Progress)>)
}

pub(super) fn copy_path(path: &Path) -> PathBuf {
    path.with_extension("db-copy")
}

/// A crash can leave the copy behind, with data that a later erasure would not reach.
pub(super) fn remove_copy(path: &Path) -> io::Result<()> {
    [copy_path(path), path.with_extension("db-copy-journal")].into_iter().try_for_each(|file| {
        fs::remove_file(file).or_else(|error| {
            if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
        })
    })
}

#[cfg(test)]
mod tests {
    use super::{super::Growth, *};

    /// The free space is the number in the file `free`.
    fn free_bytes(path: &Path) -> io::Result<u64> {
        Ok(fs::read_to_string(path.with_file_name("free"))?.parse().unwrap())
    }

    #[tokio::test]
    async fn a_rewrite_waits_for_room_and_leaves_no_copy() {
        let folder = tempfile::tempdir().unwrap();
        let set_free = |mib: u64| fs::write(folder.path().join("free"), (mib << 20).to_string());
        let copy = copy_path(&folder.path().join("throughline.db"));
        set_free(45).and(fs::write(&copy, "left by a crash")).unwrap();
        let database = Database::open_on(folder.path(), free_bytes).unwrap();
        assert!(!copy.exists());
        let fill = "CREATE TABLE kept AS SELECT zeroblob(20 << 20);
                    INSERT INTO state VALUES ('needs-vacuum', 0, 'true')";
        database.write(Growth::None, |connection| connection.execute_batch(fill)).await.unwrap();

        let refusal = database.scrub().await.unwrap_err().to_string();
        assert!(refusal.contains("of free disk"), "{refusal}");
        set_free(60).unwrap();
        database.scrub().await.unwrap();
        assert!(!copy.exists() && database.wal_bytes() == 0);
        let left =
            "SELECT (SELECT count(*) FROM kept), (SELECT count(*) FROM state), user_version > 0
                    FROM pragma_user_version";
        let left = database.read(|connection| connection.query_row(left, [], |row| row.try_into()));
        assert_eq!(left.await.ok(), Some((1, 0, true)));
    }
}
