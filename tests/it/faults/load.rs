//! Steady traffic from senders that behave as the contract asks, and a reader that resumes.

use std::{collections::HashSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use reqwest::Method;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::rig::MIN_AGE;
use crate::support::{
    client::{Client, Reply},
    events::*,
};

const SENDERS: u64 = 4;
const PAUSE: Duration = Duration::from_millis(40);
/// Longer than a node takes to give up on a service. Only a frozen one keeps a client this long.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// A `stats` frame comes every second, or every third while a service is away.
const SILENCE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Sent {
    /// What was answered 2xx.
    pub accepted: Vec<String>,
    pub resent_late: HashSet<String>,
    /// The ids of each sender's events, in the order in which it sent them.
    pub in_order: Vec<Vec<String>>,
}

pub struct Load {
    stop: CancellationToken,
    senders: JoinSet<Sent>,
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

    /// Stops the senders.
    pub async fn finish(&mut self) -> Sent {
        self.stop.cancel();
        let mut all = Sent::default();
        for sent in std::mem::take(&mut self.senders).join_all().await {
            all.accepted.extend(sent.accepted);
            all.resent_late.extend(sent.resent_late);
            all.in_order.extend(sent.in_order);
        }
        all
    }
}

async fn send(nodes: Vec<Client>, mut random: fastrand::Rng, stop: CancellationToken) -> Sent {
    let (mut sent, mut in_order) = (Sent::default(), Vec::new());
    while !stop.is_cancelled() {
        let (method, path, body, names) = if random.u8(..10) == 0 {
            let id = uuid::Uuid::new_v4().to_string();
            (Method::PUT, format!("/records/order/{id}"), crate::records::order(1), vec![id])
        } else {
            let events: Vec<_> = (0..random.usize(1..5))
                .map(
                    |_| if random.bool() { about([random.u8(..12)])[0].take() } else { critical() },
                )
                .collect();
            (
                Method::POST,
                "/events".into(),
                events.clone().into(),
                events.iter().map(|event| event["id"].as_str().unwrap().to_owned()).collect(),
            )
        };
        // Anything but a 2xx leaves the outcome unknown, so the same request goes to any node again.
        let (first_try, mut tries) = (Instant::now(), 0);
        loop {
            tries += 1;
            let request = nodes[random.usize(..nodes.len())]
                .request(method.clone(), &path)
                .timeout(REQUEST_TIMEOUT);
            let status =
                Reply::try_of(request.body(body.to_string())).await.map(|reply| reply.status);
            sleep(PAUSE).await;
            match status {
                Ok(200 | 202) => break,
                Ok(503) | Err(_) => {}
                // A node that was frozen in the middle of a request finds its timer run out.
                Ok(408) => {}
                Ok(other) => panic!("a sender was answered {other}"),
            }
        }
        if tries > 1 && first_try.elapsed() > MIN_AGE {
            sent.resent_late.extend(names.clone());
        }
        // A record's write passes through no queue, and may overtake an event.
        in_order.extend(names.iter().filter(|_| method == Method::POST).cloned());
        sent.accepted.extend(names);
    }
    Sent { in_order: vec![in_order], ..sent }
}

async fn read(nodes: Vec<Client>, seen: Arc<Mutex<Vec<u64>>>) {
    for node in nodes.iter().cycle() {
        let query = format!("after={}", seen.lock().last().unwrap_or(&0));
        let Ok(Ok(mut feed)) = timeout(SILENCE, node.try_feed(&query, &[])).await else {
            sleep(PAUSE).await;
            continue;
        };
        while let Ok(Ok(frame)) = timeout(SILENCE, feed.frame()).await {
            let number = |name| frame["data"][name].as_u64().unwrap_or(0);
            if frame["data"]["reason"] == "trimmed" {
                seen.lock().extend(number("from")..=number("to"));
            } else if frame["type"] != "stats" {
                // Any other gap goes into the history as a seq that cannot be right.
                seen.lock().push(number("seq"));
            }
        }
    }
}
