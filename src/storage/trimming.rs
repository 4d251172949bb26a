//! Paces the removal of old entries, audit lines and dead letters.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Result, StoreError};
use crate::runtime::outage::LogThrottle;

const IDLE_PAUSE: Duration = Duration::from_secs(1);

/// Whether a step of background work has found anything to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Progressed,
    Idle,
}

impl Step {
    /// The pause before the next step leaves half of the time to ingestion, however much there is to
    /// remove.
    pub fn pause_after(self, took: Duration) -> Duration {
        if self == Self::Progressed { took } else { IDLE_PAUSE }
    }
}

pub struct Trimming {
    what: &'static str,
    damage_throttle: LogThrottle,
}

impl Trimming {
    pub fn of(what: &'static str) -> Self {
        Self { what, damage_throttle: LogThrottle::default() }
    }

    /// Runs a step, and waits until the next one is due.
    pub async fn run_step(&mut self, step: impl Future<Output = Result<Step>>) -> Result<()> {
        let started = Instant::now();
        let step = match step.await {
            Err(StoreError::Damaged(cause)) => {
                if self.damage_throttle.is_due() {
                    tracing::error!(cause, "old {} cannot be removed", self.what);
                }
                Step::Idle
            }
            outcome => outcome?,
        };
        sleep(step.pause_after(started.elapsed())).await;
        Ok(())
    }
}
