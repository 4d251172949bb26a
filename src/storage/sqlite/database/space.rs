//! Keeps the disk from filling up.
//!
//! On a completely full disk SQLite cannot even delete, since a delete is first written to the
//! write-ahead log. So writes that add data are refused while a reserve is still left. Senders are
//! refused first, so that the index, the facts and the retries of accepted events still have room.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use rusqlite::Connection;

use super::{DatabaseError, checkpoint};

const MIB: u64 = 1 << 20;
/// The reserve is an eighth of the file's size, clamped to these bounds. A retention step writes
/// every page that it frees, and pages all over the search index.
const MIN_RESERVE: u64 = 8 * MIB;
const MAX_RESERVE: u64 = 128 * MIB;
/// The space that senders must leave for the pipeline's own writes, on top of the reserve.
const PIPELINE_MARGIN: u64 = 2 * MIB;
/// The size of the smallest event as an indexed entry, as a multiple of its size in the queue.
const EXPANSION: u64 = 4;
/// With at least this much free space, a measurement is reused for [`MEASUREMENT_LIFETIME`].
const AMPLE_FREE_BYTES: u64 = 1024 * MIB;
const MEASUREMENT_LIFETIME: Duration = Duration::from_millis(100);
/// How long a refused sender is remembered. Its Retry-After is shorter.
const REFUSAL_LIFETIME: Duration = Duration::from_secs(5);

/// What a write adds to the file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    /// Almost nothing, or it frees space. It is never refused.
    None,
    /// This many bytes, for events that have already been accepted.
    Pipeline(usize),
    /// This many bytes of the log, for events that wait in a queue. They may use most of the reserve,
    /// since their messages are then deleted, and since retention has to wait for them.
    Dequeued(usize),
    /// This many bytes of the log, for senders that have had no answer yet.
    Intake(usize),
    /// `bytes` of replayed or imported events, with `backlog` bytes already waiting in their queue.
    Requeue { bytes: usize, backlog: u64 },
    /// Nothing, but it is refused whenever senders are.
    Probe,
}

#[derive(Clone, Copy, Default)]
struct RequiredSpace {
    /// The bytes needed in the write-ahead log, which cannot use the file's free pages.
    disk: u64,
    total: u64,
}

pub(super) struct Space {
    path: PathBuf,
    free_bytes: fn(&Path) -> io::Result<u64>,
    measured_at: Option<Instant>,
    /// The free bytes on the disk, minus what the next checkpoint adds to the file.
    disk: u64,
    free_pages_bytes: u64,
    used_pages_bytes: u64,
    reserve: u64,
    refused_sender: Option<(Instant, RequiredSpace)>,
    /// Until when a rewrite of the file is not tried again, and why the last one failed.
    failed_rewrite: Option<(Instant, DatabaseError)>,
    /// See [`super::Database::room`].
    pub room: Arc<AtomicU64>,
    has_refused: bool,
    overwrites: bool,
    /// The size of the write-ahead log at which SQLite was last told to checkpoint.
    log_limit: u64,
}

pub(super) fn free_bytes(path: &Path) -> io::Result<u64> {
    let disk = rustix::fs::statvfs(path)?;
    // Some file systems report no size at all.
    Ok(if disk.f_blocks == 0 { u64::MAX / 2 } else { disk.f_bavail.saturating_mul(disk.f_frsize) })
}

/// Once a delete has not overwritten what it frees, the next erasure has to rewrite the file.
fn set_overwriting(writer: &Connection, overwrites: bool) -> rusqlite::Result<()> {
    if !overwrites {
        writer.execute("INSERT OR IGNORE INTO state VALUES ('needs-vacuum', 0, 'true')", [])?;
    }
    writer.pragma_update(None, "secure_delete", overwrites)
}

impl Space {
    pub fn new(path: PathBuf, free_bytes: fn(&Path) -> io::Result<u64>) -> Self {
        Self {
            path,
            free_bytes,
            measured_at: None,
            disk: AMPLE_FREE_BYTES,
            free_pages_bytes: 0,
            used_pages_bytes: 0,
            reserve: MIN_RESERVE,
            refused_sender: None,
            failed_rewrite: None,
            room: Arc::default(),
            has_refused: false,
            overwrites: true,
            log_limit: checkpoint::MAX_LOG_BYTES,
        }
    }

    /// Call this between transactions. If the disk cannot be measured, writes are admitted, and
    /// fail on their own if it is full.
    pub fn refresh(&mut self, connection: &Connection) {
        if std::mem::take(&mut self.has_refused) {
            checkpoint::truncate_log(connection);
        }
        let is_recent = self.measured_at.is_some_and(|at| at.elapsed() < MEASUREMENT_LIFETIME);
        if !(is_recent && self.disk >= AMPLE_FREE_BYTES) && self.measure(connection).is_err() {
            self.disk = AMPLE_FREE_BYTES;
        }
        let has_log_room = self.disk >= self.reserve;
        let free = if has_log_room { self.disk + self.free_pages_bytes } else { 0 };
        self.room.store(free.saturating_sub(self.reserve + PIPELINE_MARGIN), Relaxed);
        let log_limit = (self.disk / 16).clamp(MIB, checkpoint::MAX_LOG_BYTES);
        if log_limit != self.log_limit
            && connection.execute_batch(&checkpoint::limit_settings(log_limit)).is_ok()
        {
            self.log_limit = log_limit;
        }
        // A delete that overwrites needs as much room in the write-ahead log as it frees.
        let has_room = self.disk >= 2 * self.reserve;
        if !(has_room && self.overwrites) && set_overwriting(connection, has_room).is_ok() {
            self.overwrites = has_room;
        }
    }

    fn measure(&mut self, connection: &Connection) -> Result<(), Box<dyn std::error::Error>> {
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, u64>(0));
        let page = pragma("page_size")?;
        let size = pragma("page_count")? * page;
        let unwritten = size.saturating_sub(self.path.metadata()?.len());
        self.disk = (self.free_bytes)(&self.path)?.saturating_sub(unwritten);
        self.free_pages_bytes = pragma("freelist_count")? * page;
        self.used_pages_bytes = size.saturating_sub(self.free_pages_bytes);
        self.reserve = (size / 8).clamp(MIN_RESERVE, MAX_RESERVE);
        self.measured_at = Some(Instant::now());
        Ok(())
    }

    /// A rewrite of the file holds its contents twice more: as a copy, and in the write-ahead log.
    /// It must also leave the room that deletes need to overwrite, or it would soon be due again.
    pub fn admit_rewrite(&mut self, connection: &Connection) -> Result<(), DatabaseError> {
        if let Some((until, error)) = &self.failed_rewrite
            && Instant::now() < *until
        {
            return Err(error.clone());
        }
        let is_measured = self.measure(connection).is_ok();
        let needed = 2 * (self.used_pages_bytes + self.reserve);
        if is_measured && self.disk < needed {
            return Err(DatabaseError::Unavailable(format!(
                "the file must be rewritten once, which needs {} of free disk in DATA_DIR. Free \
                 some room, or enlarge the disk",
                ByteSize(needed)
            )));
        }
        Ok(())
    }

    pub fn refuse_rewrites(&mut self, pause: Duration, cause: DatabaseError) {
        self.failed_rewrite = Some((Instant::now() + pause, cause));
    }

    pub fn take(&mut self, growth: Growth) -> Result<(), DatabaseError> {
        let required = match growth {
            Growth::None => return Ok(()),
            Growth::Pipeline(bytes) | Growth::Dequeued(bytes) => {
                RequiredSpace { disk: bytes as u64, total: bytes as u64 }
            }
            Growth::Intake(bytes) => {
                RequiredSpace { disk: bytes as u64, total: PIPELINE_MARGIN + 2 * bytes as u64 }
            }
            Growth::Requeue { bytes, backlog } => {
                let total = PIPELINE_MARGIN + EXPANSION * (backlog + bytes as u64);
                RequiredSpace { disk: bytes as u64, total }
            }
            Growth::Probe => match self.refused_sender {
                Some((at, required)) if at.elapsed() < REFUSAL_LIFETIME => required,
                _ => RequiredSpace { disk: 0, total: PIPELINE_MARGIN },
            },
        };
        let reserve =
            if matches!(growth, Growth::Dequeued(_)) { self.reserve / 4 } else { self.reserve };
        let fits = self.disk >= reserve / 2 + required.disk
            && self.disk + self.free_pages_bytes >= reserve + required.total;
        if fits {
            if growth != Growth::Probe {
                // The bytes count twice: once in the write-ahead log, and once in the file.
                let reused = required.disk.min(self.free_pages_bytes);
                self.free_pages_bytes -= reused;
                self.disk = self.disk.saturating_sub(2 * required.disk - reused);
            }
            return Ok(());
        }
        self.has_refused = true;
        if matches!(growth, Growth::Intake(_)) {
            self.refused_sender = Some((Instant::now(), required));
        }
        Err(DatabaseError::Unavailable(format!(
            "the disk is nearly full: the {} that are left are kept for accepted events and for \
             trimming. Free some room, or set retention",
            ByteSize(self.disk + self.free_pages_bytes)
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Database, *};

    const DISK: u64 = 40 * MIB;

    fn used(file: &Path) -> io::Result<u64> {
        let files = file.parent().unwrap().read_dir()?;
        Ok(files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len())).sum())
    }

    #[tokio::test]
    async fn senders_are_refused_first_and_deletes_never() {
        let folder = tempfile::tempdir().unwrap();
        let on_a_small_disk = |file: &Path| Ok(DISK.saturating_sub(used(file)?));
        let database = Database::open_on(folder.path(), on_a_small_disk).unwrap();
        let run = async |growth, sql: &'static str| {
            let outcome =
                database.write(growth, move |connection| connection.execute(sql, [])).await;
            assert!(used(&database.path).unwrap() < DISK - MIN_RESERVE / 2);
            outcome.is_ok()
        };
        run(Growth::None, "CREATE TABLE filler (bytes)").await;
        let (bytes, fill) = (1 << 19, "INSERT INTO filler VALUES (zeroblob(1 << 19))");
        let mut rows = [0, 0];
        for (count, growth) in
            rows.iter_mut().zip([Growth::Requeue { bytes, backlog: MIB }, Growth::Pipeline(bytes)])
        {
            // A refusal truncates the write-ahead log, which may make room for one more.
            while run(growth, fill).await || run(growth, fill).await {
                *count += 1;
            }
        }
        assert!(rows[0] >= 40 && rows[1] >= 8, "{rows:?}");
        assert!(database.writable().await.unwrap_err().to_string().contains("nearly full"));

        assert!(run(Growth::None, "DELETE FROM filler WHERE rowid % 2 = 0").await);
        let marked = "UPDATE state SET version = 0 WHERE key = 'needs-vacuum'";
        assert_eq!(database.write(Growth::None, |c| c.execute(marked, [])).await.unwrap(), 1);
        database.writable().await.unwrap();
        assert!(run(Growth::Intake(bytes), fill).await);
    }
}
