//! Finds the seq up to which no event can be redelivered, which is as far as retention may trim. An
//! id is only recognised while its entry is kept, so an event redelivered after trimming would be
//! stored twice.
//!
//! A message is redelivered if its ack is lost, however long the broker was unavailable, and no
//! node knows what another holds unacked. So a node runs a roll call: it sends empty messages
//! through the work queue, and each consumer that gets one writes an answer to the store, once it
//! has acked all earlier deliveries. When every consumer has answered, everything that was queued
//! before the call is acked. When the same consumers answer the next call, none has died in between
//! and lost its acks.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Worker, prepare::Prepared};
use crate::{
    broker::{Broker, Delivery, Message, topology::WORK_QUEUE},
    outage::{TaskError, exponential_backoff},
    storage::{self, LogStore, StateStore, StateValue, log::Tail, state},
};

const HEADER: &str = "x-roll-call";
/// The key prefix of an answer, followed by the consumer's id. The value's version is the latest
/// call that the consumer has answered.
const ANSWER_PREFIX: &str = "consumer:";
const INTERVAL: Duration = Duration::from_millis(500);
/// A call is repeated until all have answered, since one consumer may get another's share.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
const MAX_REPEAT: Duration = Duration::from_secs(60);
const ANSWER_POLL: Duration = Duration::from_millis(100);
/// An answer of this age is from a consumer that is gone.
const OLD_ANSWER_MICROS: u64 = 3_600_000_000;

/// What a node must have done by the time that it answers, so that a roll call shows that all have.
#[async_trait]
pub trait BeforeAnswer: Send + Sync {
    async fn before_answer(&self) -> storage::Result<()>;
}

pub struct RollCall {
    pub store: Arc<dyn StateStore>,
    pub tail: Arc<Tail>,
    pub broker: Arc<dyn Broker>,
}

struct Answered {
    call: u64,
    consumers: BTreeSet<String>,
}

impl RollCall {
    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let (store, mut previous) = (&*self.store, None::<(u64, Answered)>);
        loop {
            self.tail.wait_past(state::SETTLED.load(store).await?).await;
            let head = self.tail.head();
            let answered = self.call().await?;
            if let (Some((earlier_head, earlier)), Some(now)) = (&previous, &answered) {
                if earlier.consumers == now.consumers {
                    state::SETTLED.save(store, *earlier_head, earlier_head).await?;
                }
                store.delete_state_below(ANSWER_PREFIX, earlier.call).await?;
            }
            previous = answered.map(|answered| (head, answered));
            sleep(INTERVAL).await;
        }
    }

    /// Returns once every event that has been accepted so far is in the log, or parked.
    pub async fn wait_for_backlog(&self) -> Result<(), TaskError> {
        loop {
            if let Some(Answered { call, .. }) = self.call().await? {
                let old = call.saturating_sub(OLD_ANSWER_MICROS);
                return Ok(self.store.delete_state_below(ANSWER_PREFIX, old).await?);
            }
        }
    }

    /// Runs one roll call. Returns `None` if a consumer joined or left before all had answered.
    async fn call(&self) -> Result<Option<Answered>, TaskError> {
        // The number is above any call in progress. Since it comes from the clock, it is also above
        // any call that was restored from a backup.
        let call = state::latest().max(state::ROLL_CALL.load(&*self.store).await? + 1);
        state::ROLL_CALL.save(&*self.store, call, &call).await?;
        let mut message = Message::empty_pack();
        message.properties = message.properties.with(HEADER, Some(call));

        let expected = self.broker.depth(WORK_QUEUE).await?.consumers;
        let (mut repeats, mut repeat_at) =
            (exponential_backoff(FIRST_REPEAT, MAX_REPEAT), Instant::now());
        loop {
            if repeat_at <= Instant::now() {
                self.broker.publish(&vec![message.clone(); expected]).await?;
                repeat_at = Instant::now() + repeats.next().unwrap_or(MAX_REPEAT);
            }
            sleep(ANSWER_POLL).await;
            let answers = self.store.state(ANSWER_PREFIX).await?.into_iter();
            let consumers: BTreeSet<_> =
                answers.filter(|answer| answer.version >= call).map(|answer| answer.key).collect();
            let present = self.broker.depth(WORK_QUEUE).await?.consumers;
            if present != expected || present == 0 || consumers.len() > present {
                return Ok(None);
            }
            if consumers.len() == present {
                return Ok(Some(Answered { call, consumers }));
            }
        }
    }
}

/// The call number, if the delivery is a roll call. A redelivery does not count, since earlier
/// messages that were requeued with it may still follow.
pub(super) fn call_number(delivery: &Delivery) -> Option<u64> {
    let call = delivery.properties.header(HEADER).filter(|_| !delivery.is_out_of_order)?;
    call.parse().ok()
}

impl Worker {
    /// Call this once every earlier delivery is acked. Errors are ignored, since the roll call is
    /// repeated.
    pub(super) async fn answer_roll_call(&self, consumer: Uuid, call: u64) {
        // A higher number was not issued by any node of this store. Answering it would count as an
        // answer to all future calls.
        let is_ours = state::ROLL_CALL.load(&*self.store).await.is_ok_and(|latest| call <= latest);
        // `depth` uses the connection that carried the acks, so they have arrived when it returns.
        if is_ours
            && self.before_answer.before_answer().await.is_ok()
            && self.broker.depth(WORK_QUEUE).await.is_ok()
        {
            let key = format!("{ANSWER_PREFIX}{consumer}");
            let answer = StateValue { key, version: call, value: "null".into() };
            let _ = self.store.advance_state(answer).await;
        }
    }

    /// A worker that is blocked by a full disk answers no roll call, yet only retention can free
    /// space. If it is the only consumer, it needs no roll call: it has acked everything before
    /// `unacked`, and any other queued event that it has stored comes after the first stored event
    /// of `unacked`.
    pub(super) async fn settle_while_blocked(&self, unacked: &[Prepared]) -> storage::Result<()> {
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
}
