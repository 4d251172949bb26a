//! Takes deliveries to their outcome: handled, sent to be retried, or parked.

use std::{collections::VecDeque, panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::Subscriber;
use crate::{
    broadcast::handlers::{Failure, Received},
    broker::{Delivery, Destination, Message, Parking, Properties, Reason},
    event::json::Compact,
    metrics::Stage,
    supervisor::Interruption,
};

/// Above any depth that the limits let into the log.
const MOST_DEPTH: usize = 120;

enum Verdict {
    Handled,
    /// Try the same facts again, when the pace allows.
    Again,
    Failed(String, Option<Duration>),
    Park(Reason, String),
}

impl Subscriber {
    /// Returns the deliveries that were still unsettled at the release or the drain deadline.
    pub(super) async fn deliver(
        &self,
        deliveries: Vec<Delivery>,
        release: &CancellationToken,
    ) -> Result<Vec<Delivery>, Interruption> {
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
            let verdict = match facts {
                Ok(facts) => self.attempt(&facts).instrument(within).await,
                Err(cause) => Some(Verdict::Park(Reason::Invalid, cause)),
            };
            let (reason, error, retry_after) = match verdict {
                None => break,
                Some(Verdict::Again) => continue,
                Some(Verdict::Handled) => {
                    self.pace.lock().set_failing(None);
                    Delivery::ack_all(waiting.drain(..count)).await;
                    continue;
                }
                // Which of them is at fault is found by taking them one at a time.
                Some(_) if count > 1 => {
                    batch = 1;
                    continue;
                }
                Some(Verdict::Failed(cause, retry_after)) => {
                    (Reason::RetriesExhausted, cause, retry_after)
                }
                Some(Verdict::Park(reason, cause)) => (reason, cause, None),
            };

            self.reporter.failed(&error).await;
            let attempts = first.properties.retry_count + self.pace.lock().attempts_at(seq) + 1;
            let failure = Parking { reason, error, attempts };
            if let Some(onward) =
                span.in_scope(|| self.after_failure(first, seq, &failure, retry_after))
            {
                self.around.broker.publish(&[onward]).await?;
                Delivery::ack_all(waiting.pop_front()).await;
            }
        }
        Ok(waiting.into())
    }

    /// `None` if the drain deadline cut it short.
    async fn attempt(&self, facts: &[Received]) -> Option<Verdict> {
        let started = Instant::now();
        let call = AssertUnwindSafe(self.handler.handle(facts)).catch_unwind();
        let outcome = match self.handler.manner().finishes_when_overdue {
            true => call.await,
            false => self.around.overdue.run_until_cancelled(call).await?,
        };
        self.around.metrics.took(Stage::Deliver, started.elapsed());
        let (label, verdict) = match outcome {
            Ok(Ok(())) => {
                self.reporter.succeeded().await;
                ("handled", Verdict::Handled)
            }
            Ok(Err(Failure::Away { cause, retry_after })) => {
                tracing::warn!(cause, "a subscriber is waiting for its receiver");
                self.pace.lock().away(retry_after);
                self.reporter.failed(&cause).await;
                ("away", Verdict::Again)
            }
            Ok(Err(Failure::Failed { cause, retry_after })) => {
                ("failed", Verdict::Failed(cause, retry_after))
            }
            Ok(Err(Failure::Invalid(cause))) => ("failed", Verdict::Park(Reason::Invalid, cause)),
            Err(panic) => {
                ("failed", Verdict::Park(Reason::Defect, Parking::describe_panic(&*panic)))
            }
        };
        if !matches!(verdict, Verdict::Again) {
            self.pace.lock().answered();
        }
        self.around.metrics.attempted(&self.spec.name, label, facts.len());
        Some(verdict)
    }

    /// The message that takes the delivery's place, or `None` if it is retried where it is, so
    /// that nothing overtakes it.
    fn after_failure(
        &self,
        delivery: &Delivery,
        seq: u64,
        failure: &Parking,
        retry_after: Option<Duration>,
    ) -> Option<Message> {
        let Parking { reason, error, attempts } = failure;
        let (properties, body) = (delivery.properties.clone(), delivery.body.clone());
        let mut pace = self.pace.lock();
        pace.wait(retry_after.unwrap_or_default());
        let Some(delay) =
            self.spec.retry.delay_after(*attempts).filter(|_| *reason == Reason::RetriesExhausted)
        else {
            failure.log(Some(seq));
            pace.set_failing(None);
            return Some(failure.message(&self.queue, properties, body));
        };
        tracing::warn!(seq, error, attempts, ?delay, "will be retried");
        if self.spec.ordered {
            pace.set_failing(Some((seq, attempts - properties.retry_count)));
            pace.wait(delay);
            return None;
        }
        let destination = Destination::Delayed(self.queue.clone(), delay);
        Some(Message {
            destination,
            properties: Properties { retry_count: *attempts, ..properties },
            body,
        })
    }
}

fn read(delivery: &Delivery) -> Result<Received, String> {
    let parse = || -> Result<Received, Interruption> {
        let json = Compact::new(serde_json::from_slice(&delivery.body)?, MOST_DEPTH)?;
        Ok(Received {
            heading: serde_json::from_str(json.view().get())?,
            json: json.view().to_owned(),
        })
    };
    parse().map_err(|error| format!("it is not a fact: {error}"))
}
