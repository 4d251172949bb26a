//! Consuming, on a channel for each consumer.
//!
//! RabbitMQ limits prefetch by message count, and each message may be 16 MiB. So a consumer that is
//! sent too many bytes drops the excess, and ends once the rest is settled. Its replacement uses a
//! small prefetch until the messages are small again.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::{FutureExt, StreamExt, future::select, stream};
use lapin::{protocol::constants::REPLY_SUCCESS, types::FieldTable};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{Namespace, QueueState, RabbitBroker, properties};
use crate::broker::{BrokerError, Consumer, Delivery};

/// The bytes that a consumer may hold per message of its prefetch. A pack is about 1 MiB.
const NORMAL_MESSAGE_BYTES: usize = 5 << 18;
const PREFETCH_WHEN_LARGE: u16 = 2;
/// After this many normal-sized messages in a row, the full prefetch is restored.
const NORMAL_STREAK: usize = 64;

impl RabbitBroker {
    pub(super) async fn open_consumer(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<Consumer, BrokerError> {
        let channel = self.consuming.unblocked_connection().await?.create_channel().await?;
        let (arrived, mut deliveries) = mpsc::channel(prefetch.into());
        let (name, (opened, outcome)) = (self.names().name(queue)?, oneshot::channel());
        let ended = CancellationToken::new();
        let consumer = Consumer::new(
            stream::poll_fn(move |cx| deliveries.poll_recv(cx)).boxed(),
            ended.clone(),
        );
        let queue = self.queue(queue);
        let is_throttled = queue.has_large_messages.load(Relaxed);
        let prefetch = if is_throttled { prefetch.min(PREFETCH_WHEN_LARGE) } else { prefetch };
        let held_bytes = watch::Sender::new(0);
        let forwarder = Forwarder {
            names: self.names().clone(),
            queue,
            prefetch,
            is_throttled,
            held_bytes,
            arrived,
            ended,
        };
        // The task owns the channel from the start. Otherwise, if the caller timed out during an
        // election and the consume succeeded later, the queue would have an active consumer that
        // nobody reads.
        self.consuming.runtime.spawn(async move {
            let mut registered = None;
            let forward = async {
                let consume = async {
                    channel.basic_qos(prefetch, Default::default()).await?;
                    channel
                        .basic_consume(name, "".into(), Default::default(), FieldTable::default())
                        .await
                };
                let _ = opened.send(consume.await.map(|incoming| registered = Some(incoming)));
                if let Some(incoming) = &mut registered {
                    forwarder.run(incoming).await;
                }
            };
            forwarder.ended.run_until_cancelled(forward).await;
            drop(forwarder);
            // Closing returns the unsettled deliveries before another consumer becomes active.
            // Cancelling first would let it overtake them.
            let close = channel.close(REPLY_SUCCESS, "done".into());
            match &mut registered {
                Some(incoming) => discard_until(incoming, close.map(drop)).await,
                None => drop(close.await),
            }
        });
        let outcome = outcome.await.map_err(|error| BrokerError::Unavailable(error.to_string()))?;
        self.consuming.check(outcome)?;
        Ok(consumer)
    }
}

struct Forwarder {
    names: Namespace,
    queue: Arc<QueueState>,
    prefetch: u16,
    is_throttled: bool,
    /// The size of the forwarded deliveries that are still unsettled. Each counts as at least one
    /// byte.
    held_bytes: watch::Sender<usize>,
    arrived: mpsc::Sender<Result<Delivery, BrokerError>>,
    ended: CancellationToken,
}

impl Forwarder {
    /// When the broker cancels the consumer, the stream just ends.
    async fn run(&self, incoming: &mut lapin::Consumer) {
        let mut normal_streak = 0;
        while let Some(next) = incoming.next().await {
            let delivery = match next {
                Ok(delivery) => delivery,
                Err(error) => return drop(self.arrived.send(Err(error.into())).await),
            };
            let bytes = delivery.data.len();
            self.queue.sizes.lock().deliver(bytes);
            normal_streak = if bytes > NORMAL_MESSAGE_BYTES { 0 } else { normal_streak + 1 };
            let is_over_budget = self.prefetch > PREFETCH_WHEN_LARGE
                && *self.held_bytes.borrow() + bytes
                    > usize::from(self.prefetch) * NORMAL_MESSAGE_BYTES;
            if is_over_budget || (self.is_throttled && normal_streak > NORMAL_STREAK) {
                drop(delivery);
                self.queue.has_large_messages.store(is_over_budget, Relaxed);
                let mut held_bytes = self.held_bytes.subscribe();
                discard_until(incoming, held_bytes.wait_for(|bytes| *bytes == 0).map(drop)).await;
                return drop(self.arrived.send(Err(BrokerError::Resized)).await);
            }
            let _ = self.arrived.send(Ok(self.convert(delivery))).await;
        }
    }

    fn convert(&self, delivery: lapin::message::Delivery) -> Delivery {
        let (acker, guard) = (delivery.acker, UnackedGuard::new(self, delivery.data.len().max(1)));
        let ack = move || {
            async move {
                let _ = acker.ack(Default::default()).await;
                drop(guard);
            }
            .boxed()
        };
        let mut properties = properties::decode(&delivery.properties);
        if let Some(queue) = properties.headers.get_mut("x-last-death-queue") {
            *queue = self.names.strip(queue).into();
        }
        let mut converted = Delivery::new(properties, delivery.data.into(), &self.ended, ack);
        converted.is_out_of_order = delivery.redelivered;
        converted
    }
}

/// Drops incoming deliveries until `done`, so that lapin does not buffer them. They are never
/// acked, so they go back to their queue.
async fn discard_until(incoming: &mut lapin::Consumer, done: impl Future<Output = ()>) {
    let discard = incoming.for_each(async |_| ()).then(|()| std::future::pending::<()>());
    select(pin!(done), pin!(discard)).await;
}

struct UnackedGuard {
    queue: Arc<QueueState>,
    held_bytes: watch::Sender<usize>,
    bytes: usize,
}

impl UnackedGuard {
    fn new(Forwarder { queue, held_bytes, .. }: &Forwarder, bytes: usize) -> Self {
        queue.unacked.fetch_add(1, Relaxed);
        held_bytes.send_modify(|held| *held += bytes);
        Self { queue: queue.clone(), held_bytes: held_bytes.clone(), bytes }
    }
}

impl Drop for UnackedGuard {
    fn drop(&mut self) {
        self.queue.unacked.fetch_sub(1, Relaxed);
        self.held_bytes.send_modify(|held| *held -= self.bytes);
    }
}
