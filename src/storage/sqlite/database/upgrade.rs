//! Replaces a file of an older format by a copy in the current format.
//!
//! The old file is only read until the copy is complete and synced, and one rename then replaces
//! it. So a crash at any moment leaves a whole store, and the next start begins the copy anew.

use std::{
    error::Error,
    fs::{self, File},
    path::Path,
};

use rusqlite::Connection;

use super::{is_damage, schema, scrub};
use crate::storage::sqlite::migrate::copy_older_format;

pub(super) fn replace_file(old: Connection, path: &Path) -> Result<(), Box<dyn Error>> {
    let copy = scrub::copy_path(path);
    let outcome = write_copy(&old, path, &copy).and_then(|()| {
        // This removes the write-ahead log, which the new file must not inherit. It fails while
        // another process, such as an export, has the file open.
        old.execute_batch("PRAGMA journal_mode = DELETE")?;
        drop(old);
        fs::rename(&copy, path)?;
        Ok(path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())?)
    });
    outcome.map_err(|error| {
        let _ = scrub::remove_copy(path);
        let advice = match error.downcast_ref() {
            Some(error) if is_damage(error) => {
                "The file is damaged: run `throughline export`, and import that into an empty DATA_DIR"
            }
            _ => "It needs free disk for a compressed copy, and no other process may have the file open",
        };
        format!("the migration failed, and left the store as it was: {error}. {advice}").into()
    })
}

fn write_copy(old: &Connection, path: &Path, copy: &Path) -> Result<(), Box<dyn Error>> {
    let file = File::create(copy)?;
    file.set_permissions(path.metadata()?.permissions())?;
    let mut new = Connection::open(copy)?;
    // A copy that is cut short is thrown away, so it needs no journal, and only one sync.
    new.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA secure_delete = ON",
    )?;
    schema::create(&mut new)?;
    let transaction = new.transaction()?;
    copy_older_format(old, &transaction)?;
    transaction.commit()?;
    new.close().map_err(|(_, error)| error)?;
    Ok(file.sync_all()?)
}
