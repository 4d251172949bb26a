//! Everything that reads: the live feed, the history, records, stats, health and the dashboard.

mod dashboard;
mod feed;
mod health;
mod history;
mod params;
mod prometheus;
mod records;
mod sse;
mod stats;
mod subscription;
mod websocket;

use std::{sync::Arc, time::Duration};

use bytestring::ByteString;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
};

use crate::{
    broker::Broker,
    config::Scope,
    event::Catalog,
    http::{Access, Route},
    metrics::Metrics,
    storage::{Store, Tail, index::Index},
};

const READ: Access = Access::Needs(Scope::Read);

pub struct Observation {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub index: Arc<Index>,
    pub broker: Arc<dyn Broker>,
    pub catalog: Arc<Catalog>,
    pub metrics: Arc<Metrics>,
    pub subscribers: Vec<String>,
    /// The backlog at which senders are refused, from which the queue's status follows.
    pub most_backlog: u64,
    pub heartbeat: Duration,
    pub shared: Shared,
}

/// What all feed clients have in common.
pub struct Shared {
    stats_frame: watch::Sender<ByteString>,
    /// Events accepted, and entries appended, per second.
    rates: watch::Sender<[f64; 2]>,
    /// A client that stops reading keeps the page that it was sending, so only a few get large ones.
    catch_up_turns: Arc<Semaphore>,
    /// Reads ahead for a client, off the thread that sends to it.
    runtime: Handle,
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            stats_frame: watch::Sender::default(),
            rates: watch::Sender::default(),
            catch_up_turns: Arc::new(Semaphore::new(8)),
            runtime: Handle::current(),
        }
    }
}

impl Observation {
    pub fn routes(self: &Arc<Self>) -> Vec<Route> {
        let streams = vec![
            websocket::route(self),
            sse::route(self),
            stats::route(self),
            prometheus::route(self),
        ];
        [
            history::routes(self),
            records::routes(self),
            streams,
            health::routes(self),
            dashboard::routes(),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}
