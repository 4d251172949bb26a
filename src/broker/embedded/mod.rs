//! The broker on the embedded database: each queue is a set of rows in the `messages` table. Only
//! senders' events pass that table by.

mod consumer;
mod handover;
mod queue;
mod retire;
mod rows;

use std::{
    collections::HashMap,
    ops::RangeInclusive,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use async_trait::async_trait;

use super::{
    Broker, BrokerError, Consumer, Depth, Destination, Keeper, Message, NewWork, QueueContents,
    QueuedMessage, Unconfirmed,
    topology::{Bindings, FACTS_EXCHANGE, Queue, Topology, WORK_QUEUE},
};
use crate::{
    event::json,
    runtime::outage::TaskError,
    storage::{
        StoreError,
        sqlite::database::{Database, DatabaseError, Growth},
    },
};
use queue::QueueState;

pub struct EmbeddedBroker {
    database: Arc<Database>,
    topology: Topology,
    queues: HashMap<String, Arc<QueueState>>,
}

struct NewRow {
    queue: Arc<QueueState>,
    /// When a retry joins its queue, in Unix milliseconds; 0 for a message that is already queued.
    due: i64,
    /// It gets its id when it is written.
    message: QueuedMessage,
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

fn is_work(message: &Message) -> bool {
    match &message.destination {
        Destination::Work => true,
        Destination::Queue(queue) => queue == WORK_QUEUE,
        _ => false,
    }
}

impl EmbeddedBroker {
    pub fn new(database: Arc<Database>, topology: Topology) -> Self {
        let queues = topology.queues.iter().map(|queue| (queue.name.clone(), Arc::default()));
        let queues: HashMap<String, Arc<QueueState>> = queues.collect();
        // Run on the writer thread, so that no row is counted both here and by a later publish or
        // ack.
        let counted = queues.clone();
        database.submit(Growth::None, rows::bytes_by_queue, move |sums| {
            for (name, bytes) in sums.into_iter().flatten() {
                if let Some(queue) = counted.get(&name) {
                    queue.add_bytes(bytes);
                }
            }
        });
        Self { database, queues, topology }
    }

    fn queue(&self, name: &str) -> Result<&Arc<QueueState>, BrokerError> {
        self.queues.get(name).ok_or_else(|| no_queue(name))
    }

    fn growth(&self, messages: &[Message]) -> Result<Growth, BrokerError> {
        Ok(match messages.iter().map(|message| message.body.len()).sum() {
            0 => Growth::None,
            bytes if messages.iter().any(is_work) => {
                Growth::Requeue { bytes, backlog: self.queue(WORK_QUEUE)?.bytes() }
            }
            bytes => Growth::Pipeline(bytes),
        })
    }

    fn route(&self, messages: &[Message]) -> Result<Vec<NewRow>, BrokerError> {
        let mut rows = Vec::new();
        for Message { destination, properties, body } in messages {
            let ((exchange, key), rows_before) = (destination.address(), rows.len());
            for queue in self.topology.route(exchange, key) {
                rows.push(NewRow {
                    queue: self.queue(&queue.name)?.clone(),
                    due: match destination {
                        Destination::Delayed(_, delay) => rows::now_ms() + delay.as_millis() as i64,
                        _ => 0,
                    },
                    message: QueuedMessage {
                        id: 0,
                        queue: queue.name.clone(),
                        properties: properties.clone(),
                        body: body.clone(),
                    },
                });
            }
            if rows.len() == rows_before && !matches!(destination, Destination::Facts(_)) {
                return Err(no_queue(key));
            }
        }
        Ok(rows)
    }

    async fn write_rows(&self, messages: &[Message]) -> Result<(), BrokerError> {
        let rows: Arc<[NewRow]> = self.route(messages)?.into();
        if rows.is_empty() {
            return Ok(());
        }
        for row in rows.iter() {
            row.queue.add_bytes(row.message.body.len());
        }
        let to_write = rows.clone();
        let write = self.database.write_then(
            self.growth(messages)?,
            move |connection| {
                let mut insert =
                    connection.prepare_cached("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?)")?;
                let ids = to_write.iter().map(|NewRow { message, due, .. }| {
                    let properties = json::to_string(&message.properties);
                    insert.insert((&message.queue, due, properties, &*message.body))
                });
                ids.collect::<rusqlite::Result<Vec<_>>>()
            },
            move |ids| {
                for (index, NewRow { queue, due, message }) in rows.iter().enumerate() {
                    match &ids {
                        Ok(ids) if *due == 0 => {
                            queue.newest_row.fetch_max(ids[index].unsigned_abs(), Relaxed);
                            queue.has_news.notify_one();
                        }
                        Ok(_) => {}
                        Err(_) => queue.subtract_bytes(message.body.len()),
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
        self.write_rows(messages).await.map_err(|error| Unconfirmed { confirmed: 0, error })
    }

    async fn publish_work(&self, work: Vec<NewWork>) -> Result<(), BrokerError> {
        handover::publish(self.queue(WORK_QUEUE)?, work).await
    }

    fn may_route_fact(&self, key: &str) -> bool {
        self.topology.route(FACTS_EXCHANGE, key).next().is_some()
    }

    async fn consume(&self, queue: &str, prefetch: u16) -> Result<Consumer, BrokerError> {
        consumer::open(self.database.clone(), queue, self.queue(queue)?.clone(), prefetch).await
    }

    /// The lock on the data folder keeps other nodes out.
    fn is_exclusive(&self) -> bool {
        true
    }

    async fn depth(&self, queue: &str) -> Result<Depth, BrokerError> {
        let (state, name) = (self.queue(queue)?, queue.to_owned());
        let rows = self.database.read(move |connection| {
            let sql = "SELECT count(*) FROM messages WHERE queue = ? AND due = 0";
            connection.prepare_cached(sql)?.query_row([name], |row| row.get::<_, u64>(0))
        });
        let messages = rows.await?.saturating_sub(state.stuck_rows.lock().len() as u64);
        Ok(Depth { messages, bytes: state.bytes(), consumers: 1 })
    }

    async fn delayed(&self, queue: &str) -> Result<u64, BrokerError> {
        let name = queue.to_owned();
        let rows = self.database.read(move |connection| {
            let sql = "SELECT count(*) FROM messages WHERE queue = ? AND due > 0";
            connection.prepare_cached(sql)?.query_row([name], |row| row.get(0))
        });
        Ok(rows.await?)
    }

    async fn ready(&self) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn check_writable(&self) -> Result<(), BrokerError> {
        handover::check_moving(self.queue(WORK_QUEUE)?)?;
        Ok(self.database.writable().await?)
    }

    /// The topology exists only in this process, so there is nothing to restore.
    async fn restore_topology(&self, _declared: &Bindings) -> Result<(), BrokerError> {
        Ok(())
    }

    async fn retire_queue(&self, queue: &Queue, keeper: &dyn Keeper) -> Result<(), TaskError> {
        retire::run(&self.database, &queue.name, keeper).await
    }

    async fn close(&self) {
        self.database.close().await;
    }
}

#[async_trait]
impl QueueContents for EmbeddedBroker {
    async fn message_ids(&self) -> Result<RangeInclusive<u64>, StoreError> {
        Ok(self.database.read(rows::id_range).await?)
    }

    async fn messages(
        &self,
        ids: RangeInclusive<u64>,
        limit: usize,
    ) -> Result<Vec<QueuedMessage>, StoreError> {
        let read = self.database.read(move |connection| {
            let sql = "SELECT * FROM messages WHERE id BETWEEN ? AND ? ORDER BY id";
            rows::read_page(connection, sql, ids.into_inner(), limit)
        });
        Ok(read.await?)
    }
}
