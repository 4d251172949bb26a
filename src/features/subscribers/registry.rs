//! Keeps this node's subscribers in step with the definitions in the store.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::{
    Context, DeliveryProgress,
    definition::{DEFINITION_PREFIX, Definition},
    subscriber::{Origin, Subscriber},
};
use crate::{
    config::{Config, SubscriberSpec},
    event::{Catalog, FilterIndex},
    runtime::{
        outage::TaskError,
        supervisor::{Phase, Spawner, TaskHandle},
    },
    storage::{
        Result, SaveOutcome, StateValue, Store, StoreError,
        log::{Lease, SaveLimit},
        registry::{Definitions, Registry},
    },
};

/// How long a subscriber that is changed or deleted is given to finish its requests.
const CHANGE_DRAIN: Duration = Duration::from_secs(1);
/// The limit on saves of progress by all webhooks on this node together. When many webhooks are
/// busy, each saves less often.
const SAVES_PER_SECOND: u32 = 200;
/// Every node can run the webhooks that were made over HTTP, so they share this lease. A webhook
/// from the configuration file has its own lease, since only some nodes' files may define it.
const SHARED_LEASE: &str = "subscribers";

pub struct Subscribers {
    pub(super) context: Arc<Context>,
    pub(super) catalog: Arc<Catalog>,
    /// The subscribers in this node's configuration file. They include the `log` and `audit`
    /// handlers, which have no definition in the store.
    pub(super) in_file: BTreeMap<String, Arc<SubscriberSpec>>,
    pub(super) wants_sweep: Notify,
    /// The offset of the next unlisted subscribers whose backlogs a summary counts: see
    /// `rank_followers`.
    pub(super) counted_in_turn: AtomicUsize,
    tasks: Spawner,
    shared_lease: Arc<Lease>,
    save_limit: SaveLimit,
    pub(super) registry: Registry,
    by_name: RwLock<BTreeMap<String, Running>>,
    pub(super) by_filter: RwLock<FilterIndex<Arc<Subscriber>>>,
}

#[derive(Clone)]
struct Running {
    subscriber: Arc<Subscriber>,
    /// Only an active webhook has a task.
    task: Option<TaskHandle>,
    /// The subscriber's id in `by_filter`.
    filter_id: u64,
}

#[async_trait]
impl Definitions for Subscribers {
    async fn apply(&self, name: &str, stored: Option<StateValue>) -> Result<()> {
        let definition = stored.map(|stored| serde_json::from_str(&stored.value)).transpose()?;
        let old = self.by_name.read().get(name).cloned();
        // An unchanged definition is saved again to announce a seek, resend, skip or replay.
        if let Some(old) =
            old.as_ref().filter(|old| Some(&old.subscriber.definition) == definition.as_ref())
        {
            old.subscriber.wake();
            return Ok(());
        }
        let new = definition.map(|definition| self.build(name, definition)).transpose()?;
        if let Some((old, new)) = old.as_ref().zip(new.as_ref()) {
            old.subscriber.skip_limit.store(new.definition.changed_at, Relaxed);
        }
        // The old entry stays until its task has ended, in case this future is dropped meanwhile.
        if let Some(task) = old.as_ref().and_then(|old| old.task.as_ref()) {
            task.stop(CHANGE_DRAIN).await;
        }

        let (mut by_name, mut by_filter) = (self.by_name.write(), self.by_filter.write());
        if let Some(Running { subscriber, filter_id, .. }) = by_name.remove(name) {
            by_filter.remove(&subscriber.spec.selection.filter, filter_id);
            // Workers that wait on the old subscriber look the name up again.
            subscriber.replaced.cancel();
        }
        match new {
            Some(subscriber) => {
                let filter_id =
                    by_filter.insert(&subscriber.spec.selection.filter, subscriber.clone());
                let task = self.start(&subscriber);
                // An earlier process may have left a notice due. A pusher looks for that itself.
                if task.is_none() {
                    self.context.troubled.add(name);
                }
                by_name.insert(name.into(), Running { subscriber, task, filter_id });
            }
            None => self.context.metrics.forget_subscriber(name),
        }
        Ok(())
    }
}

pub(super) fn own_lease(name: &str) -> String {
    format!("subscriber:{name}")
}

impl Subscribers {
    /// Stores the definitions of the subscribers in the configuration file. Call this before the
    /// relay and retention start, so that a new subscriber misses nothing from then on.
    pub async fn declare(store: &Arc<dyn Store>, config: &Config) -> Result<()> {
        let registry = Registry::new(store.clone(), DEFINITION_PREFIX);
        for spec in config.subscribers.iter().filter(|spec| !spec.has_queue()) {
            while declare(&**store, spec).await? == SaveOutcome::Conflict {}
            registry.announce(&spec.name).await?;
        }
        Ok(())
    }

    pub fn new(context: Context, config: &Config, tasks: Spawner) -> Self {
        Self {
            catalog: config.catalog.clone(),
            in_file: config
                .subscribers
                .iter()
                .map(|spec| (spec.name.clone(), spec.clone()))
                .collect(),
            wants_sweep: Notify::new(),
            counted_in_turn: AtomicUsize::new(0),
            tasks,
            shared_lease: Lease::new(context.store.clone(), SHARED_LEASE),
            save_limit: SaveLimit::per_second(SAVES_PER_SECOND),
            by_name: RwLock::default(),
            by_filter: RwLock::default(),
            registry: Registry::new(context.store.clone(), DEFINITION_PREFIX),
            context: Arc::new(context),
        }
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            self.registry.refresh_when_due(&*self).await?;
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Subscriber>> {
        self.by_name.read().get(name).map(|running| running.subscriber.clone())
    }

    pub(super) fn all(&self) -> Vec<Arc<Subscriber>> {
        self.by_name.read().values().map(|running| running.subscriber.clone()).collect()
    }

    pub(super) fn count(&self) -> usize {
        self.by_name.read().len()
    }

    /// Brings this node's subscribers in step with the store. If a definition is unusable, the
    /// error is returned only after all other definitions are applied.
    pub async fn refresh(&self) -> Result<()> {
        self.registry.refresh(self).await
    }

    /// Reloads one definition from the store, and returns its subscriber.
    pub(super) async fn refresh_one(&self, name: &str) -> Result<Option<Arc<Subscriber>>> {
        self.registry.refresh_one(self, name).await?;
        Ok(self.get(name))
    }

    fn build(&self, name: &str, definition: Definition) -> Result<Arc<Subscriber>> {
        let from_store = |settings| {
            let spec = SubscriberSpec::from_json(name, settings, None).map(Arc::new);
            spec.map_err(|refusal| StoreError::Damaged(format!("the subscriber {name}: {refusal}")))
        };
        let (spec, origin) = match self.in_file.get(name).filter(|spec| !spec.has_queue()) {
            Some(spec) => (spec.clone(), Origin::File),
            None if definition.is_from_file => {
                // The stored settings have no URL, so an orphan is built as a pull subscriber,
                // which needs only the selection.
                let mut settings = definition.settings.clone();
                settings.insert("handler".into(), "pull".into());
                (from_store(&settings)?, Origin::Orphaned)
            }
            None => (from_store(&definition.settings)?, Origin::Api),
        };
        let lease = match origin {
            Origin::File => Lease::new(self.context.store.clone(), &own_lease(name)),
            _ => self.shared_lease.clone(),
        };
        let (context, save_limit) = (self.context.clone(), self.save_limit.clone());
        Ok(Arc::new(Subscriber::new(context, (spec, definition, origin), lease, save_limit)))
    }

    fn start(&self, subscriber: &Arc<Subscriber>) -> Option<TaskHandle> {
        let pushes = subscriber.spec.is_webhook() && subscriber.is_active();
        let name = format!("subscriber {}", subscriber.spec.name);
        pushes.then(|| {
            self.tasks.spawn_draining(Phase::Followers, &name, subscriber.clone(), Subscriber::run)
        })
    }
}

async fn declare(store: &dyn Store, spec: &SubscriberSpec) -> Result<SaveOutcome> {
    let (definition, name) = (Definition::of_file(spec), &spec.name);
    match Definition::load(store, name).await? {
        Some((old, version)) => {
            definition.replacing(&old, store).await?.save(store, name, Some(version)).await
        }
        None if spec.is_enabled() => {
            let head = store.head().await?;
            let after = spec.settings.after.map_or(head, |after| after.min(head));
            definition.create(store, name, &DeliveryProgress::starting_after(after)).await
        }
        // A subscriber that has never been enabled has no cursor to keep, so nothing is stored.
        None => Ok(SaveOutcome::Saved),
    }
}
