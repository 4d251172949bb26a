//! The store on the embedded database.

mod archive;
mod index;
mod log;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rusqlite::{Connection, Params, Row};
use uuid::Uuid;

use super::{LeaseStore, Order, PageLimit, Result, StateStore, StateValue, Store, StoreError};
use crate::database::{Database, DatabaseError, Growth};

pub struct SqliteStore {
    database: Arc<Database>,
}

impl SqliteStore {
    pub fn new(database: Arc<Database>) -> Self {
        Self { database }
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

fn damaged(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::types::FromSqlError::Other(Box::new(error)).into()
}

#[async_trait]
impl Store for SqliteStore {
    async fn settle(&self) -> Result<()> {
        Ok(self.database.flush().await?)
    }

    async fn check_writable(&self) -> Result<()> {
        Ok(self.database.writable().await?)
    }

    async fn missing_schema(&self) -> Result<Vec<String>> {
        Ok(self.database.missing_schema().await?.into_keys().collect())
    }

    async fn restore_schema(&self) -> Result<()> {
        Ok(self.database.restore_schema().await?)
    }

    async fn close(&self) {
        self.database.close().await;
    }
}

#[async_trait]
impl StateStore for SqliteStore {
    async fn state(&self, prefix: &str) -> Result<Vec<StateValue>> {
        let prefix = prefix.to_owned();
        let read = self.database.read(move |connection| {
            let sql = "SELECT key, version, value FROM state WHERE substr(key, 1, length(?1)) = ?1";
            let value = |row: &Row<'_>| {
                Ok(StateValue { key: row.get(0)?, version: row.get(1)?, value: row.get(2)? })
            };
            connection.prepare_cached(sql)?.query_map([prefix], value)?.collect()
        });
        Ok(read.await?)
    }

    async fn advance_state(&self, state: StateValue) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let sql = "INSERT INTO state VALUES (?1, ?2, ?3)
                       ON CONFLICT DO UPDATE SET version = ?2, value = ?3 WHERE version < ?2";
            connection.prepare_cached(sql)?.execute((&state.key, state.version, &state.value))
        });
        Ok(write.await.map(drop)?)
    }

    async fn remove_state(&self, prefix: &str, version: u64) -> Result<()> {
        let prefix = prefix.to_owned();
        let write = self.database.write(Growth::None, move |connection| {
            let sql = "DELETE FROM state WHERE substr(key, 1, length(?1)) = ?1 AND version < ?2";
            connection.prepare_cached(sql)?.execute((&prefix, version))
        });
        Ok(write.await.map(drop)?)
    }
}

#[async_trait]
impl LeaseStore for SqliteStore {
    /// The lock on the folder has made this the only node.
    async fn lease(&self, _node: Uuid, _term: Duration) -> Result<bool> {
        Ok(true)
    }
}
