//! Tracks the facts that a subscriber is still owed. This module does no I/O: the caller makes the
//! reads that the progress asks for, and reports how each attempt ended.
//!
//! The subscriber has read the log up to `through`. Each wanted fact up to that seq is either done,
//! or "listed" (it has an item in `owed`), or in a lane that is `behind`. So a stuck subject costs
//! one listed fact and one seq, however many more of its facts arrive, and nothing is copied.

mod batches;
mod failures;
mod reads;
mod receipts;
#[cfg(test)]
mod tests;
mod trouble;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::fact::{Lane, Outgoing, lane_of};
use crate::{config::DeliveryOrder, event::Seq, storage::state};
pub(super) use batches::{Batch, Choice};
use failures::Failures;
pub(super) use failures::{Blame, Failure, Limits};
pub(super) use reads::{Demand, Fetched, Page, Read};
use receipts::Receipt;
pub(super) use receipts::{Answer, Refused};
pub(super) use trouble::{Notice, Trouble};

/// Identifies a fact of the log by its seq, or a resent fact by its position in the resend list.
/// The ids of resent facts are negative, so those facts sort first and are sent first.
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

    /// Returns the fact's position in the resend list, or `None` for a fact of the log.
    pub fn position(self) -> Option<u64> {
        (self.0 < 0).then(|| self.0.abs_diff(i64::MIN))
    }
}

/// Names the facts of one request, or those that one worker has pulled.
pub(super) type LoanId = u64;

/// A subscriber's progress. The default value, in which `exists` is false, stands for a deleted
/// subscriber. The serialised form is part of the stored format.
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
    /// When each of the workers' open loans was pulled.
    pub(super) pulled_at: BTreeMap<LoanId, Timestamp>,
    /// The latest loans that a worker has ended other than by a nack of the whole loan. They are
    /// kept so that the worker may repeat a request whose answer was lost.
    acked: VecDeque<LoanId>,
    /// What workers have said about parts of the open loans and of those in `acked`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    receipts: BTreeMap<LoanId, Receipt>,
    /// No fact is lent before this time.
    pub(super) paused_until: Option<Timestamp>,
    /// A webhook's `rate` allows no request before this time. Nothing that ends a pause moves it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next_slot: Option<Timestamp>,
    pub(super) last_error: Option<(Timestamp, String)>,
    /// The definition's `retry_asked_at` when `retry_if_asked` last ended all pauses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    retried_for: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Trouble::is_default")]
    pub(super) trouble: Trouble,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) missed: Option<Missed>,
}

/// Retention has taken the facts in this range that a webhook was owed, while Throughline had that
/// webhook disabled.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Missed {
    pub from: u64,
    pub to: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Owed {
    /// The facts of one lane go in order. A fact without a lane may go in any order.
    #[serde(skip_serializing_if = "Option::is_none")]
    lane: Option<Lane>,
    #[serde(skip_serializing_if = "Option::is_none")]
    loan: Option<LoanId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failures: Option<Failures>,
    /// How often the fact has been lent and has come back.
    #[serde(skip_serializing_if = "Option::is_none")]
    returns: Option<u32>,
    /// The entry's seq. It is set only for a resent fact, because that fact's id is a position in
    /// the resend list.
    #[serde(skip_serializing_if = "Option::is_none")]
    seq: Option<Seq>,
    /// Whether the fact tells of a subscriber's trouble. Its failures cause no further such event.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_notice: bool,
    /// The cached fact. It may be dropped at any time, and is then read again.
    #[serde(skip)]
    fact: Option<Arc<Outgoing>>,
}

/// A lane that is behind: its facts after the seq `after` are owed, but are not listed.
#[derive(Clone, Serialize, Deserialize)]
struct Behind {
    after: Seq,
    /// The subject lets the index find the lane's facts. It is `None` if it is too long to store,
    /// unknown or erased, and the log is then scanned for the lane's hash.
    subject: Option<String>,
}

impl DeliveryProgress {
    pub(super) fn starting_after(seq: Seq) -> Self {
        Self { exists: true, through: seq, ..Self::default() }
    }

    pub(super) fn through(&self) -> Seq {
        self.through
    }

    /// Returns the seq up to which every owed fact is listed.
    pub(super) fn listed_through(&self) -> Seq {
        self.behind.values().map(|behind| behind.after).fold(self.through, Seq::min)
    }

    /// Returns the seq up to which every fact of the log is done.
    pub(super) fn cursor(&self) -> Seq {
        let first_listed = self.owed.keys().find_map(|id| id.seq());
        self.listed_through().min(first_listed.map_or(Seq::MAX, |seq| seq - 1))
    }

    pub(super) fn has_listed(&self) -> bool {
        !self.owed.is_empty()
    }

    /// Returns the number of the fact's present or next attempt, from 1.
    pub(super) fn attempt(&self, id: FactId) -> u32 {
        self.owed.get(&id).and_then(|owed| owed.returns).unwrap_or(0).saturating_add(1)
    }

    /// Counts the listed facts of the log. Resent facts are not counted.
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

    /// Finds the listed fact that has this seq. A resent fact is found before the log's fact.
    pub(super) fn find(&self, seq: Seq) -> Option<FactId> {
        self.owed.iter().find(|(id, owed)| owed.seq_of(**id) == seq).map(|(id, _)| *id)
    }

    /// Returns the stored subjects of the lanes that are behind.
    pub(super) fn subjects(&self) -> impl Iterator<Item = &String> {
        self.behind.values().filter_map(|behind| behind.subject.as_ref())
    }

    /// Removes these subjects from the lanes that are behind, for an erasure. The facts of those
    /// lanes are then found by hash alone. Returns whether any subject was removed.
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

    /// If the order changes, the subscriber restarts from its cursor, and may repeat facts that it
    /// has delivered beyond the cursor.
    pub(super) fn set_order(&mut self, order: DeliveryOrder) {
        if order != self.order {
            self.restart_after(self.cursor());
            self.order = order;
        }
    }

    pub(super) fn seek(&mut self, after: Seq) {
        self.restart_after(after);
        (self.paused_until, self.missed) = (None, None);
    }

    /// Widens `missed`, or replaces a range that the subscriber has since gone past. Returns whether
    /// that has changed anything.
    pub(super) fn miss(&mut self, Missed { from, to }: Missed) -> bool {
        let earlier = self.missed.filter(|earlier| earlier.to > self.cursor());
        let missed = earlier.map_or(Missed { from, to }, |earlier| Missed {
            from: earlier.from.min(from),
            to: earlier.to.max(to),
        });
        self.missed.replace(missed) != Some(missed)
    }

    /// Moves past the entries after `after` and up to `through`, none of which the subscriber
    /// wants. Nothing changes unless the log has been read exactly up to `after`.
    pub(super) fn skip_unwanted(&mut self, after: Seq, through: Seq) {
        if self.through == after {
            self.through = through;
        }
    }

    /// Moves the progress back to `head` or earlier, if a restored log has lost its end.
    pub fn limit_to(&mut self, head: Seq) {
        if self.through > head {
            self.restart_after(self.cursor().min(head));
        }
    }

    /// A worker may hold the receipt of a loan that is newer than a restored backup. Its number must
    /// not be used again, or that worker's ack would count for other facts. So the numbers go on from
    /// the time in microseconds.
    pub(super) fn skip_lost_loans(&mut self) {
        self.last_loan = self.last_loan.max(state::latest());
    }

    fn restart_after(&mut self, seq: Seq) {
        self.through = seq;
        self.owed.clear();
        self.behind.clear();
        self.pulled_at.clear();
    }
}
