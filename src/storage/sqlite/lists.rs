//! The `subscriber_lists` table.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use rusqlite::Row;
use uuid::Uuid;

use super::{SqliteStore, direction, page};
use crate::storage::{
    Order, Result,
    lists::{Admission, List, ListItem, ListKind, ListStore},
    sqlite::database::Growth,
};

const IN_LIST: &str = "FROM subscriber_lists WHERE list = ?1 AND subscriber = ?2";

#[async_trait]
impl ListStore for SqliteStore {
    async fn add_items(&self, items: Vec<ListItem>, admission: Admission) -> Result<()> {
        let growth = match admission {
            Admission::IfRoom => Growth::Pipeline(items.iter().map(|item| item.body.len()).sum()),
            Admission::Always => Growth::None,
        };
        let write = self.database.write(growth, move |connection| {
            let sql = "INSERT OR IGNORE INTO subscriber_lists VALUES (?, ?, ?, NULL, ?)";
            let mut insert = connection.prepare_cached(sql)?;
            for ListItem { list, position, body } in &items {
                insert.execute((list.kind.as_str(), list.subscriber.as_bytes(), position, body))?;
            }
            Ok(())
        });
        Ok(write.await?)
    }

    async fn items(
        &self,
        list: List,
        positions: RangeInclusive<u64>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<ListItem>> {
        let read = self.database.read(move |connection| {
            let sql = format!(
                "SELECT * {IN_LIST} AND position BETWEEN ?3 AND ?4 ORDER BY position {}",
                direction(order)
            );
            let (first, last) = positions.into_inner();
            let parameters = (list.kind.as_str(), list.subscriber.as_bytes(), first, last);
            let item = |row: &Row<'_>| {
                Ok(ListItem { list, position: row.get("position")?, body: row.get("body")? })
            };
            page(connection, (&sql, parameters), limit, item, |item| item.body.len())
        });
        Ok(read.await?)
    }

    async fn positions(
        &self,
        list: List,
        within: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<u64>> {
        let read = self.database.read(move |connection| {
            let sql = format!(
                "SELECT position {IN_LIST} AND position BETWEEN ?3 AND ?4 ORDER BY position"
            );
            let parameters =
                (list.kind.as_str(), list.subscriber.as_bytes(), within.start(), within.end());
            page(connection, (&sql, parameters), limit, |row| row.get(0), |_| 0)
        });
        Ok(read.await?)
    }

    async fn remove_items(&self, list: List, positions: Vec<u64>) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let mut delete =
                connection.prepare_cached(&format!("DELETE {IN_LIST} AND position = ?3"))?;
            for position in &positions {
                delete.execute((list.kind.as_str(), list.subscriber.as_bytes(), position))?;
            }
            Ok(())
        });
        Ok(write.await?)
    }

    async fn count_items(&self, list: List) -> Result<u64> {
        let read = self.database.read(move |connection| {
            let mut count = connection.prepare_cached(&format!("SELECT count(*) {IN_LIST}"))?;
            count.query_row((list.kind.as_str(), list.subscriber.as_bytes()), |row| row.get(0))
        });
        Ok(read.await?)
    }

    async fn list_owners(&self, kind: ListKind) -> Result<Vec<Uuid>> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT DISTINCT subscriber FROM subscriber_lists WHERE list = ?";
            let owner = |row: &Row<'_>| row.get(0).map(Uuid::from_bytes);
            connection.prepare_cached(sql)?.query_map([kind.as_str()], owner)?.collect()
        });
        Ok(read.await?)
    }
}
