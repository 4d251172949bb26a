//! Finds out up to which seq no delivery can come again, which is as far as retention may go. An id
//! is only recognised while its entry is kept, so an event that came again later would be stored twice.
//!
//! A delivery comes again if its ack is lost, however long the broker is away meanwhile, and no
//! node knows what another holds unacked. So a node calls the roll: it sends empty messages through
//! the work queue, and each consumer that gets one answers in the store, once it has acked all that
//! came before. When every consumer has answered, all that was in the queue before the call is acked.
//! When the same consumers answer the next call, none has died meanwhile and taken its acks with it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Worker, prepare::Prepared};
use crate::{
    broker::{Broker, Delivery, Message, topology::WORK_QUEUE},
    outage::{TaskError, doubling},
    storage::{self, LogStore, StateStore, StateValue, Tail, state},
};

const HEADER: &str = "x-roll-call";
/// Followed by a consumer's id. The version is the latest call that it has answered.
const ANSWER_PREFIX: &str = "consumer:";
const INTERVAL: Duration = Duration::from_millis(500);
/// A call is repeated until all have answered, since one consumer may get another's share.
const FIRST_REPEAT: Duration = Duration::from_millis(100);
const LONGEST_REPEAT: Duration = Duration::from_secs(60);
const ANSWER_POLL: Duration = Duration::from_millis(100);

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
        let (mut repeats, mut repeat_at) = (doubling(FIRST_REPEAT, LONGEST_REPEAT), Instant::now());
        loop {
            if repeat_at <= Instant::now() {
                self.broker.publish(&vec![message.clone(); expected]).await?;
                repeat_at = Instant::now() + repeats.next().unwrap_or(LONGEST_REPEAT);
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

/// The call that a delivery makes, if it is one, and nothing that went back can still follow it.
pub(super) fn call_in(delivery: &Delivery) -> Option<u64> {
    let call = delivery.properties.header(HEADER).filter(|_| !delivery.is_out_of_order)?;
    call.parse().ok()
}

impl Worker {
    /// Call it once every earlier delivery is acked. If it fails, the call is repeated.
    pub(super) async fn answer_roll_call(&self, consumer: Uuid, call: u64) {
        // No node of this store has made a call of a higher number, and its answer would stand for ever.
        let is_ours = state::ROLL_CALL.load(&*self.store).await.is_ok_and(|latest| call <= latest);
        // This goes over the connection that carried the acks, so they have arrived when it returns.
        if is_ours && self.broker.depth(WORK_QUEUE).await.is_ok() {
            let key = format!("{ANSWER_PREFIX}{consumer}");
            let answer = StateValue { key, version: call, value: "null".into() };
            let _ = self.store.advance_state(answer).await;
        }
    }

    /// A worker that a full disk holds up answers no call, and only retention can give it room. As
    /// the only consumer it can do without: it has acked all before `in_hand`, and whatever it has
    /// stored of the rest of the queue lies behind the first of `in_hand` that is stored.
    pub(super) async fn settle_while_held_up(&self, in_hand: &[Prepared]) -> storage::Result<()> {
        self.store.settle().await?;
        if in_hand.iter().any(|prepared| prepared.delivery.has_lost_its_consumer()) {
            return Ok(());
        }
        let originals = in_hand.iter().flat_map(|prepared| &prepared.originals);
        let ids: Vec<Uuid> = originals.filter_map(|original| original.id).collect();
        let log: &dyn LogStore = &*self.store;
        let mut settled = log.head().await?;
        log.find_each(&ids, |stored| settled = settled.min(stored.seq() - 1)).await?;
        state::SETTLED.save(&*self.store, settled, &settled).await
    }
}
