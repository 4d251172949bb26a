//! The store on the embedded database.

mod archive;
mod checksum;
pub mod database;
mod ids;
mod index;
mod lists;
mod log;
mod migrate;
mod records;
mod salvage;
mod state;
#[cfg(test)]
mod tests;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, AtomicUsize},
    },
    time::Duration,
};

use async_trait::async_trait;
use rusqlite::{Connection, Params, Row};
use tokio::{sync::Notify, time::timeout};

use super::{Order, PageLimit, Result, Store, StoreError, state::TRIMMED, trimming::Step};
use crate::runtime::memory::{CacheShare, MemoryBudget};
use database::{Database, DatabaseError, damaged};

/// How often the store looks for what retention and other deletes have left to clean up.
const COMPACTION_INTERVAL: Duration = Duration::from_secs(2);

/// Only tests change these, so that a few entries take the store through all of its steps.
#[derive(Clone, Copy)]
struct Sizes {
    /// The text of a sealed block. A larger one compresses better, but is more to read for one entry.
    block_bytes: usize,
    /// How many ids wait in memory before they are written as a run, if there is memory for them.
    recent_ids: usize,
}

impl Default for Sizes {
    fn default() -> Self {
        Self { block_bytes: 32 << 10, recent_ids: 100_000 }
    }
}

pub struct SqliteStore {
    database: Arc<Database>,
    sizes: Sizes,
    recent_ids_memory: CacheShare,
    id_filters_memory: CacheShare,
    ids: Arc<ids::IdIndex>,
    leases: state::Leases,
    state_write_counts: state::WriteCounts,
    compaction_due: Notify,
    /// The size of the small commits since blocks were last sealed. At first, sealing is due.
    unsealed_bytes: AtomicUsize,
    /// No block up to this seq is left to seal.
    sealed_through: AtomicU64,
    /// Whether a merge, of this process or of an earlier one, may have left buckets behind.
    may_have_orphans: AtomicBool,
}

impl SqliteStore {
    pub fn new(database: Arc<Database>, memory: &MemoryBudget) -> Self {
        Self {
            database,
            sizes: Sizes::default(),
            recent_ids_memory: memory.recent_ids(),
            id_filters_memory: memory.id_filters(),
            ids: Arc::default(),
            leases: state::Leases::default(),
            state_write_counts: state::WriteCounts::default(),
            compaction_due: Notify::new(),
            unsealed_bytes: Sizes::default().block_bytes.into(),
            sealed_through: 0.into(),
            may_have_orphans: true.into(),
        }
    }
}

impl From<DatabaseError> for StoreError {
    fn from(error: DatabaseError) -> Self {
        let kind = match error {
            DatabaseError::Unavailable(_) => Self::Unavailable,
            DatabaseError::Damaged(_) => Self::Damaged,
            DatabaseError::Denied(_) => Self::Denied,
        };
        kind(error.to_string())
    }
}

fn direction(order: Order) -> &'static str {
    match order {
        Order::OldestFirst => "ASC",
        Order::NewestFirst => "DESC",
    }
}

/// Reads rows until the page is full.
fn page<T>(
    connection: &Connection,
    (sql, parameters): (&str, impl Params),
    limit: usize,
    read: impl Fn(&Row<'_>) -> rusqlite::Result<T>,
    size: impl Fn(&T) -> usize,
) -> rusqlite::Result<Vec<T>> {
    let mut statement = connection.prepare_cached(sql)?;
    let mut rows = statement.query(parameters)?;
    let (mut items, mut limit) = (Vec::new(), PageLimit::new(limit));
    while !limit.is_full()
        && let Some(row) = rows.next()?
    {
        let item = read(row)?;
        limit.count(size(&item));
        items.push(item);
    }
    Ok(items)
}

#[async_trait]
impl Store for SqliteStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn write_count(&self) -> Option<u64> {
        self.database.commit_count()
    }

    async fn clear(&self) -> Result<()> {
        Ok(self.database.remove().await?)
    }

    async fn settle(&self) -> Result<()> {
        Ok(self.database.flush().await?)
    }

    async fn check_writable(&self) -> Result<()> {
        if !self.ids.is_loaded() {
            return Err(ids::being_rebuilt());
        }
        Ok(self.database.writable().await?)
    }

    async fn scrub(&self) -> Result<()> {
        Ok(self.database.scrub().await?)
    }

    async fn missing_schema(&self) -> Result<Vec<String>> {
        Ok(self.database.missing_schema().await?.into_keys().collect())
    }

    async fn restore_schema(&self) -> Result<()> {
        Ok(self.database.restore_schema().await?)
    }

    async fn recover(&self) -> Result<()> {
        self.recover_ids().await?;
        while self.has_too_many_runs()
            && self.compact_ids(TRIMMED.load(self).await?.removed).await? == Step::Progressed
        {
        }
        Ok(())
    }

    async fn compact(&self) -> Result<()> {
        loop {
            self.seal_blocks().await?;
            self.save_ids(self.max_recent_ids()).await?;
            let shrinking = self.database.shrink().await?;
            let merging = self.compact_ids(TRIMMED.load(self).await?.removed).await?;
            if shrinking == Step::Idle && merging == Step::Idle {
                return Ok(());
            }
        }
    }

    async fn wait_for_compaction(&self) {
        let _ = timeout(COMPACTION_INTERVAL, self.compaction_due.notified()).await;
    }

    async fn close(&self) {
        // The next start then need not read them from the log, and knows them even if that is damaged.
        let _ = self.save_ids(1).await;
        self.database.close().await;
    }
}
