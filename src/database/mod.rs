//! The one SQLite file that the embedded store and the embedded broker share.

mod checkpoint;
mod open;
mod writer;

use std::{fs::File, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};

use writer::Writer;

#[derive(Clone, Debug, thiserror::Error)]
#[error("SQLite: {0}")]
pub struct DatabaseError(String);

impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> Self {
        Self(error.to_string())
    }
}

fn closed<E>(_: E) -> DatabaseError {
    DatabaseError("the database is closed".into())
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
    /// Runs `work` in the writer's next transaction, and returns once that is on disk.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, DatabaseError> {
        self.write_then(work, |value| value).await
    }

    /// As [`Self::write`]. After the commit `then` runs on the writer's thread, in the order of the
    /// writes, and whether or not anyone still waits.
    pub async fn write_then<T: Send + 'static, U: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(T) -> U + Send + 'static,
    ) -> Result<U, DatabaseError> {
        let (done, outcome) = oneshot::channel();
        self.submit(work, move |result| drop(done.send(result.map(then))));
        outcome.await.map_err(closed)?
    }

    /// A write that nobody waits for, whose outcome `then` is given.
    /// Writes happen in the order of their submission.
    pub fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(Result<T, DatabaseError>) + Send + 'static,
    ) {
        match &self.writer {
            Some(writer) => writer.submit(work, then),
            None => then(Err(DatabaseError("the database is open for reading only".into()))),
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

    /// Whether writes work. After one has failed, as on a full disk, it tries one of its own.
    pub async fn writable(&self) -> Result<(), DatabaseError> {
        if self.writer.as_ref().is_some_and(Writer::is_well) {
            return Ok(());
        }
        self.write(|connection| {
            let format: i64 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            connection.pragma_update(None, "user_version", format)
        })
        .await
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
