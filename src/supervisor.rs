//! Named tasks, their restarts, and the order in which they stop.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    health::Health,
    outage::{Outage, Reminder, TaskError},
};

/// This many deaths of one task, each within [`CRASH_WINDOW`] of the last, stop the process.
const CRASH_LOOP: u32 = 5;
const CRASH_WINDOW: Duration = Duration::from_secs(30);
/// How long a run must last to count as a recovery.
const STEADY: Duration = Duration::from_secs(10);
/// Between the runs of a blocked task, which find out whether its cause has been fixed.
const BLOCKED_PAUSE: Duration = Duration::from_secs(1);
/// What each stage is still given once the drain deadline has passed.
const GRACE: Duration = Duration::from_millis(300);

pub struct Supervisor {
    shutdown: CancellationToken,
    overdue: CancellationToken,
    aborted: Arc<OnceLock<Aborted>>,
    health: Arc<Health>,
    on_restart: Arc<dyn Fn(&str) + Send + Sync>,
    stages: Vec<Stage>,
}

#[derive(Default)]
struct Stage {
    stop: CancellationToken,
    tasks: Vec<(String, AbortOnDropHandle<()>)>,
}

/// Why a node stopped without being told to.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Aborted {
    #[error("a task died {CRASH_LOOP} times in a row; this is a defect in Throughline")]
    CrashLoop,
    #[error("{0}")]
    Fatal(String),
}

impl Supervisor {
    pub fn new(
        shutdown: CancellationToken,
        health: Arc<Health>,
        on_restart: impl Fn(&str) + Send + Sync + 'static,
    ) -> Self {
        Self {
            shutdown,
            overdue: CancellationToken::new(),
            aborted: Arc::default(),
            health,
            on_restart: Arc::new(on_restart),
            stages: vec![Stage::default()],
        }
    }

    /// Cancelled at the drain deadline.
    pub fn overdue(&self) -> CancellationToken {
        self.overdue.clone()
    }

    pub fn tasks(&self) -> impl Iterator<Item = &str> {
        self.stages.iter().flat_map(|stage| &stage.tasks).map(|(name, _)| name.as_str())
    }

    /// Tasks spawned from here on have ended before the earlier ones are told to stop.
    pub fn next_stage(&mut self) {
        self.stages.push(Stage::default());
    }

    /// Keeps a task running that has nothing to finish, and is dropped at its stage's stop.
    pub fn spawn<T, F>(&mut self, name: &str, owner: Arc<T>, run: fn(Arc<T>) -> F)
    where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(), TaskError>> + Send + 'static,
    {
        self.spawn_draining(name, owner, move |owner, stop| async move {
            stop.run_until_cancelled(run(owner)).await.unwrap_or(Ok(()))
        });
    }

    /// Keeps a task running that returns by itself once its token is cancelled.
    pub fn spawn_draining<T, F>(
        &mut self,
        name: &str,
        owner: Arc<T>,
        run: impl Fn(Arc<T>, CancellationToken) -> F + Send + 'static,
    ) where
        T: Send + Sync + 'static,
        F: Future<Output = Result<(), TaskError>> + Send + 'static,
    {
        let Some(stage) = self.stages.last_mut() else { return };
        let (task, stop) = (name.to_owned(), stage.stop.clone());
        let (shutdown, aborted) = (self.shutdown.clone(), self.aborted.clone());
        let (on_restart, health) = (self.on_restart.clone(), self.health.clone());
        let abort = move |why| {
            let _ = aborted.set(why);
            shutdown.cancel();
        };
        let keeper = async move {
            let (mut outage, mut blocked) = (Outage::new(&task), Reminder::default());
            let (mut deaths, mut last_death) = (0, Instant::now());
            while !stop.is_cancelled() {
                let started = Instant::now();
                let ended = AbortOnDropHandle::new(tokio::spawn(run(owner.clone(), stop.clone())));
                let cause = match ended.await {
                    _ if stop.is_cancelled() => return,
                    Ok(Err(TaskError::Restart)) => continue,
                    Ok(Err(TaskError::Fatal(cause))) => {
                        tracing::error!(task, cause, "this node cannot go on");
                        return abort(Aborted::Fatal(cause));
                    }
                    Ok(Err(TaskError::Blocked(cause))) => {
                        if blocked.is_due() {
                            tracing::error!(task, cause, "blocked until this is fixed");
                        }
                        health.task_is_blocked(&task, &cause);
                        stop.run_until_cancelled(sleep(BLOCKED_PAUSE)).await;
                        continue;
                    }
                    Ok(Err(TaskError::Outage(cause))) => {
                        if started.elapsed() > STEADY {
                            outage = Outage::new(&task);
                        }
                        health.task_met_outage(&task, &cause);
                        stop.run_until_cancelled(outage.pause(&cause)).await;
                        continue;
                    }
                    Ok(Ok(())) => "it returned".to_owned(),
                    Err(panic) => panic.to_string(),
                };
                deaths = if last_death.elapsed() < CRASH_WINDOW { deaths + 1 } else { 1 };
                last_death = Instant::now();
                tracing::error!(task, cause, deaths, "a task died");
                if deaths == CRASH_LOOP {
                    return abort(Aborted::CrashLoop);
                }
                on_restart(&task);
                stop.run_until_cancelled(sleep(Duration::from_millis(50 << deaths))).await;
            }
        };
        stage.tasks.push((name.to_owned(), AbortOnDropHandle::new(tokio::spawn(keeper))));
    }

    /// Waits for the shutdown token, then stops the stages, last first.
    pub async fn run(self, drain: Duration) -> Result<(), Aborted> {
        self.shutdown.cancelled().await;
        tracing::info!("stopping");
        let deadline = Instant::now() + drain;
        let overdue = self.overdue.clone();
        let _timer = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep_until(deadline).await;
            overdue.cancel();
        }));
        for stage in self.stages.into_iter().rev() {
            stage.stop.cancel();
            let limit = deadline.max(Instant::now()) + GRACE;
            for (task, handle) in stage.tasks {
                if timeout_at(limit, handle).await.is_err() {
                    tracing::warn!(task, "did not finish by the drain deadline");
                }
            }
        }
        self.aborted.get().cloned().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use parking_lot::Mutex;

    use super::*;

    const DRAIN: Duration = Duration::from_secs(8);

    #[tokio::test(start_paused = true)]
    async fn a_crash_loop_stops_the_process() {
        let runs = Arc::new(AtomicU32::new(0));
        let mut supervisor = Supervisor::new(CancellationToken::new(), Arc::default(), |_| {});
        supervisor.spawn("faulty", runs.clone(), |runs| async move {
            panic!("run {}", runs.fetch_add(1, SeqCst))
        });
        assert!(supervisor.run(DRAIN).await.is_err());
        assert_eq!(runs.load(SeqCst), CRASH_LOOP);
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_is_no_crash() {
        let shutdown = CancellationToken::new();
        let state = Arc::new((AtomicU32::new(0), shutdown.clone()));
        let mut supervisor =
            Supervisor::new(shutdown, Arc::default(), |_| panic!("counted as a restart"));
        supervisor.spawn("patient", state, |state| async move {
            if state.0.fetch_add(1, SeqCst) == 100 {
                state.1.cancel();
            }
            Err(TaskError::Outage("away".into()))
        });
        assert!(supervisor.run(DRAIN).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_blocked_task_is_a_fault_and_a_fatal_error_stops_the_process() {
        let health = Arc::new(Health::default());
        let mut supervisor = Supervisor::new(CancellationToken::new(), health.clone(), |_| {});
        supervisor.spawn("strict", health, |health| async move {
            Err(match health.faults().pop() {
                None => TaskError::Blocked("denied".into()),
                Some(fault) => TaskError::Fatal(fault.cause),
            })
        });
        assert_eq!(supervisor.run(DRAIN).await.unwrap_err().to_string(), "strict: denied");
    }

    #[tokio::test(start_paused = true)]
    async fn stages_stop_last_first_and_a_straggler_is_left_behind() {
        let (shutdown, order) = (CancellationToken::new(), Arc::new(Mutex::new(Vec::new())));
        let mut supervisor = Supervisor::new(shutdown.clone(), Arc::default(), |_| {});
        for (name, millis) in [("first", 1), ("straggler", 99_000), ("last", 3000)] {
            supervisor.next_stage();
            supervisor.spawn_draining(name, order.clone(), move |order, stop| async move {
                stop.cancelled().await;
                sleep(Duration::from_millis(millis)).await;
                order.lock().push(name);
                Ok(())
            });
        }
        sleep(Duration::from_secs(1)).await;
        shutdown.cancel();
        supervisor.run(DRAIN).await.unwrap();
        assert_eq!(*order.lock(), ["last", "first"]);
    }
}
