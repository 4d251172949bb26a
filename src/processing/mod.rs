//! The consumer: it classifies deliveries while the last batch commits, appends many of them in
//! one commit, and acks each only once every event in it has a durable outcome.

mod commit;
mod prepare;
mod turn;

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, mpsc},
    task::yield_now,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{
        Broker,
        roll_call::{self, Respondent},
        topology::WORK_QUEUE,
    },
    config::RetryPolicy,
    event::{Catalog, Classifier},
    runtime::{
        health::Health,
        metrics::Metrics,
        neighbours::{FinishedBatch, Neighbour},
        outage::{LogThrottle, TaskError},
    },
    storage::{
        Store,
        log::{Appender, Lease},
    },
};

/// The maximum bytes of messages that are classified ahead of the commit in flight.
const MAX_AHEAD_BYTES: u32 = 2 << 20;

pub struct Worker {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn Store>,
    pub health: Arc<Health>,
    pub appender: Arc<Appender>,
    /// Decides which node consumes.
    pub lease: Arc<Lease>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub metrics: Arc<Metrics>,
    pub neighbour: Arc<Neighbour>,
    /// Whether all nodes consume at once, which gives up the order between requests.
    pub is_competing: bool,
    /// How long a node that has the lease waits for the queue's other consumers to leave.
    pub takeover_timeout: Duration,
    pub prefetch: u16,
    pub retry: RetryPolicy,
    pub refusal_log: parking_lot::Mutex<LogThrottle>,
}

impl Worker {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        if self.is_competing || self.broker.is_exclusive() {
            self.consume(&stop).await
        } else {
            self.consume_in_turn(&stop).await
        }
    }

    async fn consume(&self, stop: &CancellationToken) -> Result<(), TaskError> {
        let Some(consumer) =
            stop.run_until_cancelled(self.broker.consume(WORK_QUEUE, self.prefetch)).await
        else {
            return Ok(());
        };
        let mut consumer = consumer?;
        let respondent = Respondent::new(&*self.store, &*self.broker, WORK_QUEUE);
        let ahead = Semaphore::new(MAX_AHEAD_BYTES as usize);
        let (prepared_tx, mut prepared_rx) = mpsc::channel(self.prefetch.into());

        let preparing = async {
            let prepared_tx = prepared_tx;
            while let Some(delivery) = stop.run_until_cancelled(consumer.next()).await {
                let delivery = delivery?;
                let weight = delivery.body.len().min(MAX_AHEAD_BYTES as usize) as u32;
                let permit = ahead.acquire_many(weight).await.map_err(|_| TaskError::Restart)?;
                prepared_tx
                    .send((self.prepare(delivery), permit))
                    .await
                    .map_err(|_| TaskError::Restart)?;
                // The commit in flight shares this task, and must not wait for a whole backlog.
                yield_now().await;
            }
            Ok::<_, TaskError>(())
        };
        let committing = async {
            let mut received = Vec::new();
            while prepared_rx.recv_many(&mut received, usize::MAX).await > 0 {
                let batch: Vec<prepare::Prepared> =
                    received.drain(..).map(|(prepared, _permit)| prepared).collect();
                let call = roll_call::latest_call(batch.iter().map(|prepared| &prepared.delivery));
                let started = Instant::now();
                let events = batch.iter().map(|prepared| prepared.drafts.len()).sum();
                let bytes = batch.iter().map(|prepared| prepared.delivery.body.len()).sum();
                self.commit(batch, stop).await?;
                if let Some(call) = call {
                    respondent.answer(call).await;
                }
                self.neighbour.note_commit(FinishedBatch {
                    events,
                    bytes,
                    took: started.elapsed(),
                });
                stop.run_until_cancelled(self.neighbour.rested()).await;
            }
            Ok::<_, TaskError>(())
        };
        tokio::try_join!(preparing, committing).map(drop)
    }
}
