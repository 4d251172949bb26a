//! Feeds one subscriber's queue to its handler. Each subscriber has its own task, queue and retry
//! budget, so none can delay another.

mod attempt;
mod backoff;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::OptionFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Handler, error_reporter::ErrorReporter};
use crate::{
    broker::{
        Broker, Consumer, Delivery,
        roll_call::{self, Respondent},
        topology::subscriber_queue,
    },
    config::{DeliveryOrder, SubscriberSpec},
    runtime::{metrics::Metrics, outage::TaskError},
    storage::StateStore,
};
use backoff::Backoff;

/// Enough that a handler never waits for the broker.
const PREFETCH: u16 = 32;
/// The pause after a batch that was not full. It lets the next batch fill up, so that a trickle of
/// facts does not cost a sync and an ack each.
const BATCH_PAUSE: Duration = Duration::from_millis(25);
/// The deliveries in flight at once, when order does not matter.
const CONCURRENCY: usize = 16;

/// What all subscribers share.
#[derive(Clone)]
pub struct QueueContext {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn StateStore>,
    pub metrics: Arc<Metrics>,
    /// Deliveries are requeued after this long, well before the broker's ack timeout.
    pub max_hold: Duration,
    /// Cancelled at the drain deadline.
    pub overdue: CancellationToken,
}

pub struct QueueSubscriber {
    spec: Arc<SubscriberSpec>,
    queue: String,
    handler: Arc<dyn Handler>,
    context: QueueContext,
    backoff: Mutex<Backoff>,
    reporter: ErrorReporter,
}

impl QueueSubscriber {
    pub fn new(
        spec: Arc<SubscriberSpec>,
        handler: Arc<dyn Handler>,
        context: QueueContext,
    ) -> Self {
        let queue = subscriber_queue(&spec.name);
        let reporter = ErrorReporter::new(context.store.clone(), &queue);
        let backoff = Mutex::new(Backoff::new(spec.retry(), spec.order() == DeliveryOrder::Log));
        Self { spec, queue, handler, context, backoff, reporter }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        while let Some(consumer) =
            stop.run_until_cancelled(self.context.broker.consume(&self.queue, PREFETCH)).await
        {
            self.reporter.reset().await;
            // No attempt starts once `release` is cancelled. Unsettled deliveries are then
            // requeued.
            let release = stop.child_token();
            let timer = async {
                tokio::time::sleep(self.context.max_hold).await;
                release.cancel();
                std::future::pending().await
            };
            tokio::select! {
                ended = self.drain(consumer?, &release) => ended?,
                () = timer => {}
            }
        }
        Ok(())
    }

    async fn drain(
        &self,
        mut consumer: Consumer,
        release: &CancellationToken,
    ) -> Result<(), TaskError> {
        let (batch, concurrency) = if self.spec.order() == DeliveryOrder::Log {
            (self.handler.options().batch, 1)
        } else {
            (1, CONCURRENCY)
        };
        let mut in_flight = FuturesUnordered::new();
        // Dropping one of these would end the consumer while other attempts are still in flight.
        let mut unsettled: Vec<Delivery> = Vec::new();
        let respondent = Respondent::new(&*self.context.store, &*self.context.broker, &self.queue);
        // No more is taken until the deliveries before these roll calls are settled.
        let mut calls: Vec<Delivery> = Vec::new();
        loop {
            if in_flight.is_empty() && unsettled.is_empty() {
                let call = roll_call::latest_call(&calls);
                Delivery::ack_all(calls.drain(..)).await;
                OptionFuture::from(call.map(|call| respondent.answer(call))).await;
            }
            let has_room =
                in_flight.len() < concurrency && calls.is_empty() && !release.is_cancelled();
            tokio::select! {
                Some(next) = release.run_until_cancelled(consumer.next_batch(batch)), if has_room => {
                    let mut deliveries = next?;
                    calls.extend(deliveries.extract_if(.., |next| roll_call::is_call(&next.properties, &next.body)));
                    in_flight.push(async move {
                        let has_room = deliveries.len() < batch;
                        let left = self.deliver(deliveries, release).await;
                        if has_room {
                            release.run_until_cancelled(tokio::time::sleep(BATCH_PAUSE)).await;
                        }
                        left
                    });
                }
                Some(left) = in_flight.next() => unsettled.extend(left?),
                else => break,
            }
        }
        if !unsettled.is_empty() {
            tracing::debug!(queue = self.queue, "a subscriber gave its deliveries back");
        }
        Ok(())
    }
}
