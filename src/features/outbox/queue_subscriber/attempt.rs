//! Processes deliveries until each is handled, sent for a retry, or parked.

use std::{collections::VecDeque, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{QueueSubscriber, backoff::Next};
use crate::{
    broker::{Delivery, Destination, Message},
    event::{FactHeader, Seq},
    features::{
        dead_letters::Parking,
        outbox::{Failure, Received},
    },
    runtime::{metrics::Stage, outage::TaskError},
};

/// How one call of the handler ended.
enum Attempt {
    Handled,
    /// Holds the seq of the first fact, or `None` if a delivery could not be parsed as a fact.
    Failed(Option<Seq>, Failure),
    /// Cancelled at the drain deadline.
    Interrupted,
}

impl QueueSubscriber {
    /// Settles the deliveries in order. Returns those that were still unsettled when `release` was
    /// cancelled or the drain deadline passed.
    ///
    /// They go to the handler as one batch. Suppose it fails on facts 1 to 32 because of fact 7.
    /// Blaming fact 1 would park a good fact, and repeating all 32 would never end. So from then on
    /// they go one at a time: 1 to 6 are acked, 7 uses its own retries, and 8 waits for it. An
    /// outage is not caused by any fact, so it does not split the batch.
    pub(super) async fn deliver(
        &self,
        deliveries: Vec<Delivery>,
        release: &CancellationToken,
    ) -> Result<Vec<Delivery>, TaskError> {
        let mut waiting = VecDeque::from(deliveries);
        let mut batch_size = waiting.len();
        while !waiting.is_empty()
            && release.run_until_cancelled(self.wait_for_backoff()).await.is_some()
        {
            let count = waiting.len().min(batch_size);
            match self.attempt(&waiting.make_contiguous()[..count]).await {
                Attempt::Interrupted => break,
                Attempt::Handled => {
                    self.backoff.lock().succeeded();
                    Delivery::ack_all(waiting.drain(..count)).await;
                }
                Attempt::Failed(_, failure) if count > 1 && !failure.is_outage() => batch_size = 1,
                Attempt::Failed(seq, failure) => {
                    // A panic's message may quote the fact, so only the fact's own letter keeps it.
                    let is_panic = matches!(failure, Failure::Panicked(_));
                    self.reporter
                        .failed(if is_panic { "the handler panicked" } else { failure.cause() })
                        .await;
                    // The ack follows the publish, so a crash in between repeats the fact.
                    if let Some(replacement) = self.after_failure(&waiting[0], seq, failure) {
                        let is_parked = matches!(replacement.destination, Destination::Dead(_));
                        self.context.broker.publish(&[replacement]).await?;
                        Delivery::ack_all(waiting.pop_front()).await;
                        if is_parked {
                            self.reporter.resolved().await;
                        }
                    }
                }
            }
        }
        Ok(waiting.into())
    }

    async fn wait_for_backoff(&self) {
        let not_before = self.backoff.lock().not_before();
        if not_before > Instant::now() {
            sleep_until(not_before).await;
        }
    }

    async fn attempt(&self, deliveries: &[Delivery]) -> Attempt {
        let facts: Vec<_> = match deliveries.iter().map(read).collect() {
            Ok(facts) => facts,
            Err(cause) => return Attempt::Failed(None, Failure::Invalid(cause)),
        };
        // For a batch, the handler logs each fact's own ids.
        let span = match deliveries {
            [only] => only.span(&self.queue),
            _ => tracing::error_span!("delivery", queue = self.queue),
        };
        let started = Instant::now();
        let Some(outcome) = self.call_handler(&facts).instrument(span).await else {
            return Attempt::Interrupted;
        };

        let label = match &outcome {
            Ok(()) => "handled",
            Err(failure) if failure.is_outage() => "away",
            Err(_) => "failed",
        };
        self.context.metrics.took(Stage::Deliver, started.elapsed());
        self.context.metrics.attempted(&self.spec.name, label, facts.len());
        match outcome {
            Ok(()) => {
                self.reporter.resolved().await;
                Attempt::Handled
            }
            Err(failure) => Attempt::Failed(facts.first().map(|fact| fact.header.seq), failure),
        }
    }

    /// `None` if the drain deadline cut it short.
    async fn call_handler(&self, facts: &[Received]) -> Option<Result<(), Failure>> {
        let call = AssertUnwindSafe(self.handler.handle(facts)).catch_unwind();
        let outcome = if self.handler.options().finishes_when_overdue {
            call.await
        } else {
            self.context.overdue.run_until_cancelled(call).await?
        };
        Some(
            outcome
                .unwrap_or_else(|panic| Err(Failure::Panicked(Parking::describe_panic(&*panic)))),
        )
    }

    /// The message that replaces the delivery, or `None` if it is retried in place.
    fn after_failure(
        &self,
        delivery: &Delivery,
        seq: Option<Seq>,
        failure: Failure,
    ) -> Option<Message> {
        let _span = delivery.span(&self.queue).entered();
        let (cause, is_outage) = (failure.cause().to_owned(), failure.is_outage());
        let next = self.backoff.lock().failed(seq, &delivery.properties, failure);
        match &next {
            Next::Park(parking) => parking.log(seq),
            _ if is_outage => tracing::warn!(cause, "a subscriber is waiting for its receiver"),
            _ => tracing::warn!(seq, error = cause, "will be retried"),
        }
        let body = delivery.body.clone();
        match next {
            Next::Again => None,
            Next::Later(delay, properties) => {
                let destination = Destination::Delayed(self.queue.clone(), delay);
                Some(Message { destination, properties, body })
            }
            Next::Park(parking) => {
                Some(parking.message(&self.queue, delivery.properties.clone(), body))
            }
        }
    }
}

fn read(delivery: &Delivery) -> Result<Received, String> {
    FactHeader::parse(&delivery.body).map(|(header, json)| Received { header, json })
}
