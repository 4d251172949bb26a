//! The index of ids, which is kept off the path of a commit.
//!
//! The newest ids are in memory, and are read from the log again after a crash. From time to time
//! they are written as a sorted [`Run`], and runs are merged so that a lookup asks only a few. The
//! index only names candidates: it may have ids that the log no longer has, and hashes can collide.
//! So whoever uses a candidate checks it against the entry.

mod filter;
mod merge;
mod recover;
mod run;

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use rusqlite::Connection;
use uuid::Uuid;

use super::{SqliteStore, log};
use crate::{
    event::Seq,
    storage::{
        Result, StoreError,
        sqlite::database::{DatabaseError, Growth},
    },
};
use filter::{Filter, Probe};
use run::Run;

const IDS_PER_LOCK: usize = 256;
/// It allows for the free slots of a hash table, and for the copy that a run is made from.
const BYTES_PER_RECENT_ID: usize = 80;

/// An id, and the seq of an entry that may have it.
type Candidate = (Uuid, Seq);

#[derive(Default)]
pub(super) struct IdIndex {
    /// The ids that may be in no run. An id leaves only after its run has been added, so a lookup
    /// that holds the lock on `state` finds it in one of the two.
    recent: Mutex<HashMap<Uuid, Seq>>,
    /// A lookup holds this lock while it reads buckets, so that a merge cannot delete them under it.
    state: RwLock<State>,
    next_run_number: AtomicU64,
    /// Two saves at once would write the same ids twice.
    saving: tokio::sync::Mutex<()>,
    /// Merges and recoveries take turns.
    rewriting: tokio::sync::Mutex<()>,
}

#[derive(Default)]
enum State {
    #[default]
    NotLoaded,
    /// The runs must be thrown away, and built again from the log.
    Damaged,
    Loaded(Runs),
}

struct Runs {
    seed: u32,
    /// Oldest first. A lookup reads a bucket of each run that has no filter.
    all: Vec<(Run, Option<Filter>)>,
}

impl Runs {
    /// Calls `visit` with an id's place in `ids`, its hash, and each run that may have it.
    fn probe<E>(
        &self,
        ids: &[Uuid],
        mut visit: impl FnMut(usize, u64, Run) -> Result<(), E>,
    ) -> Result<(), E> {
        let probes: Vec<_> = ids.iter().map(|id| Probe::new(run::hash(id, self.seed))).collect();
        // With the ids in the inner loop, the processor overlaps their reads of memory.
        for (run, filter) in &self.all {
            for (place, probe) in probes.iter().enumerate() {
                if filter.as_ref().is_none_or(|filter| filter.may_contain(probe)) {
                    visit(place, probe.hash, *run)?;
                }
            }
        }
        Ok(())
    }
}

impl IdIndex {
    pub fn add(&self, ids: &[(Uuid, Seq)]) {
        self.recent.lock().extend(ids.iter().copied());
    }

    /// Takes back ids whose commit has failed.
    pub fn remove(&self, ids: &[(Uuid, Seq)]) {
        let mut recent = self.recent.lock();
        for (id, seq) in ids {
            if recent.get(id) == Some(seq) {
                recent.remove(id);
            }
        }
    }

    /// `None` unless the runs are loaded.
    fn with_runs<T>(&self, read: impl FnOnce(&Runs) -> T) -> Option<T> {
        if let State::Loaded(runs) = &*self.state.read() { Some(read(runs)) } else { None }
    }

    fn change_runs(&self, change: impl FnOnce(&mut Vec<(Run, Option<Filter>)>)) {
        if let State::Loaded(runs) = &mut *self.state.write() {
            change(&mut runs.all);
            runs.all.sort_by_key(|(run, _)| run.first_seq);
        }
    }

    fn change_filter(&self, run: Run, change: impl FnOnce(&mut Option<Filter>)) {
        self.change_runs(|runs| {
            if let Some((_, filter)) = runs.iter_mut().find(|(other, _)| *other == run) {
                change(filter);
            }
        });
    }

    /// Returns `None` if `outcome`, which is from the tables of this index, is damage.
    fn unless_damaged<T>(&self, outcome: Result<T, DatabaseError>) -> Result<Option<T>> {
        let Err(DatabaseError::Damaged(cause)) = outcome else { return Ok(Some(outcome?)) };
        tracing::error!(cause, "the index of ids is damaged, and is rebuilt from the log");
        *self.state.write() = State::Damaged;
        Ok(None)
    }

    fn new_run(&self, seed: u32, first_seq: Seq, last_seq: Seq, ids: u64) -> Run {
        let (number, bucket_bits) =
            (self.next_run_number.fetch_add(1, Relaxed), Run::bucket_bits_for(ids));
        Run { number, seed, first_seq, last_seq, purged_through: 0, ids, bucket_bits }
    }

    fn find_recent(&self, ids: &[Uuid]) -> Vec<Candidate> {
        let recent = self.recent.lock();
        ids.iter().filter_map(|id| Some((*id, *recent.get(id)?))).collect()
    }

    /// The candidates that are in memory, and the ids that a run may have. `None` unless the runs are
    /// loaded.
    fn find_in_memory(&self, ids: &[Uuid]) -> Option<(Vec<Candidate>, Vec<Uuid>)> {
        self.with_runs(|runs| {
            let mut is_likely = vec![false; ids.len()];
            let Ok(()) = runs.probe::<Infallible>(ids, |place, _, _| {
                is_likely[place] = true;
                Ok(())
            });
            let likely = ids.iter().zip(is_likely).filter_map(|(id, is)| is.then_some(*id));
            (self.find_recent(ids), likely.collect())
        })
    }

    /// All the candidates for these ids. `None` unless the runs are loaded.
    fn find_anywhere(
        &self,
        connection: &Connection,
        ids: &[Uuid],
    ) -> rusqlite::Result<Option<Vec<Candidate>>> {
        let mut found = Vec::new();
        // The writer may be waiting for the lock, so that is held for few ids at a time.
        for ids in ids.chunks(IDS_PER_LOCK) {
            let read = self.with_runs(|runs| {
                let _snapshot = connection.unchecked_transaction()?;
                found.extend(self.find_recent(ids));
                runs.probe(ids, |place, hash, run| {
                    run.visit(connection, hash..hash + 1, |(_, seq)| found.push((ids[place], seq)))
                })
            });
            let Some(()) = read.transpose()? else { return Ok(None) };
        }
        Ok(Some(found))
    }

    pub fn is_loaded(&self) -> bool {
        self.with_runs(|_| ()).is_some()
    }
}

pub(super) fn being_rebuilt() -> StoreError {
    StoreError::Unavailable("the index of ids is being rebuilt".into())
}

impl SqliteStore {
    /// The seqs of the entries that may have these ids, each with that id. One may be listed twice.
    pub(super) async fn id_candidates(&self, ids: &[Uuid]) -> Result<Vec<Candidate>> {
        // The second try is on runs that have just been rebuilt.
        for _ in 0..2 {
            self.recover_ids().await?;
            let Some((mut found, likely)) = self.ids.find_in_memory(ids) else { continue };
            if likely.is_empty() {
                return Ok(found);
            }
            let index = self.ids.clone();
            let others = self.database.read(move |db| index.find_anywhere(db, &likely)).await;
            if let Some(others) = self.ids.unless_damaged(others)?.flatten() {
                found.extend(others);
                return Ok(found);
            }
        }
        Err(being_rebuilt())
    }

    /// Compaction saves the ids in memory. If that is busy with a merge, an append does it instead.
    pub(super) async fn make_room_for_ids(&self) -> Result<()> {
        let max = self.max_recent_ids();
        let recent = self.ids.recent.lock().len();
        if recent >= 2 * max {
            self.save_ids(2 * max).await?;
        } else if recent >= max {
            self.compaction_due.notify_one();
        }
        Ok(())
    }

    /// How many ids may wait in memory now. It also tells the budget how many do.
    pub(super) fn max_recent_ids(&self) -> usize {
        self.recent_ids_memory.set_held(self.ids.recent.lock().len() * BYTES_PER_RECENT_ID);
        self.sizes.recent_ids.min(self.recent_ids_memory.limit() / BYTES_PER_RECENT_ID)
    }

    /// Writes the ids that are in memory as a run, if there are at least `min_ids`.
    pub(super) async fn save_ids(&self, min_ids: usize) -> Result<()> {
        let _turn = self.ids.saving.lock().await;
        if self.ids.recent.lock().len() < min_ids {
            return Ok(());
        }
        let Some(seed) = self.ids.with_runs(|runs| runs.seed) else { return Ok(()) };
        let index = self.ids.clone();
        let encode = self.database.read(move |connection| {
            let head = log::head(connection)?;
            let mut committed =
                Vec::from_iter(index.recent.lock().iter().map(|(id, seq)| (*id, *seq)));
            let oldest = committed.iter().map(|(_, seq)| *seq).min().unwrap_or(head);
            let last_seq = head.min(oldest + run::MAX_SPAN);
            committed.retain(|(_, seq)| *seq <= last_seq);
            Ok(index.encode_run(seed, &committed, last_seq))
        });
        let Some(new) = encode.await? else { return Ok(()) };

        let (index, (new, filter)) = (self.ids.clone(), new);
        let run = new.run;
        let insert = move |db: &Connection| {
            // A recovery may have thrown the runs away since, and would not know of this one.
            let is_current = index.with_runs(|runs| runs.seed) == Some(seed);
            if is_current {
                new.insert(db)?;
            }
            Ok(is_current)
        };
        let index = self.ids.clone();
        let publish = move |inserted: Result<bool, DatabaseError>| {
            if inserted? {
                index.change_runs(|runs| runs.push((run, Some(filter))));
                let mut recent = index.recent.lock();
                recent.retain(|_, seq| *seq > run.last_seq);
                recent.shrink_to(min_ids);
            }
            Ok(())
        };
        self.ids.unless_damaged(self.database.write_then(Growth::None, insert, publish).await)?;
        Ok(())
    }
}

/// A run that is small enough to be written in one transaction. No entry can be appended without
/// it, so it may use the disk's reserve.
struct NewRun {
    run: Run,
    buckets: Vec<run::BucketRow>,
}

impl NewRun {
    fn insert(&self, connection: &Connection) -> rusqlite::Result<()> {
        run::insert_buckets(connection, &self.buckets)?;
        self.run.insert(connection)
    }
}

impl IdIndex {
    /// `None` if there are no ids. Their seqs must lie within [`run::MAX_SPAN`] of `last_seq`.
    fn encode_run(
        &self,
        seed: u32,
        ids: &[(Uuid, Seq)],
        last_seq: Seq,
    ) -> Option<(NewRun, Filter)> {
        let first_seq = ids.iter().map(|(_, seq)| *seq).min()?;
        let mut postings: Vec<_> =
            ids.iter().map(|(id, seq)| (run::hash(id, seed), *seq)).collect();
        postings.sort_unstable_by_key(|(hash, _)| *hash);
        let run = self.new_run(seed, first_seq, last_seq, postings.len() as u64);
        let mut filter = Filter::for_small_run(run.ids);
        postings.iter().for_each(|(hash, _)| filter.insert(*hash));
        let buckets = run.encode(0..1 << run::HASH_BITS, &postings);
        Some((NewRun { run, buckets }, filter))
    }
}
