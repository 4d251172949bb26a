//! Restarts a task whenever it ends, with a policy for each way that it can end.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::Instrument;

use crate::runtime::{
    health::Health,
    metrics::Metrics,
    outage::{LogThrottle, Outage, TaskError},
};

/// This many deaths of one task, each within [`CRASH_WINDOW`] of the last, stop the process.
pub(super) const MAX_DEATHS: u32 = 5;
const CRASH_WINDOW: Duration = Duration::from_secs(30);
/// How long a run must last to count as a recovery.
const STEADY_RUN: Duration = Duration::from_secs(10);
/// The pause before a blocked task is run again, to see whether the cause has been fixed.
const BLOCKED_PAUSE: Duration = Duration::from_secs(1);

/// Why a node stopped without being told to.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Aborted {
    #[error("a task died {MAX_DEATHS} times in a row; this is a defect in Throughline")]
    CrashLoop,
    #[error("{0}")]
    Fatal(String),
}

/// Returns `Ok` once `stop` is cancelled, and an error if the whole node has to stop.
pub(super) async fn keep_running<F>(
    task: &str,
    run: impl Fn() -> F,
    stop: &CancellationToken,
    health: &Health,
    metrics: &Metrics,
) -> Result<(), Aborted>
where
    F: Future<Output = Result<(), TaskError>> + Send + 'static,
{
    let restarts = metrics.restarts(task);
    let (mut outage, mut blocked_log) = (Outage::new(task), LogThrottle::default());
    let (mut deaths, mut last_death) = (0, Instant::now());
    while !stop.is_cancelled() {
        let started = Instant::now();
        let cause = match AbortOnDropHandle::new(tokio::spawn(run().in_current_span())).await {
            _ if stop.is_cancelled() => break,
            Ok(Err(TaskError::Restart)) => continue,
            Ok(Err(TaskError::Fatal(cause))) => {
                tracing::error!(task, cause, "this node cannot go on");
                return Err(Aborted::Fatal(cause));
            }
            Ok(Err(TaskError::Blocked(cause))) => {
                if blocked_log.is_due() {
                    tracing::error!(task, cause, "blocked until this is fixed");
                }
                health.record_task_blocked(task, &cause);
                stop.run_until_cancelled(sleep(BLOCKED_PAUSE)).await;
                continue;
            }
            Ok(Err(TaskError::Outage(cause))) => {
                if started.elapsed() > STEADY_RUN {
                    outage = Outage::new(task);
                }
                health.record_task_outage(task, &cause);
                stop.run_until_cancelled(outage.pause(&cause)).await;
                continue;
            }
            Ok(Ok(())) => "it returned".to_owned(),
            Err(panic) => panic.to_string(),
        };
        deaths = if last_death.elapsed() < CRASH_WINDOW { deaths + 1 } else { 1 };
        last_death = Instant::now();
        tracing::error!(task, cause, deaths, "a task died");
        if deaths == MAX_DEATHS {
            return Err(Aborted::CrashLoop);
        }
        restarts.inc();
        stop.run_until_cancelled(sleep(Duration::from_millis(50 << deaths))).await;
    }
    Ok(())
}
