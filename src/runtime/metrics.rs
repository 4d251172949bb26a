//! What this node counts. No label takes its value from a sender.

use std::time::Duration;

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::features::dead_letters::Reason;

pub type Labels<const N: usize> = [(&'static str, String); N];

/// The stages that an event passes through, each with a latency histogram.
#[derive(Clone, Copy)]
pub enum Stage {
    /// From a request's arrival to the broker's confirm.
    Ingest,
    /// From arrival to classification.
    Queue,
    /// One commit to the log.
    Append,
    /// From classification to being handed to a feed client.
    Feed,
    /// One window of facts, until the broker confirms it.
    Relay,
    /// One call of a subscriber's handler.
    Deliver,
}

const STAGES: [&str; 6] = ["ingest", "queue", "append", "feed", "relay", "deliver"];

pub fn new_registry(stream: Option<&str>) -> Registry {
    let label = stream.map(|name| ("stream".into(), name.to_owned().into()));
    Registry::with_prefix_and_labels("throughline", label.into_iter())
}

pub struct Metrics {
    pub accepted: Counter,
    pub rejected: Counter,
    pub duplicate: Counter,
    pub stored: Counter,
    pub retried: Counter,
    pub relayed: Counter,
    pub feed_clients: Gauge,
    pub connections_refused: Counter,
    parked: Family<Labels<1>, Counter>,
    rule_failures: Family<Labels<1>, Counter>,
    unparsed: Family<Labels<2>, Counter>,
    deliveries: Family<Labels<2>, Counter>,
    restarts: Family<Labels<1>, Counter>,
    stages: [Histogram; 6],
    registry: Registry,
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new(None)
    }
}

impl Metrics {
    /// With a `stream`, every series has that label.
    pub fn new(stream: Option<&str>) -> Self {
        fn add<M>(registry: &mut Registry, name: &str, help: &str) -> M
        where
            M: prometheus_client::registry::Metric + Clone + Default,
        {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = new_registry(stream);
        let r = &mut registry;
        let stages = Family::<Labels<1>, _>::new_with_constructor(|| {
            Histogram::new(exponential_buckets(0.00025, 2.0, 18))
        });
        r.register("stage_seconds", "How long each stage takes", stages.clone());
        let metrics = Self {
            accepted: add(r, "events_accepted", "Events queued and answered with 2xx"),
            rejected: add(r, "events_rejected", "Events that failed validation at ingestion"),
            duplicate: add(r, "events_duplicate", "Events that were in the log already"),
            stored: add(r, "events_stored", "Entries that this node appended"),
            retried: add(r, "events_retried", "Events sent to a delay queue"),
            relayed: add(r, "facts_relayed", "Facts that the broker confirmed"),
            feed_clients: add(r, "feed_clients", "Open WebSocket and SSE feeds"),
            connections_refused: add(r, "connections_refused", "Past the limit on open files"),
            parked: add(r, "events_parked", "Events and facts sent to the dead letters"),
            rule_failures: add(r, "rule_failures", "Events that a rule could not be evaluated on"),
            unparsed: add(r, "log_records_unread", "Log records that gave no time, or no level"),
            deliveries: add(r, "deliveries", "Attempts to hand a fact to a subscriber"),
            restarts: add(r, "task_restarts", "Tasks that died and were started again"),
            stages: STAGES.map(|stage| stages.get_or_create(&[("stage", stage.into())]).clone()),
            registry,
        };
        // A series that first appears at 1 shows no increase, and so raises no alert.
        Reason::ALL.iter().for_each(|reason| drop(metrics.parked(reason.as_str())));
        for part in ["time", "level"] {
            metrics.unparsed_series(part, "unreadable");
        }
        metrics
    }

    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    pub fn took(&self, stage: Stage, time: Duration) {
        self.stages[stage as usize].observe(time.as_secs_f64());
    }

    /// Records the wall-clock time since `start`, for a stage that may have begun on another node.
    pub fn since(&self, stage: Stage, start: jiff::Timestamp) {
        let time = jiff::Timestamp::now().duration_since(start);
        self.took(stage, time.try_into().unwrap_or_default());
    }

    pub fn parked(&self, reason: &'static str) -> Counter {
        self.parked.get_or_create(&[("reason", reason.into())]).clone()
    }

    /// Counts log records by what is wrong with their `part`: the time or the level.
    pub fn unparsed(&self, part: &'static str, missing: u64, unreadable: u64) {
        for (cause, count) in [("missing", missing), ("unreadable", unreadable)] {
            if count > 0 {
                self.unparsed_series(part, cause).inc_by(count);
            }
        }
    }

    fn unparsed_series(&self, part: &'static str, cause: &'static str) -> Counter {
        self.unparsed.get_or_create(&[("part", part.into()), ("cause", cause.into())]).clone()
    }

    /// Returns how often the rule had failed before.
    pub fn rule_failed(&self, index: usize) -> u64 {
        self.rule_failures.get_or_create(&[("rule", index.to_string())]).inc()
    }

    pub fn attempted(&self, subscriber: &str, outcome: &'static str, facts: usize) {
        let labels = [("subscriber", subscriber.into()), ("outcome", outcome.into())];
        self.deliveries.get_or_create(&labels).inc_by(facts as u64);
    }

    pub fn forget_subscriber(&self, subscriber: &str) {
        for outcome in ["handled", "delayed", "away", "failed"] {
            self.deliveries
                .remove(&[("subscriber", subscriber.into()), ("outcome", outcome.into())]);
        }
        self.restarts.remove(&[("task", format!("subscriber {subscriber}"))]);
    }

    pub fn restarts(&self, task: &str) -> Counter {
        self.restarts.get_or_create(&[("task", task.into())]).clone()
    }
}
