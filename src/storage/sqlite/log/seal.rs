//! Gathers small commits into compressed blocks. The compression runs on a reader, so the writer is
//! held only to swap the rows.

use std::sync::atomic::Ordering::Relaxed;

use rusqlite::Connection;

use super::{Block, BlockRow, Content};
use crate::{
    event::Seq,
    storage::{
        Result,
        sqlite::{
            SqliteStore,
            database::{DatabaseError, Growth, damaged, is_damage},
        },
    },
};

/// One transaction seals up to this many blocks. Under load, it waits for them, which saves syncs.
const BLOCKS_PER_STEP: usize = 16;

/// The key of a row of `blocks`, and the checksum that its bytes begin with.
type RowVersion = (Seq, Vec<u8>);

struct Sealing {
    /// Neighbouring rows, with no other between them.
    replaced: Vec<RowVersion>,
    blocks: Vec<BlockRow>,
}

/// The key of the first unsealed row after `after`. Only the index is read.
fn first_unsealed(connection: &Connection, after: Seq) -> rusqlite::Result<Option<Seq>> {
    let sql = "SELECT min(last_seq) FROM blocks INDEXED BY unsealed_blocks
               WHERE NOT is_sealed AND last_seq > ?";
    connection.prepare_cached(sql)?.query_row([after], |row| row.get(0))
}

/// Compresses the unsealed rows from the key `first` on, up to a sealed or a damaged one. Returns
/// `None` if they do not fill a block yet, and more may follow.
fn gather(
    connection: &Connection,
    first: Seq,
    block_bytes: usize,
) -> rusqlite::Result<Option<Sealing>> {
    let sql = "SELECT last_seq, CASE WHEN NOT is_sealed THEN bytes END FROM blocks
               WHERE last_seq >= ? ORDER BY last_seq";
    let mut statement = connection.prepare_cached(sql)?;
    let mut rows = statement.query_map([first], |row| {
        let Some(bytes) = row.get_ref(1)?.as_blob_or_null()? else { return Ok(None) };
        let key = row.get(0)?;
        Ok(Some((Block::decode(key, bytes, Content::Whole)?, (key, bytes[..8].into()))))
    })?;
    let (mut gathered, mut replaced) = (Block::default(), Vec::new());
    while gathered.text_bytes() < BLOCKS_PER_STEP * block_bytes {
        match rows.next() {
            Some(Ok(Some((block, version)))) => {
                block.lines().for_each(|line| gathered.push(line));
                replaced.push(version);
            }
            Some(Err(error)) if replaced.is_empty() || !is_damage(&error) => return Err(error),
            None if gathered.text_bytes() < block_bytes => return Ok(None),
            _ => break,
        }
    }
    if replaced.is_empty() {
        // The row has been replaced since it was looked up, or its index is damaged.
        return Err(damaged(std::io::Error::other("a row that should be unsealed is not")));
    }
    let blocks = BlockRow::sealed(&Vec::from_iter(gathered.lines()), block_bytes)?;
    Ok(Some(Sealing { replaced, blocks }))
}

impl Sealing {
    /// Returns the last key that is sealed now. If an erasure or retention has changed one of the rows
    /// since it was read, nothing is written, since that would bring its old content back.
    fn swap(&self, connection: &Connection) -> rusqlite::Result<Option<Seq>> {
        let keys = [self.replaced.first(), self.replaced.last()].map(|row| row.map(|row| row.0));
        let sql = "SELECT last_seq, substr(bytes, 1, 8) FROM blocks
                   WHERE last_seq BETWEEN ? AND ? ORDER BY last_seq";
        let mut select = connection.prepare_cached(sql)?;
        let stored = select.query_map(keys, |row| row.try_into())?;
        if stored.collect::<rusqlite::Result<Vec<RowVersion>>>()? != self.replaced {
            return Ok(None);
        }
        connection
            .prepare_cached("DELETE FROM blocks WHERE last_seq BETWEEN ? AND ?")?
            .execute(keys)?;
        self.blocks.iter().try_for_each(|block| block.insert(connection))?;
        Ok(keys[1])
    }
}

impl SqliteStore {
    pub(super) fn note_unsealed(&self, bytes: usize) {
        let waiting = self.unsealed_bytes.fetch_add(bytes, Relaxed) + bytes;
        if waiting >= BLOCKS_PER_STEP * self.sizes.block_bytes {
            self.compaction_due.notify_one();
        }
    }

    /// Compresses the small commits that have been written so far, as far as they fill blocks.
    pub(in crate::storage::sqlite) async fn seal_blocks(&self) -> Result<()> {
        let block_bytes = self.sizes.block_bytes;
        if self.unsealed_bytes.load(Relaxed) < block_bytes {
            return Ok(());
        }
        self.unsealed_bytes.store(0, Relaxed);
        // Under steady load, a loop that went on to the moving head would never end.
        let head = self.database.read(super::head).await?;
        loop {
            let after = self.sealed_through.load(Relaxed);
            let first = self.database.read(move |db| first_unsealed(db, after)).await;
            let first = match first {
                Ok(Some(first)) if first <= head => first,
                // Without their index, small commits stay readable, and only take more room.
                Ok(_) | Err(DatabaseError::Damaged(_)) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            let outcome = match self.database.read(move |db| gather(db, first, block_bytes)).await {
                Ok(Some(sealing)) => {
                    self.database.write(Growth::None, move |db| sealing.swap(db)).await
                }
                Ok(None) => return Ok(()),
                Err(error) => Err(error),
            };
            let through = match outcome {
                // Readers report the damage. The rows after it must still be sealed.
                Err(DatabaseError::Damaged(_)) => first,
                sealed => sealed?.unwrap_or(after),
            };
            self.sealed_through.store(through, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        event::example,
        storage::{LogStore, Order, Select, sqlite::database::Database},
    };

    #[tokio::test]
    async fn a_sealing_does_not_bring_back_what_was_erased_while_it_compressed() {
        let folder = tempfile::tempdir().unwrap();
        let store =
            SqliteStore::new(Arc::new(Database::open(folder.path()).unwrap()), &Default::default());
        let entry = example(serde_json::json!({ "secret": 1 }));
        store.insert(&[&entry]).await.unwrap();
        let sealing = store.database.read(|db| gather(db, 1, 10)).await.unwrap().unwrap();
        store.replace(vec![entry.erased()]).await.unwrap();
        let swapped = store.database.write(Growth::None, move |db| sealing.swap(db)).await;
        let log = store.read(Select::Seqs(vec![1]), Order::OldestFirst, 1).await.unwrap();
        assert_eq!((swapped.unwrap(), log[0].processed.erased), (None, true));
    }
}
