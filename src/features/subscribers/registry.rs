//! Keeps this node's subscribers in step with the definitions in the store.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use super::{
    Context, DeliveryProgress,
    definition::{DEFINITION_PREFIX, Definition, change_progress},
    fact::FactMaker,
    subscriber::{Origin, Subscriber},
};
use crate::{
    config::{Config, SubscriberSpec},
    event::Catalog,
    runtime::{
        outage::TaskError,
        supervisor::{Phase, Spawner, TaskHandle},
    },
    storage::{
        Result, Store, StoreError,
        log::{Lease, SaveLimit},
        state,
    },
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a subscriber that is changed or deleted is given to finish its requests.
const CHANGE_DRAIN: Duration = Duration::from_secs(1);
/// Of all webhooks on this node together. With many that are busy, each saves less often.
const SAVES_PER_SECOND: u32 = 200;
/// Every node can run the webhooks that were made over HTTP, so they need only one lease. One from
/// the file has its own, since only some nodes' files may have it.
const SHARED_LEASE: &str = "subscribers";

pub struct Subscribers {
    pub(super) context: Arc<Context>,
    pub(super) catalog: Arc<Catalog>,
    /// Also `log` and `audit`, which have no definition in the store.
    pub(super) in_file: BTreeMap<String, Arc<SubscriberSpec>>,
    pub(super) wants_sweep: Notify,
    /// How far summaries have gone round the subscribers that they do not list.
    pub(super) counted_in_turn: AtomicUsize,
    tasks: Spawner,
    maker: Arc<FactMaker>,
    shared_lease: Arc<Lease>,
    save_limit: SaveLimit,
    by_name: RwLock<BTreeMap<String, Arc<Subscriber>>>,
    /// Each definition's version as last seen, and its task. Its lock makes refreshes take turns.
    seen: Mutex<HashMap<String, (u64, Option<TaskHandle>)>>,
}

pub(super) fn own_lease(name: &str) -> String {
    format!("subscriber:{name}")
}

impl Subscribers {
    /// Stores the subscribers of the file. It comes before the relay and retention start, so that
    /// a new one misses nothing from then on.
    pub async fn declare(store: &Arc<dyn Store>, config: &Config) -> Result<()> {
        let queues = state::BINDINGS.load(&**store).await?;
        for spec in config.subscribers.iter().filter(|spec| !spec.has_queue()) {
            while !declare(store, spec, queues.contains_key(&spec.name)).await? {}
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
            maker: Arc::new(FactMaker::new(context.tail.log(), context.facts.clone())),
            shared_lease: Lease::new(context.store.clone(), SHARED_LEASE),
            save_limit: SaveLimit::per_second(SAVES_PER_SECOND),
            by_name: RwLock::default(),
            seen: Mutex::default(),
            context: Arc::new(context),
        }
    }

    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.refresh().await?;
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Subscriber>> {
        self.by_name.read().get(name).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Subscriber>> {
        self.by_name.read().values().cloned().collect()
    }

    pub(super) fn count(&self) -> usize {
        self.by_name.read().len()
    }

    /// One definition that cannot be used fails it, but only after all the others are in step.
    pub async fn refresh(&self) -> Result<()> {
        let mut seen = self.seen.lock().await;
        let stored = self.context.store.state_versions(DEFINITION_PREFIX).await?;
        let stored: HashMap<&str, u64> = stored
            .iter()
            .map(|(key, version)| (&key[DEFINITION_PREFIX.len()..], *version))
            .collect();
        let is_changed =
            |name: &&str| stored.get(name) != seen.get(*name).map(|(version, _)| version);
        let names = stored.keys().copied().chain(seen.keys().map(String::as_str));
        let changed: std::collections::BTreeSet<String> =
            names.filter(is_changed).map(Into::into).collect();
        let mut outcome = Ok(());
        for name in changed {
            match self.reload(&name, &mut seen).await {
                Err(error @ StoreError::Damaged(_)) => outcome = Err(error),
                other => other?,
            }
        }
        outcome
    }

    /// The subscriber as the store has it now.
    pub(super) async fn refresh_one(&self, name: &str) -> Result<Option<Arc<Subscriber>>> {
        self.reload(name, &mut *self.seen.lock().await).await?;
        Ok(self.get(name))
    }

    async fn reload(
        &self,
        name: &str,
        seen: &mut HashMap<String, (u64, Option<TaskHandle>)>,
    ) -> Result<()> {
        let stored = Definition::load(&*self.context.store, name).await?;
        if let Some((definition, version)) = &stored
            && let Some((seen_version, _)) = seen.get_mut(name)
            && let Some(current) =
                self.get(name).filter(|current| current.definition == *definition)
        {
            if std::mem::replace(seen_version, *version) != *version {
                current.wake();
            }
            return Ok(());
        }

        let built = stored.map(|(definition, version)| {
            Ok::<_, StoreError>((self.build(name, definition)?, version))
        });
        let built = built.transpose()?;
        // The entry stays until the task has ended, in case this future is dropped meanwhile.
        if let Some((_, Some(task))) = seen.get(name) {
            task.stop(CHANGE_DRAIN).await;
        }
        seen.remove(name);
        let replaced = match built {
            Some((subscriber, version)) => {
                seen.insert(name.into(), (version, self.start(&subscriber)));
                self.by_name.write().insert(name.into(), subscriber)
            }
            None => {
                self.context.metrics.forget_subscriber(name);
                self.by_name.write().remove(name)
            }
        };
        // Workers that wait on it look the name up again.
        replaced.inspect(|replaced| replaced.replaced.cancel());
        Ok(())
    }

    fn build(&self, name: &str, definition: Definition) -> Result<Arc<Subscriber>> {
        let from_store = |settings| {
            let spec = SubscriberSpec::from_json(name, settings, None).map(Arc::new);
            spec.map_err(|refusal| StoreError::Damaged(format!("the subscriber {name}: {refusal}")))
        };
        let (spec, origin) = match self.in_file.get(name).filter(|spec| !spec.has_queue()) {
            Some(spec) => (spec.clone(), Origin::File),
            None if definition.is_from_file => {
                // Only its selection is stored, which is all that a pulled subscriber needs.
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
        let (context, maker, save_limit) =
            (self.context.clone(), self.maker.clone(), self.save_limit.clone());
        Ok(Arc::new(Subscriber::new(context, (spec, definition, origin), maker, lease, save_limit)))
    }

    /// Any one from the file may have a queue to take over.
    fn start(&self, subscriber: &Arc<Subscriber>) -> Option<TaskHandle> {
        let pushes = subscriber.spec.is_webhook() && subscriber.is_active();
        let name = format!("subscriber {}", subscriber.spec.name);
        (pushes || subscriber.origin == Origin::File).then(|| {
            self.tasks.spawn_draining(Phase::Followers, &name, subscriber.clone(), Subscriber::run)
        })
    }
}

/// Returns false if another node was first, and it must be tried again.
async fn declare(store: &Arc<dyn Store>, spec: &SubscriberSpec, has_queue: bool) -> Result<bool> {
    let definition = Definition::of_file(spec);
    let Some((old, version)) = Definition::load(&**store, &spec.name).await? else {
        let progress = if has_queue {
            DeliveryProgress::after_queue(state::RELAYED.load(&**store).await?)
        } else if spec.is_enabled() {
            let head = store.head().await?;
            DeliveryProgress::starting_after(
                spec.settings.after.map_or(head, |after| after.min(head)),
            )
        } else {
            // One that has never been enabled has no place to keep.
            return Ok(true);
        };
        return definition.create(&**store, &spec.name, &progress).await;
    };
    // The file may have changed in a way that helps, such as a new URL.
    change_progress(store.clone(), old.id, |progress| {
        progress.retry_now(Timestamp::now());
        progress.awaits_queue |= has_queue;
        has_queue || progress.is_failing()
    })
    .await?;
    definition.replacing(&old).save(&**store, &spec.name, Some(version)).await
}
