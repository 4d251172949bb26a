//! Computes when an alert's keys start and stop firing, from entries and from the times that the
//! caller passes in. The tracker does no I/O and reads no clock.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Change,
    outages::{Millis, Outages},
};
use crate::{
    config::{AlertSpec, Trigger},
    event::{ALERT_TYPE, ERASED_TYPE, Entry, Grouping, Seq},
};

/// A key stores at most about this many arrival times. If the alert's `above` is this high or
/// higher, arrivals are grouped into buckets of `window / MAX_ARRIVALS`.
const MAX_ARRIVALS: u64 = 100;
/// A longer key is truncated, and a hash of the whole key is appended to keep it distinct.
const MAX_KEY_BYTES: usize = 200;

#[derive(Default, Serialize, Deserialize)]
pub struct Tracker {
    keys: BTreeMap<String, Tracked>,
    pub(super) outages: Outages,
    /// The last time at which the tracker ignored a new key because it had reached `max_keys`.
    pub full_at: Option<Millis>,
    swept_at: Millis,
}

#[derive(Default, Serialize, Deserialize)]
struct Tracked {
    /// The arrival time and the seq of the key's latest event.
    seen: (Millis, Seq),
    /// The latest arrival times within the window, each with its number of events, oldest first.
    /// Only as many are kept as it takes to show that the count is above the limit.
    #[serde(default, skip_serializing_if = "VecDeque::is_empty")]
    arrivals: VecDeque<(Millis, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    firing: Option<Firing>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Firing {
    since: Millis,
    cause: Seq,
    /// If no more events arrive, the count stays above the limit until this time. A silence alert
    /// does not use this field.
    above_until: Millis,
}

fn millis(duration: std::time::Duration) -> Millis {
    duration.as_millis() as Millis
}

impl Tracker {
    pub fn max_keys(trigger: Trigger) -> usize {
        if matches!(trigger, Trigger::Above { count: 20.., .. }) { 2000 } else { 10_000 }
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn firing(&self) -> impl Iterator<Item = &str> {
        self.keys.iter().filter(|(_, tracked)| tracked.firing.is_some()).map(|(key, _)| &**key)
    }

    /// Returns each key with the seq of the key's latest entry.
    pub(super) fn keys(&self) -> impl Iterator<Item = (&str, Seq)> {
        self.keys.iter().map(|(key, tracked)| (&**key, tracked.seen.1))
    }

    pub(super) fn forget(&mut self, key: &str) {
        self.keys.remove(key);
    }

    /// Records an entry that matches the alert's filter, and adds any resulting changes to
    /// `changes`.
    pub fn observe(&mut self, spec: &AlertSpec, entry: &Entry, changes: &mut Vec<Change>) {
        if [ALERT_TYPE, ERASED_TYPE].contains(&&*entry.raw.type_name) || entry.processed.erased {
            return;
        }
        let arrival = (entry.processed.received_at.as_millisecond(), entry.seq());
        // A count alert counts the events without a key as one group. A silence alert with `by`
        // ignores those events, because they identify no sender that could fall silent.
        let needs_key =
            matches!(spec.trigger, Trigger::Silence(_)) && !matches!(spec.by, Grouping::None);
        for key in spec.by.keys_of(entry).filter(|key| key.is_some() || !needs_key) {
            let mut key = key.unwrap_or_default();
            if key.len() > MAX_KEY_BYTES {
                let start = &key[..key.floor_char_boundary(MAX_KEY_BYTES)];
                key = format!("{start}…{:016x}", xxh3_64(key.as_bytes())).into();
            }
            self.observe_key(spec.trigger, &key, arrival, changes);
        }
    }

    fn observe_key(
        &mut self,
        trigger: Trigger,
        key: &str,
        arrival: (Millis, Seq),
        changes: &mut Vec<Change>,
    ) {
        let time = arrival.0;
        self.forget_idle_keys(trigger, time);
        if !self.keys.contains_key(key) {
            if self.keys.len() >= Self::max_keys(trigger) {
                self.full_at = self.full_at.max(Some(time));
                return;
            }
            self.keys.insert(key.into(), Tracked { seen: arrival, ..Tracked::default() });
        }
        let Some(tracked) = self.keys.get_mut(key) else { return };
        changes.extend(tracked.pass_time(trigger, &self.outages, key, time));
        let is_newest = arrival > tracked.seen;
        tracked.seen = tracked.seen.max(arrival);
        changes.extend(match trigger {
            Trigger::Above { count, window } => tracked.count(count, millis(window), key, arrival),
            // A replayed event that first arrived before the silence does not end the silence.
            Trigger::Silence(_) if is_newest => {
                let firing = tracked.firing.take_if(|firing| time >= firing.since);
                firing.map(|firing| firing.resolved(key, 1, time))
            }
            Trigger::Silence(_) => None,
        });
    }

    /// Drops a count alert's keys that are not firing and have had no event for two windows. The
    /// second window allows for events that arrive out of order. The scan runs at most ten times
    /// per window.
    fn forget_idle_keys(&mut self, trigger: Trigger, now: Millis) {
        let Trigger::Above { window, .. } = trigger else { return };
        if now.abs_diff(self.swept_at) > millis(window).unsigned_abs() / 10 {
            self.swept_at = now;
            self.keys.retain(|_, tracked| {
                tracked.firing.is_some() || tracked.seen.0 + 2 * millis(window) > now
            });
        }
    }

    /// Returns the time of the next change, assuming that no more events arrive.
    pub(super) fn next_due(&self, trigger: Trigger) -> Option<Millis> {
        self.keys.values().filter_map(|tracked| tracked.due(trigger, &self.outages)).min()
    }

    /// Makes the changes that are due by `now`. The caller guarantees that every event that arrived
    /// before `now` has been observed.
    pub fn pass_time(&mut self, trigger: Trigger, now: Millis, changes: &mut Vec<Change>) {
        let passed = self
            .keys
            .iter_mut()
            .filter_map(|(key, tracked)| tracked.pass_time(trigger, &self.outages, key, now));
        changes.extend(passed);
        self.forget_idle_keys(trigger, now);
    }

    /// Treats the time until `now` as an outage for every key. The alert calls this when it could
    /// not read some entries, because any key may have had an event among them.
    pub(super) fn excuse_until(&mut self, now: Millis) {
        let earliest = self.keys.values().map(|tracked| tracked.seen.0).min();
        self.outages.cover(earliest.unwrap_or(now), now);
    }

    /// Resolves every key that is firing, and forgets all keys.
    pub(super) fn reset(&mut self, now: Millis, changes: &mut Vec<Change>) {
        let keys = std::mem::take(&mut self.keys).into_iter();
        changes
            .extend(keys.filter_map(|(key, tracked)| Some(tracked.firing?.resolved(&key, 0, now))));
        self.full_at = None;
    }
}

impl Tracked {
    /// Returns when this key will change state if no more events arrive. A count resolves only
    /// after a whole window at or below its limit, so a count that flaps around the limit fires
    /// only once.
    fn due(&self, trigger: Trigger, outages: &Outages) -> Option<Millis> {
        match (trigger, self.firing) {
            (Trigger::Above { window, .. }, Some(firing)) => {
                Some(outages.after(firing.above_until, millis(window)))
            }
            (Trigger::Silence(time), None) => Some(outages.after(self.seen.0, millis(time))),
            _ => None,
        }
    }

    fn pass_time(
        &mut self,
        trigger: Trigger,
        outages: &Outages,
        key: &str,
        now: Millis,
    ) -> Option<Change> {
        let due = self.due(trigger, outages).filter(|due| *due <= now)?;
        match trigger {
            Trigger::Above { window, .. } => {
                let recent = self.arrivals.iter().filter(|(time, _)| time + millis(window) > due);
                Some(self.firing.take()?.resolved(key, recent.map(|(_, count)| count).sum(), due))
            }
            Trigger::Silence(_) => {
                let firing = Firing { since: due, cause: self.seen.1, above_until: 0 };
                Some(self.firing.insert(firing).began(key, 0, due))
            }
        }
    }

    fn count(
        &mut self,
        above: u64,
        window: Millis,
        key: &str,
        (time, seq): (Millis, Seq),
    ) -> Option<Change> {
        let resolution =
            if above < MAX_ARRIVALS { 1 } else { (window / MAX_ARRIVALS as Millis).max(1) };
        let rounded = time - time.rem_euclid(resolution);
        match self.arrivals.binary_search_by_key(&rounded, |(time, _)| *time) {
            Ok(index) => self.arrivals[index].1 += 1,
            Err(index) => self.arrivals.insert(index, (rounded, 1)),
        }
        let mut total: u64 = self.arrivals.iter().map(|(_, count)| count).sum();
        while let Some((_, count)) = self
            .arrivals
            .pop_front_if(|(time, count)| *time + window <= self.seen.0 || total - *count > above)
        {
            total -= count;
        }
        let above_until = self.arrivals.front().filter(|_| total > above)?.0 + window;
        if let Some(firing) = &mut self.firing {
            firing.above_until = firing.above_until.max(above_until);
            return None;
        }
        // An event that is too old for the current window must not make a resolved key fire again.
        let firing = (rounded + window > self.seen.0).then_some(Firing {
            since: time,
            cause: seq,
            above_until,
        })?;
        Some(self.firing.insert(firing).began(key, total, time))
    }
}

impl Firing {
    fn began(self, key: &str, count: u64, at: Millis) -> Change {
        Change { key: key.into(), is_firing: true, count, at, since: self.since, cause: self.cause }
    }

    fn resolved(self, key: &str, count: u64, at: Millis) -> Change {
        Change { is_firing: false, ..self.began(key, count, at) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::{
        super::outages::Intake::{Accepting, Refusing},
        *,
    };

    fn above(count: u64, window: u64) -> Trigger {
        Trigger::Above { count, window: Duration::from_millis(window) }
    }

    const SILENCE: Trigger = Trigger::Silence(Duration::from_secs(10));

    /// Feeds one key's events to the tracker, and returns each change as `(time, is_firing)`.
    fn changes(
        mut tracker: Tracker,
        trigger: Trigger,
        times: &[Millis],
        end: Millis,
    ) -> Vec<(Millis, bool)> {
        let mut changes = Vec::new();
        for (time, seq) in times.iter().zip(1..) {
            tracker.observe_key(trigger, "k", (*time, seq), &mut changes);
            tracker = serde_json::from_str(&serde_json::to_string(&tracker).unwrap()).unwrap();
        }
        tracker.pass_time(trigger, end, &mut changes);
        changes.iter().map(|change| (change.at, change.is_firing)).collect()
    }

    proptest! {
        #![proptest_config(crate::fuzz::seeded(200))]

        #[test]
        fn a_count_changes_as_a_look_at_every_millisecond_would_have_it(
            gaps in prop::collection::vec(prop_oneof![3 => 0..8_i64, 1 => 0..60_i64], 0..60), limit in 0..6_u64,
        ) {
            let times: Vec<_> = gaps.iter().scan(0, |time, gap| { *time += gap; Some(*time) }).collect();
            let (mut wanted, mut last_above, end) = (Vec::new(), None, 4000);
            for now in 0..=end {
                if last_above.take_if(|last| now > *last + 20).is_some() {
                    wanted.push((now, false));
                }
                let count = times.iter().filter(|time| (now - 19..=now).contains(*time)).count();
                if count as u64 > limit && last_above.replace(now).is_none() {
                    wanted.push((now, true));
                }
            }
            prop_assert_eq!(changes(Tracker::default(), above(limit, 20), &times, end), wanted);
        }
    }

    #[test]
    fn a_count_that_flaps_fires_once_and_late_events_count_where_they_belong() {
        let flapping: Vec<_> = (0..50).map(|n| n * 340 - n % 2 * 30).collect();
        assert_eq!(changes(Tracker::default(), above(3, 1000), &flapping, 17_000), [(990, true)]);
        assert_eq!(
            changes(Tracker::default(), above(2, 1000), &[5000, 100, 200, 300, 4500], 9000),
            []
        );
        let steady: Vec<_> = (0..2000).collect();
        assert_eq!(changes(Tracker::default(), above(1000, 1000), &steady, 2000), []);
        assert_eq!(changes(Tracker::default(), above(980, 1000), &steady, 2000), [(980, true)]);
    }

    #[test]
    fn a_silence_does_not_count_our_outages() {
        let wanted = [(15_000, true), (30_000, false), (40_000, true)];
        assert_eq!(changes(Tracker::default(), SILENCE, &[0, 5000, 30_000, 6000], 50_000), wanted);
        let mut tracker = Tracker::default();
        for (now, intake) in
            [(8000, Accepting), (28_000, Accepting), (28_500, Refusing), (29_000, Accepting)]
        {
            tracker.outages.look(now, intake);
        }
        assert_eq!(changes(tracker, SILENCE, &[0, 5000], 50_000), [(35_500, true)]);
    }

    #[test]
    fn keys_are_bounded_and_idle_ones_make_room() {
        let (mut tracker, mut changes) = (Tracker::default(), Vec::new());
        for n in 0..2001 {
            tracker.observe_key(above(20, 1000), &n.to_string(), (7, n), &mut changes);
        }
        assert_eq!((tracker.len(), tracker.full_at), (2000, Some(7)));
        tracker.observe_key(above(20, 1000), "new", (3000, 9999), &mut changes);
        assert_eq!(tracker.len(), 1);
    }
}
