//! The consumer: it classifies deliveries while the last batch commits, appends many of them in
//! one commit, and acks each only once every event in it has a durable outcome.

mod commit;
mod prepare;
mod roll_call;

use std::sync::Arc;

use tokio::{
    sync::{Semaphore, mpsc},
    task::yield_now,
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use crate::{
    broker::{Broker, FinishedBatch, topology::WORK_QUEUE},
    config::RetryPolicy,
    event::{Catalog, Classifier},
    health::Health,
    metrics::Metrics,
    neighbours::Neighbour,
    outage::TaskError,
    storage::{Store, log::Appender},
};
pub use roll_call::{BeforeAnswer, RollCall};

/// The maximum bytes of messages that are classified ahead of the commit in flight.
const MAX_AHEAD_BYTES: u32 = 2 << 20;

pub struct Worker {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn Store>,
    pub health: Arc<Health>,
    pub appender: Arc<Appender>,
    pub before_answer: Arc<dyn BeforeAnswer>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub metrics: Arc<Metrics>,
    pub neighbour: Arc<Neighbour>,
    pub prefetch: u16,
    pub retry: RetryPolicy,
}

impl Worker {
    pub async fn run(self: Arc<Self>, stop: CancellationToken) -> Result<(), TaskError> {
        let Some(consumer) =
            stop.run_until_cancelled(self.broker.consume(WORK_QUEUE, self.prefetch)).await
        else {
            return Ok(());
        };
        let (mut consumer, consumer_id) = (consumer?, uuid::Uuid::new_v4());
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
                let calls =
                    batch.iter().filter_map(|prepared| roll_call::call_number(&prepared.delivery));
                let call = calls.max();
                let (deliveries, started) = (batch.len(), Instant::now());
                let events = batch.iter().map(|prepared| prepared.drafts.len()).sum();
                let bytes = batch.iter().map(|prepared| prepared.delivery.body.len()).sum();
                self.commit(batch, &stop).await?;
                if let Some(call) = call {
                    self.answer_roll_call(consumer_id, call).await;
                }
                let finished = FinishedBatch { deliveries, events, bytes, took: started.elapsed() };
                self.neighbour.note_commit(finished);
                self.broker.pause_after(finished).await;
                stop.run_until_cancelled(self.neighbour.rested()).await;
            }
            Ok::<_, TaskError>(())
        };
        tokio::try_join!(preparing, committing).map(drop)
    }
}
