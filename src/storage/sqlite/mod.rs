//! The store on the embedded database.

mod archive;
mod index;
mod lists;
mod log;
mod records;
mod row;
mod state;

use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::{Connection, Params, Row};

use super::{Order, PageLimit, Result, Store, StoreError};
use crate::database::{Database, DatabaseError, damaged};

pub struct SqliteStore {
    database: Arc<Database>,
    leases: state::Leases,
}

impl SqliteStore {
    pub fn new(database: Arc<Database>) -> Self {
        Self { database, leases: state::Leases::default() }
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
    async fn settle(&self) -> Result<()> {
        Ok(self.database.flush().await?)
    }

    async fn check_writable(&self) -> Result<()> {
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

    async fn close(&self) {
        self.database.close().await;
    }
}
