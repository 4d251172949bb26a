//! Decides what follows a failed attempt: a pause, a smaller batch, or parking the fact.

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
    /// The receiver has an outage. The fact is retried without limit, and spends no retries.
    Receiver,
    /// The fault may be the receiver's or the fact's. The fact spends no retries, but a batch is
    /// split, and a fact that still fails alone after `UNCLEAR_PERIOD` is parked.
    Unclear,
    /// The receiver rejected the content. A batch is split, and a fact that fails alone spends a
    /// retry.
    Fact,
    /// The fact can never be sent. A batch is split, and a fact that fails alone is parked at once.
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
    /// The number of all failures, which sets the length of the backoff.
    count: u32,
    /// The number of failures in which this fact was sent alone, not counting outages.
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
    /// Counts the failure of a batch of `batch` facts. Returns the pause before the next attempt,
    /// or the reason to park the fact. Only a fact that has failed alone is ever parked.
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
        // After a first failure the worker has most likely just been stopped, so the next worker
        // gets the same batch, unsplit.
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
                // After an ack timeout, the fact has already waited long enough.
                Ok(if failure.blame == Blame::AckTimeout { Duration::ZERO } else { delay })
            }
        }
    }
}

impl DeliveryProgress {
    /// Records the failure of a loan, and makes its facts wait for their next attempt. If the
    /// loan's only fact must be parked, the reason is returned instead, and the fact stays on loan
    /// until the caller has parked it and called `finish`.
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

    /// Unlists the facts that wait behind a failed fact in these lanes, and marks the lanes as
    /// behind. This makes room in `owed` for other lanes.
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

    /// Ends every pause, once for each new value of the definition's `retry_asked_at`. The failure
    /// counts are kept.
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
