//! What subscribers, alerts and workers cost while they have nothing to do.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    report::{Report, processor_share},
    subscribers::{Sink, add, add_all, stored_bytes},
    support::{
        client::Client,
        events::about,
        node::Node,
        process::free_port,
        site::{Kind, Site},
        until,
    },
    traffic::fill,
};

const QUICK_RETENTION: &str = "retention = { max_age = '5s', min_age = '5s' }";

async fn idle_share(node: &Node) -> f64 {
    processor_share(node.process.id(), sleep(Duration::from_secs(10))).await
}

/// Restarts the node with retention, and returns the entries that it trims in a second.
async fn trim(site: &mut Site, node: &mut Node, head: u64) -> f64 {
    site.configure(QUICK_RETENTION);
    node.restart().await;
    let trimmed = async || {
        let page = node.get("/events?after=0&limit=1").await;
        page.json["gap"]["to"].as_u64().unwrap_or(0)
    };
    until("the first trim", async || trimmed().await > 0).await;
    let (first, started) = (trimmed().await, Instant::now());
    while trimmed().await < head - 1 {
        sleep(Duration::from_millis(20)).await;
    }
    (head - first) as f64 / started.elapsed().as_secs_f64()
}

pub async fn webhooks(kind: Kind, report: &mut Report) {
    const EVENTS: u64 = 1_000_000;
    let mut rates = Vec::new();
    for count in [0, 10_000] {
        let (mut site, sink) = (Site::new(kind).await, Sink::start(Duration::ZERO));
        let mut node = site.node().await;
        let narrow = |subject: String| json!({ "handler": "webhook", "url": sink.url, "filter": { "subject": subject } });
        add_all(&node, (1..count).map(|n| narrow(format!("nobody-{n}")))).await;
        if count > 0 {
            node.store(about(["sought"])).await;
            add(&node, "sought", narrow("sought".into())).await;
            report.add("idle processor with 10,000 webhooks, % of a core", idle_share(&node).await);
        }
        fill(&node, 0..EVENTS).await;
        if count > 0 {
            let started = Instant::now();
            node.post("/subscribers/sought/seek", json!({ "after": 0 })).await.expect(204);
            sink.wait_for(1).await;
            report.add(
                "from a seek among them to its first fact, ms",
                started.elapsed().as_secs_f64() * 1000.0,
            );
        }
        rates.push(trim(&mut site, &mut node, EVENTS).await);
    }
    report.add("retention alone, entries/s", rates[0]);
    report.add("retention with 10,000 idle webhooks, over none", rates[1] / rates[0]);
}

pub async fn dead_webhooks(kind: Kind, report: &mut Report) {
    const EVENTS: u64 = 200_000;
    let dead = json!({ "handler": "webhook", "url": format!("http://127.0.0.1:{}/", free_port()), "filter": {} });
    let mut sizes = Vec::new();
    for count in [1, 5] {
        let mut site = Site::new(kind).await;
        let mut node = site.node().await;
        add_all(&node, vec![dead.clone(); count]).await;
        fill(&node, 0..EVENTS).await;
        trim(&mut site, &mut node, EVENTS).await;
        node.stop().await;
        sizes.push(stored_bytes(&site).await);
    }
    report.add("disk for each owed entry, bytes", sizes[0] / EVENTS as f64);
    report.add("disk with five dead webhooks, over one", sizes[1] / sizes[0]);
}

pub async fn alerts(kind: Kind, report: &mut Report) {
    const KEYS: usize = 5000;
    let site = Site::new(kind).await;
    let node = site.node().await;
    let settings = json!({ "filter": { "type": "app" }, "by": "subject", "silent_for": "1h" });
    for n in 0..200 {
        node.put(&format!("/alerts/a{n}"), &settings).await.expect(201);
    }
    node.store(about((0..KEYS).map(|n| format!("key-{n}")))).await;
    node.store(about(["no other entry has this"])).await;
    until("the keys", async || {
        let alerts = node.pages("/alerts?after", "0").await;
        alerts.iter().all(|alert| alert["keys"] == KEYS + 1)
    })
    .await;
    sleep(Duration::from_secs(10)).await;
    report
        .add("idle processor with 200 alerts of 5,000 keys, % of a core", idle_share(&node).await);

    for (subject, name) in [("unknown", "that no alert knows"), ("key-7", "that every alert has")] {
        let started = Instant::now();
        let begun =
            node.post("/erasures", json!({ "filter": { "subject": subject } })).await.expect(202);
        let path = format!("/erasures/{}", begun["id"].as_str().unwrap());
        until("the erasure", async || node.get(&path).await.json["state"] == "done").await;
        report.add(format!("erasing a subject {name}, s"), started.elapsed().as_secs_f64());
    }
}

/// The workers share one subscriber, or each has its own.
pub async fn waiting_workers(kind: Kind, report: &mut Report) {
    const WORKERS: usize = 2000;
    for subscribers in [1, WORKERS] {
        let site = Site::new(kind).await;
        let node = site.node().await;
        let settings: Value = json!({ "handler": "pull", "filter": {}, "ordered": false });
        add_all(&node, vec![settings; subscribers]).await;
        let pull = |n| {
            let (client, path) =
                (Client::clone(&node), format!("/subscribers/s{}/pull?wait=60s", n % subscribers));
            async move { client.post(&path, "").await.expect(200) }
        };
        let mut workers: JoinSet<_> = (0..WORKERS).map(pull).collect();
        sleep(Duration::from_secs(5)).await;
        report.add(
            format!("2,000 workers of {subscribers} subscribers: % of a core"),
            idle_share(&node).await,
        );
        assert!(workers.try_join_next().is_none());
    }
}
