//! Queue depth, and the limit on the backlog.

/// The messages that are waiting in a queue, or that this node holds unacked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Depth {
    pub messages: u64,
    /// On RabbitMQ, an estimate: see `rabbitmq/sizes.rs`.
    pub bytes: u64,
    pub consumers: usize,
}

/// The backlog at which senders are refused.
#[derive(Clone, Copy, Debug)]
pub struct BacklogLimit {
    pub messages: u64,
    pub bytes: u64,
}

impl BacklogLimit {
    /// The fraction of the limit in use, by messages or by bytes, whichever is higher.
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
