//! Everything that reads: the live feed, the history, records, stats, health and the dashboard.

mod dashboard;
mod feed;
mod feed_page;
mod health;
mod history;
mod params;
mod prometheus;
mod records;
mod sse;
mod stats;
mod subscription;
mod transport;
mod websocket;

use std::{sync::Arc, time::Duration};

use bytestring::ByteString;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, watch},
};

use crate::{
    broker::{BacklogLimit, Broker},
    config::Scope,
    event::Catalog,
    health::Health,
    http::{Access, ResponseBudget, Route},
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
    pub backlog_limit: BacklogLimit,
    pub health: Arc<Health>,
    pub responses: Arc<ResponseBudget>,
    pub heartbeat: Duration,
    pub shared: Shared,
}

/// What all feed clients have in common.
pub struct Shared {
    stats_frame: watch::Sender<ByteString>,
    /// Events accepted, and entries appended, per second.
    rates: watch::Sender<[f64; 2]>,
    /// Bounds the pages that are read, and not yet in the budget.
    page_turns: Semaphore,
    /// Reads for a client, off the thread that sends to it.
    runtime: Handle,
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            stats_frame: watch::Sender::default(),
            rates: watch::Sender::default(),
            page_turns: Semaphore::new(4),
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
