//! Which facts may go next.

use std::{collections::HashSet, sync::Arc};

use jiff::Timestamp;

use super::{DeliveryProgress, FactId, Lane, LoanId, Outgoing, Owed};
use crate::event::Seq;

/// A batch ends with the fact that takes it past this.
const MAX_BATCH_BYTES: usize = 2 << 20;

pub struct Batch {
    pub loan: LoanId,
    pub first: FactId,
    pub facts: Vec<Arc<Outgoing>>,
    pub is_first_attempt: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Choice {
    Oldest,
    /// While nothing gets through, a fact that has not been tried, or else the one that has waited
    /// longest. So one fact that the receiver cannot take does not look like an outage for ever.
    TakingTurns,
}

impl Owed {
    /// Facts that failed together have the same, and those that have not been tried have none.
    fn not_before(&self) -> Option<Timestamp> {
        self.failures.as_ref().map(|failures| failures.not_before)
    }
}

impl DeliveryProgress {
    fn lanes_on_loan(&self) -> HashSet<Lane> {
        self.owed.values().filter(|owed| owed.loan.is_some()).filter_map(|owed| owed.lane).collect()
    }

    /// The first fact of each lane that is not on loan, and the facts without a lane.
    fn heads(&self) -> impl Iterator<Item = &Owed> {
        let mut seen = self.lanes_on_loan();
        let free = self.owed.values().filter(|owed| owed.loan.is_none());
        free.filter(move |owed| owed.lane.is_none_or(|lane| seen.insert(lane)))
    }

    /// Up to `limit` facts that may go now, oldest first. Facts that have failed go only with those
    /// that they failed with, so that they cannot bring others down.
    pub fn next_batch(&self, limit: usize, choice: Choice, now: Timestamp) -> Vec<FactId> {
        let mut due = self.heads().filter(|head| head.not_before().is_none_or(|at| at <= now));
        let chosen = match choice {
            _ if self.paused_until.is_some_and(|until| until > now) => None,
            Choice::Oldest => due.next(),
            Choice::TakingTurns => due.min_by_key(|head| head.not_before()),
        };
        let Some(chosen) = chosen else { return Vec::new() };
        let limit =
            chosen.failures.as_ref().map_or(limit, |failures| failures.max_batch.min(limit));

        let (mut blocked, mut batch) = (self.lanes_on_loan(), Vec::new());
        for (id, owed) in self.owed.iter().filter(|(_, owed)| owed.loan.is_none()) {
            if owed.not_before() != chosen.not_before() {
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

    /// When something that is waiting may go. It may be in the past.
    pub fn next_attempt_at(&self) -> Option<Timestamp> {
        self.heads().map(Owed::not_before).min()?.max(self.paused_until)
    }

    pub fn is_in_memory(&self, id: FactId) -> bool {
        self.owed.get(&id).is_some_and(|owed| owed.fact.is_some())
    }

    /// Lends the first of `ids`, as far as they are in memory. `None` if the very first is not.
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

    /// The facts of a loan, each with its seq.
    pub fn lent(&self, loan: LoanId) -> Vec<(FactId, Seq)> {
        let lent = self.owed.iter().filter(|(_, owed)| owed.loan == Some(loan));
        lent.filter_map(|(id, owed)| Some((*id, owed.seq.or(id.seq())?))).collect()
    }

    /// Its facts are done: delivered, or parked.
    pub fn finish(&mut self, loan: LoanId) {
        self.owed.retain(|_, owed| owed.loan != Some(loan));
        self.pulled_at.remove(&loan);
    }

    /// For requests that will never be answered. They count as no attempt.
    pub fn cancel_loans(&mut self) {
        self.owed.values_mut().for_each(|owed| owed.loan = None);
        self.pulled_at.clear();
    }

    pub fn drop_facts_from_memory(&mut self) {
        self.owed.values_mut().for_each(|owed| owed.fact = None);
    }
}
