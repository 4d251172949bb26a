//! The `state` table, and leases.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Row};
use uuid::Uuid;

use super::SqliteStore;
use crate::storage::{
    LeaseStore, Result, SaveOutcome, StateStore, StateValue, sqlite::database::Growth,
};

fn state_value(row: &Row<'_>) -> rusqlite::Result<StateValue> {
    Ok(StateValue { key: row.get("key")?, version: row.get("version")?, value: row.get("value")? })
}

#[async_trait]
impl StateStore for SqliteStore {
    async fn state(&self, prefix: &str) -> Result<Vec<StateValue>> {
        let prefix = prefix.to_owned();
        let read = self.database.read(move |connection| {
            let sql = "SELECT * FROM state WHERE key >= ?1 AND key < ?1 || char(0x10ffff)";
            connection.prepare_cached(sql)?.query_map([prefix], state_value)?.collect()
        });
        Ok(read.await?)
    }

    async fn state_versions(&self, prefix: &str) -> Result<Vec<(String, u64)>> {
        let prefix = prefix.to_owned();
        let read = self.database.read(move |connection| {
            let sql =
                "SELECT key, version FROM state WHERE key >= ?1 AND key < ?1 || char(0x10ffff)";
            connection.prepare_cached(sql)?.query_map([prefix], |row| row.try_into())?.collect()
        });
        Ok(read.await?)
    }

    async fn state_value(&self, key: &str) -> Result<Option<StateValue>> {
        let key = key.to_owned();
        let read = self.database.read(move |connection| {
            let sql = "SELECT * FROM state WHERE key = ?";
            connection.prepare_cached(sql)?.query_row([key], state_value).optional()
        });
        Ok(read.await?)
    }

    async fn advance_state(&self, state: StateValue) -> Result<()> {
        let write = self.write_state(state.key.clone(), move |connection| {
            let sql = "INSERT INTO state VALUES (?1, ?2, ?3)
                       ON CONFLICT DO UPDATE SET version = ?2, value = ?3 WHERE version < ?2";
            connection.prepare_cached(sql)?.execute((&state.key, state.version, &state.value))
        });
        write.await.map(drop)
    }

    async fn compare_and_set_state(
        &self,
        expected: Option<u64>,
        state: StateValue,
    ) -> Result<SaveOutcome> {
        let write = self.write_state(state.key.clone(), move |connection| {
            let StateValue { key, version, value } = &state;
            match expected {
                None => connection
                    .prepare_cached("INSERT OR IGNORE INTO state VALUES (?, ?, ?)")?
                    .execute((key, version, value)),
                Some(expected) => {
                    let sql =
                        "UPDATE state SET version = ?, value = ? WHERE key = ? AND version = ?";
                    connection.prepare_cached(sql)?.execute((version, value, key, expected))
                }
            }
        });
        Ok(SaveOutcome::of_changed_rows(write.await? as u64))
    }

    async fn delete_state(&self, key: &str) -> Result<()> {
        let key = key.to_owned();
        let write = self.write_state(key.clone(), move |connection| {
            connection.prepare_cached("DELETE FROM state WHERE key = ?")?.execute([&key])
        });
        write.await.map(drop)
    }

    async fn delete_state_below(&self, prefix: &str, version: u64) -> Result<()> {
        let prefix = prefix.to_owned();
        let write = self.write_state(prefix.clone(), move |connection| {
            let sql =
                "DELETE FROM state WHERE key >= ?1 AND key < ?1 || char(0x10ffff) AND version < ?2";
            connection.prepare_cached(sql)?.execute((&prefix, version))
        });
        write.await.map(drop)
    }

    fn state_write_count(&self, prefix: &str) -> Option<u64> {
        Some(self.state_write_counts.lock().get(prefix).copied().unwrap_or(0))
    }
}

/// How often the keys of each prefix have been written, where a prefix ends at the first colon.
pub(super) type WriteCounts = Arc<Mutex<HashMap<String, u64>>>;

impl SqliteStore {
    /// Runs `work`, and counts it once it can be read, even if the caller has stopped waiting.
    async fn write_state(
        &self,
        mut key: String,
        work: impl Fn(&Connection) -> rusqlite::Result<usize> + Send + 'static,
    ) -> Result<usize> {
        key.truncate(key.find(':').map_or(0, |colon| colon + 1));
        let counts = self.state_write_counts.clone();
        let count = move |changed_rows| {
            *counts.lock().entry(key).or_default() += 1;
            changed_rows
        };
        Ok(self.database.write_then(Growth::None, work, count).await?)
    }
}

/// Each lease's holder and expiry. The lock on the data folder makes this the only node, so leases
/// are kept in memory, and a restart never waits for one to expire.
pub(super) type Leases = Mutex<HashMap<String, (Uuid, Instant)>>;

#[async_trait]
impl LeaseStore for SqliteStore {
    async fn lease(&self, name: &str, holder: Uuid, term: Duration) -> Result<bool> {
        let (mut leases, now) = (self.leases.lock(), Instant::now());
        let is_free =
            leases.get(name).is_none_or(|(current, expiry)| *current == holder || *expiry <= now);
        if is_free {
            leases.insert(name.into(), (holder, now + term));
        }
        Ok(is_free)
    }

    async fn delete_lease(&self, name: &str) -> Result<()> {
        self.leases.lock().remove(name);
        Ok(())
    }
}
