//! What a subscriber does with a fact.

use std::time::Duration;

use async_trait::async_trait;

use crate::event::{FactHeader, json::Json};

pub struct Received {
    pub header: FactHeader,
    pub json: Json,
}

/// Why a fact was not handled, classified by what happens to it next.
#[derive(Debug)]
pub enum Failure {
    /// The receiver is unavailable. It is probed until it is back, and no retry is used.
    Unavailable { cause: String, retry_after: Option<Duration> },
    /// The receiver is reachable, and either it or the fact may be at fault. Retried as for
    /// `Unavailable`, but only for a day.
    Unclear { cause: String, retry_after: Option<Duration> },
    /// This fact failed, and uses one retry.
    Failed { cause: String, retry_after: Option<Duration> },
    /// This fact can never work, and is parked at once.
    Invalid(String),
    /// The handler panicked. The fact is parked at once.
    Panicked(String),
}

impl Failure {
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable { .. })
    }

    pub fn cause(&self) -> &str {
        match self {
            Self::Unavailable { cause, .. }
            | Self::Unclear { cause, .. }
            | Self::Failed { cause, .. } => cause,
            Self::Invalid(cause) | Self::Panicked(cause) => cause,
        }
    }
}

/// How a handler wants to be called.
#[derive(Clone, Copy)]
pub struct HandlerOptions {
    /// The maximum number of facts per call.
    pub batch: usize,
    /// The longest pause between two probes of an outage.
    pub max_pause: Duration,
    /// A call that has begun is not dropped at the drain deadline.
    pub finishes_when_overdue: bool,
}

impl Default for HandlerOptions {
    fn default() -> Self {
        Self { batch: 1, max_pause: Duration::from_secs(60), finishes_when_overdue: false }
    }
}

#[async_trait]
pub trait Handler: Send + Sync {
    /// May be given a fact more than once, including the facts of a call that failed.
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure>;

    fn options(&self) -> HandlerOptions {
        HandlerOptions::default()
    }
}
