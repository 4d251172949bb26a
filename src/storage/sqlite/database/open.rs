//! Locking, checking and migrating the file.

use std::{
    error::Error,
    fs::{self, File, TryLockError},
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};
use tokio::sync::Semaphore;

use super::{
    Database, Writer, checkpoint,
    schema::{self, MIGRATIONS},
    scrub,
    space::{self, Space},
    upgrade,
};
use crate::runtime::outage::OpenError;

const FILE_NAME: &str = "throughline.db";
const LOCK_NAME: &str = "throughline.lock";
/// There are more than the scheduler's usual turns, so that costly reads leave some for the others.
pub(super) const READERS: usize = 6;

impl Database {
    /// Every commit is synced. What is deleted is overwritten, since an erasure could not find it later.
    pub fn writer_settings() -> String {
        let always = "
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = ON;
            PRAGMA cache_size = -8192;
            PRAGMA temp_store = MEMORY;";
        always.to_owned() + &checkpoint::limit_settings(checkpoint::MAX_LOG_BYTES)
    }

    /// Opens the database in `folder` for this process alone, creating or migrating it as needed.
    pub fn open(folder: &Path) -> Result<Self, OpenError> {
        Self::open_on(folder, space::free_bytes)
    }

    pub(super) fn open_on(
        folder: &Path,
        free_bytes: fn(&Path) -> io::Result<u64>,
    ) -> Result<Self, OpenError> {
        explain(folder, || {
            fs::create_dir_all(folder)?;
            let lock = File::create(folder.join(LOCK_NAME))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => Err(OpenError::Locked(format!(
                    "another Throughline is using {}. Stop it, or set DATA_DIR to another folder",
                    folder.display()
                )))?,
                locked => locked?,
            }

            let path = folder.join(FILE_NAME);
            let connection = migrated(&path)?;
            let space = Space::new(path.clone(), free_bytes);
            Ok(Self {
                room: space.room.clone(),
                writer: Some(Writer::start(connection, space)?),
                path,
                idle_readers: Arc::default(),
                reader_slots: Arc::new(Semaphore::new(READERS)),
                node_slots: Arc::new(Semaphore::new(READERS)),
                lock: Mutex::new(Some(lock)),
            })
        })
    }

    /// Returns a number that differs between a data folder and a copy of it: the lock's inode.
    pub fn folder_id(&self) -> u64 {
        fs::metadata(self.path.with_file_name(LOCK_NAME)).map_or(0, |lock| lock.ino())
    }

    pub fn exists_in(folder: &Path) -> bool {
        folder.join(FILE_NAME).exists()
    }

    /// The database as it is at this moment, for reading, even while another process serves it.
    pub fn snapshot(folder: &Path) -> Result<Self, OpenError> {
        explain(folder, || {
            let path = folder.join(FILE_NAME);
            let connection = reader(&path)?;
            connection.execute_batch("BEGIN")?;
            if check_format(&connection, &path)? < 3 {
                // Before format 3, every entry had a row like a record's.
                connection.execute_batch(
                    "CREATE TEMP VIEW record_entries AS SELECT * FROM events;
                     CREATE TEMP TABLE blocks (last_seq INTEGER PRIMARY KEY, first_seq, is_sealed, bytes)",
                )?;
            }
            Ok(Self {
                path,
                writer: None,
                room: Arc::default(),
                idle_readers: Arc::new(Mutex::new(vec![connection])),
                reader_slots: Arc::new(Semaphore::new(1)),
                node_slots: Arc::new(Semaphore::new(READERS)),
                lock: Mutex::new(None),
            })
        })
    }
}

/// Opens the writer's connection to a file of the current format.
fn migrated(path: &Path) -> Result<Connection, Box<dyn Error>> {
    let mut connection = Connection::open(path)?;
    let format = check_format(&connection, path)?;
    scrub::remove_copy(path)?;
    if format == 0 {
        schema::create(&mut connection)?;
    }
    connection.execute_batch(&Database::writer_settings())?;
    if format == 0 || format == MIGRATIONS.len() {
        return Ok(connection);
    }
    tracing::info!(format = MIGRATIONS.len(), "migrating the store, which reads the whole log");
    upgrade::replace_file(connection, &path.canonicalize()?)?;
    migrated(path)
}

pub(super) fn reader(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.execute_batch("PRAGMA cache_size = -512; PRAGMA temp_store = MEMORY")?;
    Ok(connection)
}

fn check_format(connection: &Connection, path: &Path) -> Result<usize, Box<dyn Error>> {
    let format = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if format > MIGRATIONS.len() {
        return Err(OpenError::newer_format(path.display(), format, MIGRATIONS.len()).into());
    }
    Ok(format)
}

fn explain(
    folder: &Path,
    open: impl FnOnce() -> Result<Database, Box<dyn Error>>,
) -> Result<Database, OpenError> {
    open().map_err(|error| match error.downcast::<OpenError>() {
        Ok(explained) => *explained,
        Err(error) => {
            OpenError::Refused(format!("cannot use {} as DATA_DIR: {error}", folder.display()))
        }
    })
}
