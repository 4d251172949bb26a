//! The broker on the embedded database: each queue is its rows in the `messages` table.

mod consumer;
mod recent;

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::sync::{Mutex, Notify};

use super::{Broker, BrokerError, Consumer, Destination, Message, Unconfirmed, topology::Topology};
use crate::database::{Database, DatabaseError};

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
        Self::Unavailable(error.to_string())
    }
}

fn no_queue(name: &str) -> BrokerError {
    BrokerError::Unavailable(format!("there is no queue {name}"))
}

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

impl EmbeddedBroker {
    pub fn new(database: Arc<Database>, topology: Topology) -> Self {
        let queues = topology.queues.iter().map(|queue| (queue.name.clone(), Arc::default()));
        Self { database, queues: queues.collect(), topology }
    }

    /// A page of the messages in all queues, with their ids, after the one with the id `after`.
    pub async fn waiting(&self, after: i64) -> Result<Vec<(i64, Queued)>, BrokerError> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT * FROM messages WHERE id > ? ORDER BY id";
            consumer::read_page(connection, sql, [after], usize::MAX)
        });
        Ok(read.await?)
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

    async fn enqueue(&self, rows: Vec<Queued>) -> Result<(), BrokerError> {
        if rows.is_empty() {
            return Ok(());
        }
        let queues: Vec<_> = rows.iter().map(|row| self.queues.get(&row.queue).cloned()).collect();
        let write = self.database.write_then(
            move |connection| {
                let mut add =
                    connection.prepare_cached("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?)")?;
                let numbered = rows.into_iter().map(|row| {
                    Ok((add.insert((&row.queue, row.due, &row.properties, &*row.body))?, row))
                });
                numbered.collect::<rusqlite::Result<Vec<_>>>()
            },
            move |committed| {
                for (queue, (id, row)) in queues.into_iter().zip(committed) {
                    let Some(queue) = queue.filter(|_| row.due == 0) else { continue };
                    queue.recent.lock().push(id, row);
                    queue.published.notify_one();
                }
            },
        );
        Ok(write.await?)
    }
}

#[async_trait]
impl Broker for EmbeddedBroker {
    async fn publish(&self, messages: &[Message]) -> Result<(), Unconfirmed> {
        let published = async { self.enqueue(self.rows(messages)?).await };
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

    async fn depth(&self, queue: &str) -> Result<u64, BrokerError> {
        let queue = queue.to_owned();
        let read = self.database.read(move |connection| {
            let sql = "SELECT count(*) FROM messages WHERE queue = ? AND due = 0";
            connection.prepare_cached(sql)?.query_row([queue], |row| row.get(0))
        });
        Ok(read.await?)
    }

    async fn ready(&self) -> Result<(), BrokerError> {
        Ok(self.database.writable().await?)
    }

    async fn close(&self) {
        self.database.close().await;
    }
}
