//! The `messages` table.

use std::ops::RangeInclusive;

use rusqlite::{Connection, Params};

use crate::broker::QueuedMessage;

const PAGE_BYTES: usize = 1 << 20;

pub(super) fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

/// `sql` selects whole rows.
pub(super) fn read_page(
    connection: &Connection,
    sql: &str,
    parameters: impl Params,
    limit: usize,
) -> rusqlite::Result<Vec<QueuedMessage>> {
    let mut statement = connection.prepare_cached(sql)?;
    let mut rows = statement.query(parameters)?;
    let (mut page, mut bytes) = (Vec::new(), 0);
    while page.len() < limit
        && bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let properties = row.get_ref("properties")?.as_str()?;
        let body: Vec<u8> = row.get("body")?;
        bytes += properties.len() + body.len();
        page.push(QueuedMessage {
            id: row.get("id")?,
            queue: row.get("queue")?,
            properties: serde_json::from_str(properties)
                .map_err(crate::storage::sqlite::database::damaged)?,
            body: body.into(),
        });
    }
    Ok(page)
}

/// The ids of the rows of all queues. The index holds the ids too, so a damaged row does not fail this.
pub(super) fn id_range(connection: &Connection) -> rusqlite::Result<RangeInclusive<u64>> {
    let sql = "SELECT coalesce(min(id), 1), coalesce(max(id), 0)
               FROM messages INDEXED BY messages_by_queue";
    connection.query_row(sql, [], |row| Ok(row.get(0)?..=row.get(1)?))
}

pub(super) fn bytes_by_queue(connection: &Connection) -> rusqlite::Result<Vec<(String, usize)>> {
    let sql = "SELECT queue, sum(length(body)) FROM messages GROUP BY queue";
    connection.prepare(sql)?.query_map([], |row| row.try_into())?.collect()
}
