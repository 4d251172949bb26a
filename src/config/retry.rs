//! How often, and how soon, something that has failed is tried again.

use std::time::Duration;

use garde::Validate;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::values::{duration, duration_within, whole_number};

#[derive(Clone, Copy, Debug, Serialize, Deserialize, Validate, ToSchema)]
#[serde(expecting = "a table", deny_unknown_fields, default)]
pub struct RetryPolicy {
    #[garde(range(max = 1000))]
    #[serde(deserialize_with = "whole_number")]
    pub max_retries: u32,
    #[serde(deserialize_with = "duration", serialize_with = "humantime_serde::serialize")]
    #[schema(value_type = String)]
    #[garde(custom(duration_within("1ms", "1h")))]
    pub initial_delay: Duration,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self { max_retries: 3, initial_delay: Duration::from_secs(1) }
    }
}

impl RetryPolicy {
    pub const MAX_DELAY: Duration = Duration::from_hours(1);

    /// The delay after this many failed attempts, or `None` when the retries are exhausted.
    pub fn delay_after(self, attempts: u32) -> Option<Duration> {
        let doubled =
            self.initial_delay.saturating_mul(2_u32.saturating_pow(attempts.saturating_sub(1)));
        (attempts <= self.max_retries).then_some(doubled.min(Self::MAX_DELAY))
    }

    /// The delay before each retry, in their order.
    pub fn each_delay(self) -> impl Iterator<Item = Duration> {
        (1..).map_while(move |attempts| self.delay_after(attempts))
    }

    /// Each distinct delay.
    pub fn delays(self) -> Vec<Duration> {
        let mut delays: Vec<_> = self.each_delay().collect();
        delays.dedup();
        delays
    }
}
