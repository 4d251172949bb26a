//! Opens the store and the broker that the configuration names.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};
use uuid::Uuid;

use super::{Setup, backend_choice::BackendChoice};
use crate::{
    broker::{
        Broker, QueueContents,
        embedded::EmbeddedBroker,
        rabbitmq::{Addresses, Owner, RabbitBroker},
        topology::{Bindings, Queue, Topology},
    },
    config::{Config, DeliveryOrder},
    event::Fact,
    features::{
        alerts::Alerts,
        backup::continuous::Destination,
        subscribers::{Subscribers, migration},
    },
    runtime::outage::{OpenError, Outage, TaskError},
    storage::{
        Store, StoreError,
        log::{Lineage, Tail, Watchdog},
        mongodb::MongoStore,
        sqlite::{SqliteStore, database::Database},
        state,
    },
};

/// How long the store, and then the broker, are given to close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(400);

#[derive(Clone)]
pub struct Backend {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub broker: Arc<dyn Broker>,
    pub topology: Topology,
    /// Only embedded queues can be read.
    pub(super) queues: Option<Arc<dyn QueueContents>>,
    pub(super) backup: Option<Destination>,
}

impl From<StoreError> for OpenError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unavailable(_) => Self::Unreachable(error.to_string()),
            _ => Self::Refused(error.with_advice()),
        }
    }
}

impl From<TaskError> for OpenError {
    fn from(error: TaskError) -> Self {
        match error {
            TaskError::Outage(cause) => Self::Unreachable(cause),
            TaskError::Restart => Self::Unreachable("a step was interrupted".into()),
            TaskError::Blocked(cause) | TaskError::Fatal(cause) => Self::Refused(cause),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Write,
    /// Allowed while a node serves the same folder.
    ReadOnly,
}

/// Where the queues that belong to a store are kept.
pub(super) enum Queues<'a> {
    Embedded(Arc<Database>),
    RabbitMq(&'a Addresses),
}

pub(super) type OpenStore<'a> = (Arc<dyn Store>, Queues<'a>);

impl Queues<'_> {
    /// Opens the queues for reading, if they are embedded.
    pub fn contents(&self, topology: Topology) -> Option<Arc<dyn QueueContents>> {
        let Self::Embedded(database) = self else { return None };
        Some(Arc::new(EmbeddedBroker::new(database.clone(), topology)))
    }
}

pub(super) async fn open_store(
    setup: &Setup,
    purpose: Purpose,
) -> Result<OpenStore<'_>, OpenError> {
    match &setup.backend {
        BackendChoice::Embedded { data_dir } => {
            let open = if purpose == Purpose::Write { Database::open } else { Database::snapshot };
            let database = Arc::new(open(data_dir)?.within(&setup.memory));
            let store = SqliteStore::new(database.clone(), &setup.memory);
            Ok((Arc::new(store), Queues::Embedded(database)))
        }
        BackendChoice::Services { mongo, mongo_db_name, amqp } => {
            let is_read_only = purpose == Purpose::ReadOnly;
            let open = || MongoStore::open(mongo, mongo_db_name, is_read_only);
            Ok((Arc::new(retry_while_starting(&setup.config, open).await?), Queues::RabbitMq(amqp)))
        }
    }
}

impl Backend {
    /// `backup` is where the stream's continuous backup goes, if it has one.
    pub(super) async fn on(
        setup: &Setup,
        (store, queues): OpenStore<'_>,
        backup: Option<Destination>,
    ) -> Result<Self, OpenError> {
        let config = &setup.config;
        let (tail, declared) = retry_while_starting(config, || async {
            if state::IMPORTING.load(&*store).await? {
                return Err(OpenError::Refused(
                    "an import into this store has not finished, so it is not whole. Remove the \
                     store, and import again"
                        .into(),
                ));
            }
            Watchdog::check_schema(&*store, state::reached(&*store).await?).await?;
            let tail = Tail::open(store.clone(), setup.memory.tail()).await?;
            store.recover().await?;
            Ok((tail, state::BINDINGS.load(&*store).await?))
        })
        .await?;

        let mut topology = topology(config, &declared);
        // No node has served yet, though one that starts beside this one may have claimed the vhost.
        if declared.is_empty() && tail.head() == 0 {
            topology.queues.iter_mut().for_each(|queue| queue.is_new = true);
        }
        let owner = owner(config, &*store, tail.lineage()).await?;
        let (broker, queues) = open_broker(config, queues, topology.clone(), Some(owner)).await?;
        let mut bindings = declared.clone();
        bindings.extend(
            config
                .queue_subscribers()
                .map(|spec| (spec.name.clone(), spec.selection.bindings.clone())),
        );
        if bindings != declared {
            retry_while_starting(config, || async {
                Ok(state::BINDINGS.save(&*store, state::latest(), &bindings).await?)
            })
            .await?;
        }
        retry_while_starting(config, || async { Ok(record_streams(setup, &*store).await?) })
            .await?;
        retry_while_starting(config, || async {
            Ok(migration::run(&store, &*broker, config, tail.log()).await?)
        })
        .await?;
        retry_while_starting(config, || async { Ok(Subscribers::declare(&store, config).await?) })
            .await?;
        retry_while_starting(config, || async { Ok(Alerts::declare(&store, config).await?) })
            .await?;
        Ok(Self { store, tail: Arc::new(tail), broker, topology, queues, backup })
    }

    pub(super) async fn close(&self) {
        let _ = timeout(CLOSE_TIMEOUT, self.store.close()).await;
        let _ = timeout(CLOSE_TIMEOUT, self.broker.close()).await;
    }

    pub(super) async fn compact_store(self: Arc<Self>) -> Result<(), TaskError> {
        loop {
            self.store.compact().await?;
            self.store.wait_for_compaction().await;
        }
    }

    pub(super) async fn maintain_topology(self: Arc<Self>) -> Result<(), TaskError> {
        const INTERVAL: Duration = Duration::from_secs(5);
        loop {
            self.broker.restore_topology(&state::BINDINGS.load(&*self.store).await?).await?;
            tokio::time::sleep(INTERVAL).await;
        }
    }
}

/// Notes the node's other streams in the store of `main`, since one may lie on services of its own.
async fn record_streams(setup: &Setup, store: &dyn Store) -> Result<(), StoreError> {
    let names: Vec<String> = setup.others.iter().map(|other| other.config.stream.clone()).collect();
    if state::STREAMS.load(store).await.unwrap_or_default() != names {
        state::STREAMS.save(store, state::latest(), &names).await?;
    }
    Ok(())
}

pub(super) async fn store_id(config: &Config, store: &dyn Store) -> Result<Uuid, OpenError> {
    retry_while_starting(config, || async { Ok(state::STORE_ID.load_or_create(store).await?) })
        .await
}

/// The identity under which this store claims a vhost. All branches of a log claim it as that log.
pub(super) async fn owner(
    config: &Config,
    store: &dyn Store,
    lineage: &Lineage,
) -> Result<Owner, OpenError> {
    let (log, id) = (lineage.root(), store_id(config, store).await?);
    // The database name is included because a copy made with MongoDB's own tools has the same id.
    Ok(Owner { log, store: format!("{id} {}", config.settings.storage.mongo_db_name) })
}

pub(super) async fn open_broker(
    config: &Config,
    queues: Queues<'_>,
    topology: Topology,
    owner: Option<Owner>,
) -> Result<(Arc<dyn Broker>, Option<Arc<dyn QueueContents>>), OpenError> {
    Ok(match queues {
        Queues::Embedded(database) => {
            let broker = Arc::new(EmbeddedBroker::new(database, topology));
            (broker.clone(), Some(broker))
        }
        Queues::RabbitMq(addresses) => {
            let open = || RabbitBroker::open(addresses.clone(), topology.clone(), owner.clone());
            (Arc::new(retry_while_starting(config, open).await?), None)
        }
    })
}

/// `declared` holds the bindings that each subscriber had before.
pub(super) fn topology(config: &Config, declared: &Bindings) -> Topology {
    let mut topology = Topology::new(config.settings.worker.retry.delays());
    topology.queues.extend(config.queue_subscribers().map(|spec| {
        let (earlier, bindings) =
            (declared.get(&spec.name).into_iter().flatten(), &spec.selection.bindings);
        // One that keeps its order waits in place, and needs no delay queues.
        let is_ordered = spec.order() == DeliveryOrder::Log;
        Queue {
            stale_bindings: earlier.filter(|key| !bindings.contains(key)).cloned().collect(),
            retry_delays: if is_ordered { Vec::new() } else { spec.retry().delays() },
            is_new: !declared.contains_key(&spec.name),
            ..Queue::subscriber(&spec.name, bindings.clone())
        }
    }));
    topology.branches.extend(config.settings.records.iter().filter_map(|(kind, declared)| {
        let exchange = declared.exchange.clone().filter(|name| !name.is_empty())?;
        Some((exchange, Fact::record_routing_key(kind)))
    }));
    topology
}

/// Waits for a service that is not up yet, as when it is started together with us.
pub(super) async fn retry_while_starting<T, F>(
    config: &Config,
    open: impl Fn() -> F,
) -> Result<T, OpenError>
where
    F: Future<Output = Result<T, OpenError>>,
{
    /// Long, since a migration may build an index. It only catches a peer that has stopped
    /// responding.
    const ATTEMPT_TIMEOUT: Duration = Duration::from_mins(10);
    let (deadline, mut outage) = (Instant::now() + config.start_wait, Outage::new("start"));
    loop {
        let timed_out = |_| Err(OpenError::Unreachable("a service has stopped answering".into()));
        match timeout(ATTEMPT_TIMEOUT, open()).await.unwrap_or_else(timed_out) {
            Err(error @ OpenError::Unreachable(_)) if Instant::now() < deadline => {
                outage.pause(&error).await
            }
            outcome => return outcome,
        }
    }
}
