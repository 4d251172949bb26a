//! Waits for what is on its way through the queues, where it cannot be changed.

use std::time::Duration;

use tokio::time::sleep;

use super::Erasures;
use crate::{
    broker::topology::WORK_QUEUE,
    event::Seq,
    outage::TaskError,
    processing::RollCall,
    storage::state::{self, LastError},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Erasures {
    /// Returns once every node has stored what it held, and obeyed the last order to forget.
    pub(super) async fn call_the_roll(&self) -> Result<(), TaskError> {
        let (store, tail, broker) = (self.store.clone(), self.tail.clone(), self.broker.clone());
        RollCall { store, tail, broker }.wait_for_backlog().await
    }

    /// Returns a seq. What has been accepted so far is in the log up to it, or among the dead letters,
    /// and its facts have left our own queues.
    pub(super) async fn wait_for_queues(&self) -> Result<Seq, TaskError> {
        self.call_the_roll().await?;
        while self.broker.delayed(WORK_QUEUE).await? > 0 {
            self.call_the_roll().await?;
        }
        let through = self.tail.fresh_head().await?;
        // A relay that is stalled reads its entries again for each try.
        while state::RELAYED.load(&*self.store).await? < through && !self.is_relay_stalled().await?
        {
            sleep(POLL_INTERVAL).await;
        }
        // The dead-letter queue comes last, since the others feed it.
        for queue in self.queues.iter().rev().filter(|queue| *queue != WORK_QUEUE) {
            while self.broker.delayed(queue).await? + self.broker.depth(queue).await?.messages > 0 {
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok(through)
    }

    async fn is_relay_stalled(&self) -> Result<bool, TaskError> {
        Ok(LastError::load_all(&*self.store)
            .await?
            .get(LastError::RELAY)
            .is_some_and(|error| error.ongoing))
    }
}
