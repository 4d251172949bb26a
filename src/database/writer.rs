//! The one thread that writes. Whatever gathered during a commit shares the next one, and its sync.

use std::{
    io, iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use rusqlite::{Connection, TransactionBehavior};
use tokio_util::sync::CancellationToken;

use super::{DatabaseError, checkpoint::EarlyCheckpoint, closed};

/// Keeps a steady stream of writes from putting off the commit for ever.
const MOST_JOBS: usize = 1024;

pub(super) struct Writer {
    /// `None` asks the thread to end. Submitters bound what they have outstanding.
    jobs: mpsc::Sender<Option<Box<dyn Job>>>,
    last_commit_failed: Arc<AtomicBool>,
    ended: CancellationToken,
}

impl Writer {
    pub fn start(mut connection: Connection, mut checkpoint: EarlyCheckpoint) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        let last_commit_failed = Arc::new(AtomicBool::new(false));
        let failed = last_commit_failed.clone();
        thread::Builder::new().name("sqlite-writer".into()).spawn(move || {
            connection.set_prepared_statement_cache_capacity(32);
            let mut open = true;
            while open && let Ok(Some(first)) = inbox.recv() {
                let waiting = inbox.try_iter().map_while(|job| {
                    open = job.is_some();
                    job
                });
                let mut group: Vec<_> = iter::once(first).chain(waiting.take(MOST_JOBS)).collect();
                let outcome = commit(&mut connection, &mut group);
                failed.store(outcome.is_err(), Relaxed);
                group.into_iter().for_each(|job| job.finish(outcome.clone()));
                checkpoint.begin_if_due(&connection);
            }
            checkpoint.finish();
            drop(connection);
            drop(ending);
        })?;
        Ok(Self { jobs, last_commit_failed, ended })
    }

    pub fn is_well(&self) -> bool {
        !self.last_commit_failed.load(Relaxed)
    }

    pub fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(Result<T, DatabaseError>) + Send + 'static,
    ) {
        let job = Box::new(Write { work: Some(work), value: None, then });
        if let Err(mpsc::SendError(Some(job))) = self.jobs.send(Some(job)) {
            job.finish(Err(closed(())));
        }
    }

    pub async fn close(&self) {
        let _ = self.jobs.send(None);
        self.ended.cancelled().await;
    }
}

/// All of the group is written, or none of it.
fn commit(connection: &mut Connection, group: &mut [Box<dyn Job>]) -> Result<(), DatabaseError> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for job in group {
        job.run(&transaction)?;
    }
    Ok(transaction.commit()?)
}

trait Job: Send {
    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()>;
    fn finish(self: Box<Self>, commit: Result<(), DatabaseError>);
}

struct Write<W, T, F> {
    work: Option<W>,
    value: Option<T>,
    then: F,
}

impl<W, T, F> Job for Write<W, T, F>
where
    W: FnOnce(&Connection) -> rusqlite::Result<T> + Send,
    T: Send,
    F: FnOnce(Result<T, DatabaseError>) + Send,
{
    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()> {
        self.value = self.work.take().map(|work| work(connection)).transpose()?;
        Ok(())
    }

    fn finish(self: Box<Self>, commit: Result<(), DatabaseError>) {
        let Self { value, then, .. } = *self;
        then(commit.and_then(|()| value.ok_or_else(|| closed(()))));
    }
}
