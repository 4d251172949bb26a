//! Puts back the queues and bindings that someone has removed while the node runs.
//!
//! Work and dead letters are published as mandatory, so a missing binding sends them back. A fact
//! comes back only if no queue at all takes it, and AMQP cannot ask whether a binding exists. So
//! the subscribers' bindings are made again ahead of the facts that need them.

use std::time::Duration;

use lapin::Channel;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{RabbitBroker, declare};
use crate::broker::{
    BrokerError, Destination, Message,
    topology::{self, Bindings, FACTS_EXCHANGE, Queue, subscriber_queue},
};

/// Each is a write to RabbitMQ's metadata, so a binding is made at most this often in the long run,
/// and [`REBIND_BURST`] times in a row.
const REBIND_INTERVAL: Duration = Duration::from_millis(200);
const REBIND_BURST: u32 = 20;

/// The bindings on `facts` that this node keeps in place.
pub(super) struct KeptBindings(Mutex<Vec<Kept>>);

struct Kept {
    queue: String,
    key: String,
    /// When the bindings made so far would have been, at one for each interval.
    paid_until: Instant,
}

impl KeptBindings {
    pub fn of(queues: &[Queue]) -> Self {
        let mut kept = Vec::new();
        for queue in queues.iter().filter(|queue| queue.exchange == FACTS_EXCHANGE) {
            kept.extend(queue.bindings.iter().map(|key| Kept {
                queue: queue.name.clone(),
                key: key.clone(),
                paid_until: Instant::now(),
            }));
        }
        Self(Mutex::new(kept))
    }

    /// Makes the bindings that `messages` need, on the channel that is about to carry them.
    pub async fn make_for(&self, channel: &Channel, messages: &[Message]) -> lapin::Result<()> {
        let (now, mut due) = (Instant::now(), Vec::new());
        for kept in self.0.lock().iter_mut() {
            let needs_it = |message: &Message| match &message.destination {
                Destination::Facts(key) => topology::matches(&kept.key, key),
                _ => false,
            };
            if kept.paid_until < now + REBIND_INTERVAL * REBIND_BURST
                && messages.iter().any(needs_it)
            {
                kept.paid_until = kept.paid_until.max(now) + REBIND_INTERVAL;
                due.push((kept.queue.clone(), kept.key.clone()));
            }
        }
        for (queue, key) in due {
            declare::bind(channel, &queue, FACTS_EXCHANGE, &key).await?;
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
        self.kept_bindings
            .0
            .lock()
            .retain(|kept| current.iter().any(|queue| queue.name == kept.queue));

        // A deleted queue fails this or ends its consumer, and the next connection declares it anew.
        let channel = self.consuming.borrow_channel().await?;
        declare::exchanges(&channel, &self.topology).await?;
        for queue in &current {
            for key in &queue.bindings {
                self.consuming
                    .check(declare::bind(&channel, &queue.name, queue.exchange, key).await)?;
            }
        }
        channel.give_back();
        // A node of the older configuration may have made these again before it knew.
        let connection = self.consuming.connection().await?;
        Ok(declare::unbind_stale(&connection, &current).await?)
    }
}
