//! What follows a failed attempt.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Behind, DeliveryProgress, LoanId, reads::short_subject};
use crate::{
    config::{DeliveryOrder, RetryPolicy},
    features::dead_letters::{Parking, Reason},
};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// For how long a fact is tried while it is unclear whose fault it is.
const UNCLEAR_PERIOD: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    /// An outage. It is waited out, and costs the fact nothing.
    Receiver,
    /// Waited out as an outage is, but only for a day.
    Unclear,
    /// The fact spends a retry. A batch is split first.
    Fact,
    /// The fact can never be sent. A batch is split first.
    Invalid,
    /// A worker has given the facts back.
    Nack,
    /// A worker has not answered in time.
    AckTimeout,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub blame: Blame,
    pub cause: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Failures {
    pub not_before: Timestamp,
    pub max_batch: usize,
    /// All of them, from which the pause follows.
    count: u32,
    /// Those that were of this fact alone, and no outage.
    attempts: u32,
    retries_spent: u32,
    unclear_since: Option<Timestamp>,
}

impl Failure {
    pub fn new(blame: Blame, cause: impl Into<String>) -> Self {
        Self { blame, cause: cause.into(), retry_after: None }
    }

    /// The pause after this many failures in a row.
    pub fn pause_after(count: u32) -> Duration {
        FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(count.saturating_sub(1))).min(MAX_PAUSE)
    }
}

impl Failures {
    /// Counts a failure of `batch` facts together. Returns the pause before the next attempt, or
    /// why there is none. Only a fact that has failed alone is ever parked.
    fn count(
        &mut self,
        failure: &Failure,
        batch: usize,
        retry: RetryPolicy,
        now: Timestamp,
    ) -> Result<Duration, Parking> {
        self.count = self.count.saturating_add(1);
        self.attempts += u32::from(batch == 1 && failure.blame != Blame::Receiver);
        let (attempts, backoff) = (self.attempts, Failure::pause_after(self.count));
        let park = |reason, error| Parking { reason, error, attempts };
        // A worker that fails once has most likely just been stopped, and the next gets the same.
        let is_from_worker = matches!(failure.blame, Blame::Nack | Blame::AckTimeout);
        let stays_whole = failure.blame == Blame::Receiver || (is_from_worker && self.count == 1);
        self.max_batch = if stays_whole { batch } else { batch.div_ceil(2) };

        match failure.blame {
            Blame::Receiver => Ok(backoff),
            Blame::Unclear => {
                let since = *self.unclear_since.get_or_insert(now);
                if batch == 1 && now.duration_since(since).unsigned_abs() >= UNCLEAR_PERIOD {
                    let error = format!("{}, for 24 hours", failure.cause);
                    return Err(park(Reason::RetriesExhausted, error));
                }
                Ok(backoff)
            }
            Blame::Nack if batch > 1 && !stays_whole => Ok(FIRST_PAUSE),
            _ if batch > 1 => Ok(Duration::ZERO),
            Blame::Invalid => Err(park(Reason::Invalid, failure.cause.clone())),
            Blame::Fact | Blame::Nack | Blame::AckTimeout => {
                self.retries_spent += 1;
                let delay = retry.delay_after(self.retries_spent);
                let delay =
                    delay.ok_or_else(|| park(Reason::RetriesExhausted, failure.cause.clone()))?;
                // The timeout has been its pause.
                Ok(if failure.blame == Blame::AckTimeout { Duration::ZERO } else { delay })
            }
        }
    }
}

impl DeliveryProgress {
    /// If the loan's one fact is to be parked, it stays on loan until the caller has done that and
    /// has finished the loan.
    pub fn fail(
        &mut self,
        loan: LoanId,
        failure: &Failure,
        retry: RetryPolicy,
        now: Timestamp,
    ) -> Option<Parking> {
        self.last_error = Some((now, failure.cause.clone()));
        if let Some(pause) = failure.retry_after {
            self.paused_until = self.paused_until.max(now.checked_add(pause).ok());
        }
        let mut lent: Vec<_> =
            self.owed.values_mut().filter(|owed| owed.loan == Some(loan)).collect();
        let mut failures = lent.first()?.failures.clone().unwrap_or_default();
        let pause = match failures.count(failure, lent.len(), retry, now) {
            Ok(pause) => pause,
            Err(parking) => return Some(parking),
        };
        failures.not_before = now.checked_add(pause).unwrap_or(now);

        let mut subjects = HashMap::new();
        for owed in &mut lent {
            let subject = owed.fact.take().and_then(|fact| short_subject(fact.subject.as_deref()));
            subjects.extend(owed.lane.map(|lane| (lane, subject)));
            (owed.loan, owed.failures) = (None, Some(failures.clone()));
        }
        self.pulled_at.remove(&loan);
        if self.order == DeliveryOrder::Subject {
            self.unlist_followers(subjects);
        }
        None
    }

    /// What waits behind a fact that has failed leaves the list, to make room for other lanes.
    fn unlist_followers(&mut self, subjects: HashMap<super::Lane, Option<String>>) {
        let mut unlisted = HashMap::new();
        self.owed.retain(|id, owed| match (id.seq(), owed.lane) {
            (Some(seq), Some(lane)) if owed.failures.is_none() && subjects.contains_key(&lane) => {
                unlisted.entry(lane).or_insert(seq - 1);
                false
            }
            _ => true,
        });
        for (lane, subject) in subjects {
            if let Some(after) = unlisted.remove(&lane) {
                self.behind.insert(lane, Behind { after, subject });
            }
        }
    }

    pub fn is_failing(&self) -> bool {
        self.owed.values().any(|owed| owed.failures.is_some())
    }

    /// Ends every pause, once for each request in the subscriber's definition. The counts stay.
    pub fn retry_if_asked(&mut self, asked_at: Option<Timestamp>, now: Timestamp) {
        if asked_at.is_none() || std::mem::replace(&mut self.retried_for, asked_at) == asked_at {
            return;
        }
        self.paused_until = None;
        for failures in self.owed.values_mut().filter_map(|owed| owed.failures.as_mut()) {
            failures.not_before = failures.not_before.min(now);
        }
    }
}
