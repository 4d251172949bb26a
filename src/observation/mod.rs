//! Everything that reads: the live feed, the history, counts, latest values, stats, health and the dashboard.

mod counts;
mod dashboard;
mod feed;
mod feed_page;
mod health;
mod history;
mod latest;
mod overview;
mod params;
mod prometheus;
mod question;
mod sse;
mod stats;
mod subscription;
mod transport;
mod websocket;

use std::{sync::Arc, time::Duration};

use actix_web::web::Data;
use bytestring::ByteString;
use tokio::sync::watch;

use crate::{
    broker::{BacklogLimit, Broker},
    features::{backup::Backup, subscribers::Subscribers},
    http::{ResponseBudget, Routes},
    runtime::{health::Health, metrics::Metrics},
    storage::{
        Store,
        log::{Readers, Tail},
    },
};
use question::QuestionLimits;
pub use sse::write_error;

pub struct Observation {
    pub store: Arc<dyn Store>,
    pub tail: Arc<Tail>,
    pub readers: Readers,
    pub broker: Arc<dyn Broker>,
    pub metrics: Arc<Metrics>,
    pub subscribers: Arc<Subscribers>,
    pub backup: Option<Arc<Backup>>,
    /// The backlog at which senders are refused. The queue's status is derived from it.
    pub backlog_limit: BacklogLimit,
    pub health: Arc<Health>,
    pub responses: Arc<ResponseBudget>,
    pub heartbeat: Duration,
    pub shared: Shared,
}

/// All streams of a node.
pub trait Overview: Send + Sync {
    /// By name. One that has not been opened yet has no observation.
    fn streams(&self) -> Vec<(&str, Option<&Observation>)>;
}

/// What all feed clients have in common.
#[derive(Default)]
pub struct Shared {
    stats_frame: watch::Sender<ByteString>,
    /// Events accepted, and entries appended, per second.
    rates: watch::Sender<[f64; 2]>,
    questions: QuestionLimits,
}

impl Observation {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes
            .service(history::list_events)
            .service(history::get_event)
            .service(websocket::follow_websocket)
            .service(sse::follow_sse)
            .service(counts::get_counts)
            .service(latest::list_latest)
            .service(stats::get_stats)
            .service(prometheus::get_metrics);
    }
}

/// The routes that a node has once, however many logs it serves.
pub fn add_node_routes(routes: &mut Routes<'_>, overview: Arc<dyn Overview>) {
    routes
        .app_data(Data::from(overview))
        .service(overview::list_streams)
        .service(health::check_alive)
        .service(health::check_ready)
        .service(dashboard::get_dashboard)
        .service(dashboard::get_dashboard_asset);
}
