//! `GET /metrics`: this node's counters, and the pipeline's gauges as they are at the scrape.

use actix_web::{HttpResponse, get, web::Data};
use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use super::{Observation, stats::Stats};
use crate::{
    broker::BacklogLimit,
    health::Component,
    http::{Answer, Caller, Problem, scope},
    metrics::Labels,
};

const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Metrics for Prometheus
#[utoipa::path(
    tag = "node",
    security(("key" = ["read"])),
    responses((status = 200, description = "OpenMetrics text", body = String, content_type = "application/openmetrics-text")),
)]
#[get("/metrics")]
pub(super) async fn get_metrics(
    _: Caller<scope::ReadAll>,
    observation: Data<Observation>,
) -> Answer {
    let gauges = gauges(&observation.stats().await, observation.backlog_limit);
    let mut text = String::new();
    encode_registry(&mut text, observation.metrics.registry())
        .and_then(|()| encode(&mut text, &gauges))
        .map_err(Problem::unavailable)?;
    Ok(HttpResponse::Ok().content_type(MEDIA_TYPE).body(text))
}

/// A gauge that cannot be read is left out.
fn gauges(stats: &Stats, limit: BacklogLimit) -> Registry {
    let mut registry = Registry::with_prefix("throughline");
    let count = |count: Option<u64>| count.map(|count| count as f64);
    let flag = |flag: bool| Some(f64::from(u8::from(flag)));
    let is_up = |component| flag(stats.faults.iter().all(|fault| fault.component != component));
    for (name, help, value) in [
        ("ready", "Whether this node can do all of its work", flag(stats.faults.is_empty())),
        ("store_up", "Whether the store takes this node's writes", is_up(Component::Store)),
        ("broker_up", "Whether the broker takes this node's messages", is_up(Component::Broker)),
        (
            "damaged_entries",
            "Entries found unreadable on this node",
            count(Some(stats.damaged_entries)),
        ),
        ("log_head", "The last seq", count(stats.head)),
        ("queue_depth", "Messages in the work queue", count(stats.queue_depth)),
        ("queue_limit", "The depth at which senders are refused", count(Some(limit.messages))),
        (
            "queue_bytes",
            "Bytes of accepted events that wait in the broker",
            count(stats.queue_bytes),
        ),
        ("queue_bytes_limit", "The bytes at which senders are refused", count(Some(limit.bytes))),
        ("dead_letters", "Dead letters that are kept now", count(stats.failed_count)),
        ("outbox_lag", "Entries that are not yet relayed", count(stats.outbox_lag)),
        (
            "outbox_stalled",
            "Whether the relay's last publish failed",
            flag(stats.outbox_error.is_some()),
        ),
        (
            "feed_lag_seconds",
            "For how long this node's feed has been behind the log",
            count(stats.change_stream_lag_ms).map(|ms| ms / 1000.0),
        ),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value));
        }
    }

    let [backlogs, failing]: [Family<Labels<1>, Gauge>; 2] = Default::default();
    for (name, subscriber) in &stats.subscribers {
        let labels = [("subscriber", name.clone())];
        subscriber.backlog.map(|backlog| backlogs.get_or_create(&labels).set(backlog as i64));
        subscriber.failing.map(|flag| failing.get_or_create(&labels).set(flag.into()));
    }
    registry.register("subscriber_backlog", "Facts that a subscriber still owes", backlogs);
    registry.register("subscriber_failing", "Whether its last attempt failed", failing);
    registry
}
