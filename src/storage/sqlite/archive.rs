//! The `audit` and `dead_letters` tables.

use std::ops::RangeInclusive;

use async_trait::async_trait;
use jiff::Timestamp;
use rusqlite::{Row, params_from_iter, types::Value};
use uuid::Uuid;

use super::{SqliteStore, damaged, direction, page};
use crate::{
    event::{
        Seq,
        json::{self, Json},
    },
    storage::{
        AuditLine, AuditStore, DeadLetter, DeadLetterStore, LetterQuery, Order, Result,
        sqlite::database::Growth,
    },
};

#[async_trait]
impl AuditStore for SqliteStore {
    async fn add_audit(&self, lines: Vec<AuditLine>) -> Result<()> {
        let growth = Growth::Pipeline(lines.iter().map(|line| line.text().len()).sum());
        let write = self.database.write(growth, move |connection| {
            let sql = "INSERT OR IGNORE INTO audit VALUES (?, ?, ?)";
            let mut add = connection.prepare_cached(sql)?;
            lines.iter().try_for_each(|line| {
                let added_at = line.added_at.map(Timestamp::as_millisecond);
                add.execute((line.seq, line.text(), added_at)).map(drop)
            })
        });
        Ok(write.await?)
    }

    async fn audit(
        &self,
        range: RangeInclusive<Seq>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<AuditLine>> {
        let read = self.database.read(move |connection| {
            let sql = format!(
                "SELECT * FROM audit WHERE seq BETWEEN ? AND ? ORDER BY seq {}",
                direction(order)
            );
            page(connection, (&sql, range.into_inner()), limit, line, |line| line.text().len())
        });
        Ok(read.await?)
    }

    async fn remove_audit_lines(&self, seqs: Vec<Seq>) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let mut remove = connection.prepare_cached("DELETE FROM audit WHERE seq = ?")?;
            seqs.iter().try_for_each(|seq| remove.execute([seq]).map(drop))
        });
        Ok(write.await?)
    }

    async fn remove_audit(&self, range: RangeInclusive<Seq>) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let sql = "DELETE FROM audit WHERE seq BETWEEN ? AND ?";
            connection.prepare_cached(sql)?.execute((range.start(), range.end()))
        });
        Ok(write.await.map(drop)?)
    }
}

fn line(row: &Row<'_>) -> rusqlite::Result<AuditLine> {
    let added_at = match row.get::<_, Option<i64>>("added_at") {
        // An export may read a file of format 1, which lacks the column.
        Err(rusqlite::Error::InvalidColumnName(_)) => None,
        added_at => added_at?,
    };
    let added_at = added_at.map(Timestamp::from_millisecond).transpose().map_err(damaged)?;
    let fact = Json::parse(row.get("fact")?).map_err(damaged)?;
    Ok(AuditLine { seq: row.get("seq")?, fact, added_at })
}

/// The conditions of `query` as SQL that begins with AND, and their values.
fn conditions(query: &LetterQuery) -> (String, Vec<Value>) {
    let blob = |id: Uuid| Value::Blob(id.into());
    let conditions = [
        (" AND id = ?", query.id.map(blob)),
        (" AND id > ?", query.after.map(blob)),
        (" AND id < ?", query.before.map(blob)),
        (" AND queue = ?", query.queue.clone().map(Value::Text)),
        (" AND reason = ?", query.reason.clone().map(Value::Text)),
    ];
    conditions.into_iter().filter_map(|(sql, value)| Some((sql, value?))).unzip()
}

fn letter(row: &Row<'_>) -> rusqlite::Result<DeadLetter> {
    Ok(DeadLetter {
        id: Uuid::from_bytes(row.get("id")?),
        queue: row.get("queue")?,
        reason: row.get("reason")?,
        error: row.get("error")?,
        attempts: row.get("attempts")?,
        parked_at: Timestamp::from_millisecond(row.get("parked_at")?).map_err(damaged)?,
        headers: serde_json::from_str(&row.get::<_, String>("headers")?).map_err(damaged)?,
        body: row.get::<_, Vec<u8>>("body")?.into(),
    })
}

#[async_trait]
impl DeadLetterStore for SqliteStore {
    async fn add_letters(&self, letters: Vec<DeadLetter>) -> Result<()> {
        let growth = Growth::Pipeline(letters.iter().map(DeadLetter::size).sum());
        let write = self.database.write(growth, move |connection| {
            let sql = "INSERT OR IGNORE INTO dead_letters VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
            let mut add = connection.prepare_cached(sql)?;
            for letter in &letters {
                add.execute((
                    letter.id.as_bytes(),
                    &letter.queue,
                    &letter.reason,
                    &letter.error,
                    letter.attempts,
                    letter.parked_at.as_millisecond(),
                    json::to_string(&letter.headers),
                    &*letter.body,
                ))?;
            }
            Ok(())
        });
        Ok(write.await?)
    }

    async fn letters(
        &self,
        query: &LetterQuery,
        order: Order,
        limit: usize,
    ) -> Result<Vec<DeadLetter>> {
        let (conditions, values) = conditions(query);
        let read = self.database.read(move |connection| {
            let order = direction(order);
            let sql =
                format!("SELECT * FROM dead_letters WHERE true{conditions} ORDER BY id {order}");
            page(connection, (&sql, params_from_iter(values)), limit, letter, DeadLetter::size)
        });
        Ok(read.await?)
    }

    async fn letter_ids(&self, query: &LetterQuery, limit: usize) -> Result<Vec<Uuid>> {
        let (conditions, values) = conditions(query);
        let read = self.database.read(move |connection| {
            let sql = format!("SELECT id FROM dead_letters WHERE true{conditions} ORDER BY id");
            let id = |row: &Row<'_>| row.get(0).map(Uuid::from_bytes);
            page(connection, (&sql, params_from_iter(values)), limit, id, |_| 0)
        });
        Ok(read.await?)
    }

    async fn remove_letters(&self, ids: Vec<Uuid>) -> Result<u64> {
        let write = self.database.write(Growth::None, move |connection| {
            let mut remove = connection.prepare_cached("DELETE FROM dead_letters WHERE id = ?")?;
            ids.iter().map(|id| Ok(remove.execute([id.as_bytes()])? as u64)).sum()
        });
        Ok(write.await?)
    }

    async fn count_letters(&self, query: &LetterQuery) -> Result<u64> {
        let (conditions, values) = conditions(query);
        let read = self.database.read(move |connection| {
            // SQLite counts a whole table much faster when there is no WHERE at all.
            let sql = format!(
                "SELECT count(*) FROM dead_letters{}",
                conditions.replacen(" AND", " WHERE", 1)
            );
            connection.prepare_cached(&sql)?.query_row(params_from_iter(values), |row| row.get(0))
        });
        Ok(read.await?)
    }
}
