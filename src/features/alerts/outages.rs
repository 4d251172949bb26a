//! Records outages: the periods in which a node was down or refused events. Alerts do not count
//! that time, so that a sender does not appear silent when it could not reach us.

use serde::{Deserialize, Serialize};

/// Milliseconds are used both for Unix timestamps and for durations.
pub(super) type Millis = i64;

/// A running node calls `look` several times a second. A longer pause between two calls means that
/// the node was down or frozen.
const MAX_PAUSE: Millis = 1000;
const MAX_KEPT: usize = 64;

/// Whether a node is taking senders' events.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Intake {
    Accepting,
    Refusing,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Outages {
    /// The record covers the time from `began_at` to `looked_at`.
    #[serde(default)]
    began_at: Option<Millis>,
    looked_at: Option<Millis>,
    /// Each period is the start and the end of one outage. The oldest period comes first.
    periods: Vec<(Millis, Millis)>,
}

impl Outages {
    /// Extends the record to `now`. The time since the last call counts as an outage if the node is
    /// refusing events, or if that time exceeds `MAX_PAUSE`.
    pub fn look(&mut self, now: Millis, intake: Intake) {
        self.began_at.get_or_insert(now);
        if let Some(before) = self.looked_at.replace(now).filter(|before| *before < now)
            && (intake == Intake::Refusing || now - before > MAX_PAUSE)
        {
            self.add(before, now);
        }
    }

    /// Extends this record with the part of `later` that lies after this record's end. A gap of
    /// more than `MAX_PAUSE` between the two records counts as an outage.
    pub fn extend(&mut self, later: &Self) {
        let Some((began_at, end)) = later.began_at.zip(later.looked_at) else { return };
        let before = *self.looked_at.get_or_insert(end);
        if end <= before {
            return;
        }
        if began_at - before > MAX_PAUSE {
            self.add(before, began_at);
        }
        for (from, to) in later.periods.iter().filter(|(_, to)| *to > before) {
            self.add(before.max(*from), *to);
        }
        self.looked_at = Some(end);
    }

    fn add(&mut self, from: Millis, to: Millis) {
        match self.periods.last_mut() {
            Some((_, end)) if *end >= from => *end = to.max(*end),
            _ => self.periods.push((from, to)),
        }
        // Merging the two oldest periods counts the time between them as an outage. That can delay
        // an alert, but cannot make it fire falsely.
        if self.periods.len() > MAX_KEPT {
            self.periods[0].1 = self.periods.remove(1).1;
        }
    }

    /// Replaces all recorded outages with a single outage. The caller must choose a period that
    /// includes every outage that still matters.
    pub fn cover(&mut self, from: Millis, to: Millis) {
        self.periods = vec![(from.min(to), to)];
    }

    /// Returns the time at which `length` will have passed since `start`, not counting outages.
    pub fn after(&self, start: Millis, length: Millis) -> Millis {
        let later = &self.periods[self.periods.partition_point(|(_, to)| *to <= start)..];
        later.iter().fold(start + length, |end, (from, to)| {
            if *from < end { end + to - start.max(*from) } else { end }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(times: impl IntoIterator<Item = Millis>) -> Outages {
        let mut outages = Outages::default();
        times.into_iter().for_each(|now| outages.look(now, Intake::Accepting));
        outages
    }

    #[test]
    fn a_record_takes_only_later_outages_from_another_and_counts_the_time_that_neither_covers() {
        let mut alert = record([3000]);
        alert.extend(&record([0, 2000, 3000, 4000, 9000, 10_000]));
        alert.extend(&record([0, 5000]));
        alert.extend(&record([15_000, 16_000]));
        assert_eq!(alert.periods, [(4000, 9000), (10_000, 15_000)]);
        assert_eq!(alert.looked_at, Some(16_000));
    }
}
