//! What a subscriber does with a fact.

use async_trait::async_trait;

use crate::event::{FactHeader, json::Json};

pub struct Received {
    pub header: FactHeader,
    pub json: Json,
}

/// Why a fact was not handled, classified by what happens to it next.
#[derive(Debug)]
pub enum Failure {
    /// Whatever takes the facts is unavailable. It is probed until it is back, and no retry is used.
    Unavailable(String),
    /// This fact failed, and uses one retry.
    Failed(String),
    /// This fact can never work, and is parked at once.
    Invalid(String),
    /// The handler panicked. The fact is parked at once.
    Panicked(String),
}

impl Failure {
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unavailable(_))
    }

    pub fn cause(&self) -> &str {
        let (Self::Unavailable(cause)
        | Self::Failed(cause)
        | Self::Invalid(cause)
        | Self::Panicked(cause)) = self;
        cause
    }
}

/// How a handler wants to be called.
#[derive(Clone, Copy)]
pub struct HandlerOptions {
    /// The maximum number of facts per call.
    pub batch: usize,
    /// A call that has begun is not dropped at the drain deadline.
    pub finishes_when_overdue: bool,
}

impl Default for HandlerOptions {
    fn default() -> Self {
        Self { batch: 1, finishes_when_overdue: false }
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
