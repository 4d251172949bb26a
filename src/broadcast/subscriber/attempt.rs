//! Takes deliveries to their outcome: handled, sent to be retried, or parked.

use std::{collections::VecDeque, panic::AssertUnwindSafe};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Subscriber, pace::Next};
use crate::{
    broadcast::handlers::{Failure, Received},
    broker::{Delivery, Destination, Message, Parking},
    event::{json::Compact, time},
    metrics::Stage,
    outage::TaskError,
};

/// Above any depth that the limits let into the log.
const MOST_DEPTH: usize = 120;

impl Subscriber {
    /// Returns the deliveries that were still unsettled at the release or the drain deadline.
    pub(super) async fn deliver(
        &self,
        deliveries: Vec<Delivery>,
        release: &CancellationToken,
    ) -> Result<Vec<Delivery>, TaskError> {
        let (mut waiting, mut batch) = (VecDeque::from(deliveries), usize::MAX);
        while let Some(first) = waiting.front() {
            let span = first.span(&self.queue);
            let count = waiting.len().min(batch);
            let not_before = self.pace.lock().not_before();
            let paced = async {
                if not_before > Instant::now() {
                    sleep_until(not_before).await;
                }
            };
            if release.run_until_cancelled(paced).await.is_none() {
                break;
            }
            let facts: Result<Vec<_>, String> = waiting.iter().take(count).map(read).collect();
            let seq =
                facts.as_ref().ok().and_then(|facts| Some(facts.first()?.heading.seq)).unwrap_or(0);
            // The facts of a batch carry their own ids into what a handler logs.
            let within = if count == 1 {
                span.clone()
            } else {
                tracing::error_span!("delivery", queue = self.queue)
            };
            let outcome = match facts {
                Ok(facts) => self.attempt(&facts).instrument(within).await,
                Err(cause) => Some(Err(Failure::Invalid(cause))),
            };
            match outcome {
                None => break,
                Some(Ok(())) => {
                    self.pace.lock().succeeded();
                    Delivery::ack_all(waiting.drain(..count)).await;
                }
                // Which of them is at fault is found by taking them one at a time.
                Some(Err(failure)) if count > 1 && !matches!(failure, Failure::Away { .. }) => {
                    batch = 1;
                }
                Some(Err(failure)) => {
                    self.reporter.failed(failure.cause()).await;
                    if let Some(onward) = span.in_scope(|| self.after_failure(first, seq, failure))
                    {
                        self.around.broker.publish(&[onward]).await?;
                        Delivery::ack_all(waiting.pop_front()).await;
                    }
                }
            }
        }
        Ok(waiting.into())
    }

    /// `None` if the drain deadline cut it short.
    async fn attempt(&self, facts: &[Received]) -> Option<Result<(), Failure>> {
        let started = Instant::now();
        let call = AssertUnwindSafe(self.handler.handle(facts)).catch_unwind();
        let outcome = match self.handler.manner().finishes_when_overdue {
            true => call.await,
            false => self.around.overdue.run_until_cancelled(call).await?,
        };
        let outcome = outcome
            .unwrap_or_else(|panic| Err(Failure::Panicked(Parking::describe_panic(&*panic))));
        self.around.metrics.took(Stage::Deliver, started.elapsed());
        let label = match outcome {
            Ok(()) => "handled",
            Err(Failure::Away { .. }) => "away",
            Err(_) => "failed",
        };
        self.around.metrics.attempted(&self.spec.name, label, facts.len());
        if outcome.is_ok() {
            self.reporter.succeeded().await;
        }
        Some(outcome)
    }

    /// The message that takes the delivery's place, or `None` if it is retried where it is.
    fn after_failure(&self, delivery: &Delivery, seq: u64, failure: Failure) -> Option<Message> {
        let (cause, is_away) =
            (failure.cause().to_owned(), matches!(failure, Failure::Away { .. }));
        let next = self.pace.lock().failed(seq, &delivery.properties, failure, time::now());
        match &next {
            Next::Park(parking) => parking.log(Some(seq)),
            _ if is_away => tracing::warn!(cause, "a subscriber is waiting for its receiver"),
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
    let parse = || -> Result<Received, Box<dyn std::error::Error>> {
        let json = Compact::new(serde_json::from_slice(&delivery.body)?, MOST_DEPTH)?;
        Ok(Received {
            heading: serde_json::from_str(json.view().get())?,
            json: json.view().to_owned(),
        })
    };
    parse().map_err(|error| format!("it is not a fact: {error}"))
}
