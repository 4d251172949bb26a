//! Keeps this node's alerts in step with the file and the store.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use actix_web::http::StatusCode;
use tokio::sync::Mutex;

use super::{
    Context,
    alert::{Alert, log_damage},
    stored::{AlertState, SETTINGS_PREFIX, settings_key},
};
use crate::{
    config::{AlertSettings, AlertSpec, Config},
    event::{Refusal, json},
    http::Problem,
    runtime::{
        outage::TaskError,
        supervisor::{Phase, Spawner, TaskHandle},
    },
    storage::{Result, StateValue, Store, StoreError, log::Lease, state},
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
    /// The error says how its settings are damaged.
    alert: Result<(Arc<Alert>, TaskHandle)>,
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
            AlertState::create_unless_intact(store, name).await?;
        }
        Ok(())
    }

    /// Starts those of the file.
    pub fn start(context: Context, config: &Config, tasks: Spawner) -> Self {
        let (store, context, mut in_file) =
            (context.store.clone(), Arc::new(context), BTreeMap::new());
        for (name, spec) in &config.alerts {
            let lease = Lease::new(store.clone(), &settings_key(name));
            let alert = Arc::new(Alert::new(context.clone(), spec.clone(), lease, true));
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
        let working = stored.values().filter_map(|running| running.alert.as_ref().ok());
        let all = working.map(|(alert, _)| alert).chain(self.in_file.values());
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

    /// As the store has them now, each with an error if its settings are damaged.
    pub(super) async fn all(&self) -> Result<BTreeMap<String, Result<Arc<Alert>>>> {
        self.refresh().await?;
        let (stored, mut all) = (self.stored.lock().await, BTreeMap::new());
        for (name, Running { alert, .. }) in &*stored {
            all.insert(
                name.clone(),
                alert.as_ref().map(|(alert, _)| alert.clone()).map_err(Clone::clone),
            );
        }
        all.extend(self.in_file.iter().map(|(name, alert)| (name.clone(), Ok(alert.clone()))));
        Ok(all)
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
            if let Ok((_, task)) = &outdated.alert {
                task.stop(CHANGE_DRAIN).await;
            }
        }
        running.retain(|name, running| is_current(name, running));

        versions.retain(|name, _| !running.contains_key(name));
        for (name, version) in versions {
            let alert = match self.load(&name).await {
                Ok(None) => continue,
                Ok(Some(spec)) => {
                    let (context, lease) = (self.context.clone(), self.shared_lease.clone());
                    let alert = Arc::new(Alert::new(context, Arc::new(spec), lease, false));
                    Ok((alert.clone(), spawn(&self.tasks, &alert)))
                }
                Err(error @ StoreError::Damaged(_)) => {
                    log_damage(&name, &error);
                    Err(error)
                }
                Err(error) => return Err(error),
            };
            running.insert(name, Running { version, alert });
        }
        Ok(())
    }

    async fn load(&self, name: &str) -> Result<Option<AlertSpec>> {
        let Some(stored) = self.context.store.state_value(&settings_key(name)).await? else {
            return Ok(None);
        };
        let spec = AlertSpec::compile_stored(name, serde_json::from_str(&stored.value)?);
        spec.map(Some)
            .map_err(|wrong| StoreError::Damaged(format!("{} {}", wrong.pointer, wrong.detail)))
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
        AlertState::create_unless_intact(store, name).await?;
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
        for key in [settings_key(name), AlertState::key(name)] {
            has_found |= store.state_value(&key).await?.is_some();
            store.delete_state(&key).await?;
        }
        self.refresh().await?;
        Ok(has_found)
    }
}
