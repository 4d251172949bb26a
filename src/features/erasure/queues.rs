//! Waits for messages to leave the queues, because an erasure cannot change a queued message. Each
//! wait covers only the messages that were queued when it began, since a busy queue is never empty.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{Erasures, run::Run};
use crate::{
    broker::{
        roll_call::RollCall,
        topology::{DEAD_QUEUE, WORK_QUEUE},
    },
    config::RetryPolicy,
    event::Seq,
    runtime::outage::TaskError,
    storage::state::{self, LastError},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A retried message may take this much longer than its delay to return to its queue.
const RETRY_MARGIN: Duration = Duration::from_secs(1);

impl Run<'_> {
    /// Waits for the events accepted so far to pass through the queues, and returns a seq. Each of
    /// those events is then in the log at or below that seq, or among the dead letters. Their facts
    /// have left the queues of the `log` and `audit` subscribers.
    pub(super) async fn wait_for_queues(&self) -> Result<Seq, TaskError> {
        let erasures = self.erasures;
        self.wait_for_queue(WORK_QUEUE, erasures.work_retry).await?;
        let through = erasures.tail.fresh_head().await?;
        self.wait_for("the relay", erasures.pass_relay(through)).await?;
        for (queue, retry) in &erasures.subscriber_queues {
            self.wait_for_queue(queue, *retry).await?;
        }
        // The dead-letter queue is waited for last, because the other queues send messages to it.
        self.wait_for_all_nodes().await?;
        Ok(through)
    }

    /// Returns once every node has stored the dead letters that it held, and has dropped erased
    /// entries from memory as the latest `order_to_forget` asked.
    pub(super) async fn wait_for_all_nodes(&self) -> Result<(), TaskError> {
        let what = format!("the queue {DEAD_QUEUE}, on which every node must answer");
        self.wait_for(&what, self.erasures.roll_call().wait_for(DEAD_QUEUE)).await
    }

    async fn wait_for_queue(&self, queue: &str, retry: RetryPolicy) -> Result<(), TaskError> {
        self.wait_for(&format!("the queue {queue}"), self.erasures.pass_queue(queue, retry)).await
    }
}

impl Erasures {
    fn roll_call(&self) -> RollCall {
        RollCall { store: self.store.clone(), tail: self.tail.clone(), broker: self.broker.clone() }
    }

    /// Returns once the messages that are now in the queue or its delay queues have left for good.
    /// It runs up to one roll call for each attempt that `retry` allows, because a message that
    /// keeps failing uses up at least one attempt during each call.
    async fn pass_queue(&self, queue: &str, retry: RetryPolicy) -> Result<(), TaskError> {
        for delay in retry.each_delay() {
            if !self.pass_and_look_for_retries(queue, delay).await? {
                return Ok(());
            }
            let deadline = Instant::now() + delay + RETRY_MARGIN;
            while Instant::now() < deadline && self.broker.delayed(queue).await? > 0 {
                sleep(POLL_INTERVAL).await;
            }
        }
        self.roll_call().wait_for(queue).await
    }

    /// Runs a roll call, and returns whether a message may have been waiting for a retry at any
    /// moment of the call. Such a message returns to the queue behind the call, so the call does
    /// not cover it. If two checks are `delay` or more apart, a retry could have come and gone
    /// between them, so the result is then true as well.
    async fn pass_and_look_for_retries(
        &self,
        queue: &str,
        delay: Duration,
    ) -> Result<bool, TaskError> {
        let is_answered = CancellationToken::new();
        let calling = async {
            let _when_answered = is_answered.drop_guard_ref();
            self.roll_call().wait_for(queue).await
        };
        let looking = async {
            let mut previous_look = Instant::now();
            loop {
                let (look, is_last) = (Instant::now(), is_answered.is_cancelled());
                if self.broker.delayed(queue).await? > 0 || previous_look.elapsed() >= delay {
                    return Ok(true);
                }
                if is_last {
                    return Ok(false);
                }
                previous_look = look;
                is_answered.run_until_cancelled(sleep(POLL_INTERVAL)).await;
            }
        };
        tokio::try_join!(looking, calling).map(|(has_seen_any, ())| has_seen_any)
    }

    /// Waits until the relay has published the facts up to `through`, or is failing. A failing
    /// relay reads its entries from the log again for each attempt, so it keeps no old content.
    async fn pass_relay(&self, through: Seq) -> Result<(), TaskError> {
        while state::RELAYED.load(&*self.store).await? < through {
            let errors = LastError::load_all(&*self.store).await?;
            if errors.get(LastError::RELAY).is_some_and(|error| error.ongoing) {
                break;
            }
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
