//! Appends prepared deliveries, and settles them.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Worker,
    prepare::{Original, Prepared},
};
use crate::{
    broker::{Delivery, Destination, Message, Properties, topology::WORK_QUEUE},
    dead_letters::{Parking, Reason},
    health::Check,
    metrics::Stage,
    outage::{Outage, TaskError},
    storage::{
        LogStore, StoreError,
        log::{Batch, Outcome},
        state,
    },
};

/// With `worker.competing`, how long a part of a large request waits for the previous part, which
/// another node holds. The wait is bounded because that part may have been sent to a retry queue.
const PREDECESSOR_WAIT: Duration = Duration::from_secs(5);
const PREDECESSOR_POLL: Duration = Duration::from_millis(10);
/// How long the node reports not ready after damage kept a whole batch from being stored.
const DAMAGE_FAULT_DURATION: Duration = Duration::from_secs(30);

impl Worker {
    pub(super) async fn commit(
        &self,
        deliveries: Vec<Prepared>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let mut run: Vec<Prepared> = Vec::with_capacity(deliveries.len());
        for prepared in deliveries {
            let follows = prepared.delivery.properties.header(Properties::FOLLOWS);
            let previous = run.last().and_then(|previous| previous.originals.last()?.id);
            if let Some(id) =
                follows.and_then(|id| id.parse().ok()).filter(|id| previous != Some(*id))
            {
                self.append(std::mem::take(&mut run), stop).await?;
                stop.run_until_cancelled(self.wait_until_stored(id))
                    .await
                    .ok_or(TaskError::Restart)?;
            }
            run.push(prepared);
        }
        self.append(run, stop).await
    }

    async fn wait_until_stored(&self, id: Uuid) {
        let log: &dyn LogStore = &*self.store;
        let mut deadline = Instant::now() + PREDECESSOR_WAIT;
        while Instant::now() < deadline {
            match log.find(id).await {
                Ok(Some(_)) | Err(StoreError::Damaged(_)) => return,
                Ok(None) => {}
                // The other node cannot store anything during an outage either.
                Err(_) => deadline = Instant::now() + PREDECESSOR_WAIT,
            }
            sleep(PREDECESSOR_POLL).await;
        }
    }

    async fn append(
        &self,
        mut run: Vec<Prepared>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let batch =
            Batch::new(run.iter_mut().flat_map(|prepared| std::mem::take(&mut prepared.drafts)));
        let (mut outcomes, mut to_publish) =
            (self.store_all(batch, &run, stop).await?.into_iter(), Vec::new());
        let (mut settled, mut waiting) = (Vec::new(), Vec::new());
        for Prepared { delivery, originals, mut parked, .. } in run {
            let paired = originals.iter().zip(&mut outcomes);
            parked
                .extend(paired.filter_map(|(original, outcome)| {
                    self.follow_up(original, outcome, &delivery)
                }));
            if parked.is_empty() { &mut settled } else { &mut waiting }.push(delivery);
            to_publish.append(&mut parked);
        }
        // Ack these first: under a memory alarm no publish works, and only acks can clear it.
        Delivery::ack_all(settled).await;
        self.broker.publish(&to_publish).await?;
        Delivery::ack_all(waiting).await;
        Ok(())
    }

    /// Retries through a store outage. The deliveries stay unacked, and use none of their retries.
    async fn store_all(
        &self,
        mut batch: Batch,
        unacked: &[Prepared],
        stop: &CancellationToken,
    ) -> Result<Vec<Outcome>, TaskError> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let health_guard = self.health.guard(Check::Append);
        let mut outage = Outage::new("worker");
        loop {
            let started = Instant::now();
            match self.appender.append(&mut batch).await {
                Ok(()) => break self.metrics.took(Stage::Append, started.elapsed()),
                Err(error @ StoreError::Unavailable(_)) => {
                    health_guard.fail(&error);
                    if self.broker.is_exclusive() {
                        let _ = self.settle_while_blocked(unacked).await;
                    }
                    stop.run_until_cancelled(outage.pause(&error)).await.ok_or(error)?;
                }
                Err(error) => return Err(error.into()),
            }
        }
        drop(health_guard);

        let outcomes: Vec<_> = batch.into_outcomes().collect();
        if let Some(Outcome::Damaged(cause)) = outcomes.first()
            && outcomes.iter().all(|outcome| matches!(outcome, Outcome::Damaged(_)))
        {
            let cause = StoreError::Damaged(cause.clone()).with_advice();
            self.health.fail_for(Check::Append, cause, DAMAGE_FAULT_DURATION);
        }
        Ok(outcomes)
    }

    /// A worker that is blocked by a full disk answers no roll call, yet only retention can free
    /// space. If it is the only consumer, it needs no roll call: it has acked everything before
    /// `unacked`, and any other queued event that it has stored comes after the first stored event
    /// of `unacked`.
    async fn settle_while_blocked(&self, unacked: &[Prepared]) -> Result<(), StoreError> {
        self.store.settle().await?;
        if unacked.iter().any(|prepared| prepared.delivery.has_lost_its_consumer()) {
            return Ok(());
        }
        let originals = unacked.iter().flat_map(|prepared| &prepared.originals);
        let ids: Vec<Uuid> = originals.filter_map(|original| original.id).collect();
        let log: &dyn LogStore = &*self.store;
        let mut settled = log.head().await?;
        log.find_each(&ids, |stored| settled = settled.min(stored.seq() - 1)).await?;
        state::SETTLED.save(&*self.store, settled, &settled).await
    }

    /// The message that retries or parks an event, or `None` if the event is in the log.
    fn follow_up(
        &self,
        original: &Original,
        outcome: Outcome,
        delivery: &Delivery,
    ) -> Option<Message> {
        let attempts = delivery.properties.retry_count + 1;
        let (reason, error) = match outcome {
            Outcome::Stored(seq) | Outcome::Duplicate(seq) => {
                let duplicate = matches!(outcome, Outcome::Duplicate(_));
                (if duplicate { &self.metrics.duplicate } else { &self.metrics.stored }).inc();
                if tracing::enabled!(tracing::Level::DEBUG) {
                    original.span(delivery).in_scope(|| tracing::debug!(seq, duplicate, "stored"));
                }
                return None;
            }
            Outcome::Conflict(seq) => {
                (Reason::IdConflict, format!("the id is stored at seq {seq} with other content"))
            }
            Outcome::OriginalDamaged => {
                (Reason::Damaged, "the id is stored in an entry that cannot be read".into())
            }
            Outcome::Damaged(cause) => (Reason::Damaged, cause),
            Outcome::Refused(error) => (Reason::RetriesExhausted, error),
        };
        let Some(delay) =
            self.retry.delay_after(attempts).filter(|_| reason == Reason::RetriesExhausted)
        else {
            return Some(original.park(&Parking { reason, error, attempts }, delivery));
        };
        self.metrics.retried.inc();
        original
            .span(delivery)
            .in_scope(|| tracing::warn!(error, attempts, ?delay, "will be retried"));
        Some(Message {
            destination: Destination::Delayed(WORK_QUEUE.into(), delay),
            properties: Properties { retry_count: attempts, ..original.properties() },
            body: original.text.clone(),
        })
    }
}
