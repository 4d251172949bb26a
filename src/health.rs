//! What is keeping this node from its job, as found by the code that does the job. `/readyz`,
//! `/stats`, `/metrics` and the dashboard all show this one state.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

/// A task that fails this often in a row, while the store and the broker work, is not merely
/// reconnecting.
const TASK_FAILURES: u32 = 5;
/// Failures are in a row if they are at most this far apart, which is above every timeout.
const TASK_FAILURE_GAP: Duration = Duration::from_secs(15);
/// A task works again once its next failure is overdue by this much.
const TASK_RECOVERY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Component {
    Store,
    Broker,
    Backlog,
    Memory,
    Task,
}

impl Component {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Store => "store",
            Self::Broker => "broker",
            Self::Backlog => "backlog",
            Self::Memory => "memory",
            Self::Task => "task",
        }
    }
}

/// Each is reported on its own, so that one that passes cannot hide one that fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Append,
    StoreProbe,
    Publish,
    Backlog,
    RequestMemory,
}

impl Check {
    fn component(self) -> Component {
        match self {
            Self::Append | Self::StoreProbe => Component::Store,
            Self::Publish => Component::Broker,
            Self::Backlog => Component::Backlog,
            Self::RequestMemory => Component::Memory,
        }
    }
}

#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Fault {
    pub component: Component,
    pub cause: String,
}

#[derive(Default)]
pub struct Health {
    checks: Mutex<BTreeMap<Check, FailedCheck>>,
    tasks: Mutex<BTreeMap<String, FailingTask>>,
}

struct FailedCheck {
    cause: String,
    expires: Option<Instant>,
}

struct FailingTask {
    cause: String,
    failures: u32,
    last_failure: Instant,
    /// Between the last two failures.
    gap: Duration,
}

impl Health {
    /// A failure stands until the check passes, so the caller must keep trying.
    pub fn record<T>(&self, check: Check, outcome: &Result<T, impl Display>) {
        match outcome {
            Ok(_) => self.pass(check),
            Err(cause) => self.fail(check, cause, None),
        }
    }

    /// For a failure that only a request can find. A node that is not ready gets no requests, so
    /// the failure has to expire.
    pub fn fail_for(&self, check: Check, cause: impl Display, lasting: Duration) {
        self.fail(check, cause, Some(Instant::now() + lasting));
    }

    /// For a check that passes when the result is dropped, whether the work is done or given up.
    pub fn while_trying(&self, check: Check) -> Trying<'_> {
        Trying(self, check)
    }

    fn fail(&self, check: Check, cause: impl Display, expires: Option<Instant>) {
        self.checks.lock().insert(check, FailedCheck { cause: cause.to_string(), expires });
    }

    pub fn pass(&self, check: Check) {
        self.checks.lock().remove(&check);
    }

    pub fn is_failing(&self, check: Check) -> bool {
        self.checks.lock().get(&check).is_some_and(FailedCheck::stands)
    }

    /// An outage that a check already shows is not also held against each task that meets it.
    pub fn task_met_outage(&self, task: &str, cause: &str) {
        if [Check::StoreProbe, Check::Publish].into_iter().any(|check| self.is_failing(check)) {
            self.tasks.lock().remove(task);
        } else {
            self.count_task_failures(task, cause, 1);
        }
    }

    pub fn task_is_blocked(&self, task: &str, cause: &str) {
        self.count_task_failures(task, cause, TASK_FAILURES);
    }

    fn count_task_failures(&self, task: &str, cause: &str, more: u32) {
        let mut tasks = self.tasks.lock();
        let earlier = tasks.get(task).filter(|task| task.last_failure.elapsed() < TASK_FAILURE_GAP);
        let gap = earlier.map(|task| task.last_failure.elapsed()).unwrap_or_default();
        let failures = earlier.map_or(0, |task| task.failures).saturating_add(more);
        let (cause, last_failure) = (format!("{task}: {cause}"), Instant::now());
        tasks.insert(task.into(), FailingTask { cause, failures, last_failure, gap });
    }

    pub fn faults(&self) -> Vec<Fault> {
        let (checks, tasks) = (self.checks.lock(), self.tasks.lock());
        let checks = checks.iter().filter(|(_, failed)| failed.stands());
        let checks = checks.map(|(check, failed)| (check.component(), &failed.cause));
        let tasks = tasks.values().filter(|task| {
            task.failures >= TASK_FAILURES && task.last_failure.elapsed() < task.gap + TASK_RECOVERY
        });
        checks
            .chain(tasks.map(|task| (Component::Task, &task.cause)))
            .map(|(component, cause)| Fault { component, cause: cause.clone() })
            .collect()
    }
}

pub struct Trying<'a>(&'a Health, Check);

impl Trying<'_> {
    pub fn fail(&self, cause: impl Display) {
        self.0.fail(self.1, cause, None);
    }
}

impl Drop for Trying<'_> {
    fn drop(&mut self) {
        self.0.pass(self.1);
    }
}

impl FailedCheck {
    fn stands(&self) -> bool {
        self.expires.is_none_or(|expires| Instant::now() < expires)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_is_a_fault_while_it_keeps_failing_for_a_cause_of_its_own() {
        let health = Health::default();
        let fail = |times| (0..times).for_each(|_| health.task_met_outage("worker", "away"));
        fail(TASK_FAILURES - 1);
        assert!(health.faults().is_empty());
        fail(1);
        assert_eq!(health.faults()[0].cause, "worker: away");
        tokio::time::advance(TASK_RECOVERY).await;
        assert!(health.faults().is_empty());

        // As when each run ends in a timeout.
        tokio::time::advance(TASK_FAILURE_GAP).await;
        for _ in 0..TASK_FAILURES {
            fail(1);
            tokio::time::advance(Duration::from_secs(10)).await;
        }
        assert_eq!(health.faults().len(), 1);

        health.record(Check::Publish, &Err::<(), _>("down"));
        fail(TASK_FAILURES);
        health.pass(Check::Publish);
        assert!(health.faults().is_empty());
    }
}
