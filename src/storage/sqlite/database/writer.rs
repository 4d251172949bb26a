//! The single writer thread. The writes that queue up during a commit share the next one, and its
//! sync.

use std::{
    io, iter,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

use rusqlite::{Connection, TransactionBehavior};
use tokio_util::sync::CancellationToken;

use super::{DatabaseError, Growth, closed, space::Space};

/// Keeps a steady stream of writes from delaying the commit forever.
const MAX_JOBS: usize = 1024;

/// Work that cannot be done within a transaction.
type Chore = Box<dyn FnOnce(&mut Connection, &mut Space) + Send>;

pub(super) struct Writer {
    /// `None` asks the thread to end. Submitters bound what they have outstanding.
    jobs: mpsc::Sender<Option<Box<dyn Job>>>,
    between_commits: mpsc::Sender<Chore>,
    last_commit_failed: Arc<AtomicBool>,
    commit_count: Arc<AtomicU64>,
    ended: CancellationToken,
}

impl Writer {
    pub fn start(mut connection: Connection, mut space: Space) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let (between_commits, chores) = mpsc::channel::<Chore>();
        let ended = CancellationToken::new();
        let ending = ended.clone().drop_guard();
        let last_commit_failed = Arc::new(AtomicBool::new(false));
        let commit_count = Arc::new(AtomicU64::new(0));
        let (failed, commits) = (last_commit_failed.clone(), commit_count.clone());
        thread::Builder::new().name("sqlite-writer".into()).spawn(move || {
            connection.set_prepared_statement_cache_capacity(48);
            let mut open = true;
            while open && let Ok(Some(first)) = inbox.recv() {
                let waiting = inbox.try_iter().map_while(|job| {
                    open = job.is_some();
                    job
                });
                let group = iter::once(first).chain(waiting.take(MAX_JOBS));
                let group = admit(&connection, &mut space, group);
                commit(&mut connection, group, &failed);
                commits.fetch_add(1, Relaxed);
                chores.try_iter().for_each(|chore| chore(&mut connection, &mut space));
            }
            drop(connection);
            drop(ending);
        })?;
        Ok(Self { jobs, between_commits, last_commit_failed, commit_count, ended })
    }

    pub fn commit_count(&self) -> u64 {
        self.commit_count.load(Relaxed)
    }

    pub fn is_healthy(&self) -> bool {
        !self.last_commit_failed.load(Relaxed)
    }

    pub fn submit<T: Send + 'static>(
        &self,
        growth: Growth,
        work: impl Fn(&Connection) -> rusqlite::Result<T> + Send + 'static,
        then: impl FnOnce(Result<T, DatabaseError>) + Send + 'static,
    ) {
        let job = Box::new(Write { growth, work, value: None, then });
        if let Err(mpsc::SendError(Some(job))) = self.jobs.send(Some(job)) {
            job.finish(Err(closed(())));
        }
    }

    pub fn after_next_commit(
        &self,
        chore: impl FnOnce(&mut Connection, &mut Space) + Send + 'static,
    ) {
        let _ = self.between_commits.send(Box::new(chore));
    }

    pub async fn close(&self) {
        let _ = self.jobs.send(None);
        self.ended.cancelled().await;
    }
}

/// Refuses the jobs that the disk has no room for, and returns the rest.
fn admit(
    connection: &Connection,
    space: &mut Space,
    group: impl Iterator<Item = Box<dyn Job>>,
) -> Vec<Box<dyn Job>> {
    let mut admitted = Vec::new();
    space.refresh(connection);
    for job in group {
        match space.take(job.growth()) {
            Ok(()) => admitted.push(job),
            Err(full) => job.finish(Err(full)),
        }
    }
    admitted
}

/// A job that fails rolls back the whole transaction, as SQLite requires after a damaged page. Only
/// that job gets the error: the others are run again without it.
fn commit(connection: &mut Connection, mut group: Vec<Box<dyn Job>>, failed: &AtomicBool) {
    while !group.is_empty() {
        let mut running = None;
        let outcome = run_all(connection, &mut group, &mut running).map_err(DatabaseError::from);
        match &outcome {
            Err(DatabaseError::Unavailable(_)) => failed.store(true, Relaxed),
            Err(_) if running.is_none() => failed.store(true, Relaxed),
            Ok(()) if group.iter().any(|job| job.growth() != Growth::None) => {
                failed.store(false, Relaxed);
            }
            _ => {}
        }
        match running {
            Some(index) => group.remove(index).finish(outcome),
            None => group.drain(..).for_each(|job| job.finish(outcome.clone())),
        }
    }
}

/// After an error, `running` is the index of the job that caused it, if one did.
fn run_all(
    connection: &mut Connection,
    group: &mut [Box<dyn Job>],
    running: &mut Option<usize>,
) -> rusqlite::Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    for (index, job) in group.iter_mut().enumerate() {
        *running = Some(index);
        job.run(&transaction)?;
    }
    *running = None;
    transaction.commit()
}

trait Job: Send {
    fn growth(&self) -> Growth;
    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()>;
    fn finish(self: Box<Self>, commit: Result<(), DatabaseError>);
}

struct Write<W, T, F> {
    growth: Growth,
    work: W,
    value: Option<T>,
    then: F,
}

impl<W, T, F> Job for Write<W, T, F>
where
    W: Fn(&Connection) -> rusqlite::Result<T> + Send,
    T: Send,
    F: FnOnce(Result<T, DatabaseError>) + Send,
{
    fn growth(&self) -> Growth {
        self.growth
    }

    fn run(&mut self, connection: &Connection) -> rusqlite::Result<()> {
        self.value = Some((self.work)(connection)?);
        Ok(())
    }

    fn finish(self: Box<Self>, commit: Result<(), DatabaseError>) {
        let Self { value, then, .. } = *self;
        then(commit.and_then(|()| value.ok_or_else(|| closed(()))));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Database, *};

    #[tokio::test]
    async fn a_write_that_fails_costs_the_others_in_its_transaction_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path()).unwrap();
        // The writer is held, so that the next three are sure to share a transaction.
        let (release, held) = mpsc::channel::<()>();
        database.submit(Growth::None, move |_| Ok(held.recv()), drop);
        let write =
            |sql| database.write(Growth::None, move |connection| connection.execute(sql, []));
        let (first, second, third, ()) = tokio::join!(
            biased;
            write("INSERT INTO state VALUES ('a', 1, '')"),
            write("INSERT INTO nowhere VALUES (1)"),
            write("UPDATE state SET version = 2"),
            async { drop(release) },
        );
        assert!(matches!((first, second, third), (Ok(1), Err(DatabaseError::Denied(_)), Ok(1))));
    }
}
