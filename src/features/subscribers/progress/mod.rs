//! What a subscriber still owes. No I/O: the caller reads what it is asked to, and says how each
//! attempt ended.
//!
//! The subscriber has gone through the log up to `through`. Each fact that it wants up to there is
//! either done, or listed in `owed`, or in a lane that is `behind`. So a subject that is stuck costs
//! one listed fact and one seq, however many more of its facts pass meanwhile, and nothing is copied.

mod batches;
mod failures;
mod reads;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::fact::{Lane, Outgoing, lane_of};
use crate::{config::DeliveryOrder, event::Seq};
pub(super) use batches::{Batch, Choice};
use failures::Failures;
pub(super) use failures::{Blame, Failure};
pub(super) use reads::{Demand, Fetched, Page, Read};

/// A fact of the log, or one that is sent once more. Those sort first, and so go first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct FactId(i64);

impl FactId {
    pub fn of_seq(seq: Seq) -> Self {
        Self(seq as i64)
    }

    pub fn again(position: u64) -> Self {
        Self(i64::MIN + position as i64)
    }

    pub fn seq(self) -> Option<Seq> {
        self.0.try_into().ok()
    }

    /// Its position in the list of facts to send again.
    pub fn position(self) -> Option<u64> {
        (self.0 < 0).then(|| self.0.abs_diff(i64::MIN))
    }
}

/// Names the facts of one request, or those that one worker has pulled.
pub(super) type LoanId = u64;

/// The default is a subscriber that has been deleted. Serialised, it is part of the stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeliveryProgress {
    pub(super) exists: bool,
    through: Seq,
    /// The order that the lanes were made for.
    order: DeliveryOrder,
    owed: BTreeMap<FactId, Owed>,
    behind: BTreeMap<Lane, Behind>,
    last_loan: LoanId,
    /// When each worker got its facts.
    pub(super) pulled_at: BTreeMap<LoanId, Timestamp>,
    /// The latest, so that a worker may repeat an ack whose answer was lost.
    pub(super) acked: VecDeque<LoanId>,
    /// No request is made before this.
    pub(super) paused_until: Option<Timestamp>,
    pub(super) last_error: Option<(Timestamp, String)>,
    /// The latest request to end all pauses that has been carried out: see `retry_if_asked`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    retried_for: Option<Timestamp>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Owed {
    /// The facts of one lane go in order. One without a lane has no order.
    #[serde(skip_serializing_if = "Option::is_none")]
    lane: Option<Lane>,
    #[serde(skip_serializing_if = "Option::is_none")]
    loan: Option<LoanId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failures: Option<Failures>,
    /// Of a fact that is sent again, whose id does not tell it.
    #[serde(skip_serializing_if = "Option::is_none")]
    seq: Option<Seq>,
    /// Only a copy, which can be dropped and read again.
    #[serde(skip)]
    fact: Option<Arc<Outgoing>>,
}

/// The lane's facts after this seq are owed, and not listed.
#[derive(Clone, Serialize, Deserialize)]
struct Behind {
    after: Seq,
    /// Lets the index find them.
    subject: Option<String>,
}

impl DeliveryProgress {
    pub(super) fn starting_after(seq: Seq) -> Self {
        Self { exists: true, through: seq, ..Self::default() }
    }

    pub(super) fn through(&self) -> Seq {
        self.through
    }

    /// No fact up to here is owed that is not listed.
    pub(super) fn listed_through(&self) -> Seq {
        self.behind.values().map(|behind| behind.after).fold(self.through, Seq::min)
    }

    /// Every fact of the log up to here is done.
    pub(super) fn cursor(&self) -> Seq {
        let first_listed = self.owed.keys().find_map(|id| id.seq());
        self.listed_through().min(first_listed.map_or(Seq::MAX, |seq| seq - 1))
    }

    pub(super) fn has_listed(&self) -> bool {
        !self.owed.is_empty()
    }

    /// The listed facts of the log.
    pub(super) fn listed_count(&self) -> usize {
        self.owed.range(FactId::of_seq(0)..).count()
    }

    /// Whether a wanted fact is owed without being listed.
    pub(super) fn owes_unlisted(&self, seq: Seq, subject: Option<&str>) -> bool {
        let behind = || self.behind.get(&self.lane(subject)?);
        seq > self.through || behind().is_some_and(|behind| seq > behind.after)
    }

    /// Whether a wanted entry of the log has yet to be delivered.
    pub(super) fn owes(&self, seq: Seq, subject: Option<&str>) -> bool {
        self.owed.contains_key(&FactId::of_seq(seq)) || self.owes_unlisted(seq, subject)
    }

    /// The listed fact of this seq.
    pub(super) fn find(&self, seq: Seq) -> Option<FactId> {
        self.owed.iter().find(|(id, owed)| owed.seq.or(id.seq()) == Some(seq)).map(|(id, _)| *id)
    }

    /// Those of the lanes that are behind.
    pub(super) fn subjects(&self) -> impl Iterator<Item = &String> {
        self.behind.values().filter_map(|behind| behind.subject.as_ref())
    }

    /// Their lanes are then found by hash alone. Returns whether there were any.
    pub(super) fn forget_subjects(&mut self, subjects: &[String]) -> bool {
        let forgotten = self
            .behind
            .values_mut()
            .filter_map(|behind| behind.subject.take_if(|subject| subjects.contains(subject)));
        forgotten.count() > 0
    }

    pub(super) fn remove(&mut self, id: FactId) {
        self.owed.remove(&id);
    }

    fn lane(&self, subject: Option<&str>) -> Option<Lane> {
        match self.order {
            DeliveryOrder::Log => Some(0),
            DeliveryOrder::Subject => subject.map(lane_of),
            DeliveryOrder::Any => None,
        }
    }

    /// After a change of order it goes on from its cursor, and may repeat later facts.
    pub(super) fn set_order(&mut self, order: DeliveryOrder) {
        if order != self.order {
            self.restart_after(self.cursor());
            self.order = order;
        }
    }

    pub(super) fn seek(&mut self, after: Seq) {
        self.restart_after(after);
        self.paused_until = None;
    }

    /// Takes note that the subscriber wants no entry after `after` and up to `through`.
    pub(super) fn skip_unwanted(&mut self, after: Seq, through: Seq) {
        if self.through == after {
            self.through = through;
        }
    }

    /// Keeps a restored subscriber within a log that has lost its end.
    pub fn limit_to(&mut self, head: Seq) {
        if self.through > head {
            self.restart_after(self.cursor().min(head));
        }
    }

    fn restart_after(&mut self, seq: Seq) {
        self.through = seq;
        self.owed.clear();
        self.behind.clear();
        self.pulled_at.clear();
    }
}
