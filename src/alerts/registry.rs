//! Keeps this node's alerts in step with the file and the store.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use actix_web::http::StatusCode;
use tokio::sync::Mutex;

use super::{
    Context,
    alert::Alert,
    stored::{Progress, SETTINGS_PREFIX},
};
use crate::{
    config::{AlertSettings, AlertSpec, Config},
    event::{Refusal, json},
    http::Problem,
    outage::TaskError,
    storage::{Result, StateValue, Store, StoreError, log::Lease, state},
    supervisor::{Phase, Spawner, TaskHandle},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CHANGE_DRAIN: Duration = Duration::from_secs(1);
const MAX_ALERTS: usize = 200;
/// Every node can run the alerts that were made over HTTP, so they need only one lease. One from
/// the file has its own, since only some nodes' files may have it.
const SHARED_LEASE: &str = "alerts";

pub struct Alerts {
    pub(super) context: Arc<Context>,
    tasks: Spawner,
    shared_lease: Arc<Lease>,
    in_file: BTreeMap<String, Arc<Alert>>,
    /// Those that were made over HTTP. The lock makes refreshes take turns.
    stored: Mutex<BTreeMap<String, Running>>,
}

struct Running {
    version: u64,
    alert: Arc<Alert>,
    task: TaskHandle,
}

fn settings_key(name: &str) -> String {
    format!("{SETTINGS_PREFIX}{name}")
}

fn spawn(tasks: &Spawner, alert: &Arc<Alert>) -> TaskHandle {
    // They stop before the consumers do, whose absence would only make them wait.
    tasks.spawn_draining(
        Phase::Intake,
        &format!("alert {}", alert.spec.name),
        alert.clone(),
        Alert::run,
    )
}

impl Alerts {
    /// Has a new one of the file start at the head. It replaces a stored alert of its name.
    pub async fn declare(store: &dyn Store, config: &Config) -> Result<()> {
        for name in config.alerts.keys() {
            store.delete_state(&settings_key(name)).await?;
            Progress::create_if_absent(store, name).await?;
        }
        Ok(())
    }

    /// Starts those of the file.
    pub fn start(context: Context, config: &Config, tasks: Spawner) -> Self {
        let (store, context, mut in_file) =
            (context.store.clone(), Arc::new(context), BTreeMap::new());
        for (name, spec) in &config.alerts {
            let lease = Lease::new(store.clone(), &settings_key(name));
            let alert = Arc::new(Alert::new(context.clone(), spec.clone(), lease));
            spawn(&tasks, &alert);
            in_file.insert(name.clone(), alert);
        }
        Self {
            context,
            tasks,
            shared_lease: Lease::new(store, SHARED_LEASE),
            in_file,
            stored: Mutex::default(),
        }
    }

    /// Has each alert look for what an erasure has changed in its progress.
    pub async fn refresh_progress(&self) {
        let stored = self.stored.lock().await;
        let all = stored.values().map(|running| &running.alert).chain(self.in_file.values());
        all.for_each(|alert| alert.follower.refresh_soon());
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            self.refresh().await?;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) fn is_in_file(&self, name: &str) -> bool {
        self.in_file.contains_key(name)
    }

    /// As the store has them now.
    pub(super) async fn all(&self) -> Result<BTreeMap<String, Arc<Alert>>> {
        self.refresh().await?;
        let stored = self.stored.lock().await;
        Ok(stored
            .iter()
            .map(|(name, running)| (name.clone(), running.alert.clone()))
            .chain(self.in_file.clone())
            .collect())
    }

    async fn refresh(&self) -> Result<()> {
        let (store, mut running) = (&self.context.store, self.stored.lock().await);
        let versions = store.state_versions(SETTINGS_PREFIX).await?.into_iter();
        let mut versions: BTreeMap<String, u64> =
            versions.map(|(key, version)| (key[SETTINGS_PREFIX.len()..].into(), version)).collect();
        versions.retain(|name, _| !self.is_in_file(name));

        let is_current =
            |name: &String, running: &Running| versions.get(name) == Some(&running.version);
        for (_, outdated) in running.iter().filter(|(name, running)| !is_current(name, running)) {
            outdated.task.stop(CHANGE_DRAIN).await;
        }
        running.retain(|name, running| is_current(name, running));

        versions.retain(|name, _| !running.contains_key(name));
        for name in versions.into_keys() {
            let Some(StateValue { version, value, .. }) =
                store.state_value(&settings_key(&name)).await?
            else {
                continue;
            };
            let spec = AlertSpec::compile(&name, serde_json::from_str(&value)?);
            let spec = spec.map_err(|wrong| {
                StoreError::Damaged(format!("the alert {name}: {}", wrong.detail))
            })?;
            let alert = Arc::new(Alert::new(
                self.context.clone(),
                Arc::new(spec),
                self.shared_lease.clone(),
            ));
            running.insert(name, Running { version, task: spawn(&self.tasks, &alert), alert });
        }
        Ok(())
    }

    fn check_not_in_file(&self, name: &str) -> Result<(), Problem> {
        if self.is_in_file(name) {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                "this alert is in the configuration file: change it there",
            ));
        }
        Ok(())
    }

    /// Returns whether it is new.
    pub(super) async fn put(&self, name: &str, settings: AlertSettings) -> Result<bool, Problem> {
        self.check_not_in_file(name)?;
        if settings.stream.is_some() {
            return Err(Refusal::invalid("/stream", "is only for the configuration file").into());
        }
        let spec =
            AlertSpec::compile(name, settings).map_err(|wrong| Refusal::from(vec![wrong]))?;
        let (store, key) = (&*self.context.store, settings_key(name));
        let others = store.state_versions(SETTINGS_PREFIX).await?;
        let old = others.iter().find(|(other, _)| *other == key).map(|(_, version)| *version);
        if old.is_none() && others.len() >= MAX_ALERTS {
            return Err(Problem::new(
                StatusCode::CONFLICT,
                format!("there are {MAX_ALERTS} alerts: let one cover many keys, with by"),
            ));
        }
        Progress::create_if_absent(store, name).await?;
        let version = state::latest().max(old.map_or(0, |old| old + 1));
        store
            .advance_state(StateValue { key, version, value: json::to_string(&spec.settings) })
            .await?;
        Ok(old.is_none())
    }

    /// Also removes what is left of one that was in the file. Returns false if there was nothing.
    pub(super) async fn delete(&self, name: &str) -> Result<bool, Problem> {
        self.check_not_in_file(name)?;
        let (store, mut has_found) = (&self.context.store, false);
        for key in [settings_key(name), Progress::key(name)] {
            has_found |= store.state_value(&key).await?.is_some();
            store.delete_state(&key).await?;
        }
        self.refresh().await?;
        Ok(has_found)
    }
}
