//! The consumer: it classifies deliveries while the last batch commits, appends many of them in
//! one commit, and acks each only once every event in it has a durable outcome.

mod commit;
mod pace;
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
    broker::{Broker, topology::WORK_QUEUE},
    config::RetryPolicy,
    event::{Catalog, Classifier},
    health::Health,
    metrics::Metrics,
    outage::TaskError,
    storage::{Appender, Store},
};
pub use roll_call::RollCall;

/// The most that is classified ahead of the commit in flight, in bytes of messages.
const AHEAD_BYTES: u32 = 2 << 20;

pub struct Worker {
    pub broker: Arc<dyn Broker>,
    pub store: Arc<dyn Store>,
    pub health: Arc<Health>,
    pub appender: Arc<Appender>,
    pub catalog: Arc<Catalog>,
    pub classifier: Arc<Classifier>,
    pub metrics: Arc<Metrics>,
    pub prefetch: u16,
    /// Whether publishes wait while the log commits.
    pub shares_writer: bool,
    /// Whether no other node can consume the work queue.
    pub is_only_consumer: bool,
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
        let ahead = Semaphore::new(AHEAD_BYTES as usize);
        let (ready, mut gathered) = mpsc::channel(self.prefetch.into());

        let preparing = async {
            let ready = ready;
            while let Some(delivery) = stop.run_until_cancelled(consumer.next()).await {
                let delivery = delivery?;
                let weight = delivery.body.len().min(AHEAD_BYTES as usize) as u32;
                let room = ahead.acquire_many(weight).await.map_err(|_| TaskError::Restart)?;
                ready.send((self.prepare(delivery), room)).await.map_err(|_| TaskError::Restart)?;
                // The commit in flight shares this task, and must not wait for a whole backlog.
                yield_now().await;
            }
            Ok::<_, TaskError>(())
        };
        let committing = async {
            let mut taken = Vec::new();
            while !taken.is_empty() || gathered.recv_many(&mut taken, usize::MAX).await > 0 {
                let batch: Vec<prepare::Prepared> =
                    taken.drain(..).map(|(prepared, _room)| prepared).collect();
                let (rests, started) =
                    (self.shares_writer && pace::is_crowd(&batch), Instant::now());
                let calls =
                    batch.iter().filter_map(|prepared| roll_call::call_in(&prepared.delivery));
                let call = calls.max();
                self.commit(batch, &stop).await?;
                if let Some(call) = call {
                    self.answer_roll_call(consumer_id, call).await;
                }
                if rests {
                    pace::rest(started, &mut gathered, &mut taken).await;
                }
            }
            Ok::<_, TaskError>(())
        };
        tokio::try_join!(preparing, committing).map(drop)
    }
}
