//! Waits for what is on its way through the queues, where it cannot be changed. Each wait is for a
//! position in a queue, since a busy queue is never empty.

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
/// How long after its delay a retry may take to be back in its queue.
const RETRY_MARGIN: Duration = Duration::from_secs(1);

impl Run<'_> {
    /// Returns a seq. What has been accepted so far is in the log up to it, or among the dead letters,
    /// and its facts have left our own queues.
    pub(super) async fn wait_for_queues(&self) -> Result<Seq, TaskError> {
        let erasures = self.erasures;
        self.wait_for_queue(WORK_QUEUE, erasures.work_retry).await?;
        let through = erasures.tail.fresh_head().await?;
        self.wait_for("the relay", erasures.pass_relay(through)).await?;
        for (queue, retry) in &erasures.subscriber_queues {
            self.wait_for_queue(queue, *retry).await?;
        }
        // The dead-letter queue comes last, since the others feed it.
        self.wait_for_all_nodes().await?;
        Ok(through)
    }

    /// Returns once every node has stored the dead letters that it held, and has obeyed the last
    /// order to forget.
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

    /// Returns once the messages that the queue and its delay queues hold now have left them for
    /// good. After each pass, one that still fails has used one more of its retries.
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

    /// Runs a roll call, and returns whether a retry of `delay` or more may have been waiting at any
    /// moment of it. Such a retry returns to the queue behind the call.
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

    /// A relay that is stalled need not be waited for, since it reads its entries again for each try.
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
