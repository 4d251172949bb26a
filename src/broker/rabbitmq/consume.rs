//! Consuming, on a channel for each consumer.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::{FutureExt, StreamExt, stream};
use lapin::{protocol::constants::REPLY_SUCCESS, types::FieldTable};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{DEADLINE, RabbitBroker, properties, short};
use crate::broker::{BrokerError, Consumer, Delivery};

impl RabbitBroker {
    pub(super) async fn open_consumer(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<Consumer, BrokerError> {
        let channel = self.consuming.unblocked_connection().await?.create_channel().await?;
        channel.basic_qos(prefetch, Default::default()).await?;
        let consume = channel.basic_consume(
            short(queue)?,
            "".into(),
            Default::default(),
            FieldTable::default(),
        );
        let mut incoming = self.consuming.check(consume.await)?;

        let in_hand = self.in_hand.get(queue).cloned().unwrap_or_default();
        let (arrived, mut deliveries) = mpsc::channel(prefetch.into());
        let ended = CancellationToken::new();
        let consumer = Consumer::new(
            stream::poll_fn(move |cx| deliveries.poll_recv(cx)).boxed(),
            ended.clone(),
        );
        self.consuming.runtime.spawn(async move {
            let pass_on = async {
                // When the broker cancels the consumer, the stream just ends.
                while let Some(next) = incoming.next().await {
                    let next = next.map(|delivery| adopt(delivery, &in_hand, &ended));
                    let _ = arrived.send(next.map_err(BrokerError::from)).await;
                }
            };
            ended.run_until_cancelled(pass_on).await;
            // Closing returns the unsettled deliveries before another consumer becomes active.
            // Cancelling first would let it overtake them.
            let _ =
                tokio::time::timeout(DEADLINE, channel.close(REPLY_SUCCESS, "done".into())).await;
            drop(incoming);
        });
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
