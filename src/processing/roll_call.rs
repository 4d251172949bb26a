//! Finds out up to which seq no delivery can come again, which is as far as retention may go. An id
//! is only recognised while its entry is kept, so an event that came again later would be stored twice.
//!
//! A delivery comes again if its ack is lost, however long the broker is away meanwhile, and no
//! node knows what another holds unacked. So a node calls the roll: it sends empty messages through
//! the work queue, and each consumer that gets one answers in the store, once it has acked all that
//! came before. When every consumer has answered, all that was in the queue before the call is acked.
//! When the same consumers answer the next call, none has died meanwhile and taken its acks with it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::sleep;
use uuid::Uuid;

use super::Worker;
use crate::{
    broker::{Broker, Delivery, Message, topology::WORK_QUEUE},
    outage::{TaskError, doubling},
    storage::{StateStore, StateValue, Tail, state},
};

const HEADER: &str = "x-roll-call";
/// Followed by a consumer's id. The version is the latest call that it has answered.
const ANSWER_PREFIX: &str = "consumer:";
const INTERVAL: Duration = Duration::from_millis(500);
/// A call is repeated until all have answered, since one consumer may get another's share.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
const LONGEST_REPEAT: Duration = Duration::from_secs(2);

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
            self.tail.grown_past(state::SETTLED.load(store).await?).await;
            let head = self.tail.head();
            let answered = self.call().await?;
            if let (Some((earlier_head, earlier)), Some(now)) = (&previous, &answered) {
                if earlier.consumers == now.consumers {
                    state::SETTLED.save(store, *earlier_head, earlier_head).await?;
                }
                store.remove_state(ANSWER_PREFIX, earlier.call).await?;
            }
            previous = answered.map(|answered| (head, answered));
            sleep(INTERVAL).await;
        }
    }

    /// `None` if a consumer came or went before all had answered.
    async fn call(&self) -> Result<Option<Answered>, TaskError> {
        // Above every call that is under way, and, by the clock, any that a backup has brought along.
        let call = state::latest().max(state::ROLL_CALL.load(&*self.store).await? + 1);
        state::ROLL_CALL.save(&*self.store, call, &call).await?;
        let mut message = Message::empty_pack();
        message.properties = message.properties.with(HEADER, Some(call));

        let expected = self.broker.depth(WORK_QUEUE).await?.consumers;
        for pause in doubling(FIRST_REPEAT, LONGEST_REPEAT) {
            self.broker.publish(&vec![message.clone(); expected]).await?;
            sleep(pause).await;
            let answers = self.store.state(ANSWER_PREFIX).await?.into_iter();
            let consumers: BTreeSet<_> =
                answers.filter(|answer| answer.version >= call).map(|answer| answer.key).collect();
            let present = self.broker.depth(WORK_QUEUE).await?.consumers;
            if present != expected || present == 0 || consumers.len() > present {
                break;
            }
            if consumers.len() == present {
                return Ok(Some(Answered { call, consumers }));
            }
        }
        Ok(None)
    }
}

/// The call that a delivery makes, if it is one, and nothing that went back can still follow it.
pub(super) fn call_in(delivery: &Delivery) -> Option<u64> {
    let call = delivery.properties.header(HEADER).filter(|_| !delivery.is_out_of_order)?;
    call.parse::<i64>().ok()?.try_into().ok()
}

impl Worker {
    /// Call it once every earlier delivery is acked. If it fails, the call is repeated.
    pub(super) async fn answer_roll_call(&self, consumer: Uuid, call: u64) {
        // This goes over the connection that carried the acks, so they have arrived when it returns.
        if self.broker.depth(WORK_QUEUE).await.is_ok() {
            let key = format!("{ANSWER_PREFIX}{consumer}");
            let answer = StateValue { key, version: call, value: "null".into() };
            let _ = self.store.advance_state(answer).await;
        }
    }
}
