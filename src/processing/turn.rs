//! Has one node at a time consume the work queue, so that events enter the log in the queue's order.
//!
//! A lease picks the node, but is not enough. A node that is frozen loses its lease while RabbitMQ
//! still counts it as a consumer, with the oldest messages unacked. If the next node began then, it
//! would store later messages first. So it waits until the queue has no consumer, at which point
//! those messages are back at its front. The wait has a limit, because RabbitMQ counts the consumer
//! of a dead cluster member until that member returns, long after it has taken the messages back.
//!
//! The frozen node does no harm if it wakes and finishes a commit. Both nodes store the same
//! events in the same order, and each skips those that the other has stored.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Worker;
use crate::{
    broker::{Depth, topology::WORK_QUEUE},
    runtime::{health::Check, outage::TaskError},
    storage::log::LeaseUser,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// RabbitMQ drops a silent node well within this, so a consumer that stays longer is a fault.
const SLOW_HANDOVER: Duration = Duration::from_secs(10);
/// Even a node that is stopping consumes for this long, so that it leaves no probe in the queue.
const MIN_TURN: Duration = Duration::from_millis(250);

impl Worker {
    pub(super) async fn consume_in_turn(&self, stop: &CancellationToken) -> Result<(), TaskError> {
        let lease = self.lease.user();
        let ended = self.lead(&lease, stop).await;
        lease.release().await?;
        ended
    }

    /// A node that cannot renew the lease stops consuming at once, so that another can begin.
    async fn lead(&self, lease: &LeaseUser<'_>, stop: &CancellationToken) -> Result<(), TaskError> {
        let can_consume = || async { Ok(self.broker.depth(WORK_QUEUE).await.map(drop)?) };
        let Some(taken) = stop.run_until_cancelled(lease.take(can_consume)).await else {
            return Ok(());
        };
        taken?;
        let consuming = async {
            self.wait_for_handover(stop).await?;
            if !lease.try_hold().await? {
                return Err(TaskError::Restart);
            }
            tracing::info!("this node consumes the work queue");
            let end_of_turn = CancellationToken::new();
            let ending = async {
                tokio::join!(stop.cancelled(), sleep(MIN_TURN));
                end_of_turn.cancel();
                Ok(())
            };
            tokio::try_join!(self.consume(&end_of_turn), ending).map(drop)
        };
        tokio::select! {
            ended = consuming => ended,
            lost = lease.renew_until_lost() => Err(lost.map_or_else(Into::into, |()| TaskError::Restart)),
        }
    }

    /// Returns once the queue has no consumer, or has had another for `takeover_timeout`.
    async fn wait_for_handover(&self, stop: &CancellationToken) -> Result<(), TaskError> {
        let (mut since, health_guard) = (Instant::now(), self.health.guard(Check::Handover));
        loop {
            match self.broker.depth(WORK_QUEUE).await? {
                Depth { consumers: 0, messages: 1.., .. } => return Ok(()),
                _ if stop.is_cancelled() => return Err(TaskError::Restart),
                // RabbitMQ also answers two zeros for a queue that does not answer it, as during an
                // election. With an empty message in the queue as a probe, a true answer differs.
                Depth { consumers: 0, .. } => {
                    self.broker.check_writable().await?;
                    since = Instant::now();
                }
                _ if since.elapsed() > self.takeover_timeout => {
                    tracing::warn!(
                        "{WORK_QUEUE} still has another consumer. That is harmless if a RabbitMQ \
                         member is down. Otherwise events lose their order until that program \
                         stops, or all nodes have the same worker.competing"
                    );
                    return Ok(());
                }
                _ if since.elapsed() > SLOW_HANDOVER => health_guard.fail(format_args!(
                    "worker: {WORK_QUEUE} has another consumer, as after the death of a RabbitMQ \
                     member. No event is stored until it leaves, or worker.takeover_timeout passes"
                )),
                _ => {}
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
