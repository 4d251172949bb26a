//! Loads the index of ids, and builds from the log whatever its runs lack.
//!
//! After a crash, that is the newest ids. After a migration or after damage, it is all of them.

use std::{ops::RangeInclusive, sync::atomic::Ordering::Relaxed};

use rusqlite::Connection;
use uuid::Uuid;

use super::{
    Runs, State,
    run::{self, Run},
};
use crate::{
    event::Seq,
    storage::{
        Order, Result, StoreError,
        sqlite::{
            SqliteStore,
            database::{DatabaseError, Growth, damaged, is_damage},
            log::{self, Content, LogReader},
            salvage::first_readable,
        },
    },
};

const RUNS_PER_REPORT: usize = 50;
const TABLES: [&str; 2] = ["id_runs", "id_buckets"];

/// The first ids in `range`, up to `limit` and within the span of a run. It leaves the rest of the
/// range. The ids of damaged entries are lost with them.
fn read_ids(
    connection: &Connection,
    range: &mut RangeInclusive<Seq>,
    limit: usize,
) -> rusqlite::Result<Vec<(Uuid, Seq)>> {
    let mut log = LogReader::new(connection, Order::OldestFirst, Content::IdsOnly)?;
    let mut ids: Vec<(Uuid, Seq)> = Vec::new();
    while ids.len() < limit && !range.is_empty() {
        match log.next(range) {
            Ok(Some(line))
                if ids.first().is_some_and(|first| line.seq - first.1 > run::MAX_SPAN) =>
            {
                *range = line.seq..=*range.end();
                break;
            }
            Ok(line) => ids.extend(line.map(|line| (line.id, line.seq))),
            Err(error) if is_damage(&error) => {
                let (failed, last) = range.clone().into_inner();
                let next =
                    first_readable(failed, last, |seq| log.next(&mut (seq..=last)).map(drop))?;
                *range = next.unwrap_or(last + 1)..=last;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(ids)
}

/// The runs, and the highest run number that any row has.
fn read_stored_runs(connection: &Connection, head: Seq) -> rusqlite::Result<(Vec<Run>, u64)> {
    let runs = Run::read_all(connection)?;
    if runs.iter().any(|run| run.last_seq > head || run.seed != runs[0].seed) {
        return Err(damaged(std::io::Error::other("a run of ids does not belong to this log")));
    }
    let sql = "SELECT coalesce(max(key), 0) >> 32 FROM id_buckets";
    let highest: u64 = connection.query_row(sql, [], |row| row.get(0))?;
    let highest = runs.iter().map(|run| run.number).fold(highest, u64::max);
    Ok((runs, highest))
}

impl SqliteStore {
    /// Returns at once if the index is loaded and whole.
    pub(in crate::storage::sqlite) async fn recover_ids(&self) -> Result<()> {
        if self.ids.is_loaded() {
            return Ok(());
        }
        let _turn = self.ids.rewriting.lock().await;
        // The second try starts from empty tables.
        for _ in 0..2 {
            if self.ids.is_loaded() {
                return Ok(());
            }
            // An append or a save that is still on its way must not be missed.
            self.database.flush().await?;
            if matches!(*self.ids.state.read(), State::Damaged) {
                self.discard_runs().await?;
                *self.ids.state.write() = State::NotLoaded;
            }
            let head = self.database.read(log::head).await?;
            if let Some(runs) = self.ids.unless_damaged(self.load_ids(head).await)? {
                *self.ids.state.write() = State::Loaded(runs);
                self.compaction_due.notify_one();
                return Ok(());
            }
        }
        Err(StoreError::Damaged("the index of ids cannot be rebuilt".into()))
    }

    /// SQLite cannot empty a table that has a damaged page, so such a table is set aside.
    async fn discard_runs(&self) -> Result<()> {
        for table in TABLES {
            let empty = move |db: &Connection| db.execute_batch(&format!("DELETE FROM {table}"));
            let set_aside = move |db: &Connection| {
                let sql = "SELECT sql FROM sqlite_schema WHERE name = ?";
                let create: String = db.query_row(sql, [table], |row| row.get(0))?;
                let name = format!("damaged_{table}_{}", Uuid::new_v4().simple());
                db.execute_batch(&format!("ALTER TABLE {table} RENAME TO {name}; {create}"))
            };
            match self.database.write(Growth::None, empty).await {
                Err(DatabaseError::Damaged(_)) => {
                    self.database.write(Growth::None, set_aside).await?
                }
                emptied => emptied?,
            }
        }
        Ok(())
    }

    async fn load_ids(&self, head: Seq) -> Result<Runs, DatabaseError> {
        let (stored, highest) = self.database.read(move |db| read_stored_runs(db, head)).await?;
        self.ids.next_run_number.fetch_max(highest + 1, Relaxed);
        let seed = stored.first().map_or_else(|| fastrand::u32(..), |run| run.seed);
        let (mut all, mut covered) = (Vec::new(), 0);
        for run in stored {
            all.extend(
                self.index_range(seed, covered + 1..=run.first_seq.saturating_sub(1), head).await?,
            );
            all.push(run);
            covered = covered.max(run.last_seq);
        }
        all.extend(self.index_range(seed, covered + 1..=head, head).await?);
        Ok(Runs { seed, all: all.into_iter().map(|run| (run, None)).collect() })
    }

    /// Writes the ids in `range` as runs, and returns those. The ids at the head stay in memory.
    async fn index_range(
        &self,
        seed: u32,
        mut range: RangeInclusive<Seq>,
        head: Seq,
    ) -> Result<Vec<Run>, DatabaseError> {
        let (mut runs, limit) = (Vec::new(), self.sizes.recent_ids);
        while !range.is_empty() {
            let read = move |db: &Connection| Ok((read_ids(db, &mut range, limit)?, range));
            let (ids, unread) = self.database.read(read).await?;
            range = unread;
            let Some((_, last_seq)) = ids.last().copied() else { break };
            if last_seq == head && head - ids[0].1 < limit as Seq {
                self.ids.add(&ids);
            } else if let Some((new, _)) = self.ids.encode_run(seed, &ids, last_seq) {
                let run = new.run;
                self.database.write(Growth::None, move |db| new.insert(db)).await?;
                runs.push(run);
                if runs.len() % RUNS_PER_REPORT == 0 {
                    tracing::info!(seq = last_seq, head, "building the index of ids");
                }
            }
        }
        Ok(runs)
    }
}
