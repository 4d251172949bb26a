//! The times when events could not get in, which are held against no sender.

use serde::{Deserialize, Serialize};

/// Since 1970, or between two times.
pub(super) type Millis = i64;

/// A node notes its state several times a second. A longer pause means that the node was away.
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
    /// From and to, oldest first.
    periods: Vec<(Millis, Millis)>,
}

impl Outages {
    /// Extends the record to `now`. The time since the last call is an outage if the node is refusing
    /// events, or if that time is long.
    pub fn look(&mut self, now: Millis, intake: Intake) {
        self.began_at.get_or_insert(now);
        if let Some(before) = self.looked_at.replace(now).filter(|before| *before < now)
            && (intake == Intake::Refusing || now - before > MAX_PAUSE)
        {
            self.add(before, now);
        }
    }

    /// Extends the record by what `later` knows of the time after it. Time that neither record covers
    /// is an outage.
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
        // Joining the two oldest can only make an alert late, and never false.
        if self.periods.len() > MAX_KEPT {
            self.periods[0].1 = self.periods.remove(1).1;
        }
    }

    /// Forgets all others, for one that is at least as long as they matter.
    pub fn cover(&mut self, from: Millis, to: Millis) {
        self.periods = vec![(from.min(to), to)];
    }

    /// When `length` has passed since `start`, not counting outages.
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
