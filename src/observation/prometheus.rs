//! `GET /metrics`: this node's counters, and the pipeline's gauges as they are at the scrape.

use std::collections::BTreeMap;

use actix_web::{HttpResponse, get, web::Data};
use futures_util::future::try_join_all;
use prometheus_client::{
    encoding::text::encode_registry,
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use super::{Observation, Overview, stats::Stats};
use crate::{
    broker::BacklogLimit,
    config::MAIN_STREAM,
    http::{Answer, Caller, NamedStream, Problem, scope},
    runtime::{
        health::Component,
        metrics::{Labels, new_registry},
    },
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
    caller: Caller<scope::ReadAll>,
    NamedStream(named): NamedStream,
    overview: Data<dyn Overview>,
) -> Answer {
    let is_wanted = |name: &str| {
        caller.may_use_stream(name) && named.as_deref().is_none_or(|named| named == name)
    };
    let streams = overview.streams().into_iter().filter(|(name, _)| is_wanted(name));
    let texts = try_join_all(streams.map(|(name, stream)| text_of(name, stream))).await;
    Ok(HttpResponse::Ok()
        .content_type(MEDIA_TYPE)
        .body(merge(&texts.map_err(Problem::unavailable)?)))
}

async fn text_of(name: &str, stream: Option<&Observation>) -> Result<String, std::fmt::Error> {
    let (mut text, mut registry) =
        (String::new(), new_registry(Some(name).filter(|name| *name != MAIN_STREAM)));
    match stream {
        Some(stream) => {
            add_gauges(&mut registry, &stream.stats().await, stream.backlog_limit);
            encode_registry(&mut text, stream.metrics.registry())?;
        }
        None => ["ready", "store_up", "broker_up"]
            .iter()
            .for_each(|name| registry.register(*name, "Whether it works", ConstGauge::new(0.0))),
    }
    encode_registry(&mut text, &registry).map(|()| text)
}

/// The series of one metric must stand together, under one description.
fn merge(texts: &[String]) -> String {
    let mut metrics = BTreeMap::<&str, String>::new();
    for block in texts.iter().flat_map(|text| text.split("# HELP ").skip(1)) {
        let name = block.split(' ').next().unwrap_or_default();
        let series = block.split_inclusive('\n').skip(1).filter(|line| !line.starts_with('#'));
        metrics
            .entry(name)
            .and_modify(|text| text.extend(series))
            .or_insert_with(|| format!("# HELP {block}"));
    }
    metrics.into_values().chain(["# EOF\n".into()]).collect()
}

/// A gauge that cannot be read is left out.
fn add_gauges(registry: &mut Registry, stats: &Stats, limit: BacklogLimit) {
    let count = |count: Option<u64>| count.map(|count| count as f64);
    let flag = |flag: bool| Some(f64::from(u8::from(flag)));
    let is_up = |component| flag(stats.faults.iter().all(|fault| fault.component != component));
    let backup = stats.backup.as_ref();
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
            "erasure_held_up",
            "Whether the oldest running erasure waits for something",
            stats.erasures.as_ref().and_then(|erasures| flag(erasures.held_up_by.is_some())),
        ),
        (
            "backup_through",
            "The last seq in the backup",
            backup.and_then(|backup| count(backup.through)),
        ),
        (
            "backup_lag_seconds",
            "For how long the backup has lacked something",
            backup.and_then(|backup| backup.lag_seconds),
        ),
        (
            "backup_failing",
            "Whether the last attempt to write the backup failed",
            backup.and_then(|backup| flag(backup.error.is_some())),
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
}
