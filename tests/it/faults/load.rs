//! Steady traffic from senders that behave as the contract asks, and a reader that resumes.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::Value;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::support::{
    client::{Client, Reply},
    events::*,
};

const SENDERS: u64 = 4;
const PAUSE: Duration = Duration::from_millis(40);
/// Longer than a node takes to give up on a service. Only a frozen one keeps a client this long.
const PATIENCE: Duration = Duration::from_secs(15);
/// A `stats` frame comes every second, or every third while a service is away.
const SILENCE: Duration = Duration::from_secs(4);

pub struct Load {
    stop: CancellationToken,
    senders: JoinSet<Vec<String>>,
    pub feed: Arc<Mutex<Vec<u64>>>,
    _reader: AbortOnDropHandle<()>,
}

impl Load {
    pub fn start(nodes: Vec<Client>, seed: u64) -> Self {
        let (stop, feed) = (CancellationToken::new(), Arc::<Mutex<Vec<u64>>>::default());
        let senders = (0..SENDERS).map(|n| {
            send(nodes.clone(), fastrand::Rng::with_seed(seed * SENDERS + n), stop.clone())
        });
        let senders = senders.collect();
        Self {
            stop,
            senders,
            _reader: AbortOnDropHandle::new(tokio::spawn(read(nodes, feed.clone()))),
            feed,
        }
    }

    /// Stops the senders, and returns what they were answered 2xx for.
    pub async fn accepted(&mut self) -> Vec<String> {
        self.stop.cancel();
        std::mem::take(&mut self.senders).join_all().await.concat()
    }
}

/// What names an entry in a history.
pub fn name_of(raw: &Value) -> String {
    let id = if raw["type"] == "record" { &raw["payload"]["id"] } else { &raw["id"] };
    id.as_str().unwrap().to_owned()
}

async fn send(
    nodes: Vec<Client>,
    mut random: fastrand::Rng,
    stop: CancellationToken,
) -> Vec<String> {
    let mut accepted = Vec::new();
    while !stop.is_cancelled() {
        let (method, path, body, names) = if random.u8(..10) == 0 {
            let id = uuid::Uuid::new_v4().to_string();
            (Method::PUT, format!("/records/order/{id}"), crate::records::order(1), vec![id])
        } else {
            let events: Vec<_> = (0..random.usize(1..5))
                .map(|_| if random.bool() { app("a") } else { critical() })
                .collect();
            (
                Method::POST,
                "/events".into(),
                events.clone().into(),
                events.iter().map(name_of).collect(),
            )
        };
        // Anything but a 2xx leaves the outcome unknown, so the same request goes to any node again.
        loop {
            let request =
                nodes[random.usize(..nodes.len())].request(method.clone(), &path).timeout(PATIENCE);
            let status =
                Reply::try_of(request.body(body.to_string())).await.map(|reply| reply.status);
            sleep(PAUSE).await;
            match status {
                Ok(200 | 202) => break,
                Ok(503) | Err(_) => {}
                Ok(other) => panic!("a sender was answered {other}"),
            }
        }
        accepted.extend(names);
    }
    accepted
}

async fn read(nodes: Vec<Client>, seen: Arc<Mutex<Vec<u64>>>) {
    for node in nodes.iter().cycle() {
        let query = format!("after={}", seen.lock().last().unwrap_or(&0));
        let Ok(Ok(mut feed)) = timeout(SILENCE, node.try_feed(&query, &[])).await else {
            sleep(PAUSE).await;
            continue;
        };
        while let Ok(Ok(frame)) = timeout(SILENCE, feed.frame()).await {
            // A gap goes into the history as a seq that cannot be right.
            if frame["type"] != "stats" {
                seen.lock().push(frame["data"]["seq"].as_u64().unwrap_or(0));
            }
        }
    }
}
