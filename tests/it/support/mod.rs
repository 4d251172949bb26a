//! Real services, real nodes, and the means to talk to them and to get in their way.

pub mod client;
pub mod events;
pub mod feed;
pub mod node;
pub mod process;
pub mod proxy;
pub mod receiver;
pub mod services;
pub mod site;

use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Generous, because it is only ever waited out by a test that fails.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Polls until `check` has an answer.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        if let Some(answer) = check().await {
            return answer;
        }
        assert!(Instant::now() < deadline, "still waiting for {what} after {DEADLINE:?}");
        sleep(Duration::from_millis(25)).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}
