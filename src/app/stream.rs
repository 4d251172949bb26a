//! One log and everything that belongs to it: its store and broker, its planes, their tasks and
//! routes. A stream has no global state, so a node could create several.

use std::{collections::HashMap, sync::Arc, time::Duration};

use super::Backend;
use crate::{
    alerts::{self, Alerts},
    config::{Config, HandlerSpec},
    dead_letters::{DeadLetters, LetterRetention},
    health::Health,
    http::{RequestBudget, ResponseBudget, Routes},
    ingestion::{Ingestion, Packer},
    metrics::Metrics,
    observation::{Observation, Shared},
    outage::OpenError,
    outbox::{
        Handler, LogHandler, Relay, Subscriber, SubscriberContext,
        audit::{Audit, AuditRetention},
    },
    processing::{RollCall, Worker},
    records::{RecordWriter, Records},
    storage::log::{Appender, Retention, RetentionPolicy, Tail, Watchdog, index::Index},
    subscribers::{self, AttemptLog, Clients, Subscribers},
    supervisor::{Phase, Spawner},
};

/// Handlers that replace those of `log` and `audit` subscribers, by subscriber name.
pub type Handlers = HashMap<String, Arc<dyn Handler>>;

/// What a stream is built from.
pub(super) struct StreamContext<'a> {
    pub config: &'a Config,
    pub backend: Backend,
    pub prefetch: u16,
    pub tasks: Spawner,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
    /// The two memory budgets are shared by the whole node.
    pub requests: Arc<RequestBudget>,
    pub responses: Arc<ResponseBudget>,
}

pub(super) struct Stream {
    backend: Backend,
    ingestion: Arc<Ingestion>,
    records: Arc<Records>,
    observation: Arc<Observation>,
    subscribers: Arc<Subscribers>,
    alerts: Arc<Alerts>,
    dead_letters: Arc<DeadLetters>,
    audit: Arc<Audit>,
}

impl Stream {
    pub async fn start(context: &StreamContext<'_>, handlers: Handlers) -> Result<Self, OpenError> {
        let Backend { store, tail, .. } = &context.backend;
        let appender = Arc::new(Appender::new(store.clone(), tail.clone()));
        let audit = Arc::new(Audit { store: store.clone(), log: tail.log() });
        let index = context.start_log(appender.clone());
        context.start_relay();
        context.start_worker(appender.clone());
        context.start_queue_subscribers(handlers, &audit);
        let subscribers = context.start_subscribers(index.clone()).await?;
        context.start_retention(subscribers.clone());
        Ok(Self {
            backend: context.backend.clone(),
            ingestion: context.start_ingestion(),
            alerts: context.start_alerts(index.clone(), appender.clone()).await?,
            records: context.records(appender),
            observation: context.start_observation(index, subscribers.clone()),
            dead_letters: context.start_dead_letters(subscribers.clone()),
            subscribers,
            audit,
        })
    }

    /// The busiest routes come first, since the router tries them in order.
    pub fn add_routes(&self, routes: &mut Routes<'_>) {
        self.ingestion.add_routes(routes);
        self.records.add_routes(routes);
        self.observation.add_routes(routes);
        self.subscribers.add_routes(routes);
        self.alerts.add_routes(routes);
        self.dead_letters.add_routes(routes);
        self.audit.add_routes(routes);
    }

    /// Call it once its tasks have stopped.
    pub async fn close(&self) {
        self.backend.close().await;
    }
}

impl StreamContext<'_> {
    /// Starts the log's background tasks, which run on every node.
    fn start_log(&self, appender: Arc<Appender>) -> Arc<Index> {
        let Backend { store, tail, .. } = self.backend.clone();
        self.tasks.spawn(Phase::Log, "change stream", tail.clone(), Tail::listen);
        self.tasks.spawn(Phase::Log, "tail", tail.clone(), Tail::follow);
        let index = Arc::new(Index::new(store.clone(), tail.clone()));
        self.tasks.spawn(Phase::Log, "index", index.clone(), Index::run);
        self.tasks.spawn(Phase::Intake, "index rebuild", index.clone(), Index::rebuild);
        let watchdog = Watchdog { store, tail, appender, health: self.health.clone() };
        self.tasks.spawn(Phase::Log, "watchdog", Arc::new(watchdog), Watchdog::run);
        let backend = Arc::new(self.backend.clone());
        self.tasks.spawn(Phase::Log, "topology", backend, Backend::maintain_topology);
        index
    }

    fn start_retention(&self, subscribers: Arc<Subscribers>) {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let settings = &self.config.settings.retention;
        if let Some(max_age) = settings.audit_max_age {
            let audit = Arc::new(AuditRetention { store: store.clone(), max_age });
            self.tasks.spawn(Phase::Intake, "audit retention", audit, AuditRetention::run);
        }
        if let Some(max_age) = settings.dead_letters_max_age {
            let letters = Arc::new(LetterRetention { store: store.clone(), max_age });
            self.tasks.spawn(Phase::Intake, "dead letter retention", letters, LetterRetention::run);
        }
        let max_bytes = settings.max_bytes.map(|size| size.as_u64());
        if settings.max_age.is_some() || max_bytes.is_some() {
            let policy =
                RetentionPolicy { max_age: settings.max_age, max_bytes, min_age: settings.min_age };
            let retention =
                Retention::new(store.clone(), tail.clone(), policy).notifying(subscribers);
            self.tasks.spawn(Phase::Intake, "retention", Arc::new(retention), Retention::run);
            let roll_call = RollCall { store, tail, broker };
            self.tasks.spawn(Phase::Intake, "roll call", Arc::new(roll_call), RollCall::run);
        }
    }

    fn start_relay(&self) {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let poll = Duration::from_millis(self.config.settings.outbox.poll_ms);
        let relay = Relay::new(store, tail, broker, self.metrics.clone(), poll);
        self.tasks.spawn_draining(Phase::Followers, "relay", Arc::new(relay), Relay::run);
    }

    fn start_worker(&self, appender: Arc<Appender>) {
        let worker = Worker {
            broker: self.backend.broker.clone(),
            store: self.backend.store.clone(),
            health: self.health.clone(),
            appender,
            catalog: self.config.catalog.clone(),
            classifier: self.config.classifier.clone(),
            metrics: self.metrics.clone(),
            prefetch: self.prefetch,
            retry: self.config.settings.worker.retry,
        };
        self.tasks.spawn_draining(Phase::Consumers, "worker", Arc::new(worker), Worker::run);
    }

    fn start_queue_subscribers(&self, mut handlers: Handlers, audit: &Arc<Audit>) {
        let context = SubscriberContext {
            broker: self.backend.broker.clone(),
            store: self.backend.store.clone(),
            metrics: self.metrics.clone(),
            max_hold: self.config.settings.broker.max_hold,
            overdue: self.tasks.overdue(),
        };
        for spec in self.config.queue_subscribers() {
            let handler = handlers.remove(&spec.name).unwrap_or_else(|| match spec.handler {
                HandlerSpec::Audit => audit.clone(),
                _ => Arc::new(LogHandler { subscriber: spec.name.clone() }),
            });
            let subscriber = Arc::new(Subscriber::new(spec.clone(), handler, context.clone()));
            let name = format!("subscriber {}", spec.name);
            self.tasks.spawn_draining(Phase::Consumers, &name, subscriber, Subscriber::run);
        }
    }

    async fn start_subscribers(&self, index: Arc<Index>) -> Result<Arc<Subscribers>, OpenError> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let clients = Clients::new(self.config).map_err(|error| {
            OpenError::Refused(format!("cannot make an HTTPS client: {error:?}"))
        })?;
        let attempts = Arc::new(AttemptLog::new(store.clone()));
        self.tasks.spawn_draining(Phase::Log, "delivery log", attempts.clone(), AttemptLog::run);
        let (metrics, overdue) = (self.metrics.clone(), self.tasks.overdue());
        let context = subscribers::Context {
            store,
            tail,
            index,
            broker,
            metrics,
            attempts,
            clients,
            overdue,
        };
        let subscribers = Arc::new(Subscribers::new(context, self.config, self.tasks.clone()));
        // If it fails, so does the task below, which reports it.
        let _ = subscribers.refresh().await;
        self.tasks.spawn(Phase::Intake, "subscribers", subscribers.clone(), Subscribers::run);
        self.tasks.spawn(
            Phase::Intake,
            "subscriber lists",
            subscribers.clone(),
            Subscribers::maintain,
        );
        Ok(subscribers)
    }

    async fn start_alerts(
        &self,
        index: Arc<Index>,
        appender: Arc<Appender>,
    ) -> Result<Arc<Alerts>, OpenError> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let (health, metrics, settled) =
            (self.health.clone(), self.metrics.clone(), Default::default());
        let context =
            alerts::Context { store, tail, index, appender, broker, health, metrics, settled };
        let alerts =
            Arc::new(Alerts::start(context, &self.config.alerts, self.tasks.clone()).await?);
        self.tasks.spawn(Phase::Intake, "alerts", alerts.clone(), Alerts::run);
        Ok(alerts)
    }

    fn start_ingestion(&self) -> Arc<Ingestion> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let limits = self.config.settings.limits;
        let packer =
            Arc::new(Packer::new(broker.clone(), limits.backlog_limit(), self.health.clone()));
        self.tasks.spawn(Phase::Consumers, "packer", packer.clone(), Packer::run);
        self.tasks.spawn(Phase::Consumers, "backlog", packer.clone(), Packer::watch_backlog);
        self.tasks.spawn(Phase::Consumers, "broker probe", packer.clone(), Packer::probe_broker);
        Arc::new(Ingestion {
            catalog: self.config.catalog.clone(),
            inbound: self.config.inbound.clone(),
            limits,
            budget: self.requests.clone(),
            packer,
            broker,
            log: store,
            tail,
            metrics: self.metrics.clone(),
        })
    }

    fn records(&self, appender: Arc<Appender>) -> Arc<Records> {
        let Backend { store, tail, .. } = self.backend.clone();
        Arc::new(Records {
            writer: RecordWriter::new(store.clone(), appender),
            store,
            tail,
            catalog: self.config.catalog.clone(),
            budget: self.requests.clone(),
            metrics: self.metrics.clone(),
        })
    }

    fn start_observation(
        &self,
        index: Arc<Index>,
        subscribers: Arc<Subscribers>,
    ) -> Arc<Observation> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let observation = Arc::new(Observation {
            store,
            tail,
            index,
            broker,
            metrics: self.metrics.clone(),
            subscribers,
            backlog_limit: self.config.settings.limits.backlog_limit(),
            health: self.health.clone(),
            responses: self.responses.clone(),
            heartbeat: self.config.settings.feed.heartbeat,
            shared: Shared::default(),
        });
        self.tasks.spawn(Phase::Consumers, "stats", observation.clone(), Observation::sample);
        observation
    }

    fn start_dead_letters(&self, subscribers: Arc<Subscribers>) -> Arc<DeadLetters> {
        let Backend { store, broker, topology, .. } = self.backend.clone();
        let letters = Arc::new(DeadLetters {
            broker,
            store,
            subscribers,
            metrics: self.metrics.clone(),
            queues: topology.queues.into_iter().map(|queue| queue.name).collect(),
            backlog_limit: self.config.settings.limits.backlog_limit(),
            reading: Default::default(),
        });
        self.tasks.spawn_draining(
            Phase::Consumers,
            "dead letters",
            letters.clone(),
            DeadLetters::archive,
        );
        letters
    }
}
