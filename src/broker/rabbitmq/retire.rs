//! Empties and deletes a queue that is no longer in the topology.

use std::time::Duration;

use tokio::time::sleep;

use super::{RabbitBroker, declare, with_timeout};
use crate::{
    broker::{BrokerError, Delivery, Keeper, topology::Queue},
    runtime::outage::TaskError,
};

const PREFETCH: u16 = 32;
/// For a message that has just expired in a delay queue, and is in neither queue's count.
const TRANSIT_PAUSE: Duration = Duration::from_secs(1);

impl RabbitBroker {
    /// The delay queues come first, since what expires in them moves on to the queue itself.
    pub(super) async fn retire(&self, queue: &Queue, keeper: &dyn Keeper) -> Result<(), TaskError> {
        let mut emptied = Vec::new();
        for delay in &queue.retry_delays {
            let name = declare::retry_queue(&queue.name, *delay);
            emptied.extend(self.empty_queue(&name, keeper).await?.then_some(name));
        }
        if !emptied.is_empty() {
            sleep(TRANSIT_PAUSE).await;
        }
        emptied.extend(self.empty_queue(&queue.name, keeper).await?.then(|| queue.name.clone()));
        for name in emptied {
            let delete = async {
                let channel = self.consuming.connection().await?.create_channel().await?;
                Ok(channel.queue_delete(self.names().name(&name)?, Default::default()).await?)
            };
            with_timeout(delete).await?;
        }
        Ok(())
    }

    /// Takes as many messages as the queue holds now. Returns false if there is no such queue.
    async fn empty_queue(&self, name: &str, keeper: &dyn Keeper) -> Result<bool, TaskError> {
        let find = async {
            Ok(declare::find_queue(&*self.consuming.connection().await?, self.names(), name)
                .await?)
        };
        let Some(found) = with_timeout(find).await? else { return Ok(false) };
        // What another consumer holds is not in the count.
        if found.consumer_count() > 0 {
            let cause = format!("{name} still has a consumer. Stop the nodes of the older release");
            return Err(BrokerError::Unavailable(cause).into());
        }
        let mut left = found.message_count() as usize;
        if left == 0 {
            return Ok(true);
        }
        let mut consumer = with_timeout(self.open_consumer(name, PREFETCH)).await?;
        while left > 0 {
            let batch = with_timeout(consumer.next_batch(PREFETCH.into())).await?;
            keeper.keep(batch.iter().map(|delivery| delivery.body.clone()).collect()).await?;
            left = left.saturating_sub(batch.len());
            Delivery::ack_all(batch).await;
        }
        Ok(true)
    }
}
