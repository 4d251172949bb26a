//! Spaces out the log's commits while many small requests arrive.
//!
//! Requests and the log share one writer, and a large commit costs it half as much per event as a
//! small one. So the log is held to a fifth of the writer's time, and its commits grow to match.

use std::time::Duration;

use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::broker::FinishedBatch;

/// A batch with fewer deliveries is a sign of light traffic.
const MIN_DELIVERIES: usize = 3;
/// A delivery holds the requests that came during one commit. While they are fewer than this, the
/// writer keeps up with the senders, and a pause would only delay their events.
const MIN_EVENTS_PER_DELIVERY: usize = 12;
/// A batch of this size gains little from growing.
const LARGE_BYTES: usize = 1 << 20;
/// The time from the start of one commit to the start of the next, as a multiple of its duration.
const PERIOD: u32 = 5;
const MAX_PERIOD: Duration = Duration::from_millis(100);
/// If nothing is delivered for this long, the senders are probably waiting for the commit.
const MAX_SILENCE: Duration = Duration::from_millis(4);

pub(super) async fn pause_after(batch: FinishedBatch, delivered: &Notify) {
    let is_light = batch.deliveries < MIN_DELIVERIES
        || batch.events < batch.deliveries * MIN_EVENTS_PER_DELIVERY;
    if is_light || batch.bytes >= LARGE_BYTES {
        return;
    }
    let until = Instant::now() + (batch.took * PERIOD).min(MAX_PERIOD).saturating_sub(batch.took);
    while Instant::now() < until && timeout(MAX_SILENCE, delivered.notified()).await.is_ok() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pause, in ms, after a commit that took `took` ms, while one message arrives per ms.
    async fn pause(took: u64, events: usize, arrivals: usize) -> u128 {
        let (delivered, started) = (Notify::new(), Instant::now());
        let batch =
            FinishedBatch { deliveries: 9, events, bytes: 9, took: Duration::from_millis(took) };
        let arriving = async {
            for _ in 0..arrivals {
                tokio::time::sleep(Duration::from_millis(1)).await;
                delivered.notify_waiters();
            }
            std::future::pending().await
        };
        tokio::select! {
            () = arriving => {}
            () = pause_after(batch, &delivered) => {}
        }
        started.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn a_pause_grows_with_the_commit_is_bounded_and_ends_when_nothing_arrives() {
        assert_eq!(pause(10, 199, 500).await, 40);
        assert_eq!(pause(60, 199, 500).await, 40);
        assert_eq!(pause(150, 199, 500).await, 0);
        assert_eq!(pause(20, 199, 5).await, 9);
        assert_eq!(pause(10, 99, 500).await, 0);
    }
}
