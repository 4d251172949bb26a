//! The outbox relay: a follower that publishes a fact for each entry, in order, and moves its
//! cursor over what the broker has confirmed.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::error_reporter::ErrorReporter;
use crate::{
    broker::{Broker, BrokerError, Destination, Message, Properties, Unconfirmed},
    event::{Entry, Fact, RECORD_TYPE},
    runtime::{
        metrics::{Metrics, Stage},
        outage::{TaskError, exponential_backoff},
    },
    storage::{
        Store,
        log::{Follower, FollowerJob, Lease, LogRead, Tail},
        state::{self, LastError},
    },
};

/// The backoff between attempts to publish a fact that a full queue rejects.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_PAUSE: Duration = Duration::from_secs(30);

pub struct Relay {
    follower: Follower,
    tail: Arc<Tail>,
    broker: Arc<dyn Broker>,
    metrics: Arc<Metrics>,
    poll: Duration,
    /// The maximum number of facts in flight. Every other bound queue gets a duplicate with each
    /// resend, so after a failure only one fact is sent again.
    window: AtomicUsize,
    reporter: ErrorReporter,
}

#[async_trait]
impl FollowerJob for Relay {
    async fn check_ready(&self) -> Result<(), TaskError> {
        Ok(self.broker.ready().await?)
    }

    async fn follow(&self, follower: &Follower, stop: &CancellationToken) -> Result<(), TaskError> {
        self.reporter.reset().await;
        tracing::info!(after = follower.cursor(), "this node relays");
        let mut pauses = exponential_backoff(FIRST_PAUSE, MAX_PAUSE);
        while let Some(entries) = stop.run_until_cancelled(self.next_entries(follower)).await {
            let before = follower.cursor();
            let published = self.publish(&entries?, follower).await;
            if follower.cursor() > before {
                pauses = exponential_backoff(FIRST_PAUSE, MAX_PAUSE);
            }
            match published {
                Ok(()) => {}
                Err(error @ BrokerError::Rejected) => {
                    let (seq, pause) = (follower.cursor() + 1, pauses.next().unwrap_or(MAX_PAUSE));
                    tracing::warn!(seq, ?pause, cause = error.to_string(), "the relay is stalled");
                    stop.run_until_cancelled(sleep(pause)).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl Relay {
    pub fn new(
        store: Arc<dyn Store>,
        tail: Arc<Tail>,
        broker: Arc<dyn Broker>,
        metrics: Arc<Metrics>,
        poll: Duration,
    ) -> Self {
        Self {
            follower: Follower::new(
                store.clone(),
                Lease::new(store.clone(), state::RELAY_LEASE),
                state::RELAYED.key,
            ),
            tail,
            broker,
            metrics,
            poll,
            window: AtomicUsize::new(usize::MAX),
            reporter: ErrorReporter::new(store, LastError::RELAY),
        }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        self.follower.run(&*self, &stop).await
    }

    async fn next_entries(&self, follower: &Follower) -> Result<Vec<Arc<Entry>>, TaskError> {
        loop {
            let cursor = follower.cursor();
            if timeout(self.poll, self.tail.wait_past(cursor)).await.is_err() {
                self.tail.fresh_head().await?;
                continue;
            }
            match self.tail.next(cursor, self.window.load(Relaxed)).await? {
                LogRead::Entries { entries, .. } => return Ok(entries),
                // Retention waits for the stored cursor, so another node has relayed these.
                LogRead::Trimmed(through) => follower.advance(through),
                LogRead::Damaged(through) => {
                    tracing::error!(after = cursor, through, "damaged entries have no facts");
                    follower.advance(through);
                }
            }
        }
    }

    /// Advances the cursor over the confirmed facts, even if a later one fails.
    async fn publish(
        &self,
        entries: &[Arc<Entry>],
        follower: &Follower,
    ) -> Result<(), BrokerError> {
        let (places, facts) = self.messages(entries);
        let started = Instant::now();
        let (done, error) = match self.broker.publish(&facts).await {
            Ok(()) => (entries.len(), None),
            Err(Unconfirmed { confirmed, error }) => {
                (places.get(confirmed).copied().unwrap_or(entries.len()), Some(error))
            }
        };
        if let Some(last) = entries[..done].last() {
            follower.advance(last.seq());
        }
        self.metrics.relayed.inc_by(done as u64);

        if let Some(error) = error {
            self.window.store(1, Relaxed);
            let seq = follower.cursor() + 1;
            self.reporter.failed(&format!("stalled at seq {seq}: {error}")).await;
            return Err(error);
        }
        self.metrics.took(Stage::Relay, started.elapsed());
        self.reporter.resolved().await;
        self.window.store(self.window.load(Relaxed).saturating_mul(2), Relaxed);
        Ok(())
    }

    /// The facts that a queue may get, and the places of their entries.
    fn messages(&self, entries: &[Arc<Entry>]) -> (Vec<usize>, Vec<Message>) {
        // An event's routing key follows from its classification and its type.
        let mut is_routed = foldhash::HashMap::default();
        let routed = entries.iter().enumerate().filter(|(_, entry)| {
            let ask_broker = || self.broker.may_route_fact(&Fact::routing_key_of(entry));
            match entry.raw.type_name.as_str() {
                RECORD_TYPE => ask_broker(),
                name => *is_routed
                    .entry((entry.processed.classification, name))
                    .or_insert_with(ask_broker),
            }
        });
        let message = |entry: &Entry| Message {
            destination: Destination::Facts(Fact::routing_key_of(entry)),
            properties: Properties::json()
                .with(Properties::TRACEPARENT, entry.processed.traceparent.as_ref()),
            body: Fact::new(self.tail.lineage().log_of(entry.seq()), entry).to_json().into(),
        };
        routed.map(|(place, entry)| (place, message(entry))).unzip()
    }
}
