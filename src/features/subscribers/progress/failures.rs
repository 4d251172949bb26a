//! Decides what follows a failed attempt: a pause, a smaller batch, or parking the fact.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Behind, DeliveryProgress, Lane, LoanId, Owed, reads::short_subject};
use crate::{
    config::{DeliveryOrder, RetryPolicy},
    features::dead_letters::{Parking, Reason},
};

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// The longest pause is this many times the shortest that the same failure can get.
const JITTER: f64 = 1.2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blame {
    /// The receiver has an outage. The fact is retried without limit, and spends no retries.
    Receiver,
    /// The fault may be the receiver's or the fact's. The fact spends no retries, but a batch is
    /// split, and a fact that still fails alone after `Limits::park_after` is parked.
    Unclear,
    /// The receiver rejected the content. A batch is split, and a fact that fails alone spends a
    /// retry.
    Fact,
    /// The fact can never be sent. A batch is split, and a fact that fails alone is parked at once.
    Invalid,
    /// A worker has given the facts back.
    Nack,
    /// A worker has asked for the facts to be parked.
    Rejected,
    /// A worker has not answered in time.
    AckTimeout,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub blame: Blame,
    /// The cause is in our own words, and never quotes a fact.
    pub cause: String,
    /// What the worker or the receiver has said. It may quote a fact, so it is kept only where an
    /// erasure removes it: in the delivery log and in the fact's dead letter.
    pub quote: Option<String>,
    pub retry_after: Option<Duration>,
}

/// When a failing fact is parked.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Without this setting, workers' failures use up no retries, and `park_after` applies to them.
    pub retry: Option<RetryPolicy>,
    pub park_after: Duration,
}

/// A fact that has come back without a failure, as after a delay, has these too, with a `count` of 0.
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
    /// When the time that `park_after` allows has begun.
    unclear_since: Option<Timestamp>,
    /// Whether a worker has chosen `not_before`, so that new settings must not bring it forward.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_delayed: bool,
}

impl Failure {
    pub fn new(blame: Blame, cause: impl Into<String>) -> Self {
        Self { blame, cause: cause.into(), quote: None, retry_after: None }
    }

    /// The pause after this many failures in a row.
    pub fn pause_after(count: u32) -> Duration {
        let doubled = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(count.saturating_sub(1)));
        with_jitter(doubled, MAX_PAUSE)
    }
}

/// Spreads retries that would fall together. The result is at least `pause`, unless that is near `max`.
fn with_jitter(pause: Duration, max: Duration) -> Duration {
    let longest = pause.min(max).mul_f64(JITTER).min(max);
    longest.div_f64(1.0 + (JITTER - 1.0) * fastrand::f64())
}

impl Owed {
    pub(super) fn failed(&self) -> Option<&Failures> {
        self.failures.as_ref().filter(|failures| failures.count > 0)
    }

    /// Ends the fact's loan, and returns the fact's subject if that is at hand.
    fn take_back(&mut self, failures: Failures) -> Option<String> {
        (self.loan, self.failures) = (None, Some(failures));
        self.returns = Some(self.returns.unwrap_or(0).saturating_add(1));
        self.fact.take().and_then(|fact| short_subject(fact.subject.as_deref()))
    }
}

impl Failures {
    /// Counts the failure of a batch of `batch` facts. Returns the pause before the next attempt,
    /// or the reason to park the fact. Only a fact that has failed alone is parked, unless a
    /// worker asks for it.
    fn count(
        &mut self,
        failure: &Failure,
        batch: usize,
        limits: Limits,
        now: Timestamp,
    ) -> Result<Duration, Parking> {
        (self.count, self.is_delayed) = (self.count.saturating_add(1), false);
        self.attempts += u32::from(
            failure.blame == Blame::Rejected || (batch == 1 && failure.blame != Blame::Receiver),
        );
        let (attempts, backoff) = (self.attempts, Failure::pause_after(self.count));
        let park = |reason, error| Parking { reason, error, attempts };
        // After a first failure the worker has most likely just been stopped, so the next worker
        // gets the same batch, unsplit.
        let is_from_worker = matches!(failure.blame, Blame::Nack | Blame::AckTimeout);
        let stays_whole = failure.blame == Blame::Receiver || (is_from_worker && self.count == 1);
        self.max_batch = if stays_whole { batch } else { batch.div_ceil(2) };

        let exhausted = || park(Reason::RetriesExhausted, failure.cause.clone());
        let is_timed =
            failure.blame == Blame::Unclear || (is_from_worker && limits.retry.is_none());
        let pause = match failure.blame {
            Blame::Receiver => backoff,
            Blame::Rejected => return Err(park(Reason::Rejected, failure.cause.clone())),
            Blame::Unclear if batch > 1 => backoff,
            Blame::Nack if batch > 1 && !stays_whole => FIRST_PAUSE,
            _ if batch > 1 => Duration::ZERO,
            Blame::Invalid => return Err(park(Reason::Invalid, failure.cause.clone())),
            _ if is_timed => {
                let since = *self.unclear_since.get_or_insert(now);
                if now.duration_since(since).unsigned_abs() >= limits.park_after {
                    return Err(exhausted());
                }
                backoff
            }
            _ => {
                self.retries_spent += 1;
                let delay = limits.retry.unwrap_or_default().delay_after(self.retries_spent);
                with_jitter(delay.ok_or_else(exhausted)?, RetryPolicy::MAX_DELAY)
            }
        };
        // After an ack timeout, the fact has already waited long enough.
        Ok(if failure.blame == Blame::AckTimeout { Duration::ZERO } else { pause })
    }
}

impl DeliveryProgress {
    /// Records the failure of a loan, and makes its facts wait for their next attempt. If they must
    /// be parked, the reason is returned instead, and they stay on loan until the caller has parked
    /// them and called `finish`.
    pub fn fail(
        &mut self,
        loan: LoanId,
        failure: &Failure,
        limits: Limits,
        now: Timestamp,
    ) -> Option<Parking> {
        self.last_error = Some((now, failure.cause.clone()));
        if let Some(pause) = failure.retry_after {
            self.paused_until = self.paused_until.max(now.checked_add(pause).ok());
        }
        let lent: Vec<_> = self.owed.values().filter(|owed| owed.loan == Some(loan)).collect();
        let mut failures = lent.first()?.failures.clone().unwrap_or_default();
        let counted = lent.iter().filter(|owed| !owed.is_notice).count();
        let was_failing = self.is_failing();
        self.trouble.note_failure(was_failing, counted > 0, now);
        let pause = match failures.count(failure, lent.len(), limits, now) {
            Ok(pause) => pause,
            Err(parking) => {
                self.trouble.note_parked(counted as u64, now);
                return Some(parking);
            }
        };
        failures.not_before = now.checked_add(pause).unwrap_or(now);
        self.take_back(loan, |_| failures.clone());
        None
    }

    /// Makes the facts of a loan wait until `not_before`, which counts as no failure. The time that
    /// `park_after` allows starts again.
    pub fn delay(&mut self, loan: LoanId, not_before: Timestamp) {
        let wait = |earlier: Option<Failures>| Failures {
            not_before,
            unclear_since: None,
            is_delayed: true,
            ..earlier.unwrap_or_default()
        };
        self.take_back(loan, wait);
    }

    fn take_back(&mut self, loan: LoanId, next: impl Fn(Option<Failures>) -> Failures) {
        let mut subjects = HashMap::new();
        for owed in self.owed.values_mut().filter(|owed| owed.loan == Some(loan)) {
            let failures = next(owed.failures.take());
            let subject = owed.take_back(failures);
            subjects.extend(owed.lane.map(|lane| (lane, subject)));
        }
        self.pulled_at.remove(&loan);
        if self.order == DeliveryOrder::Subject {
            self.unlist_followers(subjects);
        }
    }

    /// Unlists the untried facts at the end of these lanes, and marks the lanes as behind. This
    /// makes room in `owed` for other lanes.
    fn unlist_followers(&mut self, mut subjects: HashMap<Lane, Option<String>>) {
        let mut unlisted = Vec::new();
        for (id, owed) in self.owed.iter().rev() {
            let Some((seq, lane)) = id.seq().zip(owed.lane) else { continue };
            if owed.failures.is_some() || owed.loan.is_some() {
                subjects.remove(&lane);
            } else if let Some(subject) = subjects.get(&lane) {
                self.behind.insert(lane, Behind { after: seq - 1, subject: subject.clone() });
                unlisted.push(*id);
            }
        }
        unlisted.into_iter().for_each(|id| self.remove(id));
    }

    pub fn is_failing(&self) -> bool {
        self.owed.values().filter_map(Owed::failed).any(|failures| !failures.is_delayed)
    }

    /// Ends every pause, once for each new value of the definition's `retry_asked_at`. The failure
    /// counts are kept.
    pub fn retry_if_asked(&mut self, asked_at: Option<Timestamp>, now: Timestamp) {
        if asked_at.is_none() || std::mem::replace(&mut self.retried_for, asked_at) == asked_at {
            return;
        }
        self.paused_until = None;
        let all = self.owed.values_mut().filter_map(|owed| owed.failures.as_mut());
        for failures in all.filter(|failures| !failures.is_delayed) {
            failures.not_before = failures.not_before.min(now);
        }
    }
}
