//! Holds a key to its rate.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::config::Rate;

#[derive(Debug, PartialEq)]
pub(super) enum Excess {
    /// There is room for them after this time.
    For(Duration),
    /// They are more than the rate ever allows at once.
    Always,
}

/// A token bucket, kept as the time at which it is full again.
#[derive(Default)]
pub(super) struct Bucket(Mutex<Option<Instant>>);

impl Bucket {
    /// Takes all of them, or none.
    pub fn take(&self, rate: &Rate, events: usize, now: Instant) -> Result<(), Excess> {
        let events = u32::try_from(events).ok().filter(|events| *events <= rate.events);
        let cost = rate.period / rate.events * events.ok_or(Excess::Always)?;
        let mut full_at = self.0.lock();
        let owed = full_at.map_or(Duration::ZERO, |full_at| full_at - now) + cost;
        if owed > rate.period {
            return Err(Excess::For(owed - rate.period));
        }
        *full_at = now.checked_add(owed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_empties_it_and_time_fills_it_no_further_than_full() {
        let (rate, bucket, start) = ("10/s".parse().unwrap(), Bucket::default(), Instant::now());
        let take =
            |events, millis| bucket.take(&rate, events, start + Duration::from_millis(millis));
        assert_eq!(take(11, 0), Err(Excess::Always));
        assert_eq!(take(10, 0), Ok(()));
        assert_eq!(take(3, 100), Err(Excess::For(Duration::from_millis(200))));
        assert_eq!(take(3, 300), Ok(()));
        assert_eq!(take(10, 60_000), Ok(()));
        assert_eq!(take(1, 60_000), Err(Excess::For(Duration::from_millis(100))));
    }
}
