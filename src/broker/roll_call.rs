//! Finds out when the consumers of a queue are done with everything that it holds now, however much
//! is added meanwhile.
//!
//! No node knows what another holds unacked. So a node runs a roll call: it sends empty messages
//! through the queue, and each consumer that gets one writes an answer to the store, once it has
//! acked all earlier deliveries. When every consumer has answered, everything that was queued before
//! the call is acked.
//!
//! Retention uses that to find the seq up to which no event can be redelivered. An id is only
//! recognised while its entry is kept, so an event redelivered after trimming would be stored twice.
//! A message is redelivered if its ack is lost, however long the broker was unavailable. But when the
//! same consumers answer the next call, none has died in between and lost its acks.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::{
    broker::{
        Broker, Delivery, Destination, Message, Properties,
        topology::{DEAD_QUEUE, WORK_QUEUE},
    },
    runtime::outage::{TaskError, exponential_backoff},
    storage::{self, StateStore, StateValue, log::Tail, state},
};

const HEADER: &str = "x-roll-call";
/// The key prefix of an answer, followed by the queue and the consumer's id. The value's version is
/// the latest call that the consumer has answered.
const ANSWER_PREFIX: &str = "consumer:";
const INTERVAL: Duration = Duration::from_millis(500);
/// A call is repeated until all have answered, since one consumer may get another's share.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
const MAX_REPEAT: Duration = Duration::from_secs(60);
const ANSWER_POLL: Duration = Duration::from_millis(100);
/// An answer of this age is from a consumer that is gone.
const OLD_ANSWER_MICROS: u64 = 3_600_000_000;

/// What a node must have done before it answers on the dead-letter queue. Every node consumes that
/// queue, so a roll call there shows that all have done it.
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
    /// Keeps [`state::SETTLED`] up to date.
    pub async fn run(self: Arc<Self>) -> Result<(), TaskError> {
        let (store, mut previous) = (&*self.store, None::<(u64, Answered)>);
        loop {
            self.tail.wait_past(state::SETTLED.load(store).await?).await;
            let head = self.tail.head();
            let answered = self.call(WORK_QUEUE).await?;
            if let (Some((earlier_head, earlier)), Some(now)) = (&previous, &answered) {
                if earlier.consumers == now.consumers {
                    state::SETTLED.save(store, *earlier_head, earlier_head).await?;
                }
                store.delete_state_below(&answer_prefix(WORK_QUEUE), earlier.call).await?;
            }
            previous = answered.map(|answered| (head, answered));
            sleep(INTERVAL).await;
        }
    }

    /// Returns once every message that is in the queue now has been handled, parked, or sent to wait
    /// for a retry.
    pub async fn wait_for(&self, queue: &str) -> Result<(), TaskError> {
        loop {
            if let Some(Answered { call, .. }) = self.call(queue).await? {
                let old = call.saturating_sub(OLD_ANSWER_MICROS);
                return Ok(self.store.delete_state_below(ANSWER_PREFIX, old).await?);
            }
        }
    }

    /// Runs one roll call. Returns `None` if a consumer joined or left before all had answered.
    async fn call(&self, queue: &str) -> Result<Option<Answered>, TaskError> {
        // The number is above any call in progress. Since it comes from the clock, it is also above
        // any call that was restored from a backup.
        let call = state::latest().max(state::ROLL_CALL.load(&*self.store).await? + 1);
        state::ROLL_CALL.save(&*self.store, call, &call).await?;
        let message = Message {
            destination: Destination::Queue(queue.into()),
            properties: Properties::pack().with(HEADER, Some(call)),
            body: Bytes::new(),
        };

        let expected = self.active_consumers(queue).await?;
        let (mut repeats, mut repeat_at) =
            (exponential_backoff(FIRST_REPEAT, MAX_REPEAT), Instant::now());
        loop {
            if repeat_at <= Instant::now() {
                self.broker.publish(&vec![message.clone(); expected]).await?;
                repeat_at = Instant::now() + repeats.next().unwrap_or(MAX_REPEAT);
            }
            sleep(ANSWER_POLL).await;
            let answers = self.store.state(&answer_prefix(queue)).await?.into_iter();
            let consumers: BTreeSet<_> =
                answers.filter(|answer| answer.version >= call).map(|answer| answer.key).collect();
            let present = self.active_consumers(queue).await?;
            if present != expected || present == 0 || consumers.len() > present {
                return Ok(None);
            }
            if consumers.len() == present {
                return Ok(Some(Answered { call, consumers }));
            }
        }
    }

    /// A subscriber's queue delivers to only one of its consumers.
    async fn active_consumers(&self, queue: &str) -> Result<usize, TaskError> {
        let all = self.broker.depth(queue).await?.consumers;
        Ok(if [WORK_QUEUE, DEAD_QUEUE].contains(&queue) { all } else { all.min(1) })
    }
}

fn answer_prefix(queue: &str) -> String {
    format!("{ANSWER_PREFIX}{queue}:")
}

pub fn is_call(properties: &Properties, body: &[u8]) -> bool {
    body.is_empty() && properties.header(HEADER).is_some()
}

/// The latest call among the deliveries. A redelivery does not count, since earlier messages that
/// were requeued with it may still follow.
pub fn latest_call<'a>(deliveries: impl IntoIterator<Item = &'a Delivery>) -> Option<u64> {
    let in_order = deliveries.into_iter().filter(|delivery| !delivery.is_out_of_order);
    in_order.filter_map(|delivery| delivery.properties.header(HEADER)?.parse().ok()).max()
}

/// Answers for one consumer, for as long as that is open.
pub struct Respondent<'a> {
    store: &'a dyn StateStore,
    broker: &'a dyn Broker,
    queue: &'a str,
    id: Uuid,
}

impl<'a> Respondent<'a> {
    pub fn new(store: &'a dyn StateStore, broker: &'a dyn Broker, queue: &'a str) -> Self {
        Self { store, broker, queue, id: Uuid::new_v4() }
    }

    /// Call this once every earlier delivery is acked. Errors are ignored, since the roll call is
    /// repeated.
    pub async fn answer(&self, call: u64) {
        // A higher number was not issued by any node of this store. Answering it would count as an
        // answer to all future calls.
        let is_ours = state::ROLL_CALL.load(self.store).await.is_ok_and(|latest| call <= latest);
        // `depth` uses the connection that carried the acks, so they have arrived when it returns.
        if is_ours && self.broker.depth(self.queue).await.is_ok() {
            let key = format!("{}{}", answer_prefix(self.queue), self.id);
            let answer = StateValue { key, version: call, value: "null".into() };
            let _ = self.store.advance_state(answer).await;
        }
    }
}
