//! Errors classified by whether a retry can help, and backoff while a service is unavailable.

use std::{error::Error, fmt::Display, time::Duration};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::Instant;

/// Short, so that work resumes within seconds of the service's return.
const MAX_PAUSE: Duration = Duration::from_secs(1);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

/// Why a store or a broker could not be opened.
#[derive(Clone, Debug, thiserror::Error)]
pub enum OpenError {
    /// Waiting may help.
    #[error("{0}")]
    Unreachable(String),
    /// Another process is using it.
    #[error("{0}")]
    Locked(String),
    /// An operator has to change something, and the message says what.
    #[error("{0}")]
    Refused(String),
    /// The vhost belongs to another log.
    #[error("{0}")]
    OtherLog(String),
}

/// Why a task has ended early, classified by what happens next.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TaskError {
    /// Nothing is wrong. The task is run again.
    #[error("the task starts over")]
    Restart,
    /// A service is unavailable. The task is restarted until the service is back.
    #[error("{0}")]
    Outage(String),
    /// Waiting will not help: someone has to fix something. Until then the node is not ready.
    #[error("{0}")]
    Blocked(String),
    /// Continuing would break the delivery guarantee, so the process stops.
    #[error("{0}")]
    Fatal(String),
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

/// Exponential backoff: an endless series of pauses that double from `first` up to `longest`.
pub fn exponential_backoff(first: Duration, longest: Duration) -> ExponentialBackoff {
    ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(longest)
        .without_max_times()
        .build()
}

/// Keeps a lasting condition from flooding the log.
#[derive(Default)]
pub struct LogThrottle(Option<Instant>);

impl LogThrottle {
    /// Returns true the first time, and then at most once per [`LOG_INTERVAL`].
    pub fn is_due(&mut self) -> bool {
        let due = self.0.is_none_or(|last| last.elapsed() > LOG_INTERVAL);
        if due {
            self.0 = Some(Instant::now());
        }
        due
    }
}

/// Paces the probes of one outage, and logs it without flooding the log.
pub struct Outage<'a> {
    task: &'a str,
    pauses: ExponentialBackoff,
    log_throttle: LogThrottle,
}

impl<'a> Outage<'a> {
    pub fn new(task: &'a str) -> Self {
        let pauses = exponential_backoff(Duration::from_millis(50), MAX_PAUSE);
        Self { task, pauses, log_throttle: LogThrottle::default() }
    }

    pub fn log(&mut self, cause: &dyn Display) {
        if self.log_throttle.is_due() {
            tracing::warn!(task = self.task, cause = cause.to_string(), "waiting for a service");
        }
    }

    pub fn pause(&mut self, cause: &dyn Display) -> tokio::time::Sleep {
        self.log(cause);
        tokio::time::sleep(self.pauses.next().unwrap_or(MAX_PAUSE))
    }
}
