//! The times when events could not get in, which are held against no sender.

use serde::{Deserialize, Serialize};

/// Since 1970, or between two times.
pub(super) type Millis = i64;

/// An alert looks several times a second. A longer pause means that it, or its node, was away.
const MAX_PAUSE: Millis = 1000;
const MAX_KEPT: usize = 64;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Outages {
    looked_at: Option<Millis>,
    /// From and to, oldest first.
    periods: Vec<(Millis, Millis)>,
}

impl Outages {
    pub fn look(&mut self, now: Millis, is_accepting: bool) {
        let Some(before) = self.looked_at.replace(now).filter(|before| *before < now) else {
            return;
        };
        if is_accepting && now - before <= MAX_PAUSE {
            return;
        }
        match self.periods.last_mut() {
            Some((_, to)) if *to >= before => *to = now.max(*to),
            _ => self.periods.push((before, now)),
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
