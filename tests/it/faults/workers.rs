//! Three workers that share one pulled subscriber. At random they ack in part, extend, delay and die.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::sleep};

use crate::support::{
    client::{Client, Reply},
    events::column,
};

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
    let mut node_choice = random.fork();
    let mut post = async |action: &str, body: Value| {
        let request = nodes[node_choice.usize(..nodes.len())]
            .request(Method::POST, &format!("/subscribers/workers/{action}"));
        let request = request.timeout(Duration::from_secs(3)).body(body.to_string());
        Reply::try_of(request).await.map(|reply| reply.json).unwrap_or_default()
    };
    loop {
        let pulled = post("pull?limit=200&wait=500ms", Value::Null).await;
        if let Some(facts) = pulled["data"].as_array().filter(|facts| !facts.is_empty()) {
            let (receipt, course) = (&pulled["receipt"], random.u8(..20));
            let (first, rest) = facts.split_at(random.usize(..=facts.len()));
            let handle = |facts: &[Value]| handled.lock().extend(facts.iter().map(delivered));
            handle(first);
            if course < 5 {
                post("ack", json!({ "receipt": receipt, "seqs": column(first, "/seq") })).await;
                post("extend", json!({ "receipt": receipt })).await;
            }
            match course {
                // The worker dies, with or without having acked a part.
                0 | 19 => {}
                1 => _ = post("nack", json!({ "receipt": receipt, "delay": "50ms" })).await,
                _ => {
                    handle(rest);
                    post("ack", json!({ "receipt": receipt })).await;
                }
            }
        }
        sleep(Duration::from_millis(40)).await;
    }
}
