//! Tracks for how long a subscriber has been failing, and which events about that are due.
//!
//! A notice is derived from stored values alone. So if a node dies after it has appended a notice and
//! before it has saved that it did, the next node appends the same event, and the log drops the repeat.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

const FAILING_AFTER: Duration = Duration::from_mins(1);
const PARKED_INTERVAL: SignedDuration = SignedDuration::from_mins(1);

/// The serialised form is part of the stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Trouble {
    /// The failures since the last success.
    streak: Option<Streak>,
    announced: Announced,
    recovered_at: Option<Timestamp>,
    /// The time of the last disabling that has been dealt with.
    disabled_at: Option<Timestamp>,
    /// The number of facts that have ever been parked, and how many of those have been announced.
    parked: u64,
    parked_announced: u64,
    /// When the first fact was parked that has not been announced.
    parked_since: Option<Timestamp>,
    parked_announced_at: Option<Timestamp>,
}

/// The state that the log's latest notice gives.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Announced {
    #[default]
    Healthy,
    Failing,
    Disabled,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Streak {
    since: Timestamp,
    last_at: Timestamp,
    /// The part of the time from `since` to `last_at` that counts as failing.
    length: Duration,
    /// This is false while only notices have failed.
    is_announceable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    Failing {
        since: Timestamp,
    },
    Recovered {
        since: Timestamp,
    },
    /// The webhook is not announced if only notices have failed.
    Disabled {
        since: Timestamp,
        is_announced: bool,
    },
    /// `earlier` is the number of parked facts that earlier notices have counted.
    Parked {
        since: Timestamp,
        earlier: u64,
        count: u64,
    },
}

impl Streak {
    /// The time since the last failure counts only if a fact has been failing throughout.
    fn length_at(&self, is_failing: bool, now: Timestamp) -> Duration {
        let gap = Duration::try_from(now.duration_since(self.last_at)).unwrap_or_default();
        if is_failing { self.length + gap } else { self.length }
    }
}

impl Trouble {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// `was_failing` says whether any fact was failing before this failure.
    pub(super) fn note_failure(
        &mut self,
        was_failing: bool,
        is_announceable: bool,
        now: Timestamp,
    ) {
        let first = Streak { since: now, last_at: now, length: Duration::ZERO, is_announceable };
        let streak = self.streak.get_or_insert(first);
        (streak.length, streak.last_at) = (streak.length_at(was_failing, now), now);
        streak.is_announceable |= is_announceable;
    }

    pub(super) fn note_parked(&mut self, count: u64, now: Timestamp) {
        self.parked += count;
        self.parked_since = self.parked_since.or((count > 0).then_some(now));
    }

    pub fn note_success(&mut self, now: Timestamp) {
        self.streak = None;
        self.recovered_at =
            self.recovered_at.or((self.announced != Announced::Healthy).then_some(now));
    }

    /// Keeps the time in which no pusher has run from counting as failing.
    pub fn resume(&mut self, now: Timestamp) {
        self.streak.iter_mut().for_each(|streak| streak.last_at = now);
    }

    /// Returns the streak that a `failing` notice could be about.
    fn unannounced_streak(&self) -> Option<Streak> {
        self.streak.filter(|streak| streak.is_announceable && self.announced != Announced::Failing)
    }

    /// Whether a notice is due, or will be within a minute with no further attempt.
    pub fn needs_watching(&self, is_failing: impl FnOnce() -> bool) -> bool {
        self.recovered_at.or(self.parked_since).is_some()
            || (self.unannounced_streak().is_some() && is_failing())
    }

    /// Returns for how long the subscriber has failed with no success.
    pub fn failed_for(&self, is_failing: bool, now: Timestamp) -> Duration {
        self.streak.map(|streak| streak.length_at(is_failing, now)).unwrap_or_default()
    }

    /// Returns the next notice that is due. `disabled_at` is from the subscriber's definition.
    pub fn next_notice(
        &self,
        is_failing: bool,
        disabled_at: Option<Timestamp>,
        now: Timestamp,
    ) -> Option<Notice> {
        let has_failed_long = self.failed_for(is_failing, now) >= FAILING_AFTER;
        let may_count_parked =
            self.parked_announced_at.is_none_or(|at| now.duration_since(at) >= PARKED_INTERVAL);
        if let Some(since) = self.recovered_at {
            Some(Notice::Recovered { since })
        } else if let Some(since) = disabled_at.filter(|at| Some(*at) != self.disabled_at) {
            Some(Notice::Disabled {
                since,
                is_announced: self.streak.is_none_or(|streak| streak.is_announceable),
            })
        } else if let Some(Streak { since, .. }) =
            self.unannounced_streak().filter(|_| has_failed_long)
        {
            Some(Notice::Failing { since })
        } else {
            let since = self.parked_since.filter(|_| may_count_parked)?;
            let (earlier, count) = (self.parked_announced, self.parked - self.parked_announced);
            Some(Notice::Parked { since, earlier, count })
        }
    }

    /// Takes note that the log has `notice`. Doing so twice changes nothing.
    pub fn note_announced(&mut self, notice: Notice, now: Timestamp) {
        match notice {
            Notice::Failing { since } => {
                self.announced = Announced::Failing;
                // A success may have come while the event was being appended.
                if self.streak.is_none_or(|streak| streak.since != since) {
                    self.recovered_at.get_or_insert(now);
                }
            }
            Notice::Recovered { since } if self.recovered_at == Some(since) => {
                (self.announced, self.recovered_at) = (Announced::Healthy, None);
            }
            // A webhook that is enabled again gets all of its `disable_after` anew.
            Notice::Disabled { since, is_announced } => {
                (self.disabled_at, self.streak) = (Some(since), None);
                if is_announced {
                    self.announced = Announced::Disabled;
                }
            }
            Notice::Parked { earlier, count, .. } if self.parked_announced == earlier => {
                (self.parked_announced, self.parked_announced_at) = (earlier + count, Some(now));
                self.parked_since = (self.parked > self.parked_announced).then_some(now);
            }
            Notice::Recovered { .. } | Notice::Parked { .. } => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(seconds).unwrap()
    }

    fn announce(trouble: &mut Trouble, seconds: i64) -> Vec<Notice> {
        let next = || {
            let notice = trouble.next_notice(true, None, at(seconds))?;
            trouble.note_announced(notice, at(seconds));
            trouble.note_announced(notice, at(seconds));
            Some(notice)
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_minute_with_no_success_is_announced_once_and_so_is_its_end() {
        let mut trouble = Trouble::default();
        trouble.note_failure(false, true, at(0));
        trouble.note_success(at(50));
        trouble.note_failure(false, true, at(55));
        assert_eq!(announce(&mut trouble, 114), []);
        assert_eq!(announce(&mut trouble, 115), [Notice::Failing { since: at(55) }]);
        assert!(announce(&mut trouble, 500).is_empty() && !trouble.needs_watching(|| true));
        trouble.note_success(at(600));
        trouble.note_success(at(601));
        assert_eq!(announce(&mut trouble, 602), [Notice::Recovered { since: at(600) }]);
        assert!(trouble.is_default());
    }

    #[test]
    fn failures_of_notices_and_times_without_attempts_announce_nothing() {
        let mut trouble = Trouble::default();
        trouble.note_failure(false, false, at(0));
        assert_eq!(announce(&mut trouble, 100), []);
        trouble.note_failure(false, true, at(600));
        assert_eq!(trouble.failed_for(true, at(605)), Duration::from_secs(5));
        assert_eq!(trouble.failed_for(false, at(700)), Duration::ZERO);
        trouble.note_failure(true, true, at(610));
        trouble.resume(at(5000));
        assert_eq!(trouble.failed_for(true, at(5001)), Duration::from_secs(11));
    }

    #[test]
    fn parked_facts_are_counted_at_most_once_a_minute() {
        let mut trouble = Trouble::default();
        trouble.note_parked(2, at(0));
        assert_eq!(
            announce(&mut trouble, 1),
            [Notice::Parked { since: at(0), earlier: 0, count: 2 }]
        );
        trouble.note_parked(1, at(5));
        trouble.note_parked(3, at(9));
        assert_eq!(announce(&mut trouble, 60), []);
        assert_eq!(
            announce(&mut trouble, 61),
            [Notice::Parked { since: at(5), earlier: 2, count: 4 }]
        );
        assert!(!trouble.needs_watching(|| true));
    }
}
