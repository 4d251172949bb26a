//! The broker on the embedded database: each queue is its rows in the `messages` table.

mod consumer;
mod recent;

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{Mutex, Notify};

use super::{
    Broker, BrokerError, Consumer, Depth, Destination, Message, Unconfirmed,
    topology::{Bindings, Topology, WORK_QUEUE},
};
use crate::database::{Database, DatabaseError, Growth};

pub struct EmbeddedBroker {
    database: Arc<Database>,
    topology: Topology,
    queues: HashMap<String, Arc<QueueSignals>>,
}

#[derive(Default)]
struct QueueSignals {
    published: Notify,
    recent: parking_lot::Mutex<recent::Recent>,
    /// A queue has one consumer at a time.
    consuming: Arc<Mutex<()>>,
    /// Of the bodies in the queue, and on their way into it.
    bytes: AtomicI64,
    /// The rows on or beside a damaged page, which cannot be read or deleted, and are passed over.
    stuck: parking_lot::Mutex<HashSet<i64>>,
}

impl QueueSignals {
    fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed).try_into().unwrap_or(0)
    }
}

/// A row of the `messages` table, which is also what a backup holds.
#[derive(Clone, Debug)]
pub struct Queued {
    pub queue: String,
    /// When a retry joins its queue, in milliseconds since 1970; 0 for a message that is in it.
    pub due: i64,
    /// [`super::Properties`] as JSON.
    pub properties: String,
    pub body: Bytes,
}

impl Queued {
    fn size(&self) -> usize {
        self.properties.len() + self.body.len()
    }
}

impl From<DatabaseError> for BrokerError {
    fn from(error: DatabaseError) -> Self {
        match error {
            DatabaseError::Unavailable(_) => Self::Unavailable(error.to_string()),
            DatabaseError::Damaged(_) | DatabaseError::Denied(_) => Self::Denied(error.to_string()),
        }
    }
}

fn no_queue(name: &str) -> BrokerError {
    BrokerError::Denied(format!("there is no queue {name}"))
}

fn bytes_by_queue(connection: &rusqlite::Connection) -> rusqlite::Result<Vec<(String, i64)>> {
    let sql = "SELECT queue, sum(length(body)) FROM messages GROUP BY queue";
    connection.prepare(sql)?.query_map([], |row| row.try_into())?.collect()
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

impl EmbeddedBroker {
    pub fn new(database: Arc<Database>, topology: Topology) -> Self {
        let queues = topology.queues.iter().map(|queue| (queue.name.clone(), Arc::default()));
        let queues: HashMap<String, Arc<QueueSignals>> = queues.collect();
        // On the writer, so that it counts no row that a later publish or ack also counts.
        let counted = queues.clone();
        database.submit(Growth::None, bytes_by_queue, move |sums| {
            for (queue, bytes) in sums.into_iter().flatten() {
                counted.get(&queue).map(|queue| queue.bytes.fetch_add(bytes, Relaxed));
            }
        });
        Self { database, queues, topology }
    }

    /// From the first id of a message in any queue to the last.
    pub async fn waiting_ids(&self) -> Result<RangeInclusive<u64>, DatabaseError> {
        let read = self.database.read(|connection| {
            // The index holds the ids too, so a damaged row is no hindrance.
            let sql = "SELECT coalesce(min(id), 1), coalesce(max(id), 0)
                       FROM messages INDEXED BY messages_by_queue";
            connection.query_row(sql, [], |row| Ok(row.get(0)?..=row.get(1)?))
        });
        read.await
    }

    /// A page of the messages in all queues, with their ids.
    pub async fn waiting(
        &self,
        ids: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<(i64, Queued)>, DatabaseError> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT * FROM messages WHERE id BETWEEN ? AND ? ORDER BY id";
            consumer::read_page(connection, sql, ids.into_inner(), limit)
        });
        read.await
    }

    fn growth(&self, messages: &[Message]) -> Growth {
        let bytes = messages.iter().map(|message| message.body.len()).sum();
        let is_new_work = |message: &Message| match &message.destination {
            Destination::Work => true,
            Destination::Queue(queue) => queue == WORK_QUEUE,
            _ => false,
        };
        if bytes == 0 {
            Growth::None
        } else if messages.iter().any(is_new_work) {
            let backlog = self.queues.get(WORK_QUEUE).map_or(0, |work| work.bytes());
            Growth::Intake { bytes, backlog }
        } else {
            Growth::Pipeline(bytes)
        }
    }

    fn rows(&self, messages: &[Message]) -> Result<Vec<Queued>, BrokerError> {
        let mut rows = Vec::new();
        for Message { destination, properties, body } in messages {
            let ((exchange, key), before) = (destination.address(), rows.len());
            rows.extend(self.topology.route(exchange, key).map(|queue| Queued {
                queue: queue.name.clone(),
                due: match destination {
                    Destination::Delayed(_, delay) => now_ms() + delay.as_millis() as i64,
                    _ => 0,
                },
                properties: serde_json::json!(properties).to_string(),
                body: body.clone(),
            }));
            if rows.len() == before && !matches!(destination, Destination::Facts(_)) {
                return Err(no_queue(key));
            }
        }
        Ok(rows)
    }

    async fn enqueue(&self, growth: Growth, rows: Vec<Queued>) -> Result<(), BrokerError> {
        let with_queue = |row: Queued| Some((self.queues.get(&row.queue)?.clone(), row));
        let rows: Arc<[_]> = rows.into_iter().filter_map(with_queue).collect();
        if rows.is_empty() {
            return Ok(());
        }
        for (queue, row) in rows.iter() {
            queue.bytes.fetch_add(row.body.len() as i64, Relaxed);
        }
        let to_write = rows.clone();
        let write = self.database.write_then(
            growth,
            move |connection| {
                let mut add =
                    connection.prepare_cached("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?)")?;
                let ids = to_write
                    .iter()
                    .map(|(_, row)| add.insert((&row.queue, row.due, &row.properties, &*row.body)));
                ids.collect::<rusqlite::Result<Vec<_>>>()
            },
            move |ids| {
                for (index, (queue, row)) in rows.iter().enumerate() {
                    match &ids {
                        Ok(ids) if row.due == 0 => {
                            queue.recent.lock().push(ids[index], row.clone());
                            queue.published.notify_one();
                        }
                        Ok(_) => {}
                        Err(_) => _ = queue.bytes.fetch_sub(row.body.len() as i64, Relaxed),
                    }
                }
                ids.map(drop)
            },
        );
        Ok(write.await?)
    }
}

#[async_trait]
impl Broker for EmbeddedBroker {
    async fn publish(&self, messages: &[Message]) -> Result<(), Unconfirmed> {
        let published = async { self.enqueue(self.growth(messages), self.rows(messages)?).await };
        published.await.map_err(|error| Unconfirmed { confirmed: 0, error })
    }

    /// With more waiting behind it, no commit goes by without a share of the requests.
    fn publishes_in_flight(&self) -> usize {
        4
    }

    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError> {
        let signals = self.queues.get(queue).ok_or_else(|| no_queue(queue))?;
        consumer::open(self.database.clone(), queue, signals.clone(), prefetch).await
    }

    async fn depth(&self, queue: &str) -> Result<Depth, BrokerError> {
        let signals = self.queues.get(queue).ok_or_else(|| no_queue(queue))?;
        let queue = queue.to_owned();
        let rows = self.database.read(move |connection| {
            let sql = "SELECT count(*) FROM messages WHERE queue = ? AND due = 0";
            connection.prepare_cached(sql)?.query_row([queue], |row| row.get::<_, u64>(0))
        });
        let messages = rows.await?.saturating_sub(signals.stuck.lock().len() as u64);
        Ok(Depth { messages, bytes: signals.bytes(), consumers: 1 })
    }

    async fn ready(&self) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn check_writable(&self) -> Result<(), BrokerError> {
        Ok(self.database.writable().await?)
    }

    /// It exists only in this process.
    async fn restore_topology(&self, _declared: &Bindings) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn close(&self) {
        self.database.close().await;
    }
}
