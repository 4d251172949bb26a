//! Builds each part of a stream, and starts that part's tasks.

use std::{sync::Arc, time::Duration};

use super::{Handlers, StreamContext};
use crate::{
    app::Backend,
    broker::{
        roll_call::{BeforeAnswer, RollCall},
        topology::subscriber_queue,
    },
    config::{HandlerSpec, Settings},
    features::{
        alerts::{self, Alerts, Uptime},
        backup::{Backup, continuous},
        dead_letters::{DeadLetters, LetterRetention},
        erasure::{Erasures, NodeMemory},
        outbox::{
            LogHandler, QueueContext, QueueSubscriber, Relay,
            audit::{Audit, AuditRetention},
        },
        records::{Deletions, RecordWriter, Records},
        subscribers::{self, AttemptLog, Subscribers},
    },
    ingestion::{Ingestion, Packer},
    observation::{Observation, Shared},
    processing::Worker,
    runtime::{neighbours::Neighbour, read_scheduler::ReadScheduler, supervisor::Phase},
    storage::{
        log::{
            Appender, Lease, Readers, Retention, RetentionPolicy, Tail, Watchdog, Watches,
            index::Index, retention::Removal,
        },
        state,
    },
};

impl StreamContext<'_> {
    /// Starts the log's background tasks, which run on every node.
    pub(super) fn start_log(&self, appender: Arc<Appender>) -> Readers {
        let Backend { store, tail, .. } = self.backend.clone();
        self.tasks.spawn(Phase::Log, "change stream", tail.clone(), Tail::listen);
        self.tasks.spawn(Phase::Log, "tail", tail.clone(), Tail::follow);
        let index =
            Arc::new(Index::new(store.clone(), tail.clone(), self.shared.memory.unsaved_index()));
        self.tasks.spawn(Phase::Log, "index", index.clone(), Index::run);
        self.tasks.spawn(Phase::Intake, "index rebuild", index.clone(), Index::rebuild);
        let watches = Watches::new(tail.clone());
        self.tasks.spawn(Phase::Log, "watches", watches.clone(), Watches::run);
        let watchdog =
            Watchdog { store, tail: tail.clone(), appender, health: self.health.clone() };
        self.tasks.spawn(Phase::Log, "watchdog", Arc::new(watchdog), Watchdog::run);
        let backend = Arc::new(self.backend.clone());
        self.tasks.spawn(Phase::Intake, "compaction", backend.clone(), Backend::compact_store);
        self.tasks.spawn(Phase::Log, "topology", backend, Backend::maintain_topology);
        let scheduler = ReadScheduler::new(self.shared.read_threads.clone());
        Readers { tail, index, watches, scheduler }
    }

    pub(super) fn start_retention(&self, subscribers: Arc<Subscribers>) {
        let Backend { store, tail, .. } = self.backend.clone();
        let removal = Arc::new(Removal { store: store.clone(), claimants: subscribers });
        self.tasks.spawn(Phase::Intake, "holds", removal.clone(), Removal::release_holds);
        let settings = &self.config.retention;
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
            let policy = RetentionPolicy {
                max_age: settings.max_age,
                max_bytes,
                min_age: settings.min_age.unwrap_or(Duration::MAX),
            };
            let retention = Retention::new(removal, tail.clone(), policy);
            self.tasks.spawn(Phase::Intake, "retention", Arc::new(retention), Retention::run);
            self.tasks.spawn(Phase::Intake, "roll call", Arc::new(self.roll_call()), RollCall::run);
        }
    }

    fn roll_call(&self) -> RollCall {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        RollCall { store, tail, broker }
    }

    pub(super) fn start_backup(&self, readers: Readers) -> Option<Arc<Backup>> {
        let Backend { store, queues, backup, .. } = self.backend.clone();
        let (stream, is_shared) = (self.config.stream.clone(), store.is_shared());
        let file_bytes = self.shared.memory.backup_file_bytes() as u64;
        let source = continuous::Source { stream, store, readers, queues, file_bytes };
        let backup = Arc::new(Backup::new(source, backup?, self.health.clone()));
        self.tasks.spawn_draining(Phase::Backup, "backup", backup.clone(), Backup::run);
        if is_shared {
            self.tasks.spawn(
                Phase::Backup,
                "backup's nodes",
                backup.clone(),
                Backup::connect_nodes,
            );
        }
        Some(backup)
    }

    pub(super) fn start_relay(&self) {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let poll = Duration::from_millis(self.config.settings.outbox.poll_ms);
        let relay = Relay::new(store, tail, broker, self.metrics.clone(), poll);
        self.tasks.spawn_draining(Phase::Followers, "relay", Arc::new(relay), Relay::run);
    }

    pub(super) fn start_worker(&self, appender: Arc<Appender>, neighbour: Arc<Neighbour>) {
        let worker = Worker {
            broker: self.backend.broker.clone(),
            store: self.backend.store.clone(),
            health: self.health.clone(),
            appender,
            lease: Lease::new(self.backend.store.clone(), state::WORKER_LEASE),
            catalog: self.config.catalog.clone(),
            classifier: self.config.classifier.clone(),
            metrics: self.metrics.clone(),
            neighbour,
            is_competing: self.config.settings.worker.competing,
            takeover_timeout: self.config.settings.worker.takeover_timeout,
            prefetch: self.prefetch,
            retry: self.config.settings.worker.retry,
            refusal_log: Default::default(),
        };
        self.tasks.spawn_draining(Phase::Consumers, "worker", Arc::new(worker), Worker::run);
    }

    pub(super) fn start_queue_subscribers(&self, mut handlers: Handlers, audit: &Arc<Audit>) {
        let context = QueueContext {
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
            let subscriber = Arc::new(QueueSubscriber::new(spec.clone(), handler, context.clone()));
            let name = format!("subscriber {}", spec.name);
            self.tasks.spawn_draining(Phase::Consumers, &name, subscriber, QueueSubscriber::run);
        }
    }

    pub(super) async fn start_subscribers(
        &self,
        readers: Readers,
        appender: Arc<Appender>,
    ) -> Arc<Subscribers> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let attempts = Arc::new(AttemptLog::new(store.clone()));
        self.tasks.spawn_draining(Phase::Log, "delivery log", attempts.clone(), AttemptLog::run);
        let (metrics, overdue) = (self.metrics.clone(), self.tasks.overdue());
        let context = subscribers::Context {
            store,
            tail,
            readers,
            broker,
            metrics,
            attempts,
            appender,
            troubled: Default::default(),
            clients: self.shared.clients.clone(),
            memory: self.shared.memory.clone(),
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
        self.tasks.spawn(
            Phase::Intake,
            "subscriber notices",
            subscribers.clone(),
            Subscribers::report_trouble,
        );
        subscribers
    }

    pub(super) fn start_alerts(&self, readers: Readers, appender: Arc<Appender>) -> Arc<Alerts> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let uptime = Arc::new(Uptime::new(store.clone(), self.health.clone()));
        self.tasks.spawn(Phase::Consumers, "uptime", uptime.clone(), Uptime::run);
        let (metrics, settled) = (self.metrics.clone(), Default::default());
        let context =
            alerts::Context { store, tail, readers, appender, broker, uptime, metrics, settled };
        let alerts = Arc::new(Alerts::start(context, self.config, self.tasks.clone()));
        self.tasks.spawn(Phase::Intake, "alerts", alerts.clone(), Alerts::run);
        alerts
    }

    pub(super) fn start_erasures(
        &self,
        index: Arc<Index>,
        appender: Arc<Appender>,
        memory: NodeMemory,
        backup: Option<Arc<Backup>>,
    ) -> Arc<Erasures> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let of_subscribers = self.config.queue_subscribers();
        let of_subscribers =
            of_subscribers.map(|spec| (subscriber_queue(&spec.name), spec.retry()));
        let erasures = Arc::new(Erasures {
            store,
            tail,
            index,
            appender,
            broker,
            work_retry: self.config.settings.worker.retry,
            subscriber_queues: of_subscribers.collect(),
            catalog: self.config.catalog.clone(),
            classifier: self.config.classifier.clone(),
            memory: Arc::new(memory),
            backup: backup.map(|backup| backup as _),
            has_news: Default::default(),
        });
        self.tasks.spawn_draining(Phase::Intake, "erasures", erasures.clone(), Erasures::run);
        erasures
    }

    pub(super) fn start_ingestion(&self, neighbour: Arc<Neighbour>) -> Arc<Ingestion> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let Settings { limits, worker, .. } = *self.config.settings;
        let packer = Arc::new(Packer::new(
            broker.clone(),
            limits.backlog_limit(),
            worker.competing,
            self.health.clone(),
        ));
        self.tasks.spawn(Phase::Consumers, "packer", packer.clone(), Packer::run);
        self.tasks.spawn(Phase::Consumers, "backlog", packer.clone(), Packer::watch_backlog);
        self.tasks.spawn(Phase::Consumers, "broker probe", packer.clone(), Packer::probe_broker);
        Arc::new(Ingestion {
            catalog: self.config.catalog.clone(),
            inbound: self.config.inbound.clone(),
            limits,
            budget: self.shared.requests.clone(),
            packer,
            roll_call: self.roll_call(),
            must_reach_log: !broker.is_exclusive()
                && self.config.backup.as_ref().is_some_and(|backup| backup.is_synchronous),
            broker,
            letters: store.clone(),
            log: store,
            neighbour,
            tail,
            metrics: self.metrics.clone(),
        })
    }

    pub(super) fn start_records(&self, readers: &Readers, appender: Arc<Appender>) -> Arc<Records> {
        let Backend { store, tail, .. } = self.backend.clone();
        let writer = Arc::new(RecordWriter::new(store.clone(), appender));
        self.tasks.spawn(Phase::Consumers, "record writer", writer.clone(), RecordWriter::run);
        let deletions = Arc::new(Deletions::new(store.clone(), readers));
        self.tasks.spawn_draining(Phase::Intake, "deletions", deletions, Deletions::run);
        Arc::new(Records {
            writer,
            store,
            tail,
            catalog: self.config.catalog.clone(),
            budget: self.shared.requests.clone(),
            metrics: self.metrics.clone(),
        })
    }

    pub(super) fn start_observation(
        &self,
        readers: Readers,
        subscribers: Arc<Subscribers>,
        backup: Option<Arc<Backup>>,
    ) -> Arc<Observation> {
        let Backend { store, tail, broker, .. } = self.backend.clone();
        let observation = Arc::new(Observation {
            store,
            tail,
            readers,
            broker,
            metrics: self.metrics.clone(),
            subscribers,
            backup,
            backlog_limit: self.config.settings.limits.backlog_limit(),
            health: self.health.clone(),
            responses: self.shared.responses.clone(),
            heartbeat: self.config.settings.feed.heartbeat,
            shared: Shared::default(),
        });
        self.tasks.spawn(Phase::Consumers, "stats", observation.clone(), Observation::sample);
        observation
    }

    pub(super) fn start_dead_letters(
        &self,
        subscribers: Arc<Subscribers>,
        before_answer: Arc<dyn BeforeAnswer>,
    ) -> Arc<DeadLetters> {
        let Backend { store, broker, topology, .. } = self.backend.clone();
        let letters = Arc::new(DeadLetters {
            broker,
            store,
            before_answer,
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
