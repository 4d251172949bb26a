//! Lets a worker answer for a part of its loan, and keeps the order of the lanes while it does.
//!
//! The facts that an answer names are split off into a loan of their own, which then ends as any
//! other loan does. The worker's loan stays open until it has no fact left.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{DeliveryProgress, FactId, LoanId};
use crate::event::Seq;

const REMEMBERED_ACKS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Answer {
    Ack,
    Nack,
}

/// Why an answer changes nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refused {
    /// The facts no longer belong to the loan.
    Expired,
    NotInLoan(Seq),
    /// The worker has already answered the opposite for this fact.
    Contradicted(Seq),
    /// An earlier fact of this fact's lane is not done.
    Overtakes(Seq),
}

/// The serialised form is part of the stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Receipt {
    extended_at: Option<Timestamp>,
    acked: Vec<Seq>,
    nacked: Vec<Seq>,
    /// The facts that were taken back because they must follow a nacked fact.
    held_up: Vec<Seq>,
}

impl Receipt {
    /// Checks an answer for a fact that the loan no longer has. Only a repeated answer passes.
    fn check_repeat(&self, answer: Answer, seq: Seq) -> Result<(), Refused> {
        let had = |seqs: &[Seq]| seqs.contains(&seq);
        match answer {
            Answer::Ack if had(&self.acked) => Ok(()),
            Answer::Ack if had(&self.held_up) => Err(Refused::Overtakes(seq)),
            Answer::Nack if had(&self.nacked) || had(&self.held_up) => Ok(()),
            _ if had(&self.acked) || had(&self.nacked) => Err(Refused::Contradicted(seq)),
            _ => Err(Refused::NotInLoan(seq)),
        }
    }
}

impl DeliveryProgress {
    /// Starts the ack timeout of a loan again.
    pub fn extend_loan(&mut self, loan: LoanId, now: Timestamp) -> Result<(), Refused> {
        self.pulled_at.get(&loan).ok_or(Refused::Expired)?;
        self.receipts.entry(loan).or_default().extended_at = Some(now);
        Ok(())
    }

    /// Returns each open loan, with the time at which it expires.
    pub fn expiries(&self, ack_timeout: Duration) -> impl Iterator<Item = (LoanId, Timestamp)> {
        self.pulled_at.iter().map(move |(loan, pulled_at)| {
            let extended_at = self.receipts.get(loan).and_then(|receipt| receipt.extended_at);
            let expiry = extended_at.unwrap_or(*pulled_at).checked_add(ack_timeout);
            (*loan, expiry.unwrap_or(Timestamp::MAX))
        })
    }

    /// Moves the facts that an answer names, or else all that are left, into a new loan. The caller
    /// must end that loan, and then call [`Self::note_answer`]. Returns `None` for a repeated answer.
    pub fn split_off(
        &mut self,
        loan: LoanId,
        answer: Answer,
        seqs: Option<&[Seq]>,
    ) -> Result<Option<LoanId>, Refused> {
        // A loan has a seq twice if that fact was also resent. Each mention then picks one of the two.
        let mut mentions = HashMap::<Seq, usize>::new();
        seqs.into_iter().flatten().for_each(|seq| *mentions.entry(*seq).or_default() += 1);
        let (mut picked, mut lanes_passed) = (Vec::new(), HashSet::new());
        for (id, owed) in self.owed.iter().filter(|(_, owed)| owed.loan == Some(loan)) {
            let seq = owed.seq_of(*id);
            let mention = mentions.get_mut(&seq).filter(|left| **left > 0).map(|left| *left -= 1);
            if seqs.is_some() && mention.is_none() {
                lanes_passed.extend(owed.lane);
            } else if answer == Answer::Ack
                && owed.lane.is_some_and(|lane| lanes_passed.contains(&lane))
            {
                return Err(Refused::Overtakes(seq));
            } else {
                picked.push((*id, seq));
            }
        }
        self.check_rest(loan, answer, seqs, &picked)?;
        if picked.is_empty() {
            return Ok(None);
        }

        if seqs.is_some() {
            let receipt = self.receipts.entry(loan).or_default();
            let answered =
                if answer == Answer::Ack { &mut receipt.acked } else { &mut receipt.nacked };
            answered.extend(picked.iter().map(|(_, seq)| seq));
        }
        Ok(Some(self.lend_anew(picked.into_iter().map(|(id, _)| id))))
    }

    /// Checks the part of an answer that is about facts which the loan does not have.
    fn check_rest(
        &self,
        loan: LoanId,
        answer: Answer,
        seqs: Option<&[Seq]>,
        picked: &[(FactId, Seq)],
    ) -> Result<(), Refused> {
        let (is_open, none) = (self.pulled_at.contains_key(&loan), Receipt::default());
        if !is_open && !self.acked.contains(&loan) {
            return Err(Refused::Expired);
        }
        let receipt = self.receipts.get(&loan).unwrap_or(&none);
        let Some(seqs) = seqs else {
            return match (answer, receipt.held_up.first()) {
                (Answer::Ack, Some(seq)) => Err(Refused::Overtakes(*seq)),
                (Answer::Nack, None) if !is_open => Err(Refused::Expired),
                _ => Ok(()),
            };
        };
        let mut rest: HashSet<Seq> = seqs.iter().copied().collect();
        picked.iter().for_each(|(_, seq)| _ = rest.remove(seq));
        rest.into_iter().try_for_each(|seq| match receipt.check_repeat(answer, seq) {
            // A loan that has ended no longer lists its acked facts.
            Err(Refused::NotInLoan(_)) if !is_open && answer == Answer::Ack => Ok(()),
            Err(Refused::NotInLoan(_)) if !is_open => Err(Refused::Expired),
            checked => checked,
        })
    }

    fn lend_anew(&mut self, ids: impl IntoIterator<Item = FactId>) -> LoanId {
        self.last_loan += 1;
        for id in ids {
            self.owed.entry(id).and_modify(|owed| owed.loan = Some(self.last_loan));
        }
        self.last_loan
    }

    /// Takes back the facts that must follow a fact that now waits, and closes the loan if it has no
    /// fact left. The receipt of a loan that is not `remembered` expires then.
    pub fn note_answer(&mut self, loan: LoanId, is_remembered: bool, now: Timestamp) {
        let (mut waiting_lanes, mut held_up, mut is_open) = (HashSet::new(), Vec::new(), false);
        let nacked = self.receipts.get(&loan).map_or(&[][..], |receipt| &receipt.nacked);
        for (id, owed) in &self.owed {
            if owed.loan != Some(loan) {
                let is_nacked = owed.failures.is_some() && nacked.contains(&owed.seq_of(*id));
                waiting_lanes.extend(owed.lane.filter(|_| is_nacked));
            } else if owed.lane.is_some_and(|lane| waiting_lanes.contains(&lane)) {
                held_up.push((*id, owed.seq_of(*id)));
            } else {
                is_open = true;
            }
        }
        if !held_up.is_empty() {
            let (ids, seqs): (Vec<_>, Vec<_>) = held_up.into_iter().unzip();
            self.receipts.entry(loan).or_default().held_up.extend(seqs);
            let followers = self.lend_anew(ids);
            self.delay(followers, now);
        }
        if !is_open {
            self.close(loan, is_remembered);
        }
    }

    fn close(&mut self, loan: LoanId, is_remembered: bool) {
        self.pulled_at.remove(&loan);
        if is_remembered {
            self.acked.push_front(loan);
            self.acked.truncate(REMEMBERED_ACKS);
        }
        let (open, acked) = (&self.pulled_at, &self.acked);
        self.receipts.entry(loan).and_modify(|receipt| receipt.acked.clear());
        self.receipts.retain(|loan, receipt| {
            open.contains_key(loan) || (acked.contains(loan) && !receipt.nacked.is_empty())
        });
    }
}
