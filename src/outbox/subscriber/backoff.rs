//! Decides what follows a failure, and when a subscriber may try again. This state outlives the
//! deliveries, which are requeued during a long wait.

use std::time::Duration;

use backon::ExponentialBackoff;
use jiff::Timestamp;
use tokio::time::Instant;

use crate::{
    broker::Properties,
    config::{AMBIGUOUS_FAILURE_DELAYS, RetryPolicy},
    dead_letters::{Parking, Reason},
    event::Seq,
    outage::exponential_backoff,
    outbox::Failure,
};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long a fact is retried while it is unclear whether it or the receiver is at fault.
const UNCLEAR_RETRY_PERIOD: Duration = Duration::from_hours(24);
const UNCLEAR_SINCE: &str = "x-failing-since";
const UNCLEAR_ATTEMPTS: &str = "x-failing-attempts";

/// What to do with a fact that has failed.
#[derive(Debug)]
pub(super) enum Next {
    /// Retry it in place when the backoff allows, so that nothing overtakes it.
    Again,
    /// Send it through a delay queue, with these properties.
    Later(Duration, Properties),
    Park(Parking),
}

pub(super) struct Backoff {
    retry: RetryPolicy,
    is_ordered: bool,
    not_before: Instant,
    max_pause: Duration,
    pauses: ExponentialBackoff,
    /// The fact that is being retried in place, with the properties that count its attempts.
    failing: Option<(Option<Seq>, Properties)>,
}

impl Backoff {
    pub fn new(retry: RetryPolicy, is_ordered: bool, max_pause: Duration) -> Self {
        let pauses = exponential_backoff(FIRST_PAUSE, max_pause);
        Self { retry, is_ordered, not_before: Instant::now(), max_pause, pauses, failing: None }
    }

    pub fn not_before(&self) -> Instant {
        self.not_before
    }

    pub fn succeeded(&mut self) {
        (self.pauses, self.failing) = (exponential_backoff(FIRST_PAUSE, self.max_pause), None);
    }

    /// `delivered` are the properties that the fact came with.
    pub fn failed(
        &mut self,
        seq: Option<Seq>,
        delivered: &Properties,
        failure: Failure,
        now: Timestamp,
    ) -> Next {
        let mut properties = match &self.failing {
            Some((failing, counted)) if *failing == seq => counted.clone(),
            _ => delivered.clone(),
        };
        let unclear: u16 =
            properties.header(UNCLEAR_ATTEMPTS).and_then(|count| count.parse().ok()).unwrap_or(0);
        let attempts = properties.retry_count + u32::from(unclear) + 1;
        let park = |reason, error| Next::Park(Parking { reason, error, attempts });

        let delay = match failure {
            Failure::Unavailable { retry_after, .. } => {
                self.back_off(retry_after);
                return Next::Again;
            }
            Failure::Invalid(cause) => Err(park(Reason::Invalid, cause)),
            Failure::Panicked(cause) => Err(park(Reason::Defect, cause)),
            Failure::Failed { cause, retry_after } => {
                self.pauses = exponential_backoff(FIRST_PAUSE, self.max_pause);
                self.wait(retry_after.unwrap_or_default());
                properties.retry_count += 1;
                let delay = self.retry.delay_after(properties.retry_count);
                self.wait(delay.filter(|_| self.is_ordered).unwrap_or_default());
                delay.ok_or_else(|| park(Reason::RetriesExhausted, cause))
            }
            Failure::Unclear { cause, retry_after } => {
                self.back_off(retry_after);
                let since = properties.header(UNCLEAR_SINCE).and_then(|since| since.parse().ok());
                let since = since.unwrap_or(now);
                properties = properties
                    .with(UNCLEAR_SINCE, Some(since))
                    .with(UNCLEAR_ATTEMPTS, Some(unclear.saturating_add(1)));
                if now.duration_since(since).unsigned_abs() < UNCLEAR_RETRY_PERIOD {
                    Ok(AMBIGUOUS_FAILURE_DELAYS
                        [usize::from(unclear).min(AMBIGUOUS_FAILURE_DELAYS.len() - 1)])
                } else {
                    Err(park(Reason::RetriesExhausted, format!("{cause}, for 24 hours")))
                }
            }
        };
        self.failing = None;
        match delay {
            Err(parked) => parked,
            Ok(_) if self.is_ordered => {
                self.failing = Some((seq, properties));
                Next::Again
            }
            Ok(delay) => Next::Later(delay, properties),
        }
    }

    /// Concurrent deliveries that hit the same outage lengthen the pause only once.
    fn back_off(&mut self, retry_after: Option<Duration>) {
        if self.not_before <= Instant::now() {
            let pause = self.pauses.next().unwrap_or(self.max_pause);
            self.wait(pause);
        }
        self.wait(retry_after.unwrap_or_default());
    }

    fn wait(&mut self, pause: Duration) {
        self.not_before = self.not_before.max(Instant::now() + pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Fails one fact, as often as the backoff allows, until it is parked. Returns the parking and
    /// the elapsed time.
    async fn until_parked(
        is_ordered: bool,
        fail: impl Fn(Duration) -> Failure,
    ) -> (Parking, Duration) {
        let (mut backoff, start) =
            (Backoff::new(RetryPolicy::default(), is_ordered, MINUTE), Instant::now());
        let mut properties = Properties::default();
        loop {
            let now = Timestamp::UNIX_EPOCH + start.elapsed();
            let delay = match backoff.failed(Some(1), &properties, fail(start.elapsed()), now) {
                Next::Park(parking) => return (parking, start.elapsed()),
                Next::Again => Duration::ZERO,
                Next::Later(delay, counted) => {
                    properties = counted;
                    delay
                }
            };
            let pause = delay.max(backoff.not_before() - Instant::now());
            assert!((FIRST_PAUSE..=MINUTE).contains(&pause));
            tokio::time::sleep(pause).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn two_days_of_outage_are_probed_at_most_a_minute_apart_and_spend_no_attempt() {
        const OUTAGE: Duration = Duration::from_hours(48);
        for is_ordered in [true, false] {
            let (parking, after) = until_parked(is_ordered, |elapsed| {
                if elapsed < OUTAGE {
                    Failure::Unavailable { cause: "away".into(), retry_after: None }
                } else {
                    Failure::Failed { cause: "refused".into(), retry_after: None }
                }
            })
            .await;
            assert_eq!((parking.attempts, &*parking.error), (4, "refused"));
            assert!(after > OUTAGE);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_unclear_failure_is_parked_after_a_day() {
        for is_ordered in [true, false] {
            let unclear = |_| Failure::Unclear { cause: "500".into(), retry_after: None };
            let (parking, after) = until_parked(is_ordered, unclear).await;
            assert!((UNCLEAR_RETRY_PERIOD..=UNCLEAR_RETRY_PERIOD + MINUTE).contains(&after));
            assert!((1440..1460).contains(&parking.attempts), "{parking:?}");
        }
    }
}
