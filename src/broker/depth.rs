//! How much waits in a queue.

use super::{
    Broker, BrokerError,
    topology::{DEAD_QUEUE, WORK_QUEUE},
};

/// What is waiting or in this node's hands.
#[derive(Clone, Copy, Debug, Default)]
pub struct Depth {
    pub messages: u64,
    /// On RabbitMQ, an estimate: see `rabbitmq/sizes.rs`.
    pub bytes: u64,
    pub consumers: usize,
}

impl dyn Broker + '_ {
    /// The work queue's depth. Its bytes include the rejected events that wait beside it.
    pub async fn backlog(&self) -> Result<Depth, BrokerError> {
        let (work, dead) = tokio::try_join!(self.depth(WORK_QUEUE), self.depth(DEAD_QUEUE))?;
        Ok(Depth { bytes: work.bytes + dead.bytes, ..work })
    }
}

/// The backlog at which senders are refused.
#[derive(Clone, Copy, Debug)]
pub struct BacklogLimit {
    pub messages: u64,
    pub bytes: u64,
}

impl BacklogLimit {
    /// The share that is taken of the nearer of the two limits.
    pub fn share(self, backlog: Depth) -> f64 {
        let of_messages = backlog.messages as f64 / self.messages as f64;
        of_messages.max(backlog.bytes as f64 / self.bytes as f64)
    }

    pub fn check(self, Depth { messages, bytes, .. }: Depth) -> Result<(), String> {
        let waiting = match (messages >= self.messages, bytes >= self.bytes) {
            (true, _) => format!("{messages} messages are waiting (limits.backlog)"),
            (_, true) => format!("{bytes} bytes are waiting (limits.backlog_bytes)"),
            _ => return Ok(()),
        };
        Err(format!("the pipeline is full: {waiting}"))
    }
}
