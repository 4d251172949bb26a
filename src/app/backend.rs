//! Opens the store and the broker that the configuration names.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};
use uuid::Uuid;

use crate::{
    broker::{
        Broker,
        embedded::EmbeddedBroker,
        rabbitmq::{self, Addresses, Owner, RabbitBroker},
        topology::{Bindings, Queue, Topology},
    },
    config::{self, Config, Secret},
    database::Database,
    event::Fact,
    outage::{OpenError, Outage, TaskError},
    storage::{Store, StoreError, Tail, Watchdog, mongodb::MongoStore, sqlite::SqliteStore, state},
};

#[derive(Clone)]
pub struct Backend {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub broker: Arc<dyn Broker>,
    pub topology: Topology,
}

impl From<StoreError> for OpenError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Unavailable(_) => Self::Unreachable(error.to_string()),
            _ => Self::Refused(error.with_advice()),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Write,
    /// Allowed while a node serves the same folder.
    ReadOnly,
}

/// The store, with the database under it if that is the embedded one.
pub type OpenStore = (Arc<dyn Store>, Option<Arc<Database>>);

pub async fn open_store(config: &Config, purpose: Purpose) -> Result<OpenStore, OpenError> {
    match &config.backend {
        config::Backend::Embedded { data_dir } => {
            let open = if purpose == Purpose::Write { Database::open } else { Database::snapshot };
            let database = Arc::new(open(data_dir)?);
            Ok((Arc::new(SqliteStore::new(database.clone())), Some(database)))
        }
        config::Backend::Services { mongo_uri, mongo_db_name, .. } => {
            let open = || {
                MongoStore::open(mongo_uri.expose(), mongo_db_name, purpose == Purpose::ReadOnly)
            };
            let store = patiently(config, open).await?;
            Ok((Arc::new(store), None))
        }
    }
}

impl Backend {
    pub async fn open(config: &Config) -> Result<Self, OpenError> {
        let (store, database) = open_store(config, Purpose::Write).await?;
        let (tail, declared) = patiently(config, || async {
            if state::IMPORTING.load(&*store).await? {
                return Err(OpenError::Refused(
                    "an import into this store has not finished, so it is not whole. Remove the \
                     store, and import again"
                        .into(),
                ));
            }
            Watchdog::check_schema(&*store, state::reached(&*store).await?).await?;
            Ok((Tail::open(store.clone()).await?, state::BINDINGS.load(&*store).await?))
        })
        .await?;

        let topology = topology(config, &declared);
        let owner = owner(config, &*store, tail.log()).await?;
        let broker = open_broker(config, database, topology.clone(), Some(owner)).await?;
        let mut bindings = declared.clone();
        bindings.extend(
            config.subscribers.iter().map(|spec| (spec.name.clone(), spec.bindings.clone())),
        );
        if bindings != declared {
            patiently(config, || async {
                Ok(state::BINDINGS.save(&*store, state::latest(), &bindings).await?)
            })
            .await?;
        }
        Ok(Self { store, tail: Arc::new(tail), broker, topology })
    }

    pub(super) async fn keep_topology(self: Arc<Self>) -> Result<(), TaskError> {
        const INTERVAL: Duration = Duration::from_secs(5);
        loop {
            self.broker.restore_topology(&state::BINDINGS.load(&*self.store).await?).await?;
            tokio::time::sleep(INTERVAL).await;
        }
    }
}

/// How a vhost knows this store, with the log `log` in it.
pub async fn owner(config: &Config, store: &dyn Store, log: Uuid) -> Result<Owner, OpenError> {
    let id = patiently(config, || async { Ok(state::STORE_ID.load_or_make(store).await?) }).await?;
    // A copy that MongoDB's own tools have made has the same id.
    Ok(Owner { log, store: format!("{id} {}", config.settings.storage.mongo_db_name) })
}

pub async fn release_vhost(config: &Config, restored: &Owner) -> Result<(), OpenError> {
    let addresses = amqp_addresses(config)?;
    patiently(config, || rabbitmq::release(addresses.clone(), restored)).await
}

pub async fn open_broker(
    config: &Config,
    database: Option<Arc<Database>>,
    topology: Topology,
    owner: Option<Owner>,
) -> Result<Arc<dyn Broker>, OpenError> {
    if let Some(database) = database {
        return Ok(Arc::new(EmbeddedBroker::new(database, topology)));
    }
    let addresses = amqp_addresses(config)?;
    Ok(Arc::new(
        patiently(config, || {
            RabbitBroker::open(addresses.clone(), topology.clone(), owner.clone())
        })
        .await?,
    ))
}

/// There are none on the embedded back end.
pub fn amqp_addresses(config: &Config) -> Result<Addresses, OpenError> {
    match &config.backend {
        config::Backend::Services { amqp_urls, amqp_ca, .. } => {
            Addresses::parse(amqp_urls.iter().map(Secret::expose), amqp_ca.clone())
        }
        config::Backend::Embedded { .. } => Addresses::parse([], None),
    }
}

/// `declared` holds the bindings that each subscriber had before.
pub fn topology(config: &Config, declared: &Bindings) -> Topology {
    let mut topology = Topology::new(config.settings.worker.retry.delays());
    topology.queues.extend(config.subscribers.iter().map(|spec| {
        let earlier = declared.get(&spec.name).into_iter().flatten();
        Queue {
            stale_bindings: earlier.filter(|key| !spec.bindings.contains(key)).cloned().collect(),
            retry_delays: spec.retry_delays(),
            is_new: !declared.contains_key(&spec.name),
            ..Queue::subscriber(&spec.name, spec.bindings.clone())
        }
    }));
    topology.branches.extend(config.settings.records.iter().filter_map(|(kind, declared)| {
        let exchange = declared.exchange.clone().filter(|name| !name.is_empty())?;
        Some((exchange, Fact::record_routing_key(kind)))
    }));
    topology
}

/// Waits for a service that is not up yet, as when it is started together with us.
async fn patiently<T, F>(config: &Config, open: impl Fn() -> F) -> Result<T, OpenError>
where
    F: Future<Output = Result<T, OpenError>>,
{
    /// A migration may build an index, so this only catches a peer that has gone silent.
    const ONE_TRY: Duration = Duration::from_mins(10);
    let (give_up, mut outage) =
        (Instant::now() + config.settings.lifecycle.start_wait, Outage::new("start"));
    loop {
        let silent = |_| Err(OpenError::Unreachable("a service has stopped answering".into()));
        match timeout(ONE_TRY, open()).await.unwrap_or_else(silent) {
            Err(error @ OpenError::Unreachable(_)) if Instant::now() < give_up => {
                outage.pause(&error).await
            }
            outcome => return outcome,
        }
    }
}
