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
    broker::{BrokerError, Delivery, Destination, Message, Properties, topology::WORK_QUEUE},
    features::dead_letters::{Parking, Reason},
    runtime::{
        health::Check,
        metrics::Stage,
        outage::{Outage, TaskError},
    },
    storage::{
        LogStore, StoreError,
        log::{Batch, Outcome},
    },
};

/// With `worker.competing`, how long a part of a large request waits for the previous part, which
/// another node holds. The wait is bounded because that part may have been sent to a retry queue.
const PREDECESSOR_WAIT: Duration = Duration::from_secs(5);
const PREDECESSOR_POLL: Duration = Duration::from_millis(10);
/// How long the node reports not ready after damage kept a whole batch from being stored.
const DAMAGE_FAULT_DURATION: Duration = Duration::from_secs(30);
/// How long the node reports not ready after it has refused senders, unless an append works first.
const REFUSAL_FAULT_DURATION: Duration = Duration::from_secs(3);

/// Tells the waiting senders why their events were not stored. An outage then costs the consumer
/// nothing, so it goes on answering the roll calls that retention needs to free a full disk.
async fn refuse(deliveries: Vec<Delivery>, error: TaskError) -> Result<(), TaskError> {
    for confirmation in deliveries.iter().filter_map(|delivery| delivery.confirmation.as_ref()) {
        confirmation.fail(|| BrokerError::NotStored(error.to_string()));
    }
    let are_all_refused = deliveries.iter().all(|delivery| delivery.confirmation.is_some());
    if !(are_all_refused && matches!(error, TaskError::Outage(_))) {
        return Err(error);
    }
    // Their senders have been refused, so an ack confirms nothing. It only keeps the consumer open.
    Delivery::ack_all(deliveries).await;
    Ok(())
}

impl Worker {
    pub(super) async fn commit(
        &self,
        deliveries: Vec<Prepared>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let mut run: Vec<Prepared> = Vec::with_capacity(deliveries.len());
        for prepared in deliveries {
            if run
                .last()
                .is_some_and(|last| last.are_senders_waiting() != prepared.are_senders_waiting())
            {
                self.append(std::mem::take(&mut run), stop).await?;
            }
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

    /// Either all of the deliveries are in memory only, or none is.
    async fn append(
        &self,
        mut run: Vec<Prepared>,
        stop: &CancellationToken,
    ) -> Result<(), TaskError> {
        let has_failed = |prepared: &mut Prepared| {
            prepared.delivery.confirmation.as_ref().is_some_and(|senders| senders.has_failed())
        };
        let refused: Vec<_> = run.extract_if(.., has_failed).collect();
        Delivery::ack_all(refused.into_iter().map(|prepared| prepared.delivery)).await;

        let events = run.iter().map(|prepared| prepared.drafts.len()).sum();
        let drafts = run.iter_mut().flat_map(|prepared| std::mem::take(&mut prepared.drafts));
        let mut batch = Batch::with_capacity(events, drafts);
        batch.are_senders_waiting = run.iter().any(Prepared::are_senders_waiting);
        let (mut outcomes, mut to_publish) = match self.store_all(batch, stop).await {
            Ok(outcomes) => (outcomes.into_iter(), Vec::new()),
            Err(error) => {
                if run.iter().any(Prepared::are_senders_waiting) {
                    self.report_refusal(&error);
                }
                let deliveries = run.into_iter().map(|prepared| prepared.delivery);
                return refuse(deliveries.collect(), error.into()).await;
            }
        };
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
        if let Err(error) = self.broker.publish(&to_publish).await {
            return refuse(waiting, error.into()).await;
        }
        Delivery::ack_all(waiting).await;
        Ok(())
    }

    fn report_refusal(&self, error: &StoreError) {
        self.health.fail_for(Check::Append, error, REFUSAL_FAULT_DURATION);
        if self.refusal_log.lock().is_due() {
            tracing::warn!(cause = error.to_string(), "senders are refused");
        }
    }

    /// Retries through a store outage, unless the senders can still be refused. The deliveries stay
    /// unacked, and use none of their retries.
    async fn store_all(
        &self,
        mut batch: Batch,
        stop: &CancellationToken,
    ) -> Result<Vec<Outcome>, StoreError> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let health_guard = self.health.guard(Check::Append);
        let mut outage = Outage::new("worker");
        loop {
            let started = Instant::now();
            match self.appender.append(&mut batch).await {
                Ok(()) => break self.metrics.took(Stage::Append, started.elapsed()),
                Err(error @ StoreError::Unavailable(_)) if !batch.are_senders_waiting => {
                    health_guard.fail(&error);
                    stop.run_until_cancelled(outage.pause(&error)).await.ok_or(error)?;
                }
                Err(error) => return Err(error),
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
