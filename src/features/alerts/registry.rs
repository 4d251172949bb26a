//! Starts, replaces and stops this node's alerts, so that they match the configuration file and the
//! settings in the store.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use actix_web::http::StatusCode;
use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    Context,
    alert::{Alert, Origin, log_damage},
    stored::{AlertState, SETTINGS_PREFIX, settings_key},
    uptime,
};
use crate::{
    config::{AlertSettings, AlertSpec, Config},
    event::{Refusal, json},
    http::Problem,
    runtime::{
        outage::TaskError,
        supervisor::{Phase, Spawner, TaskHandle},
    },
    storage::{
        Result, StateValue, Store, StoreError,
        log::Lease,
        registry::{Definitions, Registry},
        state,
    },
};

const CHANGE_DRAIN: Duration = Duration::from_secs(1);
const MAX_ALERTS: usize = 200;
/// Every node can run the alerts that were made over HTTP, so those alerts share this lease. Each
/// alert from the configuration file has its own lease, because only some nodes' files may define
/// that alert.
const SHARED_LEASE: &str = "alerts";

pub struct Alerts {
    pub(super) context: Arc<Context>,
    tasks: Spawner,
    shared_lease: Arc<Lease>,
    in_file: BTreeMap<String, Arc<Alert>>,
    registry: Registry,
    /// The alerts that were made over HTTP. An error says how an alert's settings are damaged.
    stored: Mutex<BTreeMap<String, Result<Running>>>,
}

#[derive(Clone)]
struct Running {
    alert: Arc<Alert>,
    task: TaskHandle,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PutOutcome {
    Created,
    Replaced,
}

#[async_trait]
impl Definitions for Alerts {
    async fn apply(&self, name: &str, stored: Option<StateValue>) -> Result<()> {
        // The alert stays in `self.stored` until its task has ended. If this future is dropped
        // meanwhile, the next call can then still find the task and stop it.
        let outdated = self.stored.lock().get(name).cloned();
        if let Some(Ok(outdated)) = outdated {
            outdated.task.stop(CHANGE_DRAIN).await;
        }
        let Some(stored) = stored.filter(|_| !self.is_in_file(name)) else {
            self.stored.lock().remove(name);
            return Ok(());
        };
        let spec = compile(name, &stored).inspect_err(|error| log_damage(name, error));
        let running = spec.map(|spec| {
            let (context, lease) = (self.context.clone(), self.shared_lease.clone());
            let alert = Arc::new(Alert::new(context, Arc::new(spec), lease, Origin::Api));
            Running { task: spawn(&self.tasks, &alert), alert }
        });
        self.stored.lock().insert(name.into(), running);
        Ok(())
    }

    /// If the alert is already running, it keeps its current settings. Otherwise it is listed with
    /// the error.
    fn note_damage(&self, name: &str, error: StoreError) -> Result<()> {
        self.stored.lock().entry(name.into()).or_insert_with(|| {
            log_damage(name, &error);
            Err(error)
        });
        Ok(())
    }
}

fn compile(name: &str, stored: &StateValue) -> Result<AlertSpec> {
    AlertSpec::compile_stored(name, serde_json::from_str(&stored.value)?)
        .map_err(|wrong| StoreError::Damaged(format!("{} {}", wrong.pointer, wrong.detail)))
}

fn spawn(tasks: &Spawner, alert: &Arc<Alert>) -> TaskHandle {
    // Alerts stop before the queue's consumers do. An alert that ran longer would wait for a roll
    // call that no consumer answers.
    tasks.spawn_draining(
        Phase::Intake,
        &format!("alert {}", alert.spec.name),
        alert.clone(),
        Alert::run,
    )
}

impl Alerts {
    /// Prepares the store for the alerts in the configuration file. A new alert starts at the head
    /// of the log. If an alert of the same name was made over HTTP, its settings are deleted.
    pub async fn declare(store: &Arc<dyn Store>, config: &Config) -> Result<()> {
        let registry = Registry::new(store.clone(), SETTINGS_PREFIX);
        for name in config.alerts.keys() {
            store.delete_state(&settings_key(name)).await?;
            registry.announce(name).await?;
            AlertState::create_unless_intact(&**store, name).await?;
        }
        Ok(())
    }

    /// Starts the alerts in the configuration file. [`Self::run`] starts the stored alerts.
    pub fn start(context: Context, config: &Config, tasks: Spawner) -> Self {
        let (store, context, mut in_file) =
            (context.store.clone(), Arc::new(context), BTreeMap::new());
        for (name, spec) in &config.alerts {
            let lease = Lease::new(store.clone(), &settings_key(name));
            let alert = Arc::new(Alert::new(context.clone(), spec.clone(), lease, Origin::File));
            spawn(&tasks, &alert);
            in_file.insert(name.clone(), alert);
        }
        Self {
            context,
            tasks,
            registry: Registry::new(store.clone(), SETTINGS_PREFIX),
            shared_lease: Lease::new(store, SHARED_LEASE),
            in_file,
            stored: Mutex::default(),
        }
    }

    /// Saves every alert's unsaved state, so that an erasure finds all keys in the store. Each
    /// alert then reloads its state if an erasure has changed the stored copy.
    pub async fn sync_with_store(&self) -> Result<()> {
        for alert in self.by_name().into_values().flatten() {
            match alert.follower.save_now().await {
                // Damage is ignored here, because the erasure gets the same error when it loads the
                // alert's keys, and reports it with the alert's name.
                Ok(_) | Err(StoreError::Damaged(_)) => alert.follower.refresh_soon(),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        self.registry.refresh(&*self).await?;
        loop {
            self.registry.refresh_when_due(&*self).await?;
        }
    }

    pub(super) fn is_in_file(&self, name: &str) -> bool {
        self.in_file.contains_key(name)
    }

    /// Returns all alerts by name, after applying the latest changes from the store. An alert whose
    /// settings are damaged appears as an error.
    pub(super) async fn all(&self) -> Result<BTreeMap<String, Result<Arc<Alert>>>> {
        self.registry.refresh(self).await?;
        Ok(self.by_name())
    }

    fn by_name(&self) -> BTreeMap<String, Result<Arc<Alert>>> {
        let stored = self.stored.lock().clone().into_iter();
        let stored = stored.map(|(name, running)| (name, running.map(|running| running.alert)));
        stored
            .chain(self.in_file.iter().map(|(name, alert)| (name.clone(), Ok(alert.clone()))))
            .collect()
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

    pub(super) async fn put(
        &self,
        name: &str,
        settings: AlertSettings,
    ) -> Result<PutOutcome, Problem> {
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
        let (version, value) = (state::version_after(old), json::to_string(&spec.settings));
        self.registry
            .change(self, name, store.advance_state(StateValue { key, version, value }))
            .await?;
        Ok(if old.is_none() { PutOutcome::Created } else { PutOutcome::Replaced })
    }

    /// Deletes an alert that was made over HTTP, or the state left behind by an alert that is no
    /// longer in the configuration file.
    pub(super) async fn delete(&self, name: &str) -> Result<(), Problem> {
        self.check_not_in_file(name)?;
        let (store, mut has_found) = (&self.context.store, false);
        let delete = async {
            for key in [settings_key(name), AlertState::key(name), uptime::key(&settings_key(name))]
            {
                has_found |= store.state_value(&key).await?.is_some();
                store.delete_state(&key).await?;
            }
            Ok(())
        };
        self.registry.change(self, name, delete).await?;
        if has_found { Ok(()) } else { Err(no_alert()) }
    }
}

pub(super) fn no_alert() -> Problem {
    Problem::not_found("there is no alert of this name")
}
