//! The tables and indexes that the file should have.

use std::{collections::BTreeMap, sync::LazyLock};

use rusqlite::Connection;

use super::{Database, DatabaseError, Growth};

/// The format's version is the number of these that have been applied.
pub(super) const MIGRATIONS: [&str; 3] = [
    include_str!("../../../../migrations/sqlite/0001_initial.sql"),
    include_str!("../../../../migrations/sqlite/0002.sql"),
    include_str!("../../../../migrations/sqlite/0003.sql"),
];

/// Gives an empty file the tables of the current format.
pub(super) fn create(connection: &mut Connection) -> rusqlite::Result<()> {
    // A file can only shrink if this is set before it has any table.
    connection.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    let transaction = connection.transaction()?;
    transaction.execute_batch(&MIGRATIONS.concat())?;
    transaction.pragma_update(None, "user_version", MIGRATIONS.len())?;
    transaction.commit()
}

/// Maps a name such as `index entries_by_record` to the statement that creates it.
type Schema = BTreeMap<String, String>;

static EXPECTED: LazyLock<Result<Schema, DatabaseError>> = LazyLock::new(|| {
    let mut connection = Connection::open_in_memory()?;
    create(&mut connection)?;
    Ok(schema(&connection)?)
});

fn schema(connection: &Connection) -> rusqlite::Result<Schema> {
    let sql = "SELECT type || ' ' || name, sql FROM sqlite_schema WHERE sql IS NOT NULL";
    connection.prepare_cached(sql)?.query_map([], |row| row.try_into())?.collect()
}

impl Database {
    /// What has been dropped from the file.
    pub async fn missing_schema(&self) -> Result<Schema, DatabaseError> {
        let (mut missing, found) = (EXPECTED.clone()?, self.read(schema).await?);
        missing.retain(|name, _| !found.contains_key(name));
        Ok(missing)
    }

    /// Recreates what has been dropped. A table comes back empty.
    pub async fn restore_schema(&self) -> Result<(), DatabaseError> {
        let missing = self.missing_schema().await?;
        // In reverse name order, "table …" comes before "index …".
        self.write(Growth::None, move |connection| {
            missing.values().rev().try_for_each(|sql| connection.execute_batch(sql))
        })
        .await
    }
}
