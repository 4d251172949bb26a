//! Feeds one subscriber's queue to its handler. Each subscriber has its own task, queue and retry
//! budget, so none can delay another.

mod attempt;
mod pace;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{handlers::Handler, reporter::Reporter};
use crate::{
    broker::{Broker, Consumer, Delivery, topology::subscriber_queue},
    config::SubscriberSpec,
    metrics::Metrics,
    outage::TaskError,
    storage::StateStore,
};
use pace::Pace;

/// Enough that a handler never waits for the broker.
const PREFETCH: u16 = 32;
/// After a batch that was not full, the next gathers for this long, so that a trickle of facts does
/// not cost a sync and an ack each.
const SPACING: Duration = Duration::from_millis(25);
/// The deliveries in flight at once, when order does not matter.
const CONCURRENCY: usize = 16;

/// What all subscribers share.
#[derive(Clone)]
pub struct Surroundings {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn StateStore>,
    pub metrics: Arc<Metrics>,
    /// Deliveries are given back after this long, well before the broker's ack timeout.
    pub max_hold: Duration,
    /// Cancelled at the drain deadline.
    pub overdue: CancellationToken,
}

pub struct Subscriber {
    spec: SubscriberSpec,
    queue: String,
    handler: Arc<dyn Handler>,
    around: Surroundings,
    pace: Mutex<Pace>,
    reporter: Reporter,
}

impl Subscriber {
    pub fn new(spec: SubscriberSpec, handler: Arc<dyn Handler>, around: Surroundings) -> Self {
        let queue = subscriber_queue(&spec.name);
        let reporter = Reporter::new(around.store.clone(), &queue);
        let pace = Mutex::new(Pace::new(spec.retry, spec.ordered, handler.manner().longest_pause));
        Self { spec, queue, handler, around, pace, reporter }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        while let Some(consumer) =
            stop.run_until_cancelled(self.around.broker.consume(&self.queue, PREFETCH)).await
        {
            self.reporter.took_over().await;
            // No attempt begins after the release. Whatever is unsettled then goes back.
            let release = stop.child_token();
            let timer = async {
                tokio::time::sleep(self.around.max_hold).await;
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
        let (batch, at_once) =
            if self.spec.ordered { (self.handler.manner().batch, 1) } else { (1, CONCURRENCY) };
        let mut in_flight = FuturesUnordered::new();
        // Dropping one would end the consumer under the attempts that are still in flight.
        let mut unsettled: Vec<Delivery> = Vec::new();
        loop {
            let has_room = in_flight.len() < at_once && !release.is_cancelled();
            tokio::select! {
                Some(next) = release.run_until_cancelled(consumer.next_batch(batch)), if has_room => {
                    let deliveries = next?;
                    in_flight.push(async move {
                        let has_room = deliveries.len() < batch;
                        let left = self.deliver(deliveries, release).await;
                        if has_room {
                            release.run_until_cancelled(tokio::time::sleep(SPACING)).await;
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
