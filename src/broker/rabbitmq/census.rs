//! Counts the messages in the queues, without declaring any queue.

use super::{Addresses, Dialer, Link, declare::retry_queue, inspect_queue};
use crate::broker::{BrokerError, topology::Topology};

pub struct QueueCount {
    pub name: String,
    /// Does not include the messages that consumers hold unacked.
    pub ready: u32,
    pub consumers: u32,
}

/// Each queue of the topology, its delay queues included.
pub async fn census(
    addresses: Addresses,
    topology: &Topology,
) -> Result<Vec<QueueCount>, BrokerError> {
    let link = Link::new(Dialer::new("census", addresses));
    let mut counts = Vec::new();
    for queue in &topology.queues {
        let delayed = queue.retry_delays.iter().map(|delay| retry_queue(&queue.name, *delay));
        for name in delayed.chain([queue.name.clone()]) {
            let found = inspect_queue(&link, &name).await?;
            counts.push(QueueCount {
                name,
                ready: found.message_count(),
                consumers: found.consumer_count(),
            });
        }
    }
    link.close().await;
    Ok(counts)
}
