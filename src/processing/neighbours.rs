//! Has a flooded stream give way to the node's quiet ones.
//!
//! Streams have their own queues and logs, but may share a disk, cores or services. So after a large
//! commit that has slowed most of the small commits beside it, a stream rests for as long as it took.
//! Where nothing is shared, or every stream is flooded, none rests.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use crate::broker::FinishedBatch;

const LARGE_BYTES: usize = 64 << 10;
/// A small commit is slowed if it takes this many times as long as its stream's fastest.
const SLOWED: u32 = 3;
/// A commit that takes longer has probably met an outage.
const MAX_REST: Duration = Duration::from_millis(500);

/// All streams of a node share one.
#[derive(Default)]
pub struct Neighbours {
    /// The small commits that were slowed, less those that were not.
    complaints: AtomicI64,
}

/// One stream's place among them.
pub(super) struct Neighbour<'a> {
    all: &'a Neighbours,
    complaints_before: i64,
    /// It rises slowly, so that a store that has become slower for good is no cause for complaint.
    fastest: Duration,
}

impl<'a> Neighbour<'a> {
    pub fn among(all: &'a Neighbours) -> Self {
        Self { all, complaints_before: 0, fastest: MAX_REST }
    }

    pub fn begin_commit(&mut self) {
        self.complaints_before = self.all.complaints.load(Relaxed);
    }

    /// Returns how long to rest, if at all.
    pub fn end_commit(&mut self, batch: FinishedBatch) -> Option<Duration> {
        if batch.bytes >= LARGE_BYTES {
            let has_slowed_others = self.all.complaints.load(Relaxed) > self.complaints_before;
            return has_slowed_others.then(|| batch.took.min(MAX_REST));
        }
        if batch.events > 0 {
            self.fastest = batch.took.min(self.fastest + self.fastest / 256);
            let is_slowed = batch.took > self.fastest * SLOWED;
            self.all.complaints.fetch_add(if is_slowed { 1 } else { -1 }, Relaxed);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(bytes: usize, millis: u64) -> FinishedBatch {
        FinishedBatch { deliveries: 1, events: 1, bytes, took: Duration::from_millis(millis) }
    }

    #[test]
    fn a_flood_rests_only_after_it_has_slowed_most_small_commits() {
        let all = Neighbours::default();
        let (mut flood, mut other) = (Neighbour::among(&all), Neighbour::among(&all));
        let mut rest_after = |millis, beside: &[FinishedBatch]| {
            flood.begin_commit();
            beside.iter().for_each(|batch| _ = other.end_commit(*batch));
            flood.end_commit(commit(1 << 20, millis)).map(|rest| rest.as_millis())
        };
        let (fast, slowed) = (commit(200, 1), commit(200, 8));
        assert_eq!(rest_after(60, &[]), None);
        assert_eq!(rest_after(60, &[fast, slowed, fast]), None);
        assert_eq!(rest_after(60, &[slowed, fast, slowed]), Some(60));
        assert_eq!(rest_after(9000, &[slowed]), Some(500));
        assert_eq!(rest_after(60, &[commit(1 << 20, 90)]), None);
        rest_after(60, &[slowed; 300]);
        assert_eq!(rest_after(60, &[slowed]), None);
    }
}
