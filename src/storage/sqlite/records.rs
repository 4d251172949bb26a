//! The records among the rows of `record_entries`.

use std::collections::HashMap;

use async_trait::async_trait;
use rusqlite::OptionalExtension;

use super::{
    SqliteStore,
    log::{Line, ROW_COLUMNS},
};
use crate::{
    event::{Entry, RecordKey, Seq},
    storage::{RecordStore, Result, Versions, sqlite::database::Growth},
};

impl SqliteStore {
    /// Runs `sql` with the kind, id and seq of each.
    async fn change_versions(
        &self,
        sql: &'static str,
        versions: Vec<(RecordKey, Seq)>,
    ) -> Result<()> {
        let write = self.database.write(Growth::None, move |connection| {
            let mut statement = connection.prepare_cached(sql)?;
            versions.iter().try_for_each(|(key, through)| {
                statement.execute((&key.kind, &key.id, through)).map(drop)
            })
        });
        Ok(write.await?)
    }
}

#[async_trait]
impl RecordStore for SqliteStore {
    async fn record(&self, key: &RecordKey, through: Seq) -> Result<Option<Entry>> {
        let parameters = (key.kind.clone(), key.id.clone(), through);
        let read = self.database.read(move |connection| {
            let sql = format!(
                "SELECT {ROW_COLUMNS} FROM record_entries WHERE record_kind = ? AND record_id = ? AND seq <= ?
                 ORDER BY seq DESC LIMIT 1"
            );
            let entry = |row: &rusqlite::Row<'_>| Line::of_row(row)?.to_entry();
            connection.prepare_cached(&sql)?.query_row(parameters, entry).optional()
        });
        Ok(read.await?)
    }

    async fn newest_seqs(
        &self,
        keys: Vec<RecordKey>,
        through: Seq,
    ) -> Result<HashMap<RecordKey, Seq>> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT seq FROM record_entries INDEXED BY entries_by_record
                       WHERE record_kind = ? AND record_id = ? AND seq <= ? ORDER BY seq DESC LIMIT 1";
            let (mut newest, mut seqs) = (connection.prepare_cached(sql)?, HashMap::new());
            for key in keys {
                let seq = newest.query_row((&key.kind, &key.id, through), |row| row.get::<_, Seq>(0));
                seqs.extend(seq.optional()?.map(|seq| (key, seq)));
            }
            Ok(seqs)
        });
        Ok(read.await?)
    }

    async fn record_versions(
        &self,
        kind: &str,
        after: &str,
        through: Seq,
        versions: Versions,
        limit: usize,
    ) -> Result<Vec<(String, Seq)>> {
        let among = match versions {
            Versions::All => "entries_by_record WHERE",
            Versions::Unmarked => "entries_by_unmarked_record WHERE record_deleted IS NULL AND",
        };
        let sql = format!(
            "SELECT record_id, seq FROM record_entries INDEXED BY {among}
             record_kind = ? AND record_id > ? AND seq <= ? ORDER BY record_id, seq DESC LIMIT ?"
        );
        let parameters = (kind.to_owned(), after.to_owned(), through, limit);
        let read = self.database.read(move |connection| {
            connection.prepare_cached(&sql)?.query_map(parameters, |row| row.try_into())?.collect()
        });
        Ok(read.await?)
    }

    async fn mark_deleted(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()> {
        let sql =
            "UPDATE record_entries INDEXED BY entries_by_unmarked_record SET record_deleted = true
                   WHERE record_deleted IS NULL AND record_kind = ? AND record_id = ? AND seq <= ?";
        self.change_versions(sql, versions).await
    }

    async fn remove_record_versions(&self, versions: Vec<(RecordKey, Seq)>) -> Result<()> {
        let sql = "DELETE FROM record_entries WHERE record_kind = ? AND record_id = ? AND seq <= ?";
        self.change_versions(sql, versions).await
    }
}
