//! Named tasks, which can be started and stopped while the node runs, and the order in which they
//! stop when it does.

mod restart;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::{Instrument, Span};

use crate::runtime::{health::Health, metrics::Metrics, outage::TaskError};
pub use restart::Aborted;

/// The extra time that each phase gets once the drain deadline has passed.
const GRACE: Duration = Duration::from_millis(300);

/// The backup gets more, since its last commit takes several requests to a distant server.
const BACKUP_GRACE: Duration = Duration::from_millis(1500);

/// At shutdown, the tasks of each phase have ended before those of the next are told to stop.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The HTTP server, and whatever has nothing to finish and should stop first.
    Intake,
    Consumers,
    Followers,
    /// The backup, which sends what all the phases before it have saved.
    Backup,
    /// The tail and the index, which all the others read.
    Log,
}

impl Phase {
    const ALL: [Self; 5] =
        [Self::Intake, Self::Consumers, Self::Followers, Self::Backup, Self::Log];
}

/// Dropping it aborts every task.
pub struct Supervisor(Arc<Shared>);

struct Shared {
    shutdown: CancellationToken,
    overdue: CancellationToken,
    phase_stops: [CancellationToken; Phase::ALL.len()],
    aborted: OnceLock<Aborted>,
    running: Mutex<Vec<Running>>,
    /// A task that a request starts must not live on that HTTP worker's runtime, which ends early.
    runtime: Handle,
}

struct Running {
    name: String,
    phase: Phase,
    handle: AbortOnDropHandle<()>,
}

/// Starts tasks, at any time. Their failures are reported to its health and metrics.
#[derive(Clone)]
pub struct Spawner {
    shared: Arc<Shared>,
    health: Arc<Health>,
    metrics: Arc<Metrics>,
    span: Span,
}

/// Dropping it leaves the task running.
#[derive(Clone)]
pub struct TaskHandle {
    stop: CancellationToken,
    ended: CancellationToken,
    abort: tokio::task::AbortHandle,
}

impl Supervisor {
    pub fn new(shutdown: CancellationToken) -> Self {
        Self(Arc::new(Shared {
            shutdown,
            overdue: CancellationToken::new(),
            phase_stops: Default::default(),
            aborted: OnceLock::new(),
            running: Mutex::default(),
            runtime: Handle::current(),
        }))
    }

    pub fn spawner(&self, health: Arc<Health>, metrics: Arc<Metrics>) -> Spawner {
        Spawner { shared: self.0.clone(), health, metrics, span: Span::none() }
    }

    /// Waits for the shutdown token, then stops the phases in their order.
    pub async fn run(self, drain: Duration) -> Result<(), Aborted> {
        self.0.shutdown.cancelled().await;
        tracing::info!("stopping");
        let (deadline, overdue) = (Instant::now() + drain, self.0.overdue.clone());
        let _timer = AbortOnDropHandle::new(tokio::spawn(async move {
            sleep_until(deadline).await;
            overdue.cancel();
        }));
        for phase in Phase::ALL {
            self.0.phase_stops[phase as usize].cancel();
            let grace = if phase == Phase::Backup { BACKUP_GRACE } else { GRACE };
            let limit = deadline.max(Instant::now()) + grace;
            let stopping: Vec<_> =
                self.0.running.lock().extract_if(.., |task| task.phase == phase).collect();
            for Running { name, handle, .. } in stopping {
                if timeout_at(limit, handle).await.is_err() {
                    tracing::warn!(task = name, "did not finish by the drain deadline");
                }
            }
        }
        self.0.aborted.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.0.phase_stops.iter().for_each(CancellationToken::cancel);
        self.0.running.lock().clear();
    }
}

impl Spawner {
    /// Its tasks then log within this span.
    pub fn in_span(self, span: Span) -> Self {
        Self { span, ..self }
    }

    /// Cancelled at the drain deadline.
    pub fn overdue(&self) -> CancellationToken {
        self.shared.overdue.clone()
    }

    /// Supervises a task that has nothing to finish, and is stopped by dropping its future.
    pub fn spawn<T, F>(
        &self,
        phase: Phase,
        name: &str,
        owner: Arc<T>,
        run: fn(Arc<T>) -> F,
    ) -> TaskHandle
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(), TaskError>> + Send + 'static,
    {
        self.spawn_draining(phase, name, owner, move |owner, stop| async move {
            stop.run_until_cancelled(run(owner)).await.unwrap_or(Ok(()))
        })
    }

    /// Supervises a task that returns by itself once its token is cancelled. If its phase has
    /// already been stopped, it is never run.
    pub fn spawn_draining<T, F>(
        &self,
        phase: Phase,
        name: &str,
        owner: Arc<T>,
        run: impl Fn(Arc<T>, CancellationToken) -> F + Send + Sync + 'static,
    ) -> TaskHandle
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(), TaskError>> + Send + 'static,
    {
        let stop = self.shared.phase_stops[phase as usize].child_token();
        let ended = CancellationToken::new();
        let (Self { shared, health, metrics, span }, task) = (self.clone(), name.to_owned());
        let (task_stop, end_on_drop) = (stop.clone(), ended.clone().drop_guard());
        let supervised = async move {
            let _end_on_drop = end_on_drop;
            let run_once = || run(owner.clone(), task_stop.clone());
            match restart::keep_running(&task, run_once, &task_stop, &health, &metrics).await {
                Ok(()) => health.forget_task(&task),
                Err(aborted) => {
                    let _ = shared.aborted.set(aborted);
                    shared.shutdown.cancel();
                }
            }
        };

        let mut running = self.shared.running.lock();
        let handle = AbortOnDropHandle::new(self.shared.runtime.spawn(supervised.instrument(span)));
        let abort = handle.abort_handle();
        if running.len() == running.capacity() {
            running.retain(|task| !task.handle.is_finished());
        }
        running.push(Running { name: name.into(), phase, handle });
        TaskHandle { stop, ended, abort }
    }
}

impl TaskHandle {
    /// Tells the task to stop, and waits for it. After `drain` it is aborted.
    pub async fn stop(&self, drain: Duration) {
        self.stop.cancel();
        if timeout(drain, self.ended.cancelled()).await.is_err() {
            self.abort.abort();
            self.ended.cancelled().await;
        }
    }
}
