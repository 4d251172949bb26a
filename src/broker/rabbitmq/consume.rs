//! Consuming, on a channel for each consumer.
//!
//! RabbitMQ bounds what it sends ahead in messages, and each may be 16 MiB. So a consumer that is
//! sent too many bytes drops the excess, ends once the rest is settled, and is followed by one that
//! takes only a few at once, until the messages are small again.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::{FutureExt, StreamExt, future::select, stream};
use lapin::{protocol::constants::REPLY_SUCCESS, types::FieldTable};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{QueueState, RabbitBroker, properties, short};
use crate::broker::{BrokerError, Consumer, Delivery};

/// What a consumer may hold for each message of its prefetch. A pack is about 1 MiB.
const USUAL_BYTES: usize = 5 << 18;
const PREFETCH_WHEN_LARGE: u16 = 2;
/// After this many usual messages in a row, the large ones are taken to be over.
const USUAL_RUN: usize = 64;

impl RabbitBroker {
    pub(super) async fn open_consumer(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<Consumer, BrokerError> {
        let channel = self.consuming.unblocked_connection().await?.create_channel().await?;
        let (arrived, mut deliveries) = mpsc::channel(prefetch.into());
        let (name, (opened, outcome)) = (short(queue)?, oneshot::channel());
        let ended = CancellationToken::new();
        let consumer = Consumer::new(
            stream::poll_fn(move |cx| deliveries.poll_recv(cx)).boxed(),
            ended.clone(),
        );
        let queue = self.queue(queue);
        let is_narrow = queue.holds_large.load(Relaxed);
        let prefetch = if is_narrow { prefetch.min(PREFETCH_WHEN_LARGE) } else { prefetch };
        let held_bytes = watch::Sender::new(0);
        let forwarder = Forwarder { queue, prefetch, is_narrow, held_bytes, arrived, ended };
        // The task owns the channel from the start. If the caller gave up during an election and
        // the consume went through later, it would be the queue's active consumer, read by nobody.
        self.consuming.runtime.spawn(async move {
            let mut registered = None;
            let pass_on = async {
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
            forwarder.ended.run_until_cancelled(pass_on).await;
            drop(forwarder);
            // Closing returns the unsettled deliveries before another consumer becomes active.
            // Cancelling first would let it overtake them.
            let close = channel.close(REPLY_SUCCESS, "done".into());
            match &mut registered {
                Some(incoming) => discarding(incoming, close.map(drop)).await,
                None => drop(close.await),
            }
        });
        let outcome = outcome.await.map_err(|error| BrokerError::Unavailable(error.to_string()))?;
        self.consuming.check(outcome)?;
        Ok(consumer)
    }
}

struct Forwarder {
    queue: Arc<QueueState>,
    prefetch: u16,
    is_narrow: bool,
    /// Of the deliveries that are passed on and not settled. Each counts for at least one.
    held_bytes: watch::Sender<usize>,
    arrived: mpsc::Sender<Result<Delivery, BrokerError>>,
    ended: CancellationToken,
}

impl Forwarder {
    /// When the broker cancels the consumer, the stream just ends.
    async fn run(&self, incoming: &mut lapin::Consumer) {
        let mut usual_run = 0;
        while let Some(next) = incoming.next().await {
            let delivery = match next {
                Ok(delivery) => delivery,
                Err(error) => return drop(self.arrived.send(Err(error.into())).await),
            };
            let bytes = delivery.data.len();
            self.queue.sizes.lock().deliver(bytes);
            usual_run = if bytes > USUAL_BYTES { 0 } else { usual_run + 1 };
            let is_too_much = self.prefetch > PREFETCH_WHEN_LARGE
                && *self.held_bytes.borrow() + bytes > usize::from(self.prefetch) * USUAL_BYTES;
            if is_too_much || (self.is_narrow && usual_run > USUAL_RUN) {
                drop(delivery);
                self.queue.holds_large.store(is_too_much, Relaxed);
                let mut held_bytes = self.held_bytes.subscribe();
                discarding(incoming, held_bytes.wait_for(|bytes| *bytes == 0).map(drop)).await;
                return drop(self.arrived.send(Err(BrokerError::Resized)).await);
            }
            let _ = self.arrived.send(Ok(self.adopt(delivery))).await;
        }
    }

    fn adopt(&self, delivery: lapin::message::Delivery) -> Delivery {
        let (acker, counted) = (delivery.acker, Counted::new(self, delivery.data.len().max(1)));
        let ack = move || {
            async move {
                let _ = acker.ack(Default::default()).await;
                drop(counted);
            }
            .boxed()
        };
        let properties = properties::decode(&delivery.properties);
        let mut adopted = Delivery::new(properties, delivery.data.into(), &self.ended, ack);
        adopted.is_out_of_order = delivery.redelivered;
        adopted
    }
}

/// Keeps the client from piling up deliveries until `done`. Unacked, they go back to their queue.
async fn discarding(incoming: &mut lapin::Consumer, done: impl Future<Output = ()>) {
    let discard = incoming.for_each(async |_| ()).then(|()| std::future::pending::<()>());
    select(pin!(done), pin!(discard)).await;
}

struct Counted {
    queue: Arc<QueueState>,
    held_bytes: watch::Sender<usize>,
    bytes: usize,
}

impl Counted {
    fn new(Forwarder { queue, held_bytes, .. }: &Forwarder, bytes: usize) -> Self {
        queue.in_hand.fetch_add(1, Relaxed);
        held_bytes.send_modify(|held| *held += bytes);
        Self { queue: queue.clone(), held_bytes: held_bytes.clone(), bytes }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.queue.in_hand.fetch_sub(1, Relaxed);
        self.held_bytes.send_modify(|held| *held -= self.bytes);
    }
}
