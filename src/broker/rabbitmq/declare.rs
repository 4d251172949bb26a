//! Declares the topology. No setting may change a queue's arguments, since RabbitMQ refuses to
//! redeclare a queue with different ones.

use std::time::Duration;

use lapin::{
    Channel, Connection, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};

use super::{NOT_FOUND, Namespace, reply_code, short};
use crate::broker::topology::{DEAD_EXCHANGE, FACTS_EXCHANGE, Queue, Topology, WORK_EXCHANGE};

/// A message only expires at the head of its queue, so each delay has a queue to itself.
pub(super) fn retry_queue(queue: &str, delay: Duration) -> String {
    format!("{queue}.retry.{}ms", delay.as_millis())
}

pub(super) async fn all(
    connection: &Connection,
    names: &Namespace,
    topology: &Topology,
) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    exchanges(&channel, names, topology).await?;
    for queue in &topology.queues {
        with_retry_queues(&channel, names, queue).await?;
        for key in &queue.bindings {
            bind(&channel, names, &queue.name, queue.exchange, key).await?;
        }
    }
    Ok(())
}

pub(super) async fn bind(
    channel: &Channel,
    names: &Namespace,
    queue: &str,
    exchange: &str,
    key: &str,
) -> lapin::Result<()> {
    channel
        .queue_bind(
            names.name(queue)?,
            names.name(exchange)?,
            short(key)?,
            Default::default(),
            none(),
        )
        .await
}

/// Declares the exchanges, and the bindings between them.
pub(super) async fn exchanges(
    channel: &Channel,
    names: &Namespace,
    topology: &Topology,
) -> lapin::Result<()> {
    let branches = topology.branches.iter().map(|(exchange, _)| exchange.as_str());
    for exchange in [WORK_EXCHANGE, DEAD_EXCHANGE, FACTS_EXCHANGE].into_iter().chain(branches) {
        let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
        channel
            .exchange_declare(names.name(exchange)?, ExchangeKind::Topic, durable, none())
            .await?;
    }
    for (exchange, key) in &topology.branches {
        let (to, from) = (names.name(exchange)?, names.name(FACTS_EXCHANGE)?);
        channel.exchange_bind(to, from, short(key)?, Default::default(), none()).await?;
    }
    Ok(())
}

pub(super) async fn find_queue(
    connection: &Connection,
    names: &Namespace,
    name: &str,
) -> lapin::Result<Option<lapin::Queue>> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    match connection.create_channel().await?.queue_declare(names.name(name)?, passive, none()).await
    {
        Err(error) if reply_code(&error) == Some(NOT_FOUND) => Ok(None),
        found => found.map(Some),
    }
}

/// The queues that were declared before and no longer exist.
pub(super) async fn missing(
    connection: &Connection,
    names: &Namespace,
    topology: &Topology,
    include_new: bool,
) -> lapin::Result<Vec<String>> {
    let mut missing = Vec::new();
    for queue in topology.queues.iter().filter(|queue| include_new || !queue.is_new) {
        if find_queue(connection, names, &queue.name).await?.is_none() {
            missing.push(queue.name.clone());
        }
    }
    Ok(missing)
}

/// This must not run on every reconnect, since it could remove a newer configuration's bindings.
pub(super) async fn unbind_stale(
    connection: &Connection,
    names: &Namespace,
    queues: &[Queue],
) -> lapin::Result<()> {
    let channel = connection.create_channel().await?;
    for queue in queues {
        for key in &queue.stale_bindings {
            channel
                .queue_unbind(
                    names.name(&queue.name)?,
                    names.name(queue.exchange)?,
                    short(key)?,
                    none(),
                )
                .await?;
        }
    }
    Ok(())
}

async fn with_retry_queues(
    channel: &Channel,
    names: &Namespace,
    queue: &Queue,
) -> lapin::Result<()> {
    let mut arguments = Vec::new();
    if queue.exchange != DEAD_EXCHANGE {
        // We never reject a delivery. This catches what an operator's policy expires.
        arguments.extend(dead_letter_to(names, DEAD_EXCHANGE, &queue.name));
    }
    if queue.single_consumer {
        arguments.push(("x-single-active-consumer", AMQPValue::Boolean(true)));
    }
    quorum_queue(channel, names, &queue.name, arguments).await?;
    for delay in &queue.retry_delays {
        let mut arguments = Vec::from(dead_letter_to(names, "", &queue.name));
        arguments.push(("x-message-ttl", AMQPValue::LongLongInt(delay.as_millis() as i64)));
        quorum_queue(channel, names, &retry_queue(&queue.name, *delay), arguments).await?;
    }
    Ok(())
}

/// Without both the strategy and the overflow, RabbitMQ may drop what it dead-letters.
fn dead_letter_to(names: &Namespace, exchange: &str, key: &str) -> [(&'static str, AMQPValue); 4] {
    [
        ("x-dead-letter-exchange", text(&names.text(exchange))),
        ("x-dead-letter-routing-key", text(&names.key(exchange, key))),
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
    ]
}

async fn quorum_queue(
    channel: &Channel,
    names: &Namespace,
    name: &str,
    extra: Vec<(&'static str, AMQPValue)>,
) -> lapin::Result<()> {
    // A lost connection counts against every prefetched message, so under any delivery limit
    // enough reconnects would destroy healthy ones.
    let always = [("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(-1))];
    let mut arguments = none();
    for (key, value) in always.into_iter().chain(extra) {
        arguments.insert(key.into(), value);
    }
    channel
        .queue_declare(names.name(name)?, QueueDeclareOptions::durable(), arguments)
        .await
        .map(drop)
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

fn none() -> FieldTable {
    FieldTable::default()
}
