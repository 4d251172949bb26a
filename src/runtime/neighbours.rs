//! Has a flooded stream give way to the node's quiet ones.
//!
//! Streams have their own queues and logs, but may share a disk, cores or services. So after a large
//! commit a stream rests, in proportion to the delay that other streams' small commits have had.
//! It cannot tell what caused that delay. If every stream is flooded, none rests.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

const LARGE_BYTES: usize = 64 << 10;
/// With more, a commit's time follows its size, and says nothing of a delay.
const MAX_SMALL_EVENTS: usize = 16;
/// A small commit is delayed by what it takes beyond this many times its stream's fastest.
const USUAL_SPREAD: u32 = 2;
/// A delayed event has also waited in its request and in its queue, which is not measured.
const REST_PER_DELAY: u32 = 4;
/// So a flood keeps at least a third of the time.
const MAX_REST_PER_COMMIT: u32 = 2;
const MAX_REST: Duration = Duration::from_millis(500);

/// Deliveries that were committed together.
#[derive(Clone, Copy)]
pub struct FinishedBatch {
    pub events: usize,
    pub bytes: usize,
    pub took: Duration,
}

/// All streams of a node share one.
#[derive(Default)]
pub struct Neighbours {
    delay_micros: AtomicU64,
}

/// One stream's place among them.
pub struct Neighbour {
    all: Arc<Neighbours>,
    state: Mutex<State>,
}

struct State {
    /// The part of the node's delay that is this stream's own, or that it has rested for.
    known_micros: u64,
    /// It rises slowly, so that a store that has become slower for good counts as no delay.
    fastest: Duration,
    rests_until: Option<Instant>,
}

impl Neighbour {
    pub fn among(all: Arc<Neighbours>) -> Self {
        let state = State { known_micros: 0, fastest: MAX_REST, rests_until: None };
        Self { all, state: Mutex::new(state) }
    }

    pub fn note_commit(&self, FinishedBatch { events, bytes, took }: FinishedBatch) {
        let mut state = self.state.lock();
        if bytes >= LARGE_BYTES {
            let total = self.all.delay_micros.load(Relaxed);
            let delay =
                Duration::from_micros(total - std::mem::replace(&mut state.known_micros, total));
            let rest = (delay * REST_PER_DELAY).min(took * MAX_REST_PER_COMMIT).min(MAX_REST);
            state.rests_until = Some(Instant::now() + rest);
        } else if (1..=MAX_SMALL_EVENTS).contains(&events) {
            state.fastest = took.min(state.fastest + state.fastest / 256);
            let delay = took.saturating_sub(state.fastest * USUAL_SPREAD).as_micros() as u64;
            self.all.delay_micros.fetch_add(delay, Relaxed);
            state.known_micros += delay;
        }
    }

    /// The stream's consumer and its senders both wait here.
    pub async fn rested(&self) {
        let until = self.state.lock().rests_until;
        if let Some(until) = until.filter(|until| *until > Instant::now()) {
            sleep_until(until).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commit(bytes: usize, millis: u64) -> FinishedBatch {
        FinishedBatch { events: 1, bytes, took: Duration::from_millis(millis) }
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_rests_for_the_delay_of_others_small_commits_within_bounds() {
        let all = Arc::<Neighbours>::default();
        let (flood, other) = (Neighbour::among(all.clone()), Neighbour::among(all));
        let rest_after = async |millis, beside: &[FinishedBatch]| {
            beside.iter().for_each(|batch| other.note_commit(*batch));
            flood.note_commit(commit(1 << 20, millis));
            let started = Instant::now();
            flood.rested().await;
            started.elapsed().as_millis()
        };
        let (fast, slowed) = (commit(200, 1), commit(200, 12));
        [fast, slowed].into_iter().for_each(|own| flood.note_commit(own));
        assert_eq!(rest_after(60, &[fast, commit(200, 2), fast]).await, 0);
        assert_eq!(rest_after(60, &[slowed]).await, 40);
        assert_eq!(rest_after(60, &[slowed; 9]).await, 120);
        assert_eq!(rest_after(9000, &[slowed; 30]).await, 500);
        assert_eq!(rest_after(60, &[commit(1 << 20, 90)]).await, 0);
        assert_eq!(rest_after(60, &[FinishedBatch { events: 200, ..slowed }]).await, 0);
        rest_after(60, &[slowed; 500]).await;
        assert_eq!(rest_after(60, &[slowed]).await, 0);
    }
}
