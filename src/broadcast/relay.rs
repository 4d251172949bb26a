//! The outbox relay. The log is the outbox: the relay sweeps it in order, publishes a fact for each
//! entry, and moves its cursor over what the broker has confirmed.
//!
//! The lease only keeps nodes from repeating each other. Order does not rest on it: any relay
//! starts from a confirmed seq and skips none, so even two at once make only duplicates.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::reporter::Reporter;
use crate::{
    broker::{Broker, BrokerError, Destination, Message, Properties, Unconfirmed},
    event::{Entry, Fact, Seq},
    metrics::{Metrics, Stage},
    outage::TaskError,
    outage::doubling,
    storage::{
        Store, Stretch, Tail,
        state::{self, Trouble},
    },
};

const LEASE_TERM: Duration = Duration::from_secs(3);
const LEASE_RENEWAL: Duration = Duration::from_secs(1);
const LEASE_POLL: Duration = Duration::from_millis(500);
/// After a crash, what was confirmed in about this time is published again.
const CHECKPOINT_GAP: Duration = Duration::from_millis(50);
const FIRST_STALL: Duration = Duration::from_millis(500);
const LONGEST_STALL: Duration = Duration::from_secs(30);

pub struct Relay {
    store: Arc<dyn Store>,
    tail: Arc<Tail>,
    broker: Arc<dyn Broker>,
    metrics: Arc<Metrics>,
    poll: Duration,
    node: Uuid,
    /// Every fact up to here is confirmed. It outlives an outage that keeps it from being saved.
    cursor: watch::Sender<Seq>,
    /// The most facts in flight. Every other bound queue takes each resend, so after a failure
    /// only one fact is sent again.
    window: AtomicUsize,
    reporter: Reporter,
}

impl Relay {
    pub fn new(
        store: Arc<dyn Store>,
        tail: Arc<Tail>,
        broker: Arc<dyn Broker>,
        metrics: Arc<Metrics>,
        poll: Duration,
    ) -> Self {
        let reporter = Reporter::new(store.clone(), Trouble::RELAY);
        Self {
            store,
            tail,
            broker,
            metrics,
            poll,
            node: Uuid::new_v4(),
            cursor: watch::Sender::new(0),
            window: AtomicUsize::new(usize::MAX),
            reporter,
        }
    }

    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        while let Some(stored) = stop.run_until_cancelled(self.take_lease()).await {
            let stored = stored?;
            self.cursor.send_modify(|cursor| *cursor = stored.max(*cursor));
            self.reporter.took_over().await;
            tracing::info!(after = *self.cursor.borrow(), "this node relays");
            let ended = tokio::select! {
                ended = self.sweep(&stop) => ended,
                ended = self.hold_lease() => ended,
                ended = self.checkpoint(stored) => ended,
            };
            self.save_cursor().await?;
            self.store.lease(self.node, Duration::ZERO).await?;
            ended?;
        }
        Ok(())
    }

    /// Returns the stored cursor. A node that cannot publish leaves the lease to one that can.
    async fn take_lease(&self) -> Result<Seq, TaskError> {
        loop {
            self.broker.ready().await?;
            if self.store.lease(self.node, LEASE_TERM).await? {
                return Ok(state::RELAYED.load(&*self.store).await?);
            }
            sleep(LEASE_POLL).await;
        }
    }

    async fn hold_lease(&self) -> Result<(), TaskError> {
        loop {
            sleep(LEASE_RENEWAL).await;
            if !self.store.lease(self.node, LEASE_TERM).await? {
                tracing::warn!("another node has taken the relay's lease");
                return Ok(());
            }
        }
    }

    async fn checkpoint(&self, mut saved: Seq) -> Result<(), TaskError> {
        let mut cursor = self.cursor.subscribe();
        loop {
            let _ = cursor.wait_for(|cursor| *cursor > saved).await;
            saved = self.save_cursor().await?;
            sleep(CHECKPOINT_GAP).await;
        }
    }

    async fn save_cursor(&self) -> Result<Seq, TaskError> {
        let cursor = *self.cursor.borrow();
        state::RELAYED.save(&*self.store, cursor, &cursor).await?;
        Ok(cursor)
    }

    async fn sweep(&self, stop: &CancellationToken) -> Result<(), TaskError> {
        let mut stalls = doubling(FIRST_STALL, LONGEST_STALL);
        while let Some(entries) = stop.run_until_cancelled(self.next_entries()).await {
            let entries = entries?;
            let facts: Vec<_> = entries.iter().map(|entry| self.message(entry)).collect();
            let started = Instant::now();
            let outcome = self.broker.publish(&facts).await;
            let confirmed =
                outcome.as_ref().map_or_else(|failure| failure.confirmed, |()| facts.len());
            self.cursor.send_modify(|cursor| *cursor += confirmed as Seq);
            self.metrics.relayed.inc_by(confirmed as u64);
            if confirmed > 0 {
                stalls = doubling(FIRST_STALL, LONGEST_STALL);
            }
            let Err(Unconfirmed { error, .. }) = outcome else {
                self.metrics.took(Stage::Relay, started.elapsed());
                self.reporter.succeeded().await;
                self.window.store(self.window.load(Relaxed).saturating_mul(2), Relaxed);
                continue;
            };
            let seq = *self.cursor.borrow() + 1;
            self.window.store(1, Relaxed);
            self.reporter.failed(&format!("stalled at seq {seq}: {error}")).await;
            let BrokerError::Rejected = error else { return Err(error.into()) };
            let pause = stalls.next().unwrap_or(LONGEST_STALL);
            tracing::warn!(seq, ?pause, cause = error.to_string(), "the relay is stalled");
            stop.run_until_cancelled(sleep(pause)).await;
        }
        Ok(())
    }

    async fn next_entries(&self) -> Result<Vec<Arc<Entry>>, TaskError> {
        loop {
            let cursor = *self.cursor.borrow();
            if timeout(self.poll, self.tail.grown_past(cursor)).await.is_err() {
                self.tail.fresh_head().await?;
                continue;
            }
            match self.tail.next(cursor, self.window.load(Relaxed)).await? {
                Stretch::Entries(entries) => return Ok(entries),
                // Retention waits for the stored cursor, so another node has relayed these.
                Stretch::Trimmed(through) => _ = self.cursor.send_replace(through),
                Stretch::Damaged(through) => {
                    tracing::error!(after = cursor, through, "damaged entries have no facts");
                    self.cursor.send_replace(through);
                }
            }
        }
    }

    fn message(&self, entry: &Entry) -> Message {
        let fact = Fact::new(self.tail.log(), entry);
        Message {
            destination: Destination::Facts(fact.routing_key()),
            properties: Properties::json()
                .with(Properties::TRACEPARENT, entry.processed.traceparent.as_ref()),
            body: fact.to_json().into(),
        }
    }
}
