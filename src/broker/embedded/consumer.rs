//! Reads one queue with a cursor over its rows. An ack deletes a row, so a new consumer, starting
//! from the first row, gets exactly what the previous one left unsettled. Handovers are delivered
//! between the rows, in the order of their arrival.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future, stream};
use tokio::{
    sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    queue::{Handover, QueueState},
    rows::{id_range, now_ms, read_page},
};
use crate::{
    broker::{BrokerError, Consumer, Delivery, QueuedMessage},
    storage::sqlite::database::{Database, DatabaseError, Growth},
};

/// The maximum delay before a due retry joins its queue.
const RETRY_CHECK_INTERVAL: Duration = Duration::from_millis(200);

struct Reader {
    database: Arc<Database>,
    name: Arc<str>,
    queue: Arc<QueueState>,
    /// One permit for each delivery that may be unsettled.
    prefetch: Arc<Semaphore>,
    ended: CancellationToken,
    /// The queue has no undelivered row up to this id.
    cursor: u64,
    /// The newest row when the consumer was opened. Those of an earlier process are among them, and
    /// must come before every handover.
    inherited_through: u64,
    page: VecDeque<QueuedMessage>,
    next_retry_check: Instant,
    _consuming: OwnedMutexGuard<()>,
}

pub(super) async fn open(
    database: Arc<Database>,
    name: &str,
    queue: Arc<QueueState>,
    prefetch: u16,
) -> Result<Consumer, BrokerError> {
    let consuming = queue.consuming.clone().lock_owned().await;
    // Wait until the previous consumer's acks are committed.
    database.flush().await?;
    let inherited_through = *database.read(id_range).await?.end();
    queue.newest_row.fetch_max(inherited_through, Relaxed);
    queue.stalled_at_ack.lock().take();
    let ended = CancellationToken::new();
    let reader = Reader {
        database,
        name: name.into(),
        queue,
        prefetch: Arc::new(Semaphore::new(prefetch.into())),
        ended: ended.clone(),
        cursor: 0,
        inherited_through,
        page: VecDeque::new(),
        next_retry_check: Instant::now(),
        _consuming: consuming,
    };
    let deliveries = stream::unfold(reader, async |mut reader| Some((reader.next().await, reader)));
    Ok(Consumer::new(deliveries.boxed(), ended))
}

impl Reader {
    async fn next(&mut self) -> Result<Delivery, BrokerError> {
        let permit = self.prefetch.clone().acquire_owned().await.ok();
        loop {
            if self.page.is_empty() && self.next_retry_check <= Instant::now() {
                self.admit_due_retries().await?;
            }
            let newest_row = self.queue.newest_row.load(Relaxed);
            if self.page.is_empty() && self.cursor < newest_row {
                self.page = self.read_rows().await?;
            }
            if self.page.is_empty() {
                self.cursor = self.cursor.max(newest_row);
            }
            let delivered_through = self.page.front().map_or(self.cursor, |row| row.id - 1);
            let is_due = |handover: &mut Handover| {
                handover.after_row.max(self.inherited_through) <= delivered_through
            };
            if let Some(handover) = self.queue.handovers.lock().pop_front_if(is_due) {
                return Ok(handover.into_delivery(self.queue.clone(), permit, &self.ended));
            }
            let Some(row) = self.page.pop_front() else {
                let _ = timeout_at(self.next_retry_check, self.queue.has_news.notified()).await;
                continue;
            };
            self.cursor = row.id;
            if !self.queue.stuck_rows.lock().contains(&row.id) {
                return Ok(self.delivery(row, permit));
            }
        }
    }

    fn delivery(&self, row: QueuedMessage, permit: Option<OwnedSemaphorePermit>) -> Delivery {
        let (database, queue) = (self.database.clone(), self.queue.clone());
        let (id, bytes, ended) = (row.id, row.body.len(), self.ended.clone());
        let ack = move || {
            queue.acks.fetch_add(1, Relaxed);
            database.submit(
                Growth::None,
                move |connection| {
                    connection.prepare_cached("DELETE FROM messages WHERE id = ?")?.execute([id])
                },
                move |deleted| match deleted {
                    Ok(rows) => queue.subtract_bytes(rows * bytes),
                    Err(DatabaseError::Damaged(_)) => {
                        queue.stuck_rows.lock().insert(id);
                        queue.subtract_bytes(bytes);
                    }
                    // The row is behind the cursor, so only a new consumer can deliver it again.
                    Err(_) => ended.cancel(),
                },
            );
            drop(permit);
            future::ready(()).boxed()
        };
        Delivery::new(row.properties, row.body, &self.ended, ack)
    }

    /// Skips damaged rows: they cannot be recovered, and must not block the rows after them.
    async fn read_rows(&mut self) -> Result<VecDeque<QueuedMessage>, BrokerError> {
        const NEXT: &str = "FROM messages WHERE queue = ? AND due = 0 AND id > ? ORDER BY id";
        let mut limit = self.prefetch.available_permits() + 1;
        loop {
            let parameters = (self.name.clone(), self.cursor);
            let page_parameters = parameters.clone();
            let read = self.database.read(move |connection| {
                read_page(connection, &format!("SELECT * {NEXT}"), page_parameters, limit)
            });
            match read.await {
                Err(DatabaseError::Damaged(_)) if limit > 1 => limit = 1,
                Err(DatabaseError::Damaged(cause)) => {
                    let id = self.database.read(move |connection| {
                        let sql = format!("SELECT id {NEXT} LIMIT 1");
                        connection.query_row(&sql, parameters, |row| row.get(0))
                    });
                    self.cursor = id.await?;
                    self.queue.stuck_rows.lock().insert(self.cursor);
                    let (queue, id) = (&*self.name, self.cursor);
                    tracing::error!(queue, id, cause, "a damaged message is passed over");
                }
                page => return Ok(page?.into()),
            }
        }
    }

    /// Moves the retries whose delay is over to the back of the queue.
    async fn admit_due_retries(&mut self) -> Result<(), BrokerError> {
        const DUE: &str = "FROM messages WHERE queue = ? AND due BETWEEN 1 AND ?";
        self.next_retry_check = Instant::now() + RETRY_CHECK_INTERVAL;
        let parameters = (self.name.clone(), now_ms());
        let check_parameters = parameters.clone();
        let any_is_due = self.database.read(move |connection| {
            connection.prepare_cached(&format!("SELECT 1 {DUE}"))?.exists(check_parameters)
        });
        if !any_is_due.await? {
            return Ok(());
        }
        let queue = self.queue.clone();
        let move_rows = move |connection: &rusqlite::Connection| {
            let copy = format!(
                "INSERT INTO messages SELECT NULL, queue, 0, properties, body {DUE} ORDER BY due, id"
            );
            if connection.execute(&copy, parameters.clone())? == 0 {
                return Ok(0);
            }
            let newest = connection.last_insert_rowid().unsigned_abs();
            connection.execute(&format!("DELETE {DUE}"), parameters.clone()).map(|_| newest)
        };
        let announce = move |newest: Result<u64, _>| {
            newest.map(|newest| _ = queue.newest_row.fetch_max(newest, Relaxed))
        };
        Ok(self.database.write_then(Growth::None, move_rows, announce).await?)
    }
}
