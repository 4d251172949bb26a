//! Waiting for a service that is away.

use std::{error::Error, fmt::Display, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

/// Short, so that work goes on within seconds of the service's return.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const REMINDER: Duration = Duration::from_secs(30);

/// Why a store or a broker could not be opened.
#[derive(Clone, Debug, thiserror::Error)]
pub enum OpenError {
    /// Waiting may help.
    #[error("{0}")]
    Unreachable(String),
    /// Another process has it.
    #[error("{0}")]
    Taken(String),
    /// Someone has to change something, and the message says what.
    #[error("{0}")]
    Refused(String),
}

impl OpenError {
    pub fn newer_format(place: impl Display, found: usize, known: usize) -> Self {
        Self::Refused(format!(
            "{place} has format {found}, and this release only reads up to {known}. Nothing was \
             changed: run the newer release of Throughline that wrote it"
        ))
    }
}

/// The innermost cause, which is the one that says what is wrong with a connection.
pub fn root_cause(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Pauses that double from `first` to `longest`, without end.
pub fn doubling(first: Duration, longest: Duration) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(longest)
        .without_max_times()
        .build()
}

/// Paces the probes of one outage, and logs it without flooding the log.
pub struct Outage<'a> {
    task: &'a str,
    pauses: ExponentialBackoff,
    reported: Option<Instant>,
}

impl<'a> Outage<'a> {
    pub fn new(task: &'a str) -> Self {
        Self { task, pauses: doubling(Duration::from_millis(50), LONGEST_PAUSE), reported: None }
    }

    pub fn pause(&mut self, cause: &dyn Display) -> tokio::time::Sleep {
        if self.reported.is_none_or(|at| at.elapsed() > REMINDER) {
            self.reported = Some(Instant::now());
            tracing::warn!(task = self.task, cause = cause.to_string(), "waiting for a service");
        }
        tokio::time::sleep(self.pauses.next().unwrap_or(LONGEST_PAUSE))
    }
}
