//! On the embedded back end, requests wait for the same writer as the log, and a large commit costs
//! it half as much for each event as a small one. So under a crowd of small requests, the log
//! keeps to a share of the writer's time, and its commits grow as much as that takes.

use std::time::Duration;

use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{AHEAD_BYTES, prepare::Prepared};

/// A commit of fewer deliveries than this, or of fewer events, is followed by no rest.
const CROWD_DELIVERIES: usize = 3;
const CROWD_EVENTS: usize = 40;
/// Nor is one that is already near the largest.
const LARGE_BYTES: usize = AHEAD_BYTES as usize / 2;
/// From the start of one commit to that of the next, over the time that it took.
const PERIOD: u32 = 5;
const LONGEST_PERIOD: Duration = Duration::from_millis(100);
/// When nothing comes for this long, the senders or the bounds are waiting for the commit.
const LULL: Duration = Duration::from_millis(4);

pub(super) fn is_crowd(batch: &[Prepared]) -> bool {
    let events: usize = batch.iter().map(|prepared| prepared.drafts.len()).sum();
    let bytes: usize = batch.iter().map(|prepared| prepared.delivery.body.len()).sum();
    batch.len() >= CROWD_DELIVERIES && events >= CROWD_EVENTS && bytes < LARGE_BYTES
}

/// Goes on taking what arrives, after a commit that began at `started`.
pub(super) async fn rest<T>(
    started: Instant,
    arriving: &mut mpsc::Receiver<T>,
    taken: &mut Vec<T>,
) {
    let until = started + (started.elapsed() * PERIOD).min(LONGEST_PERIOD);
    while Instant::now() < until
        && let Ok(1..) = timeout(LULL, arriving.recv_many(taken, usize::MAX)).await
    {}
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of rest after a commit that took `took`, while one delivery comes in each.
    async fn rest_after(took: u64, deliveries: usize) -> u128 {
        let (ready, mut arriving) = mpsc::channel(1000);
        let (started, mut taken) = (Instant::now(), Vec::new());
        tokio::time::advance(Duration::from_millis(took)).await;
        let sending = async {
            for _ in 0..deliveries {
                tokio::time::sleep(Duration::from_millis(1)).await;
                ready.send(()).await.unwrap();
            }
            std::future::pending().await
        };
        tokio::select! {
            () = sending => {}
            () = rest(started, &mut arriving, &mut taken) => {}
        }
        started.elapsed().as_millis() - u128::from(took)
    }

    #[tokio::test(start_paused = true)]
    async fn a_rest_follows_the_commit_is_bounded_and_ends_in_a_lull() {
        assert_eq!(rest_after(10, 500).await, 40);
        assert_eq!(rest_after(60, 500).await, 40);
        assert_eq!(rest_after(150, 500).await, 0);
        assert_eq!(rest_after(20, 5).await, 9);
    }
}
