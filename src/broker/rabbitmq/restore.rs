//! Recreates the queues and bindings that someone has removed while the node is running.
//!
//! Work and dead letters are published as mandatory, so they are returned if a binding is missing.
//! A fact could only be returned if no queue at all took it, and AMQP cannot ask whether a binding
//! exists. So the subscribers' bindings are redeclared before publishing the facts that need them.

use std::time::Duration;

use lapin::Channel;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Namespace, RabbitBroker, declare};
use crate::broker::{
    BrokerError, Destination, Message,
    topology::{self, Bindings, FACTS_EXCHANGE, Queue, subscriber_queue},
};

/// Each bind writes to RabbitMQ's metadata, so it is rate limited: once per interval for each
/// binding, with bursts of up to [`REBIND_BURST`].
const REBIND_INTERVAL: Duration = Duration::from_millis(200);
const REBIND_BURST: u32 = 20;

/// The bindings on `facts` that this node keeps in place.
pub(super) struct Rebinder(Mutex<Vec<Binding>>);

struct Binding {
    queue: String,
    key: String,
    /// Rate limiter state. Each bind moves it one interval ahead, and binds are skipped while it is
    /// a full burst ahead of now.
    throttled_until: Instant,
}

impl Rebinder {
    pub fn of(queues: &[Queue]) -> Self {
        let mut bindings = Vec::new();
        for queue in queues.iter().filter(|queue| queue.exchange == FACTS_EXCHANGE) {
            bindings.extend(queue.bindings.iter().map(|key| Binding {
                queue: queue.name.clone(),
                key: key.clone(),
                throttled_until: Instant::now(),
            }));
        }
        Self(Mutex::new(bindings))
    }

    /// Redeclares the bindings that `messages` need, on the channel that is about to publish them.
    pub async fn rebind_for(
        &self,
        channel: &Channel,
        names: &Namespace,
        messages: &[Message],
    ) -> lapin::Result<()> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for binding in self.0.lock().iter_mut() {
            let needs_it = |message: &Message| match &message.destination {
                Destination::Facts(key) => topology::matches(&binding.key, key),
                _ => false,
            };
            if binding.throttled_until < now + REBIND_INTERVAL * REBIND_BURST
                && messages.iter().any(needs_it)
            {
                binding.throttled_until = binding.throttled_until.max(now) + REBIND_INTERVAL;
                due.push((binding.queue.clone(), binding.key.clone()));
            }
        }
        for (queue, key) in due {
            declare::bind(channel, names, &queue, FACTS_EXCHANGE, &key).await?;
        }
        Ok(())
    }
}

impl RabbitBroker {
    pub(super) async fn restore(&self, declared: &Bindings) -> Result<(), BrokerError> {
        let is_current = |queue: &&Queue| {
            let stored = declared.iter().find(|(name, _)| subscriber_queue(name) == queue.name);
            queue.exchange == FACTS_EXCHANGE
                && stored.is_none_or(|(_, keys)| *keys == queue.bindings)
        };
        let current: Vec<Queue> = self.topology.queues.iter().filter(is_current).cloned().collect();
        self.rebinder
            .0
            .lock()
            .retain(|binding| current.iter().any(|queue| queue.name == binding.queue));

        // A deleted queue fails this or ends its consumer, and the next connection redeclares it.
        let channel = self.consuming.borrow_channel().await?;
        declare::exchanges(&channel, self.names(), &self.topology).await?;
        for queue in &current {
            for key in &queue.bindings {
                self.consuming.check(
                    declare::bind(&channel, self.names(), &queue.name, queue.exchange, key).await,
                )?;
            }
        }
        channel.give_back();
        // A node with the older configuration may have recreated these before it saw the new one.
        let connection = self.consuming.connection().await?;
        Ok(declare::unbind_stale(&connection, self.names(), &current).await?)
    }
}
