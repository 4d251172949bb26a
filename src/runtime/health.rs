//! The node's current faults, as reported by the code that runs into them. `/readyz`, `/stats`,
//! `/metrics` and the dashboard all show this one state.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;
use utoipa::ToSchema;

/// A task that fails this many times in a row, while the store and the broker work, is reported as
/// a fault: it is not merely reconnecting.
const TASK_FAILURES: u32 = 5;
/// Failures count as consecutive if they are at most this far apart. It is longer than every
/// timeout.
const TASK_FAILURE_GAP: Duration = Duration::from_secs(15);
/// A task counts as recovered once it has gone this much longer without failing than the gap
/// between its last two failures.
const TASK_RECOVERY: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Component {
    Store,
    Broker,
    Backlog,
    Memory,
    Backup,
    Task,
}

impl Component {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Store => "store",
            Self::Broker => "broker",
            Self::Backlog => "backlog",
            Self::Memory => "memory",
            Self::Backup => "backup",
            Self::Task => "task",
        }
    }

    /// Whether events are refused while it has a fault. Otherwise they wait in the queue.
    pub fn refuses_senders(self) -> bool {
        matches!(self, Self::Broker | Self::Backlog | Self::Memory | Self::Backup)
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
    Handover,
    /// Only a synchronous backup is checked, since no other keeps a node from its job.
    Backup,
}

impl Check {
    fn component(self) -> Component {
        match self {
            Self::Append | Self::StoreProbe => Component::Store,
            Self::Publish => Component::Broker,
            Self::Backlog => Component::Backlog,
            Self::RequestMemory => Component::Memory,
            Self::Backup => Component::Backup,
            Self::Handover => Component::Task,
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
    /// The time between the last two failures.
    gap: Duration,
}

impl Health {
    /// A failure is reported until the check passes, so the caller must keep retrying.
    pub fn record<T>(&self, check: Check, outcome: &Result<T, impl Display>) {
        match outcome {
            Ok(_) => self.pass(check),
            Err(cause) => self.fail(check, cause, None),
        }
    }

    /// Records a failure that only a request can detect. A node that is not ready gets no requests,
    /// so the failure has to expire.
    pub fn fail_for(&self, check: Check, cause: impl Display, duration: Duration) {
        self.fail(check, cause, Some(Instant::now() + duration));
    }

    /// Returns a guard that clears the check's failure on drop, whether the work finished or was
    /// abandoned.
    pub fn guard(&self, check: Check) -> CheckGuard<'_> {
        CheckGuard(self, check)
    }

    fn fail(&self, check: Check, cause: impl Display, expires: Option<Instant>) {
        self.checks.lock().insert(check, FailedCheck { cause: cause.to_string(), expires });
    }

    pub fn pass(&self, check: Check) {
        self.checks.lock().remove(&check);
    }

    pub fn is_failing(&self, check: Check) -> bool {
        self.checks.lock().get(&check).is_some_and(FailedCheck::is_active)
    }

    /// Counts an outage against the task, unless a failing check already reports it.
    pub fn record_task_outage(&self, task: &str, cause: &str) {
        if [Check::StoreProbe, Check::Publish].into_iter().any(|check| self.is_failing(check)) {
            self.forget_task(task);
        } else {
            self.count_task_failures(task, cause, 1);
        }
    }

    pub fn forget_task(&self, task: &str) {
        self.tasks.lock().remove(task);
    }

    pub fn record_task_blocked(&self, task: &str, cause: &str) {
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
        let checks = checks.iter().filter(|(_, failed)| failed.is_active());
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

pub struct CheckGuard<'a>(&'a Health, Check);

impl CheckGuard<'_> {
    pub fn fail(&self, cause: impl Display) {
        self.0.fail(self.1, cause, None);
    }
}

impl Drop for CheckGuard<'_> {
    fn drop(&mut self) {
        self.0.pass(self.1);
    }
}

impl FailedCheck {
    fn is_active(&self) -> bool {
        self.expires.is_none_or(|expires| Instant::now() < expires)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_task_is_a_fault_while_it_keeps_failing_for_a_cause_of_its_own() {
        let health = Health::default();
        let fail = |times| (0..times).for_each(|_| health.record_task_outage("worker", "away"));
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
