//! Chooses the facts that go next, and tracks their loans.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};

use super::{DeliveryProgress, FactId, Lane, LoanId, Outgoing, Owed};
use crate::event::Seq;

/// A batch ends with the fact that brings its size to this many bytes or more.
const MAX_BATCH_BYTES: usize = 2 << 20;
const MAX_LATENESS: SignedDuration = SignedDuration::from_millis(5);

pub struct Batch {
    pub loan: LoanId,
    pub first: FactId,
    pub facts: Vec<Arc<Outgoing>>,
    pub is_first_attempt: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Oldest,
    /// Prefers an untried fact, or else the fact that has been due the longest. A webhook uses this
    /// choice while no request succeeds, so that one fact that the receiver cannot take does not
    /// look like an outage for ever.
    TakingTurns,
}

impl Owed {
    /// Returns the entry's seq, given this fact's id. A resent fact stores its seq, and the id of any
    /// other fact is its seq.
    pub(super) fn seq_of(&self, id: FactId) -> Seq {
        self.seq.or(id.seq()).unwrap_or_default()
    }

    /// Returns the earliest time of the next attempt, or `None` for an untried fact.
    fn not_before(&self) -> Option<Timestamp> {
        self.failures.as_ref().map(|failures| failures.not_before)
    }

    fn is_due(&self, now: Timestamp) -> bool {
        self.not_before().is_none_or(|at| at <= now)
    }

    /// Facts that failed together have the same time for their next attempt, which therefore names
    /// their group. All facts that have not failed are in the group `None`.
    fn group(&self) -> Option<Timestamp> {
        self.failed().map(|failures| failures.not_before)
    }
}

impl DeliveryProgress {
    fn lanes_on_loan(&self) -> HashSet<Lane> {
        self.owed.values().filter(|owed| owed.loan.is_some()).filter_map(|owed| owed.lane).collect()
    }

    fn closed_until(&self) -> Option<Timestamp> {
        self.paused_until.max(self.next_slot)
    }

    /// The first fact of each lane that is not on loan, and the facts without a lane.
    fn heads(&self) -> impl Iterator<Item = &Owed> {
        let mut seen = self.lanes_on_loan();
        let free = self.owed.values().filter(|owed| owed.loan.is_none());
        free.filter(move |owed| owed.lane.is_none_or(|lane| seen.insert(lane)))
    }

    /// Returns up to `limit` facts that may go now, oldest first. A failed fact goes only with the
    /// facts that it failed with, so that it cannot make other facts fail.
    pub fn next_batch(&self, limit: usize, choice: Choice, now: Timestamp) -> Vec<FactId> {
        let mut due = self.heads().filter(|head| head.is_due(now));
        let chosen = match choice {
            _ if self.closed_until() > Some(now) => None,
            Choice::Oldest => due.next(),
            Choice::TakingTurns => due.min_by_key(|head| head.not_before()),
        };
        let Some(chosen) = chosen else { return Vec::new() };
        let limit = chosen.failed().map_or(limit, |failures| failures.max_batch.min(limit));

        let (mut blocked, mut batch) = (self.lanes_on_loan(), Vec::new());
        for (id, owed) in self.owed.iter().filter(|(_, owed)| owed.loan.is_none()) {
            if owed.group() != chosen.group() || !owed.is_due(now) {
                blocked.extend(owed.lane);
            } else if owed.lane.is_none_or(|lane| !blocked.contains(&lane)) {
                batch.push(*id);
                if batch.len() == limit {
                    break;
                }
            }
        }
        batch
    }

    /// Returns the earliest time at which a waiting fact may go, which may be in the past. Returns
    /// `None` if no fact waits, or if an untried fact may go and no pause is set.
    pub fn next_attempt_at(&self) -> Option<Timestamp> {
        self.heads().map(Owed::not_before).min()?.max(self.closed_until())
    }

    pub fn is_in_memory(&self, id: FactId) -> bool {
        self.owed.get(&id).is_some_and(|owed| owed.fact.is_some())
    }

    /// Lends the longest prefix of `ids` that is in memory, up to `MAX_BATCH_BYTES`. Returns `None`
    /// if the first fact is not in memory.
    pub fn lend(&mut self, ids: &[FactId]) -> Option<Batch> {
        let first = ids.first().copied().filter(|first| self.is_in_memory(*first))?;
        let is_first_attempt = self.owed.get(&first)?.failures.is_none();
        self.last_loan += 1;
        let (mut facts, mut bytes) = (Vec::with_capacity(ids.len()), 0);
        for id in ids {
            let Some(owed) = self.owed.get_mut(id).filter(|_| bytes < MAX_BATCH_BYTES) else {
                break;
            };
            let Some(fact) = owed.fact.clone() else { break };
            owed.loan = Some(self.last_loan);
            bytes += fact.json.len();
            facts.push(fact);
        }
        Some(Batch { loan: self.last_loan, first, facts, is_first_attempt })
    }

    /// Takes note that a request starts at `now`, and lends nothing more until `spacing` has passed.
    /// A request that is only a little late leaves the next one its place, so that timers do not
    /// lower the rate.
    pub fn keep_spacing(&mut self, spacing: Duration, now: Timestamp) {
        let slot = self.next_slot.filter(|slot| now.duration_since(*slot) < MAX_LATENESS);
        self.next_slot = Some(slot.unwrap_or(now).checked_add(spacing).unwrap_or(Timestamp::MAX));
    }

    /// Brings the next request forward if the `rate` has been raised or removed.
    pub fn adopt_spacing(&mut self, spacing: Option<Duration>, now: Timestamp) {
        let latest = spacing.map(|spacing| now.checked_add(spacing).unwrap_or(Timestamp::MAX));
        self.next_slot = self.next_slot.min(latest);
    }

    /// The facts of a loan, each with its seq.
    pub fn lent(&self, loan: LoanId) -> Vec<(FactId, Seq)> {
        let lent = self.owed.iter().filter(|(_, owed)| owed.loan == Some(loan));
        lent.map(|(id, owed)| (*id, owed.seq_of(*id))).collect()
    }

    /// Ends a loan whose facts are done, which means delivered or parked.
    pub fn finish(&mut self, loan: LoanId) {
        self.owed.retain(|_, owed| owed.loan != Some(loan));
        self.pulled_at.remove(&loan);
    }

    /// Takes back all loans, for when their requests will never be answered. A cancelled loan does
    /// not count as an attempt.
    pub fn cancel_loans(&mut self) {
        self.owed.values_mut().for_each(|owed| owed.loan = None);
        self.pulled_at.clear();
    }

    pub fn drop_facts_from_memory(&mut self) {
        self.owed.values_mut().for_each(|owed| owed.fact = None);
    }
}
