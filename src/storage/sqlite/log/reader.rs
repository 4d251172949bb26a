//! Reads the log in seq order, from the two tables that hold its entries.

use std::ops::RangeInclusive;

use rusqlite::{Connection, Transaction};

use super::{Block, Content, Line, line::ROW_COLUMNS};
use crate::{
    event::{MAX_SEQ, Seq},
    storage::{Order, sqlite::direction},
};

/// How many bytes of records' rows are read at a time.
const ROWS_BYTES: usize = 32 << 10;

#[derive(Clone, Copy)]
enum Table {
    Blocks,
    Records,
}

/// What was last read from one table.
struct Loaded {
    /// The table has no entries in this range other than those in `entries`.
    covers: Option<RangeInclusive<Seq>>,
    entries: Block,
}

pub struct LogReader<'c> {
    connection: &'c Connection,
    order: Order,
    content: Content,
    loaded: [Loaded; 2],
    /// Both tables are read as of one moment.
    _snapshot: Option<Transaction<'c>>,
}

impl<'c> LogReader<'c> {
    pub fn new(
        connection: &'c Connection,
        order: Order,
        content: Content,
    ) -> rusqlite::Result<Self> {
        let snapshot = connection.is_autocommit().then(|| connection.unchecked_transaction());
        let loaded = [(); 2].map(|()| Loaded { covers: None, entries: Block::default() });
        Ok(Self { connection, order, content, loaded, _snapshot: snapshot.transpose()? })
    }

    pub fn get(&mut self, seq: Seq) -> rusqlite::Result<Option<Line<'_>>> {
        self.next(&mut (seq..=seq))
    }

    /// Returns the first entry in `range`, and removes it and all before it from `range`.
    ///
    /// If one table has the very next seq, damage in the other does not matter. Otherwise a lost
    /// page of records would hide all the events between them.
    pub fn next(&mut self, range: &mut RangeInclusive<Seq>) -> rusqlite::Result<Option<Line<'_>>> {
        *range = *range.start().max(&1)..=*range.end().min(&MAX_SEQ);
        if range.is_empty() {
            return Ok(None);
        }
        let wanted = self.order.first(range);
        let has_loaded = |table| self.loaded[table as usize].entries.seqs().binary_search(&wanted);
        let found = match has_loaded(Table::Blocks) {
            Ok(index) => Some((Table::Blocks, index)),
            Err(_) => match has_loaded(Table::Records) {
                Ok(index) => Some((Table::Records, index)),
                Err(_) => self.search(range)?,
            },
        };
        let line = found.map(|(table, index)| self.loaded[table as usize].entries.line(index));
        *range = self.order.rest(range, line.map_or(self.order.last(range), |line| line.seq));
        Ok(line)
    }

    fn search(&mut self, range: &RangeInclusive<Seq>) -> rusqlite::Result<Option<(Table, usize)>> {
        let (wanted, mut nearest, mut failure) = (self.order.first(range), None, None);
        for table in [Table::Blocks, Table::Records] {
            match self.first_in(table, range) {
                Ok(Some((seq, index))) if seq == wanted => return Ok(Some((table, index))),
                Ok(Some((seq, index))) => {
                    let distance = seq.abs_diff(wanted);
                    if nearest.is_none_or(|(least, _)| distance < least) {
                        nearest = Some((distance, (table, index)));
                    }
                }
                Ok(None) => {}
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(nearest.map(|(_, place)| place)), Err)
    }

    /// The seq of a table's first entry in `range`, and its index among the loaded entries.
    fn first_in(
        &mut self,
        table: Table,
        range: &RangeInclusive<Seq>,
    ) -> rusqlite::Result<Option<(Seq, usize)>> {
        let wanted = self.order.first(range);
        if !self.loaded[table as usize].covers.as_ref().is_some_and(|all| all.contains(&wanted)) {
            let entries = match table {
                Table::Blocks => self.load_block(range)?,
                Table::Records => self.load_rows(range)?,
            };
            let (first, last) = (entries.seqs().first(), entries.seqs().last());
            let covers = match first.zip(last) {
                Some((first, last)) => *first.min(&wanted)..=*last.max(&wanted),
                None => range.clone(),
            };
            self.loaded[table as usize] = Loaded { covers: Some(covers), entries };
        }
        let seqs = self.loaded[table as usize].entries.seqs();
        let index = match self.order {
            Order::OldestFirst => Some(seqs.partition_point(|seq| *seq < wanted)),
            Order::NewestFirst => seqs.partition_point(|seq| *seq <= wanted).checked_sub(1),
        };
        let found = index.and_then(|index| Some((*seqs.get(index)?, index)));
        Ok(found.filter(|(seq, _)| range.contains(seq)))
    }

    /// The first block that overlaps `range`. It is empty if there is none.
    fn load_block(&self, range: &RangeInclusive<Seq>) -> rusqlite::Result<Block> {
        let (start, end) = (*range.start(), *range.end());
        let start = match self.order {
            Order::OldestFirst => start,
            // Either the block around the range's end, or else the last one before that.
            Order::NewestFirst => {
                if let Some((block, _)) =
                    Block::read_first(self.connection, [end, end], self.content)?
                {
                    return Ok(block);
                }
                let sql = "SELECT coalesce(max(last_seq), ?2) FROM blocks WHERE last_seq BETWEEN ?1 AND ?2";
                self.connection.prepare_cached(sql)?.query_row([start, end], |row| row.get(0))?
            }
        };
        let found = Block::read_first(self.connection, [start, end], self.content)?;
        Ok(found.map(|(block, _)| block).unwrap_or_default())
    }

    /// The first few records' entries in `range`, up to any that is damaged.
    fn load_rows(&self, range: &RangeInclusive<Seq>) -> rusqlite::Result<Block> {
        let sql = format!(
            "SELECT {ROW_COLUMNS} FROM record_entries WHERE seq BETWEEN ? AND ? ORDER BY seq {}",
            direction(self.order)
        );
        let mut statement = self.connection.prepare_cached(&sql)?;
        let (mut rows, mut read) =
            (statement.query([range.start(), range.end()])?, Block::default());
        while read.text_bytes() < ROWS_BYTES {
            match rows.next().and_then(|row| row.map(Line::of_row).transpose()) {
                Ok(Some(line)) => read.push(line),
                Err(error) if read.seqs().is_empty() => return Err(error),
                Ok(None) | Err(_) => break,
            }
        }
        if self.order == Order::OldestFirst {
            return Ok(read);
        }
        let mut rising = Block::default();
        (0..read.seqs().len()).rev().for_each(|index| rising.push(read.line(index)));
        Ok(rising)
    }
}

pub fn head(connection: &Connection) -> rusqlite::Result<Seq> {
    let sql = "SELECT max((SELECT coalesce(max(last_seq), 0) FROM blocks),
                          (SELECT coalesce(max(seq), 0) FROM record_entries))";
    connection.prepare_cached(sql)?.query_row([], |row| row.get(0))
}
