//! Keeps the runs few, free of ids that retention has removed, and supplied with filters.
//!
//! A merge writes its run a range of hashes at a time, each in a transaction of its own. A last
//! transaction swaps the rows of `id_runs`. Buckets that belong to no run are deleted afterwards,
//! which also covers those that a crash has left behind.

use std::{
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rusqlite::Connection;

use super::{
    filter::Filter,
    run::{self, Run},
};
use crate::{
    event::Seq,
    storage::{
        Result,
        sqlite::{
            SqliteStore,
            database::{DatabaseError, Growth, is_damage},
        },
        trimming::Step,
    },
};

/// Runs are merged only if the result is this many times as large as each, so that an id is
/// rewritten a few times in all.
const MIN_GROWTH: u64 = 3;
const MIN_MERGED_RUNS: usize = 4;
/// The disk that a merge must find free for each id, with some to spare.
const DISK_PER_ID: u64 = 16;
/// With more runs, as after a rebuild, a node merges them before it serves.
const MAX_RUNS_AT_START: usize = 32;
const MAX_DELETED_BUCKETS: usize = 2048;

/// About how many of a run's ids are of entries that are still in the log.
fn live_ids(run: &Run, removed: Seq) -> u64 {
    let purged = run.purged_through.max(run.first_seq.saturating_sub(1));
    run.ids.saturating_sub(removed.min(run.last_seq).saturating_sub(purged))
}

/// The neighbouring runs to merge next, of those whose result fits into `room` bytes.
fn choose(runs: &[Run], removed: Seq, room: u64) -> Option<&[Run]> {
    // A run that retention has mostly emptied is rewritten alone.
    let emptied = runs.chunks(1).filter(|run| 2 * live_ids(&run[0], removed) < run[0].ids);
    let longest_first = (MIN_MERGED_RUNS..=runs.len()).rev().flat_map(|count| runs.windows(count));
    let of_like_size = longest_first.filter(|window| {
        let sizes = window.iter().map(|run| run.ids);
        Some(sizes.clone().sum::<u64>() / MIN_GROWTH) >= sizes.max()
    });
    // A small run, such as one from a restart, would otherwise lie between large ones for long.
    let small_before_large = runs.windows(2).filter(|pair| pair[0].ids < pair[1].ids / 2);
    emptied.chain(of_like_size).chain(small_before_large).find(|window| {
        let span = window.iter().map(|run| run.last_seq.saturating_sub(window[0].first_seq)).max();
        let ids: u64 = window.iter().map(|run| live_ids(run, removed)).sum();
        span <= Some(run::MAX_SPAN) && ids * DISK_PER_ID <= room
    })
}

/// Tells which seqs still have an entry. Up to the retention mark, only those of records do.
struct Survivors {
    trimmed: Range<Seq>,
    /// One bit for each seq in `trimmed`. `None` if the records cannot be read, so that all ids stay.
    records: Option<Vec<u64>>,
}

impl Survivors {
    fn read(connection: &Connection, trimmed: Range<Seq>) -> rusqlite::Result<Self> {
        let mut bits = vec![0; trimmed.end.saturating_sub(trimmed.start).div_ceil(64) as usize];
        let sql = "SELECT seq - ?1 FROM record_entries WHERE seq >= ?1 AND seq < ?2";
        let mut statement = connection.prepare_cached(sql)?;
        let offsets =
            statement.query_map([trimmed.start, trimmed.end], |row| row.get::<_, usize>(0));
        let read = offsets?.try_for_each(|offset| offset.map(|n| bits[n / 64] |= 1 << (n % 64)));
        match read {
            Err(error) if is_damage(&error) => Ok(Self { trimmed, records: None }),
            read => read.map(|()| Self { trimmed, records: Some(bits) }),
        }
    }

    fn contains(&self, seq: Seq) -> bool {
        let Some(bits) = self.records.as_ref().filter(|_| self.trimmed.contains(&seq)) else {
            return true;
        };
        let offset = (seq - self.trimmed.start) as usize;
        bits[offset / 64] & 1 << (offset % 64) != 0
    }

    fn records(&self) -> u64 {
        let all = self.trimmed.end.saturating_sub(self.trimmed.start);
        self.records
            .as_ref()
            .map_or(all, |bits| bits.iter().map(|b| u64::from(b.count_ones())).sum())
    }
}

/// Deletes some buckets that belong to no run.
fn delete_orphans(connection: &Connection) -> rusqlite::Result<Step> {
    let sql = "DELETE FROM id_buckets WHERE key IN
               (SELECT key FROM id_buckets WHERE key >= ? AND key < ? LIMIT ?)";
    let mut delete = connection.prepare_cached(sql)?;
    for keys in orphan_keys(connection)? {
        if delete.execute((keys.start, keys.end, MAX_DELETED_BUCKETS))? > 0 {
            return Ok(Step::Progressed);
        }
    }
    Ok(Step::Idle)
}

/// The ranges of bucket keys between those of the runs.
fn orphan_keys(connection: &Connection) -> rusqlite::Result<Vec<Range<u64>>> {
    let mut numbers: Vec<_> = Run::read_all(connection)?.iter().map(|run| run.number).collect();
    numbers.sort_unstable();
    let starts = [0].into_iter().chain(numbers.iter().map(|number| (number + 1) << 32));
    let ends = numbers.iter().map(|number| number << 32).chain([i64::MAX as u64]);
    Ok(starts.zip(ends).map(|(start, end)| start..end).collect())
}

impl SqliteStore {
    /// Does one merge, if any is due. Retention has removed the events up to `removed`.
    pub(in crate::storage::sqlite) async fn compact_ids(&self, removed: Seq) -> Result<Step> {
        self.recover_ids().await?;
        let _turn = self.ids.rewriting.lock().await;
        let step = async {
            self.add_filters().await?;
            let runs = self.runs();
            let sources = choose(&runs, removed, self.database.room());
            if self.may_have_orphans.load(Relaxed) {
                while self.database.write(Growth::None, delete_orphans).await? == Step::Progressed {
                }
            }
            self.may_have_orphans.store(sources.is_some(), Relaxed);
            match sources {
                Some(sources) => {
                    self.merge(sources.into(), removed).await.map(|()| Step::Progressed)
                }
                None => Ok(Step::Idle),
            }
        };
        Ok(self.ids.unless_damaged(step.await)?.unwrap_or(Step::Progressed))
    }

    pub(in crate::storage::sqlite) fn has_too_many_runs(&self) -> bool {
        self.runs().len() > MAX_RUNS_AT_START
    }

    fn runs(&self) -> Vec<Run> {
        self.ids
            .with_runs(|runs| runs.all.iter().map(|(run, _)| *run).collect())
            .unwrap_or_default()
    }

    /// Ranges of hashes that each hold few enough of so many ids to be handled at once.
    fn steps(&self, ids: u64, max_bits: u32) -> impl Iterator<Item = Range<u64>> + use<> {
        let steps = ids.div_ceil(self.sizes.recent_ids as u64).next_power_of_two();
        run::hash_ranges(steps.ilog2().min(max_bits))
    }

    async fn merge(&self, sources: Arc<[Run]>, removed: Seq) -> Result<(), DatabaseError> {
        let first_seq = sources[0].first_seq;
        let last_seq = sources.iter().map(|run| run.last_seq).fold(first_seq, Seq::max);
        let trimmed = first_seq..removed.min(last_seq) + 1;
        let survivors = Arc::new(self.database.read(|db| Survivors::read(db, trimmed)).await?);
        let untrimmed = last_seq.saturating_sub(removed.max(first_seq.saturating_sub(1)));
        let source_ids = sources.iter().map(|run| run.ids).sum::<u64>();
        let expected = source_ids.min(untrimmed + survivors.records());
        let run = self.ids.new_run(sources[0].seed, first_seq, last_seq, expected);

        let mut ids = 0;
        if expected > 0 {
            for hashes in self.steps(source_ids, run.bucket_bits) {
                let (sources, survivors) = (sources.clone(), survivors.clone());
                let merged = self.database.read(move |connection| {
                    let mut postings = Vec::new();
                    for source in sources.iter() {
                        source.visit(connection, hashes.clone(), |posting| {
                            postings.extend(survivors.contains(posting.1).then_some(posting));
                        })?;
                    }
                    // This sort finds the sorted parts, and only merges them.
                    postings.sort_by_key(|(hash, _)| *hash);
                    Ok((postings.len(), run.encode(hashes, &postings)))
                });
                let (count, buckets) = merged.await?;
                let insert = move |db: &Connection| run::insert_buckets(db, &buckets);
                self.database.write(Growth::Pipeline(8 * count), insert).await?;
                ids += count as u64;
            }
        }
        self.swap(sources, (ids > 0).then_some(Run { ids, purged_through: removed, ..run })).await
    }

    async fn swap(&self, sources: Arc<[Run]>, merged: Option<Run>) -> Result<(), DatabaseError> {
        let replaced = sources.clone();
        let swap_rows = move |connection: &Connection| {
            let mut delete = connection.prepare_cached("DELETE FROM id_runs WHERE number = ?")?;
            replaced.iter().try_for_each(|run| delete.execute([run.number]).map(drop))?;
            merged.map_or(Ok(()), |run| run.insert(connection))
        };
        let index = self.ids.clone();
        let publish = move |swapped: Result<(), DatabaseError>| {
            swapped.map(|()| {
                index.change_runs(|runs| {
                    runs.retain(|(run, _)| !sources.contains(run));
                    runs.extend(merged.map(|run| (run, None)));
                });
            })
        };
        self.database.write_then(Growth::None, swap_rows, publish).await
    }

    /// Builds the filters that are missing, or that have become too large for their share of memory.
    /// Since a filter is built from all of its run, this also finds any damage there.
    async fn add_filters(&self) -> Result<(), DatabaseError> {
        let mut runs = self.runs();
        runs.sort_by_key(|run| run.ids);
        let max_bytes = self.id_filters_memory.limit() as u64;
        let sizes = Filter::sizes(&Vec::from_iter(runs.iter().map(|run| run.ids)), max_bytes);
        self.id_filters_memory.set_held(sizes.iter().flatten().sum::<u64>() as usize);
        for (run, bytes) in runs.into_iter().zip(sizes) {
            let mut is_missing = false;
            self.ids.change_filter(run, |filter| {
                filter.take_if(|filter| !bytes.is_some_and(|bytes| filter.is_within(bytes)));
                is_missing = filter.is_none();
            });
            let Some(bytes) = bytes.filter(|_| is_missing) else { continue };
            let mut filter = Filter::with_bytes(bytes);
            for hashes in self.steps(run.ids, run.bucket_bits) {
                let fill = move |connection: &Connection| {
                    run.visit(connection, hashes, |(hash, _)| filter.insert(hash)).map(|()| filter)
                };
                filter = self.database.read(fill).await?;
            }
            self.ids.change_filter(run, |place| *place = Some(filter));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(first_seq: Seq, last_seq: Seq) -> Run {
        let ids = last_seq + 1 - first_seq;
        Run { number: 0, seed: 0, first_seq, last_seq, purged_through: 0, ids, bucket_bits: 8 }
    }

    /// Tiny runs are what a node writes when it is restarted often.
    #[test]
    fn runs_stay_few_and_an_id_is_rewritten_few_times() {
        for tiny_share in [0.0, 0.5, 0.9] {
            let (mut random, mut runs) = (fastrand::Rng::with_seed(1), Vec::new());
            let (mut head, mut rewritten) = (0, 0);
            for _ in 0..2000 {
                let size = if random.f64() < tiny_share { random.u64(1..100) } else { 100_000 };
                runs.push(run(head + 1, head + size));
                head += size;
                while let Some(sources) = choose(&runs, 0, u64::MAX).map(Vec::from) {
                    let merged = run(sources[0].first_seq, sources[sources.len() - 1].last_seq);
                    runs.retain(|run| !sources.contains(run));
                    runs.insert(runs.partition_point(|r| r.first_seq < merged.first_seq), merged);
                    rewritten += merged.ids;
                }
                assert!(runs.len() <= 24, "{}", runs.len());
            }
            assert!(rewritten / head <= 6, "{}", rewritten / head);
        }
    }
}
