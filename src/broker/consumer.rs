//! Consumers and their deliveries.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::BoxStream,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{BrokerError, Confirmation, Properties};
use crate::{event::Draft, runtime::outage::TaskError};

/// A batch ends with the delivery that brings its size up to this limit.
const BATCH_BYTES: usize = 2 << 20;

/// When it is dropped, every delivery that was not acked goes back to its place in the queue.
pub struct Consumer {
    deliveries: BoxStream<'static, Result<Delivery, BrokerError>>,
    ended: CancellationToken,
    _end_on_drop: DropGuard,
}

impl Consumer {
    /// `ended` is cancelled when the consumer, or one of its unsettled deliveries, is dropped.
    pub(super) fn new(
        deliveries: BoxStream<'static, Result<Delivery, BrokerError>>,
        ended: CancellationToken,
    ) -> Self {
        let deliveries = deliveries.fuse().boxed();
        Self { deliveries, _end_on_drop: ended.clone().drop_guard(), ended }
    }

    /// After an error, open a new consumer. Cancel safe.
    pub async fn next(&mut self) -> Result<Delivery, BrokerError> {
        let next = self.ended.run_until_cancelled(self.deliveries.next()).await.flatten();
        next.unwrap_or_else(|| Err(BrokerError::Unavailable("the consumer has ended".into())))
    }

    /// Waits for a delivery, then adds those that have already arrived, up to `limit` in total.
    pub async fn next_batch(&mut self, limit: usize) -> Result<Vec<Delivery>, BrokerError> {
        let mut batch = vec![self.next().await?];
        while batch.len() < limit
            && batch.iter().map(|delivery| delivery.body.len()).sum::<usize>() < BATCH_BYTES
            && let Some(delivery) = self.next().now_or_never()
        {
            batch.push(delivery?);
        }
        Ok(batch)
    }
}

/// Dropping a delivery unsettled ends its consumer. That is the only way to requeue it without
/// changing the queue's order.
pub struct Delivery {
    pub properties: Properties,
    pub body: Bytes,
    /// A redelivery, which may have overtaken others that were requeued with it.
    pub is_out_of_order: bool,
    /// See [`super::NewWork::drafts`]. A message that was ever stored has none.
    pub drafts: Vec<Draft>,
    /// Set if the message is in memory only. It is then never redelivered: its senders wait for the
    /// ack, and are refused if it does not come.
    pub confirmation: Option<Arc<Confirmation>>,
    ack: Box<dyn FnOnce() -> BoxFuture<'static, ()> + Send + Sync>,
    unsettled: DropGuard,
}

impl Delivery {
    pub(super) fn new(
        properties: Properties,
        body: Bytes,
        consumer_ended: &CancellationToken,
        ack: impl FnOnce() -> BoxFuture<'static, ()> + Send + Sync + 'static,
    ) -> Self {
        Self {
            properties,
            body,
            is_out_of_order: false,
            drafts: Vec::new(),
            confirmation: None,
            ack: Box::new(ack),
            unsettled: consumer_ended.clone().drop_guard(),
        }
    }

    /// Call this only once the outcome is durable, or the confirmation has failed. An ack can be
    /// lost, and the message is then redelivered.
    pub async fn ack(self) {
        (self.ack)().await;
        self.unsettled.disarm();
    }

    pub async fn ack_all(deliveries: impl IntoIterator<Item = Self>) {
        join_all(deliveries.into_iter().map(Self::ack)).await;
    }

    /// Ties a log line to this delivery.
    pub fn span(&self, queue: &str) -> tracing::Span {
        let properties = &self.properties;
        tracing::error_span!(
            "delivery",
            queue,
            message_id = properties.message_id.as_deref(),
            retry_count = properties.retry_count,
            traceparent = properties.header(Properties::TRACEPARENT),
        )
    }
}

/// Takes the messages of a queue that is being retired.
#[async_trait]
pub trait Keeper: Send + Sync {
    /// They leave the queue once this has succeeded. It may be given them again.
    async fn keep(&self, bodies: Vec<Bytes>) -> Result<(), TaskError>;
}
