//! Decides what follows a failure, and when a subscriber may try again. This state outlives the
//! deliveries, which are requeued during a long wait.

use std::time::Duration;

use backon::ExponentialBackoff;
use tokio::time::Instant;

use crate::{
    broker::Properties,
    config::RetryPolicy,
    event::Seq,
    features::{
        dead_letters::{Parking, Reason},
        outbox::Failure,
    },
    runtime::outage::exponential_backoff,
};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(1);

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
    pauses: ExponentialBackoff,
    /// The fact that is being retried in place, with the properties that count its attempts.
    failing: Option<(Option<Seq>, Properties)>,
}

impl Backoff {
    pub fn new(retry: RetryPolicy, is_ordered: bool) -> Self {
        let pauses = exponential_backoff(FIRST_PAUSE, MAX_PAUSE);
        Self { retry, is_ordered, not_before: Instant::now(), pauses, failing: None }
    }

    pub fn not_before(&self) -> Instant {
        self.not_before
    }

    pub fn succeeded(&mut self) {
        (self.pauses, self.failing) = (exponential_backoff(FIRST_PAUSE, MAX_PAUSE), None);
    }

    /// `delivered` are the properties that the fact came with.
    pub fn failed(&mut self, seq: Option<Seq>, delivered: &Properties, failure: Failure) -> Next {
        let mut properties = match &self.failing {
            Some((failing, counted)) if *failing == seq => counted.clone(),
            _ => delivered.clone(),
        };
        let attempts = properties.retry_count + 1;
        let (reason, error) = match failure {
            Failure::Unavailable(_) => {
                // Concurrent deliveries that hit the same outage lengthen the pause only once.
                if self.not_before <= Instant::now() {
                    let pause = self.pauses.next().unwrap_or(MAX_PAUSE);
                    self.wait(pause);
                }
                return Next::Again;
            }
            Failure::Invalid(cause) => (Reason::Invalid, cause),
            Failure::Panicked(cause) => (Reason::Defect, cause),
            Failure::Failed(cause) => (Reason::RetriesExhausted, cause),
        };
        self.failing = None;
        properties.retry_count = attempts;
        match self.retry.delay_after(attempts).filter(|_| reason == Reason::RetriesExhausted) {
            None => Next::Park(Parking { reason, error, attempts }),
            Some(delay) if self.is_ordered => {
                self.wait(delay);
                self.failing = Some((seq, properties));
                Next::Again
            }
            Some(delay) => Next::Later(delay, properties),
        }
    }

    fn wait(&mut self, pause: Duration) {
        self.not_before = self.not_before.max(Instant::now() + pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_outage_spends_no_attempt_and_a_failure_does() {
        for is_ordered in [true, false] {
            let mut backoff = Backoff::new(RetryPolicy::default(), is_ordered);
            let mut properties = Properties::default();
            let outages = std::iter::repeat_with(|| Failure::Unavailable("away".into())).take(100);
            let failures = std::iter::repeat_with(|| Failure::Failed("refused".into())).take(3);
            for failure in outages.chain(failures) {
                match backoff.failed(Some(1), &properties, failure) {
                    Next::Again => assert!(backoff.not_before() >= Instant::now() + FIRST_PAUSE),
                    Next::Later(_, counted) => properties = counted,
                    Next::Park(parking) => panic!("{parking:?}"),
                }
                tokio::time::sleep_until(backoff.not_before()).await;
            }
            let last = backoff.failed(Some(1), &properties, Failure::Failed("refused".into()));
            assert!(matches!(last, Next::Park(Parking { attempts: 4, .. })), "{last:?}");
        }
    }
}
