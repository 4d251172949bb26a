//! Writes blocks anew: to trim, to erase and to restore. Each function runs within one
//! transaction, so a reader or a crash sees the old blocks or the new ones.

use std::ops::RangeInclusive;

use rusqlite::Connection;

use super::{Block, BlockRow, Content, Line, RecordRow};
use crate::{
    event::{Entry, Seq},
    storage::sqlite::database::is_damage,
};

/// Bounds the time for which an erasure's transaction holds the writer.
const MAX_REPLACED_BLOCKS: usize = 32;

/// The block whose range of seqs includes `seq`, and whether it is sealed.
fn block_around(connection: &Connection, seq: Seq) -> rusqlite::Result<Option<(Block, bool)>> {
    Block::read_first(connection, [seq, seq], Content::Whole)
}

/// Replaces the blocks that hold the entries of `old` by blocks that hold `lines`.
fn replace_blocks(
    connection: &Connection,
    old: &Block,
    lines: &[Line<'_>],
    is_sealed: bool,
    block_bytes: usize,
) -> rusqlite::Result<()> {
    let sql = "DELETE FROM blocks WHERE last_seq BETWEEN ? AND ?";
    connection.prepare_cached(sql)?.execute([old.seqs().first(), old.seqs().last()])?;
    if is_sealed || lines.is_empty() {
        BlockRow::sealed(lines, block_bytes)?.iter().try_for_each(|row| row.insert(connection))
    } else {
        BlockRow::unsealed(lines)?.insert(connection)
    }
}

/// Removes the entries in `range`. A block that lies wholly within the range is not read, and a
/// damaged one goes once the range includes its end.
pub fn remove_from_blocks(
    connection: &Connection,
    range: &RangeInclusive<Seq>,
    block_bytes: usize,
) -> rusqlite::Result<()> {
    let ends = [*range.start(), *range.end()];
    let within = "DELETE FROM blocks WHERE last_seq BETWEEN ?1 AND ?2 AND first_seq >= ?1";
    connection.prepare_cached(within)?.execute(ends)?;
    for seq in ends {
        let (block, is_sealed) = match block_around(connection, seq) {
            Ok(Some(found)) => found,
            Ok(None) => continue,
            Err(error) if is_damage(&error) => {
                connection.execute("DELETE FROM blocks WHERE last_seq BETWEEN ? AND ?", ends)?;
                continue;
            }
            Err(error) => return Err(error),
        };
        let kept: Vec<_> = block.lines().filter(|line| !range.contains(&line.seq)).collect();
        if kept.len() < block.seqs().len() {
            replace_blocks(connection, &block, &kept, is_sealed, block_bytes)?;
        }
    }
    Ok(())
}

/// Removes the entries that have these rising seqs, from the blocks and from the records' rows.
pub fn remove_entries(
    connection: &Connection,
    seqs: &[Seq],
    block_bytes: usize,
) -> rusqlite::Result<()> {
    let mut delete_row = connection.prepare_cached("DELETE FROM record_entries WHERE seq = ?")?;
    let mut rewritten = Block::default();
    for seq in seqs {
        if rewritten.seqs().binary_search(seq).is_ok() || delete_row.execute([seq])? > 0 {
            continue;
        }
        let Some((block, is_sealed)) = block_around(connection, *seq)? else { continue };
        let stays = |line: &Line<'_>| seqs.binary_search(&line.seq).is_err();
        let kept: Vec<_> = block.lines().filter(stays).collect();
        replace_blocks(connection, &block, &kept, is_sealed, block_bytes)?;
        rewritten = block;
    }
    Ok(())
}

/// Adds entries with rising seqs among those that are stored, and skips the seqs that are taken.
pub fn put_back(
    connection: &Connection,
    entries: &[Entry],
    block_bytes: usize,
) -> rusqlite::Result<()> {
    let mut has_row = connection.prepare_cached("SELECT 1 FROM record_entries WHERE seq = ?")?;
    let mut events = Vec::new();
    for entry in entries {
        match entry.record_change() {
            _ if has_row.exists([entry.seq()])? => {}
            Some(change) => {
                RecordRow::new(Line::of_entry(entry), Some(change.key)).insert(connection)?
            }
            None => events.push(Line::of_entry(entry)),
        }
    }

    // Blocks must not overlap. So an event within a block's range of seqs joins that block, and the
    // events between two blocks become blocks of their own.
    let mut rest = &events[..];
    while let Some((first, last)) = rest.first().zip(rest.last()) {
        let next = Block::read_first(connection, [first.seq, last.seq], Content::Whole)?;
        let (block, is_sealed) = next.unwrap_or_default();
        let start = block.seqs().first().copied().unwrap_or(Seq::MAX);
        let (before, within);
        (before, rest) = rest.split_at(rest.partition_point(|line| line.seq < start));
        (within, rest) =
            rest.split_at(rest.partition_point(|line| Some(&line.seq) <= block.seqs().last()));
        BlockRow::sealed(before, block_bytes)?.iter().try_for_each(|row| row.insert(connection))?;

        let new = within.iter().filter(|line| block.seqs().binary_search(&line.seq).is_err());
        let mut lines: Vec<_> = block.lines().chain(new.copied()).collect();
        if lines.len() > block.seqs().len() {
            lines.sort_by_key(|line| line.seq);
            replace_blocks(connection, &block, &lines, is_sealed, block_bytes)?;
        }
    }
    Ok(())
}

/// Replaces the stored forms of the first of `entries`, whose seqs rise. Returns how many it covered.
pub fn replace(
    connection: &Connection,
    entries: &[Entry],
    block_bytes: usize,
) -> rusqlite::Result<usize> {
    let (mut blocks, mut replaced) = (0, Block::default());
    for (done, entry) in entries.iter().enumerate() {
        let has_it = |block: &Block| block.seqs().binary_search(&entry.seq()).is_ok();
        if has_it(&replaced) {
            continue;
        }
        if blocks == MAX_REPLACED_BLOCKS {
            return Ok(done);
        }
        match block_around(connection, entry.seq()) {
            Ok(Some((block, is_sealed))) if has_it(&block) => {
                let lines = block.lines().map(|old| {
                    let place = entries.binary_search_by_key(&old.seq, Entry::seq);
                    place.map_or(old, |place| Line::of_entry(&entries[place]))
                });
                replace_blocks(connection, &block, &Vec::from_iter(lines), is_sealed, block_bytes)?;
                (blocks, replaced) = (blocks + 1, block);
            }
            // Damage in the block around a record's entry does not matter to that entry.
            around => {
                let sql =
                    "UPDATE record_entries SET record_kind = NULL, record_id = NULL, entry = ?
                           WHERE seq = ?";
                let row = (Line::of_entry(entry).to_row_text(), entry.seq());
                if connection.prepare_cached(sql)?.execute(row)? == 0 {
                    around?;
                }
            }
        }
    }
    Ok(entries.len())
}
