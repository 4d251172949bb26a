//! Opens the store and the broker that the configuration names.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::{Instant, timeout};

use crate::{
    broker::{
        Broker,
        embedded::EmbeddedBroker,
        rabbitmq::{Addresses, RabbitBroker},
        topology::{Queue, Topology},
    },
    config::{self, Config, Secret},
    database::Database,
    event::Fact,
    outage::{OpenError, Outage},
    storage::{Store, StoreError, Tail, mongodb::MongoStore, sqlite::SqliteStore, state},
};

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
            StoreError::Damaged(_) => Self::Refused(error.to_string()),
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
            let store =
                patiently(config, || MongoStore::open(mongo_uri.expose(), mongo_db_name)).await?;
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
            Ok((Tail::open(store.clone()).await?, state::BINDINGS.load(&*store).await?))
        })
        .await?;

        let topology = topology(config, &declared);
        let broker = open_broker(config, database, topology.clone()).await?;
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
}

pub async fn open_broker(
    config: &Config,
    database: Option<Arc<Database>>,
    topology: Topology,
) -> Result<Arc<dyn Broker>, OpenError> {
    if let Some(database) = database {
        return Ok(Arc::new(EmbeddedBroker::new(database, topology)));
    }
    let addresses = amqp_addresses(config)?;
    Ok(Arc::new(
        patiently(config, || RabbitBroker::open(addresses.clone(), topology.clone())).await?,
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
pub fn topology(config: &Config, declared: &BTreeMap<String, Vec<String>>) -> Topology {
    let mut topology = Topology::new(config.settings.worker.retry.delays());
    topology.queues.extend(config.subscribers.iter().map(|spec| {
        let earlier = declared.get(&spec.name).into_iter().flatten();
        Queue {
            stale_bindings: earlier.filter(|key| !spec.bindings.contains(key)).cloned().collect(),
            retry_delays: if spec.ordered { Vec::new() } else { spec.retry.delays() },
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
    const ONE_TRY: std::time::Duration = std::time::Duration::from_mins(10);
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
