//! One log and everything that belongs to it: its store and broker, its planes, their tasks and
//! routes. Nothing in it knows that there are other streams.

mod parts;

use std::{collections::HashMap, sync::Arc};

use actix_web::{dev::Extensions, web::Data};

use super::Backend;
use crate::{
    config::Config,
    features::{
        alerts::Alerts,
        backup::Backup,
        dead_letters::DeadLetters,
        erasure::{Erasures, NodeMemory},
        outbox::{Handler, audit::Audit},
        records::Records,
        subscribers::{Clients, Subscribers},
    },
    http::{RequestBudget, ResponseBudget, Routes, WriteGate},
    ingestion::Ingestion,
    observation::Observation,
    runtime::{
        health::Health,
        memory::MemoryBudget,
        metrics::Metrics,
        neighbours::{Neighbour, Neighbours},
        read_scheduler::ReadThreads,
        supervisor::Spawner,
    },
    storage::log::Appender,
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
    pub shared: &'a NodeParts,
}

/// What all streams of a node share.
pub(super) struct NodeParts {
    pub requests: Arc<RequestBudget>,
    pub responses: Arc<ResponseBudget>,
    pub memory: Arc<MemoryBudget>,
    pub read_threads: Arc<ReadThreads>,
    pub clients: Arc<Clients>,
    pub neighbours: Arc<Neighbours>,
}

pub(super) struct Stream {
    backend: Backend,
    ingestion: Arc<Ingestion>,
    records: Arc<Records>,
    observation: Arc<Observation>,
    subscribers: Arc<Subscribers>,
    alerts: Arc<Alerts>,
    dead_letters: Arc<DeadLetters>,
    erasures: Arc<Erasures>,
    audit: Arc<Audit>,
    backup: Option<Arc<Backup>>,
}

impl Stream {
    pub async fn start(context: &StreamContext<'_>, handlers: Handlers) -> Self {
        let Backend { store, tail, .. } = &context.backend;
        let appender = Arc::new(Appender::new(store.clone(), tail.clone()));
        let audit = Arc::new(Audit { store: store.clone(), lineage: tail.lineage().clone() });
        let readers = context.start_log(appender.clone());
        let index = readers.index.clone();
        let backup = context.start_backup(readers.clone());
        context.start_relay();
        context.start_queue_subscribers(handlers, &audit);
        let subscribers = context.start_subscribers(readers.clone(), appender.clone()).await;
        context.start_retention(subscribers.clone());
        let alerts = context.start_alerts(readers.clone(), appender.clone());
        let memory = NodeMemory::new(
            store.clone(),
            tail.clone(),
            index.clone(),
            subscribers.clone(),
            alerts.clone(),
        );
        let erasures =
            context.start_erasures(index.clone(), appender.clone(), memory, backup.clone());
        let neighbour = Arc::new(Neighbour::among(context.shared.neighbours.clone()));
        context.start_worker(appender.clone(), neighbour.clone());
        Self {
            backend: context.backend.clone(),
            ingestion: context.start_ingestion(neighbour),
            records: context.start_records(&readers, appender),
            observation: context.start_observation(readers, subscribers.clone(), backup.clone()),
            dead_letters: context.start_dead_letters(subscribers.clone(), erasures.memory.clone()),
            subscribers,
            alerts,
            erasures,
            audit,
            backup,
        }
    }

    /// All streams share these. The busiest come first, since the router tries them in order.
    pub fn add_routes(routes: &mut Routes<'_>) {
        Ingestion::add_routes(routes);
        Records::add_routes(routes);
        Observation::add_routes(routes);
        Subscribers::add_routes(routes);
        Alerts::add_routes(routes);
        DeadLetters::add_routes(routes);
        Audit::add_routes(routes);
        Erasures::add_routes(routes);
    }

    /// What those routes are given in a request to this stream.
    pub fn data(&self) -> Extensions {
        let mut data = Extensions::new();
        data.insert(Data::from(self.ingestion.clone()));
        data.insert(Data::from(self.records.clone()));
        data.insert(Data::from(self.observation.clone()));
        data.insert(Data::from(self.subscribers.clone()));
        data.insert(Data::from(self.alerts.clone()));
        data.insert(Data::from(self.dead_letters.clone()));
        data.insert(Data::from(self.audit.clone()));
        data.insert(Data::from(self.erasures.clone()));
        if let Some(backup) = self.backup.clone().filter(|backup| backup.is_synchronous()) {
            data.insert(Data::<dyn WriteGate>::from(backup as Arc<dyn WriteGate>));
        }
        data
    }

    pub fn observation(&self) -> &Observation {
        &self.observation
    }

    /// Call it once its tasks have stopped.
    pub async fn close(&self) {
        self.backend.close().await;
    }
}
