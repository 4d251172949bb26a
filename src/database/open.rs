//! Locking, checking and migrating the file.

use std::{
    error::Error,
    fs::{self, File, TryLockError},
    io,
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};
use tokio::sync::Semaphore;

use super::{
    Database, Writer, checkpoint,
    schema::MIGRATIONS,
    scrub,
    space::{self, Space},
};
use crate::outage::OpenError;

const FILE_NAME: &str = "throughline.db";
pub(super) const READERS: usize = 4;

impl Database {
    /// Every commit is synced. What is deleted is overwritten, since an erasure could not find it later.
    pub fn writer_settings() -> String {
        let always = "
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = ON;
            PRAGMA cache_size = -24576;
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
            let lock = File::create(folder.join("throughline.lock"))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => Err(OpenError::Locked(format!(
                    "another Throughline is using {}. Stop it, or set DATA_DIR to another folder",
                    folder.display()
                )))?,
                locked => locked?,
            }

            let path = folder.join(FILE_NAME);
            let mut connection = Connection::open(&path)?;
            let format = check_format(&connection, &path)?;
            scrub::remove_copy(&path)?;
            connection.execute_batch(&Self::writer_settings())?;
            for (applied, migration) in MIGRATIONS.iter().enumerate().skip(format) {
                if format > 0 {
                    tracing::info!(
                        format = applied + 1,
                        "migrating the store, which reads the whole log"
                    );
                }
                let transaction = connection.transaction()?;
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", applied + 1)?;
                transaction.commit()?;
            }
            let space = Space::new(path.clone(), free_bytes);
            Ok(Self {
                writer: Some(Writer::start(connection, space)?),
                path,
                idle_readers: Arc::default(),
                reader_slots: Arc::new(Semaphore::new(READERS)),
                lock: Mutex::new(Some(lock)),
            })
        })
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
            check_format(&connection, &path)?;
            Ok(Self {
                path,
                writer: None,
                idle_readers: Arc::new(Mutex::new(vec![connection])),
                reader_slots: Arc::new(Semaphore::new(1)),
                lock: Mutex::new(None),
            })
        })
    }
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
