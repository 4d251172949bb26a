//! A second stream that takes many events in large batches, with retention, a pushed and a pulled
//! subscriber, a feed client, an alert and erasures. Its readers keep a few bytes for each event.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use uuid::Uuid;

use super::rig::MIN_AGE;
use crate::support::{DEADLINE, client::Client, node::Node, receiver::Receiver, until};

const BATCH: u64 = 1000;
/// One batch in so many is followed by an erasure.
const BATCHES_PER_ERASURE: u64 = 200;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Deserialize)]
struct Fact {
    seq: u64,
    /// The event's number, unless it is an alert's.
    id: Uuid,
    kind: String,
    subject: String,
}

/// What one subscriber was given.
#[derive(Default)]
struct Ledger {
    seqs_by_number: HashMap<u64, u64>,
    seqs_by_alert: HashMap<String, u64>,
    last_seq: u64,
    /// Every lower number has come.
    first_missing: u64,
    /// The numbers that came under a second seq.
    doubled: Vec<u64>,
    breaches: Vec<String>,
}

impl Ledger {
    fn take(&mut self, facts: Vec<Fact>) {
        for Fact { seq, id, kind, subject } in facts {
            let (is_alert, number) = (kind == "throughline.alert", id.as_u64_pair().1);
            let known = if is_alert {
                self.seqs_by_alert.insert(subject.clone(), seq)
            } else {
                self.seqs_by_number.insert(number, seq)
            };
            match known {
                Some(known) if known != seq && is_alert => {
                    self.breaches.push(format!("{subject} fired twice"))
                }
                Some(known) if known != seq => self.doubled.push(number),
                None if seq <= self.last_seq => {
                    self.breaches.push(format!("{seq} came after {}", self.last_seq))
                }
                _ => {}
            }
            self.last_seq = self.last_seq.max(seq);
        }
        while self.seqs_by_number.contains_key(&self.first_missing) {
            self.first_missing += 1;
        }
    }
}

#[derive(Default)]
struct Seen {
    pushed: Mutex<Ledger>,
    pulled: Mutex<Ledger>,
    /// The feed's cursor, and the seqs that did not follow it.
    feed: Mutex<(u64, Vec<u64>)>,
    /// The batches that were sent again so late that retention may have taken the first copy.
    resent_late: Mutex<HashSet<u64>>,
    erasures: Mutex<Vec<String>>,
}

pub struct Bulk {
    nodes: Vec<Client>,
    seen: Arc<Seen>,
    /// In batches.
    wanted: watch::Sender<u64>,
    accepted: watch::Receiver<u64>,
    _receiver: Receiver,
    _tasks: JoinSet<()>,
}

pub fn settings(receiver: &Receiver) -> String {
    let facts = "stream = 'bulk', filter = { type = ['counted', 'throughline.alert'] }";
    format!(
        "streams.bulk.retention.max_age = '5s'
        alerts.gone = {{ stream = 'bulk', filter = {{ type = 'once' }}, by = 'subject', silent_for = '200ms' }}
        subscribers.pushed = {{ {facts}, handler = 'webhook', url = '{}', batch = 1000 }}
        subscribers.pulled = {{ {facts}, handler = 'pull', ack_timeout = '1s', retry = {{ max_retries = 1000, initial_delay = '1ms' }} }}\n",
        receiver.url("pushed")
    )
}

/// Tries the nodes in turn until one answers 2xx, and returns that answer.
async fn insist(nodes: &[Client], path: &str, body: &str) -> bytes::Bytes {
    loop {
        let node = fastrand::choice(nodes).unwrap();
        let request = node.request(Method::POST, path).timeout(Duration::from_secs(15));
        if let Ok(answer) = request.body(body.to_owned()).send().await {
            let status = answer.status().as_u16();
            match (status, answer.bytes().await) {
                (200..300, Ok(bytes)) => return bytes,
                (200..300 | 408 | 503, _) => {}
                (_, body) => panic!("{path} was answered {status}: {body:?}"),
            }
        }
        sleep(PAUSE).await;
    }
}

impl Bulk {
    pub fn start(nodes: &[Client], receiver: Receiver) -> Self {
        let nodes: Vec<_> = nodes.iter().map(|node| node.stream("bulk")).collect();
        let (seen, wanted, accepted) =
            (Arc::<Seen>::default(), watch::Sender::new(0), watch::Sender::new(0));
        let pushed_to = seen.clone();
        receiver.only_pass_bodies_to(move |body| {
            pushed_to.pushed.lock().take(serde_json::from_str(body).unwrap())
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(send(nodes.clone(), seen.clone(), wanted.subscribe(), accepted.clone()));
        tasks.spawn(pull(nodes.clone(), seen.clone()));
        tasks.spawn(follow(nodes.clone(), seen.clone()));
        Self {
            nodes,
            seen,
            wanted,
            accepted: accepted.subscribe(),
            _receiver: receiver,
            _tasks: tasks,
        }
    }

    /// Has so many more batches sent, and returns when `first` of them are accepted.
    pub async fn send_more(&self, batches: u64, first: u64) {
        let sent = *self.wanted.borrow();
        // The backlog stays small enough for the next recovery to be timed.
        self.wait_for_readers(sent.saturating_sub(2 * batches)).await;
        self.wanted.send_replace(sent + batches);
        until("the bulk to be accepted", async || *self.accepted.borrow() >= sent + first).await;
    }

    async fn wait_for_readers(&self, batches: u64) {
        let started = Instant::now();
        for (name, ledger) in [("pushed", &self.seen.pushed), ("pulled", &self.seen.pulled)] {
            while ledger.lock().first_missing < batches * BATCH {
                if started.elapsed() > DEADLINE {
                    let (node, missing) = (&self.nodes[0], ledger.lock().first_missing);
                    let status = node.get(&format!("/subscribers/{name}")).await.json;
                    let entry = node
                        .get(&format!("/events/{}", Uuid::from_u64_pair(1, missing)))
                        .await
                        .json;
                    panic!("{name} lacks event {missing}, which is {entry}. It says {status}");
                }
                sleep(PAUSE).await;
            }
        }
    }

    pub async fn reconcile(&self, processes: &[Node]) {
        let (Seen { pushed, pulled, feed, resent_late, erasures }, node) =
            (&*self.seen, &self.nodes[0]);
        let batches = *self.wanted.borrow();
        self.send_more(0, 0).await;
        self.wait_for_readers(batches).await;
        let (erasures, mut erased) = (erasures.lock().clone(), 0);
        for id in &erasures {
            let status = async || node.get(&format!("/erasures/{id}")).await.json;
            until("an erasure", async || status().await["state"] == "done").await;
            erased += status().await["erased"].as_u64().unwrap();
        }
        // Retention does not wait for an alert, which then says what it has missed.
        let missed_some =
            processes.iter().any(|node| node.output().contains("an alert cannot read"));
        until("the alerts, and the feed", async || {
            let (alert, stats) = (node.get("/alerts/gone").await.json, node.stats().await);
            let keys = alert["keys"].as_u64().filter(|keys| missed_some || *keys == batches);
            [pushed, pulled]
                .iter()
                .all(|ledger| Some(ledger.lock().seqs_by_alert.len() as u64) == keys)
                && stats["head"] == feed.lock().0
        })
        .await;

        let stats = node.stats().await;
        let (pushed, pulled, late) = (pushed.lock(), pulled.lock(), resent_late.lock());
        for ledger in [&pushed, &pulled] {
            assert_eq!(ledger.breaches, [""; 0]);
            assert!((0..batches * BATCH).all(|number| ledger.seqs_by_number.contains_key(&number)));
            assert_eq!(
                ledger.doubled.iter().find(|number| !late.contains(&(*number / BATCH))),
                None
            );
        }
        assert!(
            pushed.seqs_by_number == pulled.seqs_by_number
                && pushed.seqs_by_alert == pulled.seqs_by_alert
        );
        assert_eq!(feed.lock().1, [0; 0], "the feed skipped to these, or repeated them");
        let stored = stats["eventTypeDistribution"]["counted"].as_u64().unwrap();
        assert!(
            (batches * BATCH..=(batches + late.len() as u64) * BATCH).contains(&stored),
            "{stored}"
        );
        assert_eq!(stats["failedCount"], 0);
        println!(
            "bulk: {} accepted, {} stored again after a late resend, {} of {batches} alerts, {} erasures of {erased} entries, no breach",
            batches * BATCH,
            stored - batches * BATCH,
            pushed.seqs_by_alert.len(),
            erasures.len(),
        );
    }
}

/// Beside its counted events, a batch has one for the alert, and one to erase.
fn batch(number: u64) -> String {
    let event = |kind: &str, space: u64, n: u64, subject: u64| {
        let id = Uuid::from_u64_pair(space, n);
        format!(
            "{{\"id\":\"{id}\",\"type\":\"{kind}\",\"subject\":\"s{subject}\",\"payload\":{{\"n\":{n}}}}}\n"
        )
    };
    let counted = (number * BATCH..(number + 1) * BATCH).map(|n| event("counted", 1, n, n % 100));
    counted.chain([event("once", 2, number, number), event("personal", 3, number, 0)]).collect()
}

async fn send(
    nodes: Vec<Client>,
    seen: Arc<Seen>,
    mut wanted: watch::Receiver<u64>,
    accepted: watch::Sender<u64>,
) {
    for number in 0..u64::MAX {
        wanted.wait_for(|wanted| *wanted > number).await.unwrap();
        let started = Instant::now();
        insist(&nodes, "/events", &batch(number)).await;
        if started.elapsed() > MIN_AGE {
            seen.resent_late.lock().insert(number);
        }
        if number % BATCHES_PER_ERASURE == 2 {
            let erasure = json!({ "filter": { "type": "personal" } }).to_string();
            let begun: Value =
                serde_json::from_slice(&insist(&nodes, "/erasures", &erasure).await).unwrap();
            seen.erasures.lock().push(begun["id"].as_str().unwrap().into());
        }
        accepted.send_replace(number + 1);
    }
}

async fn pull(nodes: Vec<Client>, seen: Arc<Seen>) {
    #[derive(Deserialize)]
    struct Pulled {
        data: Vec<Fact>,
        receipt: Option<String>,
    }
    loop {
        let answer = insist(&nodes, "/subscribers/pulled/pull?limit=1000&wait=500ms", "").await;
        let Pulled { data, receipt } = serde_json::from_slice(&answer).unwrap();
        seen.pulled.lock().take(data);
        // An ack that is lost or too late only makes the facts come again.
        for node in nodes.iter().cycle().take(20).filter(|_| receipt.is_some()) {
            let ack = node
                .request(Method::POST, "/subscribers/pulled/ack")
                .timeout(Duration::from_secs(1));
            if ack.body(json!({ "receipt": receipt }).to_string()).send().await.is_ok() {
                break;
            }
            sleep(PAUSE).await;
        }
    }
}

async fn follow(nodes: Vec<Client>, seen: Arc<Seen>) {
    const SILENCE: Duration = Duration::from_secs(4);
    for node in nodes.iter().cycle() {
        let query = format!("after={}", seen.feed.lock().0);
        let Ok(Ok(mut feed)) = timeout(SILENCE, node.try_feed(&query, &[])).await else {
            sleep(PAUSE).await;
            continue;
        };
        while let Ok(Ok(text)) = timeout(SILENCE, feed.text()).await {
            let (from, to) = match text.strip_prefix(r#"{"type":"event","data":{"seq":"#) {
                Some(rest) => {
                    rest[..rest.find(',').unwrap()].parse().map(|seq| (seq, seq)).unwrap()
                }
                None if text.contains(r#""reason":"trimmed""#) => {
                    let gap = &serde_json::from_str::<Value>(&text).unwrap()["data"];
                    (gap["from"].as_u64().unwrap(), gap["to"].as_u64().unwrap())
                }
                None => continue,
            };
            let (cursor, wrong) = &mut *seen.feed.lock();
            wrong.extend((from != *cursor + 1).then_some(from));
            *cursor = to;
        }
    }
}

#[test]
fn the_ledger_can_fail() {
    let fact = |(seq, number, kind): (u64, u64, &str)| Fact {
        seq,
        id: Uuid::from_u64_pair(1, number),
        kind: kind.into(),
        subject: "s".into(),
    };
    let mut ledger = Ledger::default();
    let alert = "throughline.alert";
    ledger.take(
        [
            (1, 0, "a"),
            (3, 1, "a"),
            (3, 1, "a"),
            (2, 2, "a"),
            (4, 0, "a"),
            (5, 9, alert),
            (6, 9, alert),
        ]
        .map(fact)
        .into(),
    );
    assert_eq!(
        (ledger.doubled, ledger.breaches),
        (vec![0], vec!["2 came after 3".into(), "s fired twice".to_owned()])
    );
}
