//! Senders' events, which go to the consumer in memory and are confirmed when it acks them.
//!
//! They are never written to the queue's table. A crash loses only events that have had no 2xx.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, future};
use tokio::{sync::OwnedSemaphorePermit, time::timeout};
use tokio_util::sync::CancellationToken;

use super::queue::{Handover, QueueState};
use crate::broker::{BrokerError, Confirmation, Delivery, NewWork};

/// Senders are refused once the consumer has acked nothing for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Fails the confirmation when it is dropped, unless the delivery was acked.
struct FailOnDrop(Option<Arc<Confirmation>>);

impl Drop for FailOnDrop {
    fn drop(&mut self) {
        if let Some(confirmation) = &self.0 {
            confirmation.fail(|| BrokerError::NotStored("the consumer was interrupted".into()));
        }
    }
}

impl Handover {
    pub fn into_delivery(
        self,
        queue: Arc<QueueState>,
        permit: Option<OwnedSemaphorePermit>,
        consumer_ended: &CancellationToken,
    ) -> Delivery {
        let (NewWork { message, drafts }, confirmation) = (self.work, self.confirmation);
        let mut unacked = FailOnDrop(Some(confirmation.clone()));
        let ack = move || {
            queue.acks.fetch_add(1, Relaxed);
            unacked.0.take().inspect(|confirmation| confirmation.ack_one());
            drop((unacked, permit));
            future::ready(()).boxed()
        };
        let mut delivery = Delivery::new(message.properties, message.body, consumer_ended, ack);
        (delivery.drafts, delivery.confirmation) = (drafts, Some(confirmation));
        delivery
    }
}

pub(super) async fn publish(queue: &QueueState, all: Vec<NewWork>) -> Result<(), BrokerError> {
    let confirmation = Arc::new(Confirmation::of(all.len()));
    {
        let mut waiting = queue.handovers.lock();
        // With no consumer, what has been refused would otherwise pile up.
        waiting.retain(|handover| !handover.confirmation.has_failed());
        let after_row = queue.newest_row.load(Relaxed);
        let handover = |work| Handover { after_row, work, confirmation: confirmation.clone() };
        waiting.extend(all.into_iter().map(handover));
    }
    queue.has_news.notify_one();
    loop {
        let acks = queue.acks.load(Relaxed);
        match timeout(STALL_TIMEOUT, confirmation.outcome()).await {
            Ok(outcome) => return outcome,
            Err(_) if queue.acks.load(Relaxed) > acks => {}
            Err(_) => {
                *queue.stalled_at_ack.lock() = Some(acks);
                confirmation.fail(stalled);
            }
        }
    }
}

fn stalled() -> BrokerError {
    BrokerError::NotStored(format!("the log has taken nothing for {STALL_TIMEOUT:?}"))
}

/// Fails from the time that senders were refused for a stall until the consumer moves again.
pub(super) fn check_moving(queue: &QueueState) -> Result<(), BrokerError> {
    let is_stalled = *queue.stalled_at_ack.lock() == Some(queue.acks.load(Relaxed));
    if is_stalled { Err(stalled()) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::broker::{Destination, Message, Properties};

    #[tokio::test(start_paused = true)]
    async fn senders_wait_while_the_queue_moves_and_are_refused_once_it_stands_still() {
        let (queue, started) = (QueueState::default(), Instant::now());
        let (destination, properties) = (Destination::Work, Properties::pack());
        let message = Message { destination, properties, body: "{}".into() };
        let ack_another = async {
            sleep(STALL_TIMEOUT / 2).await;
            queue.acks.fetch_add(1, Relaxed);
        };
        let work = vec![NewWork { message, drafts: Vec::new() }];
        let (outcome, ()) = tokio::join!(publish(&queue, work), ack_another);
        assert!(matches!(outcome, Err(BrokerError::NotStored(_))));
        assert_eq!(started.elapsed(), 2 * STALL_TIMEOUT);

        assert!(check_moving(&queue).is_err());
        queue.acks.fetch_add(1, Relaxed);
        assert!(check_moving(&queue).is_ok());
    }
}
