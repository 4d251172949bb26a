//! What a subscriber does with a fact: one slice for each handler.

mod audit;
mod log;
mod webhook;

use std::time::Duration;

use async_trait::async_trait;

use crate::event::{FactHeading, json::Json};
pub use audit::Audit;
pub use log::Log;
pub use webhook::Webhook;

pub struct Received {
    pub heading: FactHeading,
    pub json: Json,
}

/// Why a fact was not handled, by what happens to it next.
#[derive(Debug)]
pub enum Failure {
    /// Whatever takes the facts is away. It is probed until it is back, and no retry is spent.
    Away { cause: String, retry_after: Option<Duration> },
    /// The receiver is there, and may be at fault as well as the fact. It is probed as if away, but
    /// only for a day.
    Unclear { cause: String, retry_after: Option<Duration> },
    /// This fact failed, and spends one retry.
    Failed { cause: String, retry_after: Option<Duration> },
    /// This fact can never work, and is parked at once.
    Invalid(String),
    /// Parked at once too.
    Panicked(String),
}

impl Failure {
    pub fn cause(&self) -> &str {
        match self {
            Self::Away { cause, .. } | Self::Unclear { cause, .. } | Self::Failed { cause, .. } => {
                cause
            }
            Self::Invalid(cause) | Self::Panicked(cause) => cause,
        }
    }
}

/// How a handler wants to be called.
#[derive(Clone, Copy)]
pub struct Manner {
    /// The most facts in one call.
    pub batch: usize,
    /// The most that pass between two probes of an outage.
    pub longest_pause: Duration,
    /// A call that has begun is not dropped at the drain deadline.
    pub finishes_when_overdue: bool,
}

impl Default for Manner {
    fn default() -> Self {
        Self { batch: 1, longest_pause: Duration::from_secs(60), finishes_when_overdue: false }
    }
}

#[async_trait]
pub trait Handler: Send + Sync {
    /// It may be given a fact more than once, also one of a call that failed.
    async fn handle(&self, facts: &[Received]) -> Result<(), Failure>;

    fn manner(&self) -> Manner {
        Manner::default()
    }
}
