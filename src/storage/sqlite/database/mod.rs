//! The one SQLite file that the embedded store and the embedded broker share.

mod checkpoint;
mod error;
mod open;
mod schema;
mod scrub;
mod shrink;
mod space;
mod upgrade;
mod writer;

use std::{
    fs::File,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::task::AbortOnDropHandle;

use error::closed;
pub use error::{DatabaseError, damaged, is_damage, not_encoded};
pub use space::Growth;
use writer::Writer;

use crate::runtime::memory::MemoryBudget;

pub struct Database {
    path: PathBuf,
    /// Absent in a snapshot.
    writer: Option<Writer>,
    idle_readers: Arc<Mutex<Vec<Connection>>>,
    reader_slots: Arc<Semaphore>,
    /// A read also needs one of these, which all databases of a node share.
    node_slots: Arc<Semaphore>,
    room: Arc<AtomicU64>,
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

    /// Like [`Self::write`]. `then` is called with the outcome on the writer's thread, in commit
    /// order, even if the caller has stopped waiting.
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

    /// Submits a write without waiting for it, and calls `then` with its outcome. Writes happen in
    /// the order of their submission.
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

    pub fn commit_count(&self) -> Option<u64> {
        self.writer.as_ref().map(Writer::commit_count)
    }

    /// Deletes the file, and closes the database. The file goes while the folder is still locked.
    /// SQLite discards a write-ahead log that has no file.
    pub async fn remove(&self) -> Result<(), DatabaseError> {
        self.idle_readers.lock().clear();
        if let Some(writer) = &self.writer {
            writer.close().await;
        }
        let removed = std::fs::remove_file(&self.path);
        self.close().await;
        removed.map_err(|error| DatabaseError::Denied(format!("cannot delete the file: {error}")))
    }

    /// Returns once every earlier write has committed or failed.
    pub async fn flush(&self) -> Result<(), DatabaseError> {
        match self.writer {
            Some(_) => self.write(Growth::None, |_| Ok(())).await,
            None => Ok(()),
        }
    }

    /// Runs `work` on a connection that sees only committed data, and never waits for the writer.
    ///
    /// If no reader slot is free, a task of its own waits for one. If the caller's future did, it
    /// could be granted a slot while nobody polls it, as in a `select!` whose other arm is running.
    /// A few such callers would hold every slot, and stop all reads for good.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, DatabaseError> {
        let (slots, idle) = (self.reader_slots.clone(), self.idle_readers.clone());
        let (node_slots, path) = (self.node_slots.clone(), self.path.clone());
        let read_in = async move |permits| {
            let read = tokio::task::spawn_blocking(move || {
                let reused = idle.lock().pop();
                let connection = reused.map_or_else(|| open::reader(&path), Ok)?;
                let result = work(&connection);
                idle.lock().push(connection);
                drop(permits);
                result
            });
            Ok(read.await.map_err(closed)??)
        };
        if let Ok(slot) = slots.clone().try_acquire_owned()
            && let Ok(node_slot) = node_slots.clone().try_acquire_owned()
        {
            return read_in((slot, node_slot)).await;
        }
        let read = tokio::spawn(async move {
            let slot = slots.acquire_owned().await.map_err(closed)?;
            read_in((slot, node_slots.acquire_owned().await.map_err(closed)?)).await
        });
        AbortOnDropHandle::new(read).await.map_err(closed)?
    }

    /// Has the database take only its share of a node's memory.
    pub fn within(self, memory: &MemoryBudget) -> Self {
        let kibibytes = (memory.page_cache_bytes() >> 10) as i64;
        // SQLite takes a negative size as KiB, and a positive one as pages.
        let set = move |writer: &Connection| writer.pragma_update(None, "cache_size", -kibibytes);
        self.submit(Growth::None, set, drop);
        Self { node_slots: memory.file_reads(), ..self }
    }

    /// Checks that senders' writes would work. If the last commit failed, it tries a real write.
    pub async fn writable(&self) -> Result<(), DatabaseError> {
        let is_healthy = self.writer.as_ref().is_some_and(Writer::is_healthy);
        self.write(Growth::Probe, move |connection| {
            if is_healthy {
                return Ok(());
            }
            let format: i64 =
                connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
            connection.pragma_update(None, "user_version", format)
        })
        .await
    }

    /// The bytes that work which can wait may add to the file, as of the last write.
    pub fn room(&self) -> u64 {
        self.room.load(Relaxed)
    }

    /// The size of the write-ahead log's file, which grows for as long as a snapshot is open.
    pub fn wal_bytes(&self) -> u64 {
        self.path.with_extension("db-wal").metadata().map_or(0, |file| file.len())
    }

    /// Finishes the writes submitted so far, and releases the lock on the data folder.
    pub async fn close(&self) {
        self.reader_slots.close();
        self.idle_readers.lock().clear();
        if let Some(writer) = &self.writer {
            writer.close().await;
        }
        self.lock.lock().take();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn reads_that_nobody_polls_hold_up_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path()).unwrap();
        let all_slots = database.reader_slots.acquire_many(open::READERS as u32).await;
        let mut unpolled = Vec::new();
        for _ in 0..open::READERS {
            let mut read = Box::pin(database.read(|_| Ok(())));
            assert!(futures_util::poll!(&mut read).is_pending());
            unpolled.push(read);
        }
        drop(all_slots);
        let read = tokio::time::timeout(Duration::from_secs(60), database.read(|_| Ok(7)));
        assert_eq!(read.await.unwrap().unwrap(), 7);
    }
}
