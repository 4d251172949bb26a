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

use tokio::time::{sleep, timeout};

/// Generous, because it is only ever waited out by a test that fails.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// Polls until `check` has an answer.
pub async fn eventually<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let polling = async {
        loop {
            if let Some(answer) = check().await {
                return answer;
            }
            sleep(Duration::from_millis(25)).await;
        }
    };
    let answer = timeout(DEADLINE, polling).await;
    answer.unwrap_or_else(|_| panic!("still waiting for {what} after {DEADLINE:?}"))
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}
