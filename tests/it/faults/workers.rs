//! Three workers that share one pulled subscriber, and die at random.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::sleep};

use crate::support::client::{Client, Reply};

/// A fact that comes to a worker that dies has done nothing wrong, so its retries never run out.
pub const SETTINGS: &str = "[subscribers.workers]\nhandler = 'pull'\nfilter = {}\nordered = 'subject'\n\
    ack_timeout = '1s'\nretry = { max_retries = 1000, initial_delay = '1ms' }\n";

/// A seq and its subject.
pub type Delivered = (u64, Option<String>);

pub fn delivered(fact: &Value) -> Delivered {
    (fact["seq"].as_u64().unwrap(), fact["subject"].as_str().map(Into::into))
}

pub struct Workers {
    pub handled: Arc<Mutex<Vec<Delivered>>>,
    _tasks: JoinSet<()>,
}

impl Workers {
    pub fn start(nodes: &[Client], seed: u64) -> Self {
        let handled = Arc::<Mutex<Vec<_>>>::default();
        let worker =
            |n| work(nodes.to_vec(), fastrand::Rng::with_seed(seed * 3 + n), handled.clone());
        Self { _tasks: (0..3).map(worker).collect(), handled }
    }
}

async fn work(nodes: Vec<Client>, mut random: fastrand::Rng, handled: Arc<Mutex<Vec<Delivered>>>) {
    loop {
        let mut post = |action: &str| {
            let request = nodes[random.usize(..nodes.len())]
                .request(Method::POST, &format!("/subscribers/workers/{action}"));
            request.timeout(Duration::from_secs(3))
        };
        let (pull, ack) = (post("pull?limit=200&wait=500ms"), post("ack"));
        let pulled = Reply::try_of(pull).await.map(|reply| reply.json).unwrap_or_default();
        if let Some(facts) = pulled["data"].as_array().filter(|facts| !facts.is_empty()) {
            // One that dies has handled some of its facts, or all, and sends no ack.
            let dies = random.u8(..20) == 0;
            let count = if dies { random.usize(..=facts.len()) } else { facts.len() };
            handled.lock().extend(facts[..count].iter().map(delivered));
            if !dies {
                let _ =
                    Reply::try_of(ack.body(json!({ "receipt": pulled["receipt"] }).to_string()))
                        .await;
            }
        }
        sleep(Duration::from_millis(40)).await;
    }
}
