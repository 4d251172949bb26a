//! The one SQLite file that the embedded store and the embedded broker share.

mod checkpoint;
mod open;
mod schema;
mod space;
mod writer;

use std::{fs::File, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode};
use tokio::sync::{Semaphore, oneshot};

pub use space::Growth;
use writer::Writer;

#[derive(Clone, Debug, thiserror::Error)]
pub enum DatabaseError {
    /// Trying again may help.
    #[error("SQLite: {0}")]
    Unavailable(String),
    /// What is in the file is not what was written to it.
    #[error("SQLite: {0}")]
    Damaged(String),
    /// The file's permissions or its schema have been changed under us.
    #[error("SQLite: {0}")]
    Denied(String),
}

impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> Self {
        use {ErrorCode::*, rusqlite::Error::*};
        let kind = match (error.sqlite_error_code(), &error) {
            (Some(DatabaseCorrupt | NotADatabase), _) => Self::Damaged,
            (_, FromSqlConversionFailure(..) | InvalidColumnType(..) | Utf8Error(..)) => {
                Self::Damaged
            }
            (Some(ReadOnly | PermissionDenied | Unknown), _) => Self::Denied,
            _ => Self::Unavailable,
        };
        kind(error.to_string())
    }
}

fn closed<E>(_: E) -> DatabaseError {
    DatabaseError::Unavailable("the database is closed".into())
}

pub struct Database {
    path: PathBuf,
    /// Absent in a snapshot.
    writer: Option<Writer>,
    idle_readers: Arc<Mutex<Vec<Connection>>>,
    reader_slots: Arc<Semaphore>,
    /// Keeps other processes out, until it is dropped or this one dies.
    lock: Mutex<Option<File>>,
}

impl Database {
    /// Runs `work` in the writer's next transaction, and returns once that is on disk. If another
    /// write fails that transaction, `work` is run again in the next.
    pub async fn write<T: Send + 'static>(
        &self,
        growth: Growth,
        work: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, DatabaseError> {
        self.write_then(growth, work, |outcome| outcome).await
    }

    /// As [`Self::write`]. `then` is given the outcome on the writer's thread, in the order of the
    /// commits, and whether or not anyone still waits.
    pub async fn write_then<T: Send + 'static, U: Send + 'static>(
        &self,
        growth: Growth,
        work: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(Result<T, DatabaseError>) -> Result<U, DatabaseError> + Send + 'static,
    ) -> Result<U, DatabaseError> {
        let (done, outcome) = oneshot::channel();
        self.submit(growth, work, move |result| drop(done.send(then(result))));
        outcome.await.map_err(closed)?
    }

    /// A write that nobody waits for, whose outcome `then` is given.
    /// Writes happen in the order of their submission.
    pub fn submit<T: Send + 'static>(
        &self,
        growth: Growth,
        work: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(Result<T, DatabaseError>) + Send + 'static,
    ) {
        match &self.writer {
            Some(writer) => writer.submit(growth, work, then),
            None => then(Err(DatabaseError::Denied("it is open for reading only".into()))),
        }
    }

    /// Returns once every write that was submitted before has its outcome.
    pub async fn flush(&self) -> Result<(), DatabaseError> {
        match self.writer {
            Some(_) => self.write(Growth::None, |_| Ok(())).await,
            None => Ok(()),
        }
    }

    /// Runs `work` on a connection that sees only committed data, and never waits for the writer.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, DatabaseError> {
        let slot = self.reader_slots.clone().acquire_owned().await.map_err(closed)?;
        let (idle, path) = (self.idle_readers.clone(), self.path.clone());
        let read = tokio::task::spawn_blocking(move || {
            let reused = idle.lock().pop();
            let connection = reused.map_or_else(|| open::reader(&path), Ok)?;
            let result = work(&connection);
            idle.lock().push(connection);
            drop(slot);
            result
        });
        Ok(read.await.map_err(closed)??)
    }

    /// Whether senders' writes work. After a commit has failed, it tries one of its own.
    pub async fn writable(&self) -> Result<(), DatabaseError> {
        let is_well = self.writer.as_ref().is_some_and(Writer::is_well);
        self.write(Growth::Probe, move |connection| {
            if is_well {
                return Ok(());
            }
            let format: i64 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            connection.pragma_update(None, "user_version", format)
        })
        .await
    }

    /// The size of the write-ahead log's file, which grows for as long as a snapshot is open.
    pub fn log_bytes(&self) -> u64 {
        self.path.with_extension("db-wal").metadata().map_or(0, |file| file.len())
    }

    /// Finishes the writes submitted so far, and lets another process in.
    pub async fn close(&self) {
        self.reader_slots.close();
        self.idle_readers.lock().clear();
        if let Some(writer) = &self.writer {
            writer.close().await;
        }
        self.lock.lock().take();
    }
}
