//! Reads one queue by a cursor over its rows. An ack deletes a row, so a new consumer, starting
//! from the first row, meets exactly what the last one left unsettled.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future, stream};
use rusqlite::{Connection, Params};
use tokio::{
    sync::{OwnedMutexGuard, Semaphore},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{QueueSignals, Queued, now_ms};
use crate::{
    broker::{BrokerError, Consumer, Delivery},
    database::{Database, DatabaseError, Growth},
};

const PAGE_BYTES: usize = 1 << 20;
/// How late a retry may join its queue.
const RETRY_CHECK: Duration = Duration::from_millis(200);

struct Reader {
    database: Arc<Database>,
    queue: Arc<str>,
    signals: Arc<QueueSignals>,
    credit: Arc<Semaphore>,
    ended: CancellationToken,
    cursor: i64,
    page: VecDeque<(i64, Queued)>,
    next_retry_check: Instant,
    _turn: OwnedMutexGuard<()>,
}

pub(super) async fn open(
    database: Arc<Database>,
    queue: &str,
    signals: Arc<QueueSignals>,
    prefetch: u16,
) -> Result<Consumer, BrokerError> {
    let turn = signals.consuming.clone().lock_owned().await;
    // The last consumer's acks are ahead of this write.
    database.flush().await?;
    let ended = CancellationToken::new();
    let reader = Reader {
        database,
        queue: queue.into(),
        signals,
        credit: Arc::new(Semaphore::new(prefetch.into())),
        ended: ended.clone(),
        cursor: 0,
        page: VecDeque::new(),
        next_retry_check: Instant::now(),
        _turn: turn,
    };
    let deliveries = stream::unfold(reader, async |mut reader| Some((reader.next().await, reader)));
    Ok(Consumer::new(deliveries.boxed(), ended))
}

impl Reader {
    async fn next(&mut self) -> Result<Delivery, BrokerError> {
        let credit = self.credit.clone().acquire_owned().await;
        let (id, Queued { properties, body, .. }) = loop {
            if let Some(row) = self.page.pop_front() {
                if !self.signals.stuck.lock().contains(&row.0) {
                    break row;
                }
                self.cursor = row.0;
                continue;
            }
            if self.next_retry_check <= Instant::now() {
                self.admit_due_retries().await?;
            }
            let recent = self.signals.recent.lock().take_after(self.cursor);
            self.page = match recent {
                Some(rows) => rows,
                None => self.read().await?,
            };
            if self.page.is_empty() {
                let _ = timeout_at(self.next_retry_check, self.signals.published.notified()).await;
            }
        };
        self.cursor = id;

        let (database, ended) = (self.database.clone(), self.ended.clone());
        let (signals, bytes) = (self.signals.clone(), body.len() as i64);
        let ack = move || {
            database.submit(
                Growth::None,
                move |connection| {
                    connection.prepare_cached("DELETE FROM messages WHERE id = ?")?.execute([id])
                },
                // A row that stays behind the cursor is only met again by a new consumer.
                move |deleted| match deleted {
                    Ok(rows) => _ = signals.bytes.fetch_sub(rows as i64 * bytes, Relaxed),
                    Err(DatabaseError::Damaged(_)) => {
                        signals.stuck.lock().insert(id);
                        signals.bytes.fetch_sub(bytes, Relaxed);
                    }
                    Err(_) => ended.cancel(),
                },
            );
            drop(credit);
            future::ready(()).boxed()
        };
        let properties = serde_json::from_str(&properties).unwrap_or_default();
        Ok(Delivery::new(properties, body, &self.ended, ack))
    }

    /// A damaged row is lost whatever we do, and must not hold up those behind it.
    async fn read(&mut self) -> Result<VecDeque<(i64, Queued)>, BrokerError> {
        const NEXT: &str = "FROM messages WHERE queue = ? AND due = 0 AND id > ? ORDER BY id";
        let mut limit = self.credit.available_permits() + 1;
        loop {
            let parameters = (self.queue.clone(), self.cursor);
            let asked = parameters.clone();
            let read = self.database.read(move |connection| {
                read_page(connection, &format!("SELECT * {NEXT}"), asked, limit)
            });
            match read.await {
                Err(DatabaseError::Damaged(_)) if limit > 1 => limit = 1,
                Err(DatabaseError::Damaged(cause)) => {
                    let id = self.database.read(move |connection| {
                        let sql = format!("SELECT id {NEXT} LIMIT 1");
                        connection.query_row(&sql, parameters, |row| row.get(0))
                    });
                    self.cursor = id.await?;
                    self.signals.stuck.lock().insert(self.cursor);
                    let (queue, id) = (&*self.queue, self.cursor);
                    tracing::error!(queue, id, cause, "a damaged message is passed over");
                }
                page => return Ok(page?.into()),
            }
        }
    }

    /// Moves the retries whose delay is over to the back of the queue.
    async fn admit_due_retries(&mut self) -> Result<(), BrokerError> {
        const DUE: &str = "FROM messages WHERE queue = ? AND due BETWEEN 1 AND ?";
        self.next_retry_check = Instant::now() + RETRY_CHECK;
        let parameters = (self.queue.clone(), now_ms());
        let asked = parameters.clone();
        let any = self.database.read(move |connection| {
            connection.prepare_cached(&format!("SELECT 1 {DUE}"))?.exists(asked)
        });
        if any.await? {
            let signals = self.signals.clone();
            let moved = self.database.write_then(
                Growth::None,
                move |connection| {
                    let copy = format!("INSERT INTO messages SELECT NULL, queue, 0, properties, body {DUE} ORDER BY due, id");
                    connection.execute(&copy, parameters.clone())?;
                    connection.execute(&format!("DELETE {DUE}"), parameters.clone())
                },
                // The moved rows are not among the recent ones, which so are no longer all there is.
                move |moved| moved.map(|_| *signals.recent.lock() = Default::default()),
            );
            moved.await?;
        }
        Ok(())
    }
}

pub(super) fn read_page(
    connection: &Connection,
    sql: &str,
    parameters: impl Params,
    limit: usize,
) -> rusqlite::Result<Vec<(i64, Queued)>> {
    let mut statement = connection.prepare_cached(sql)?;
    let mut rows = statement.query(parameters)?;
    let (mut page, mut bytes) = (Vec::new(), 0);
    while page.len() < limit
        && bytes < PAGE_BYTES
        && let Some(row) = rows.next()?
    {
        let body = row.get::<_, Vec<u8>>(4)?.into();
        let queued = Queued { queue: row.get(1)?, due: row.get(2)?, properties: row.get(3)?, body };
        bytes += queued.size();
        page.push((row.get(0)?, queued));
    }
    Ok(page)
}
