//! Builds each plane, and hands its tasks to the supervisor.

use std::{net::TcpListener, sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{Backend, Handlers};
use crate::{
    broadcast::{
        Relay, Subscriber, Surroundings,
        handlers::{Audit, Handler, Log, Webhook},
    },
    config::{self, Config, HandlerSpec, SubscriberSpec},
    dead_letters::DeadLetters,
    health::Health,
    http::{ResponseBudget, Route, Server},
    ingestion::{Budget, Ingestion, Packer},
    metrics::Metrics,
    observation::{Observation, Shared},
    outage::OpenError,
    processing::{RollCall, Worker},
    storage::{
        Appender, ArchiveRetention, Retention, RetentionPolicy, Tail, Watchdog, index::Index,
    },
    supervisor::Supervisor,
};

pub(super) struct Planes<'a> {
    pub config: &'a Config,
    pub backend: &'a Backend,
    pub metrics: Arc<Metrics>,
    pub health: Arc<Health>,
    pub responses: Arc<ResponseBudget>,
    pub supervisor: &'a mut Supervisor,
}

impl Planes<'_> {
    pub fn spawn(
        mut self,
        handlers: Handlers,
        listener: TcpListener,
        shutdown: CancellationToken,
    ) -> Result<(), OpenError> {
        let Backend { store, tail, .. } = self.backend;
        let appender = Arc::new(Appender::new(store.clone(), tail.clone()));
        let index = self.followers();
        self.watchdogs(appender.clone());

        self.supervisor.next_stage();
        self.relay();

        self.supervisor.next_stage();
        self.worker(appender.clone());
        self.subscribers(handlers)?;
        let routes = [self.ingestion(appender), self.observation(index), self.dead_letters()];

        self.supervisor.next_stage();
        self.retention();
        let routes = routes.into_iter().flatten().collect();
        let server =
            Server::new(listener, self.config, routes, self.responses, &self.metrics, shutdown);
        self.supervisor.spawn_draining("http", Arc::new(server), Server::run);
        Ok(())
    }

    /// What follows the log on every node.
    fn followers(&mut self) -> Arc<Index> {
        let Backend { store, tail, .. } = self.backend;
        self.supervisor.spawn("change stream", tail.clone(), Tail::listen);
        self.supervisor.spawn("tail", tail.clone(), Tail::follow);
        let index = Arc::new(Index::new(store.clone(), tail.clone()));
        self.supervisor.spawn("index", index.clone(), Index::run);
        index
    }

    fn watchdogs(&mut self, appender: Arc<Appender>) {
        let Backend { store, tail, .. } = self.backend.clone();
        let watchdog = Watchdog { store, tail, appender, health: self.health.clone() };
        self.supervisor.spawn("watchdog", Arc::new(watchdog), Watchdog::run);
        self.supervisor.spawn("topology", Arc::new(self.backend.clone()), Backend::keep_topology);
    }

    fn retention(&mut self) {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let given = &self.config.settings.retention;
        let max_bytes = given.max_bytes.map(|size| size.as_u64());
        if given.max_age.is_some() || max_bytes.is_some() {
            let policy =
                RetentionPolicy { max_age: given.max_age, max_bytes, min_age: given.min_age };
            let retention = Retention::new(store.clone(), tail.clone(), policy);
            self.supervisor.spawn("retention", Arc::new(retention), Retention::run);
            let roll_call = RollCall { store: store.clone(), tail, broker };
            self.supervisor.spawn("roll call", Arc::new(roll_call), RollCall::run);
        }
        let (audit_max_age, dead_letters_max_age) =
            (given.audit_max_age, given.dead_letters_max_age);
        if audit_max_age.is_some() || dead_letters_max_age.is_some() {
            let archives = ArchiveRetention { store, audit_max_age, dead_letters_max_age };
            self.supervisor.spawn("archive retention", Arc::new(archives), ArchiveRetention::run);
        }
    }

    fn relay(&mut self) {
        let Backend { store, tail, broker, .. } = self.backend;
        let poll = Duration::from_millis(self.config.settings.outbox.poll_ms);
        let relay =
            Relay::new(store.clone(), tail.clone(), broker.clone(), self.metrics.clone(), poll);
        self.supervisor.spawn_draining("relay", Arc::new(relay), Relay::run);
    }

    fn worker(&mut self, appender: Arc<Appender>) {
        let embedded = matches!(self.config.backend, config::Backend::Embedded { .. });
        // RabbitMQ sends what it may into our memory, while the embedded queue is read as needed.
        let prefetch = if embedded { 256 } else { 32 };
        let worker = Worker {
            broker: self.backend.broker.clone(),
            store: self.backend.store.clone(),
            health: self.health.clone(),
            appender,
            catalog: self.config.catalog.clone(),
            classifier: self.config.classifier.clone(),
            metrics: self.metrics.clone(),
            prefetch: self.config.settings.worker.prefetch.unwrap_or(prefetch),
            shares_writer: embedded,
            is_only_consumer: embedded,
            retry: self.config.settings.worker.retry,
        };
        self.supervisor.spawn_draining("worker", Arc::new(worker), Worker::run);
    }

    fn subscribers(&mut self, mut handlers: Handlers) -> Result<(), OpenError> {
        let around = Surroundings {
            broker: self.backend.broker.clone(),
            store: self.backend.store.clone(),
            metrics: self.metrics.clone(),
            max_hold: self.config.settings.broker.max_hold,
            overdue: self.supervisor.overdue(),
        };
        for spec in &self.config.subscribers {
            let handler = handlers.remove(&spec.name).map_or_else(|| self.handler(spec), Ok)?;
            let subscriber = Arc::new(Subscriber::new(spec.clone(), handler, around.clone()));
            self.supervisor.spawn_draining(
                &format!("subscriber {}", spec.name),
                subscriber,
                Subscriber::run,
            );
        }
        Ok(())
    }

    fn handler(&self, spec: &SubscriberSpec) -> Result<Arc<dyn Handler>, OpenError> {
        Ok(match &spec.handler {
            HandlerSpec::Log => Arc::new(Log { subscriber: spec.name.clone() }),
            HandlerSpec::Audit => {
                Arc::new(Audit { store: self.backend.store.clone(), log: self.backend.tail.log() })
            }
            HandlerSpec::Webhook(webhook) => {
                Arc::new(Webhook::new(webhook.clone()).map_err(|error| {
                    OpenError::Refused(format!(
                        "cannot make an HTTPS client for {}: {error:?}",
                        spec.name
                    ))
                })?)
            }
        })
    }

    fn ingestion(&mut self, appender: Arc<Appender>) -> Vec<Route> {
        let (Backend { store, tail, broker, .. }, limits) =
            (self.backend, self.config.settings.limits);
        let packer =
            Arc::new(Packer::new(broker.clone(), limits.backlog_limit(), self.health.clone()));
        self.supervisor.spawn("packer", packer.clone(), Packer::run);
        self.supervisor.spawn("backlog", packer.clone(), Packer::watch_backlog);
        self.supervisor.spawn("broker probe", packer.clone(), Packer::probe_broker);
        let ingestion = Ingestion {
            catalog: self.config.catalog.clone(),
            limits,
            budget: Budget::new(&limits, self.health.clone()),
            packer,
            broker: broker.clone(),
            log: store.clone(),
            tail: tail.clone(),
            appender,
            metrics: self.metrics.clone(),
        };
        Arc::new(ingestion).routes()
    }

    fn observation(&mut self, index: Arc<Index>) -> Vec<Route> {
        let observation = Arc::new(Observation {
            store: self.backend.store.clone(),
            tail: self.backend.tail.clone(),
            index,
            broker: self.backend.broker.clone(),
            catalog: self.config.catalog.clone(),
            metrics: self.metrics.clone(),
            subscribers: self.config.subscribers.iter().map(|spec| spec.name.clone()).collect(),
            backlog_limit: self.config.settings.limits.backlog_limit(),
            health: self.health.clone(),
            responses: self.responses.clone(),
            heartbeat: self.config.settings.feed.heartbeat,
            shared: Shared::default(),
        });
        self.supervisor.spawn("stats", observation.clone(), Observation::sample);
        observation.routes()
    }

    fn dead_letters(&mut self) -> Vec<Route> {
        let dead_letters = Arc::new(DeadLetters {
            broker: self.backend.broker.clone(),
            store: self.backend.store.clone(),
            metrics: self.metrics.clone(),
            queues: self.backend.topology.queues.iter().map(|queue| queue.name.clone()).collect(),
            backlog_limit: self.config.settings.limits.backlog_limit(),
            reading: Default::default(),
        });
        self.supervisor.spawn_draining("dead letters", dead_letters.clone(), DeadLetters::archive);
        dead_letters.routes()
    }
}
