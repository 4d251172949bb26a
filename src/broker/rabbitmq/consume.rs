//! Consuming, on a channel for each consumer.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::{FutureExt, StreamExt, stream};
use lapin::{protocol::constants::REPLY_SUCCESS, types::FieldTable};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{RabbitBroker, properties, short};
use crate::broker::{BrokerError, Consumer, Delivery};

impl RabbitBroker {
    pub(super) async fn open_consumer(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<Consumer, BrokerError> {
        let channel = self.consuming.unblocked_connection().await?.create_channel().await?;
        let (name, in_hand) = (short(queue)?, self.in_hand.get(queue).cloned().unwrap_or_default());
        let (arrived, mut deliveries) = mpsc::channel(prefetch.into());
        let (opened, outcome) = oneshot::channel();
        let ended = CancellationToken::new();
        let consumer = Consumer::new(
            stream::poll_fn(move |cx| deliveries.poll_recv(cx)).boxed(),
            ended.clone(),
        );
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
                // When the broker cancels the consumer, the stream just ends.
                while let Some(incoming) = &mut registered
                    && let Some(next) = incoming.next().await
                {
                    let next = next.map(|delivery| adopt(delivery, &in_hand, &ended));
                    let _ = arrived.send(next.map_err(BrokerError::from)).await;
                }
            };
            ended.run_until_cancelled(pass_on).await;
            drop(arrived);
            // Closing returns the unsettled deliveries before another consumer becomes active.
            // Cancelling first would let it overtake them.
            let _ = channel.close(REPLY_SUCCESS, "done".into()).await;
            drop(registered);
        });
        let outcome = outcome.await.map_err(|error| BrokerError::Unavailable(error.to_string()))?;
        self.consuming.check(outcome)?;
        Ok(consumer)
    }
}

fn adopt(
    delivery: lapin::message::Delivery,
    in_hand: &Arc<AtomicU64>,
    ended: &CancellationToken,
) -> Delivery {
    in_hand.fetch_add(1, Relaxed);
    let (acker, counted) = (delivery.acker, Counted(in_hand.clone()));
    let ack = move || {
        drop(counted);
        async move { drop(acker.ack(Default::default()).await) }.boxed()
    };
    Delivery::new(properties::decode(&delivery.properties), delivery.data.into(), ended, ack)
}

struct Counted(Arc<AtomicU64>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
