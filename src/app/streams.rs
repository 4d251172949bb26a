//! The streams of a node. One that cannot be opened is tried again in the background, and holds up
//! no other.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use actix_web::dev::Extensions;
use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::{
    Backend, Handlers, Setup,
    stream::{NodeParts, Stream, StreamContext},
};
use crate::{
    config::MAIN_STREAM,
    features::subscribers::Clients,
    http::{Problem, RequestBudget, StreamDirectory},
    observation::{Observation, Overview},
    runtime::{
        health::Health,
        metrics::Metrics,
        outage::{OpenError, TaskError},
        read_scheduler::ReadThreads,
        supervisor::{Phase, Spawner, Supervisor},
    },
};

pub(super) struct Streams {
    by_name: BTreeMap<String, Arc<Slot>>,
    stream_by_inbound: BTreeMap<String, String>,
    pub shared: Arc<NodeParts>,
    /// What belongs to the whole node runs and reports as a part of `main`.
    pub main: Arc<Slot>,
}

pub(super) struct Slot {
    pub tasks: Spawner,
    pub metrics: Arc<Metrics>,
    health: Arc<Health>,
    stream: OnceLock<Stream>,
    has_been_tried: CancellationToken,
}

impl Slot {
    fn new(supervisor: &Supervisor, name: &str) -> Arc<Self> {
        let name = Some(name).filter(|name| *name != MAIN_STREAM);
        let (health, metrics) = (Arc::new(Health::default()), Arc::new(Metrics::new(name)));
        let span =
            name.map_or_else(tracing::Span::none, |stream| tracing::error_span!("stream", stream));
        let tasks = supervisor.spawner(health.clone(), metrics.clone()).in_span(span);
        Arc::new(Self {
            tasks,
            metrics,
            health,
            stream: OnceLock::new(),
            has_been_tried: CancellationToken::new(),
        })
    }

    async fn start(&self, setup: &Setup, backend: Backend, shared: &NodeParts, handlers: Handlers) {
        let context = StreamContext {
            config: &setup.config,
            backend,
            prefetch: setup
                .config
                .settings
                .worker
                .prefetch
                .unwrap_or(setup.backend.default_prefetch()),
            tasks: self.tasks.clone(),
            health: self.health.clone(),
            metrics: self.metrics.clone(),
            shared,
        };
        let _ = self.stream.set(Stream::start(&context, handlers).await);
    }

    async fn open(
        self: Arc<Self>,
        setup: Arc<Setup>,
        shared: Arc<NodeParts>,
    ) -> Result<(), TaskError> {
        let tried = self.has_been_tried.clone().drop_guard();
        let backend = Backend::open(&setup).await.map_err(|error| {
            let cause = format!("the stream {}: {error}", setup.config.stream);
            match error {
                OpenError::Unreachable(_) | OpenError::Locked(_) => TaskError::Outage(cause),
                OpenError::Refused(_) | OpenError::OtherLog(_) => TaskError::Fatal(cause),
            }
        })?;
        self.start(&setup, backend, &shared, Handlers::new()).await;
        drop(tried);
        std::future::pending().await
    }
}

impl Streams {
    /// Returns once each stream is open, or has failed to open. `backend` is that of `main`.
    pub async fn start(
        setup: &Setup,
        backend: Backend,
        handlers: Handlers,
        supervisor: &Supervisor,
    ) -> Result<Self, OpenError> {
        let (config, main) = (&setup.config, Slot::new(supervisor, MAIN_STREAM));
        let clients = Clients::new(config).map_err(|error| {
            OpenError::Refused(format!("cannot make an HTTPS client: {error:?}"))
        })?;
        let read_threads = ReadThreads::start()
            .map_err(|error| OpenError::Refused(format!("cannot start threads: {error}")))?;
        let shared = Arc::new(NodeParts {
            requests: Arc::new(RequestBudget::new(&config.settings.limits, main.health.clone())),
            responses: Arc::default(),
            memory: setup.memory.clone(),
            read_threads: Arc::new(read_threads),
            clients: Arc::new(clients),
            neighbours: Arc::default(),
        });
        main.start(setup, backend, &shared, handlers).await;

        let mut by_name = BTreeMap::new();
        for other in &setup.others {
            let (slot, setup, shared) =
                (Slot::new(supervisor, &other.config.stream), other.clone(), shared.clone());
            slot.tasks.spawn_draining(Phase::Intake, "open", slot.clone(), move |slot, stop| {
                let opening = slot.open(setup.clone(), shared.clone());
                async move { stop.run_until_cancelled(opening).await.unwrap_or(Ok(())) }
            });
            by_name.insert(other.config.stream.clone(), slot);
        }
        let tried = join_all(by_name.values().map(|slot| slot.has_been_tried.cancelled()));
        let _ = tokio::time::timeout(config.start_wait, tried).await;
        by_name.insert(MAIN_STREAM.into(), main.clone());

        let inbound = setup.streams().flat_map(|Setup { config, .. }| {
            config.inbound.keys().map(|name| (name.clone(), config.stream.clone()))
        });
        Ok(Self { by_name, stream_by_inbound: inbound.collect(), shared, main })
    }

    /// Call it once their tasks have stopped.
    pub async fn close(&self) {
        join_all(self.by_name.values().filter_map(|slot| slot.stream.get()).map(Stream::close))
            .await;
    }
}

impl StreamDirectory for Streams {
    fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    fn data_of(&self, name: &str) -> Result<Extensions, Problem> {
        let slot =
            self.by_name.get(name).ok_or_else(|| Problem::not_found("there is no such stream"))?;
        let stream = slot.stream.get().ok_or_else(|| {
            Problem::unavailable("this stream's services have not been reached yet")
        })?;
        Ok(stream.data())
    }

    fn stream_of_inbound(&self, name: &str) -> Option<&str> {
        self.stream_by_inbound.get(name).map(String::as_str)
    }
}

impl Overview for Streams {
    fn streams(&self) -> Vec<(&str, Option<&Observation>)> {
        self.by_name
            .iter()
            .map(|(name, slot)| (name.as_str(), slot.stream.get().map(Stream::observation)))
            .collect()
    }
}
