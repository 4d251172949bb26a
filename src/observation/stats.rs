//! `GET /stats`, and the feed's `stats` frame.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use actix_web::{get, web::Data};
use futures_util::future::OptionFuture;
use serde::{Serialize, Serializer};
use tokio::time::{Instant, MissedTickBehavior, timeout};
use utoipa::ToSchema;

use super::{Observation, feed::frame_text, health::Work};
use crate::{
    broker::Depth,
    features::{backup::BackupStatus, erasure, subscribers},
    http::{self, Answer, Caller, scope},
    runtime::{health::Fault, outage::TaskError},
    storage::{
        LetterQuery,
        state::{self, LastError},
    },
};

/// A statistic that takes longer to read is reported as null.
const STAT_TIMEOUT: Duration = Duration::from_secs(2);
const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// A rate is the mean over this many samples.
const RATE_SAMPLES: usize = 3;
/// Every feed client gets the frame every second.
const MAX_FRAME_SUBSCRIBERS: usize = 50;

/// A figure that cannot be read is null, never 0.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Stats {
    /// What keeps this node from its job. It is ready when there is none.
    pub faults: Vec<Fault>,
    pub head: Option<u64>,
    /// Those that readers on this node have met since it started.
    pub damaged_entries: u64,
    /// Every entry so far, trimmed or not.
    total_processed: Option<u64>,
    /// The dead letters that are kept now.
    pub failed_count: Option<u64>,
    /// In messages, each of which can hold many events.
    pub queue_depth: Option<u64>,
    pub queue_bytes: Option<u64>,
    queue_depth_status: Option<Status>,
    /// On this node.
    accepted_rate_per_sec: f64,
    processing_rate_per_sec: Option<f64>,
    pub change_stream_lag_ms: Option<u64>,
    event_type_distribution: Option<BTreeMap<String, u64>>,
    classification_distribution: Option<BTreeMap<String, u64>>,
    /// The entries that are not yet relayed.
    pub outbox_lag: Option<u64>,
    /// Why the relay is stalled, while it is.
    pub outbox_error: Option<String>,
    /// By name, with those in trouble first.
    #[serde(serialize_with = "as_object")]
    #[schema(value_type = BTreeMap<String, subscribers::Status>)]
    pub subscribers: Vec<(String, subscribers::Status)>,
    subscriber_states: subscribers::StateCounts,
    #[schema(required)]
    pub erasures: Option<erasure::Pending>,
    /// Null if the stream has no continuous backup.
    #[schema(required)]
    pub backup: Option<BackupStatus>,
    /// On this node.
    feed_clients: i64,
}

fn as_object<S: Serializer>(
    members: &[(String, impl Serialize)],
    out: S,
) -> Result<S::Ok, S::Error> {
    out.collect_map(members.iter().map(|(name, value)| (name, value)))
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Critical,
}

/// Totals, rates and backlogs
#[utoipa::path(
    tag = "node",
    security(("key" = ["read"])),
    responses((status = 200, description = "The figures", body = Stats)),
)]
#[get("/stats")]
pub(super) async fn get_stats(_: Caller<scope::ReadAll>, observation: Data<Observation>) -> Answer {
    http::ok(&observation.stats().await)
}

async fn read_stat<T, E>(reading: impl Future<Output = Result<T, E>>) -> Option<T> {
    timeout(STAT_TIMEOUT, reading).await.ok()?.ok()
}

impl Observation {
    pub(super) async fn stats(&self) -> Stats {
        self.stats_with(usize::MAX).await
    }

    async fn stats_with(&self, max_subscribers: usize) -> Stats {
        let store = &*self.store;
        let log = async {
            let (head, relayed) = tokio::join!(
                read_stat(self.tail.fresh_head()),
                read_stat(state::RELAYED.load(store))
            );
            let totals = timeout(STAT_TIMEOUT, self.readers.index.totals_through(head?))
                .await
                .ok()
                .flatten();
            Some((totals.as_ref().map_or(head?, |totals| totals.seq), relayed, totals))
        };
        let (faults, log, failed_count, last_errors, work, subscribers, erasures, backup) = tokio::join!(
            self.faults(Work::All),
            log,
            read_stat(async { store.count_letters(&LetterQuery::default()).await }),
            read_stat(LastError::load_all(store)),
            read_stat(self.broker.backlog()),
            self.subscribers.summary(max_subscribers),
            read_stat(erasure::Pending::load(store)),
            OptionFuture::from(self.backup.as_ref().map(|backup| backup.status())),
        );

        let (head, relayed, totals) =
            log.map_or((None, None, None), |(head, r, t)| (Some(head), r, t));
        let (types, classifications) = totals.map(|t| (t.types, t.classifications)).unzip();
        let [accepted, appended] = *self.shared.rates.borrow();
        let last_error = |name: &str| last_errors.as_ref()?.get(name);
        Stats {
            faults,
            head,
            damaged_entries: self.tail.damaged_entries(),
            total_processed: head,
            failed_count,
            queue_depth: work.map(|depth| depth.messages),
            queue_bytes: work.map(|depth| depth.bytes),
            queue_depth_status: work.map(|depth| self.status(depth)),
            accepted_rate_per_sec: accepted,
            processing_rate_per_sec: head.map(|_| appended),
            change_stream_lag_ms: head.map(|_| self.tail.lag().as_millis() as u64),
            event_type_distribution: types,
            classification_distribution: classifications,
            outbox_lag: head.zip(relayed).map(|(head, relayed)| head.saturating_sub(relayed)),
            outbox_error: last_error(LastError::RELAY)
                .filter(|last| last.ongoing)
                .map(|last| last.message.clone()),
            subscribers: subscribers.listed,
            subscriber_states: subscribers.counts,
            erasures,
            backup,
            feed_clients: self.metrics.feed_clients.get(),
        }
    }

    fn status(&self, backlog: Depth) -> Status {
        match self.backlog_limit.share(backlog) {
            0.5.. => Status::Critical,
            0.02.. => Status::Warning,
            _ => Status::Ok,
        }
    }

    /// Updates the rates, and builds the feed's `stats` frame while any client is connected.
    pub async fn sample(self: Arc<Self>) -> Result<(), TaskError> {
        let mut ticks = tokio::time::interval(SAMPLE_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut samples: VecDeque<(Instant, [u64; 2])> = VecDeque::new();
        loop {
            ticks.tick().await;
            let (now, counts) = (Instant::now(), [self.metrics.accepted.get(), self.tail.head()]);
            if let Some((then, earlier)) = samples.front() {
                let rate = |index: usize| {
                    (counts[index] - earlier[index]) as f64 / (now - *then).as_secs_f64()
                };
                self.shared
                    .rates
                    .send_replace([0, 1].map(|index| (rate(index) * 10.0).round() / 10.0));
            }
            samples.push_back((now, counts));
            samples.drain(..samples.len().saturating_sub(RATE_SAMPLES));
            if self.shared.stats_frame.receiver_count() > 0 {
                let stats = self.stats_with(MAX_FRAME_SUBSCRIBERS).await;
                self.shared.stats_frame.send_replace(frame_text("stats", &stats));
            }
        }
    }
}
