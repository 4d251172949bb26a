//! When a subscriber may try next. It outlives the deliveries that it is about, which go back to
//! their queue during a long wait.

use std::time::Duration;

use backon::ExponentialBackoff;
use tokio::time::Instant;

use crate::{event::Seq, outage::doubling};

const FIRST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Pace {
    not_before: Instant,
    longest_pause: Duration,
    pauses: ExponentialBackoff,
    /// The fact that is being retried in place, and its attempts so far.
    failing: Option<(Seq, u32)>,
}

impl Pace {
    pub fn new(longest_pause: Duration) -> Self {
        let pauses = doubling(FIRST_PAUSE, longest_pause);
        Self { not_before: Instant::now(), longest_pause, pauses, failing: None }
    }

    pub fn not_before(&self) -> Instant {
        self.not_before
    }

    /// Concurrent deliveries that meet the same outage lengthen the pause only once.
    pub fn away(&mut self, retry_after: Option<Duration>) {
        if self.not_before <= Instant::now() {
            let pause = self.pauses.next().unwrap_or(self.longest_pause);
            self.wait(pause);
        }
        self.wait(retry_after.unwrap_or_default());
    }

    pub fn answered(&mut self) {
        self.pauses = doubling(FIRST_PAUSE, self.longest_pause);
    }

    pub fn wait(&mut self, pause: Duration) {
        self.not_before = self.not_before.max(Instant::now() + pause);
    }

    pub fn attempts_at(&self, seq: Seq) -> u32 {
        self.failing.filter(|(failing, _)| *failing == seq).map_or(0, |(_, attempts)| attempts)
    }

    pub fn set_failing(&mut self, failing: Option<(Seq, u32)>) {
        self.failing = failing;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn two_hours_of_outage_are_probed_at_most_a_minute_apart_and_spend_no_attempt() {
        let (mut pace, start) = (Pace::new(Duration::from_secs(60)), Instant::now());
        let mut pause = Duration::ZERO;
        while start.elapsed() < Duration::from_hours(2) {
            pace.away(None);
            pause = pace.not_before() - Instant::now();
            assert!((FIRST_PAUSE..=Duration::from_secs(60)).contains(&pause));
            tokio::time::sleep(pause).await;
        }
        assert_eq!((pause.as_secs(), pace.attempts_at(1)), (60, 0));
    }
}
