//! Paces the removal of old audit lines and dead letters.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Result, StoreError};
use crate::runtime::outage::LogThrottle;

const IDLE_PAUSE: Duration = Duration::from_secs(1);

pub struct Trimming {
    what: &'static str,
    damage_throttle: LogThrottle,
}

impl Trimming {
    pub fn of(what: &'static str) -> Self {
        Self { what, damage_throttle: LogThrottle::default() }
    }

    /// Runs a step, which returns whether it made progress, and waits until the next one is due.
    /// Half of the time is left to ingestion, however much there is to remove.
    pub async fn run_step(&mut self, step: impl Future<Output = Result<bool>>) -> Result<()> {
        let started = Instant::now();
        let has_progressed = match step.await {
            Err(StoreError::Damaged(cause)) => {
                if self.damage_throttle.is_due() {
                    tracing::error!(cause, "old {} cannot be removed", self.what);
                }
                false
            }
            outcome => outcome?,
        };
        sleep(if has_progressed { started.elapsed() } else { IDLE_PAUSE }).await;
        Ok(())
    }
}
