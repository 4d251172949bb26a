//! What many readers, or slow ones, cost the senders and each other.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpSocket},
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    questions::time_get,
    report::{Report, processor_share, quantile},
    subscribers::{Sink, add, add_all},
    support::{
        client::Client,
        events::{about, event},
        site::{Kind, Site},
    },
    traffic::{Connection, fill, request},
};

/// It matches nothing, and takes some hundred steps on each entry.
const COSTLY: &str =
    "where=[1,2,3,4,5,6,7,8].exists(a,[1,2,3,4,5,6,7,8].exists(b,size(event.source)==100*a*b))";

/// Connects a feed for each query, and reads their frames until the returned tasks are dropped.
async fn listen(node: &Client, queries: impl Iterator<Item = String>) -> JoinSet<()> {
    let feeds = stream::iter(queries).map(async |query| node.feed(&query).await).buffered(50);
    let read =
        |mut feed: crate::support::feed::Feed| async move { while feed.text().await.is_ok() {} };
    feeds.collect::<Vec<_>>().await.into_iter().map(read).collect()
}

pub async fn filtered_feeds(kind: Kind, report: &mut Report) {
    const EVENTS: u64 = 600_000;
    const SECONDS: u64 = 10;
    let mut figures = Vec::new();
    for clients in [1, 10_000] {
        let site = Site::new(kind).await;
        let node = site.node().await;
        let _feeds = listen(&node, (0..clients).map(|n| format!("subject=watched-{n}"))).await;
        let idle = processor_share(node.process.id(), sleep(Duration::from_secs(SECONDS))).await;
        let mut busy = Vec::new();
        for rate in [20, 500] {
            let mut connection = Connection::open(&node).await;
            let mut ticks = tokio::time::interval(Duration::from_secs(1) / rate as u32);
            let send = async {
                for _ in 0..rate * SECONDS {
                    ticks.tick().await;
                    connection.post(&request([about(["watched-0"])[0].to_string()])).await;
                }
            };
            busy.push(processor_share(node.process.id(), send).await);
        }
        report.add(format!("{clients} clients, no events: % of a core"), idle);
        report.add(format!("{clients} clients, 20 events/s: % of a core"), busy[0]);
        figures.push([fill(&node, 0..EVENTS).await, busy[0], busy[1], busy[1] - idle]);
    }
    let names = [
        "ingestion beside 10,000, over one",
        "processor at 20 events/s, over one",
        "processor at 500 events/s, over one",
        "the same, less the time with no events",
    ];
    for (index, name) in names.iter().enumerate() {
        report.add(name, figures[1][index] / figures[0][index]);
    }
}

pub async fn feeds_that_scan(kind: Kind, report: &mut Report) {
    const EVENTS: u64 = 300_000;
    let site = Site::new(kind).await;
    let node = site.node().await;
    fill(&node, 0..EVENTS).await;
    let alone = fill(&node, 0..EVENTS).await;
    let _feeds = listen(&node, (0..20).map(|_| format!("after=0&{COSTLY}"))).await;
    report.add(
        "ingestion beside 20 feeds that scan, over none",
        fill(&node, 0..EVENTS).await / alone,
    );
}

pub async fn cheap_question(kind: Kind, report: &mut Report) {
    let site = Site::new(kind).await;
    let node = site.node().await;
    fill(&node, 0..1_000_000).await;
    report.add("/latest alone, ms", time_get(&node, 5, "/latest").await);
    let count =
        |client: Client| async move { client.get(&format!("/counts?{COSTLY}")).await.expect(200) };
    let mut counts: JoinSet<_> = (0..16).map(|_| count(Client::clone(&node))).collect();
    sleep(Duration::from_secs(1)).await;
    report.add("/latest beside 16 slow counts, ms", time_get(&node, 5, "/latest").await);
    assert!(counts.try_join_next().is_none());
}

pub async fn webhooks_that_hang(kind: Kind, report: &mut Report) {
    for count in [0, 20] {
        let (site, sink) = (Site::new(kind).await, Sink::start(Duration::ZERO));
        let (node, silent) = (site.node().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
        let url = format!("http://{}/", silent.local_addr().unwrap());
        let hangs = json!({ "handler": "webhook", "url": url, "filter": {}, "ordered": false });
        add_all(&node, vec![hangs; count]).await;
        add(&node, "healthy", json!({ "handler": "webhook", "url": sink.url, "filter": {} })).await;
        let mut delays = Vec::new();
        for sent in 1..=60 {
            let (large, started) =
                (event("large", json!({ "text": "x".repeat(300_000) })), Instant::now());
            node.post("/events", large).await.expect(202);
            sink.wait_for(sent).await;
            delays.push(started.elapsed().as_secs_f64() * 1000.0);
        }
        report.add(
            format!("beside {count} that hang: the median delay, ms"),
            quantile(&mut delays, 0.5),
        );
        report
            .add(format!("beside {count} that hang: the longest, ms"), quantile(&mut delays, 1.0));
    }
}

/// The workers share one subscriber, or each has its own.
pub async fn workers_that_do_not_read(kind: Kind, report: &mut Report) {
    const WORKERS: usize = 200;
    for subscribers in [1, WORKERS] {
        let site = Site::new(kind).await;
        let node = site.node().await;
        for _ in 0..2 * WORKERS {
            node.store(event("large", json!({ "text": "x".repeat(1_000_000) }))).await;
        }
        let settings = json!({ "handler": "pull", "filter": {}, "ordered": false, "after": 0 });
        add_all(&node, vec![settings; subscribers]).await;
        let mut workers = Vec::new();
        for n in 0..WORKERS {
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_recv_buffer_size(4096).unwrap();
            let mut worker = socket.connect(([127, 0, 0, 1], node.port).into()).await.unwrap();
            let path = format!("/subscribers/s{}/pull?limit=1&wait=20s", n % subscribers);
            let pull =
                format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n");
            worker.write_all(pull.repeat(5).as_bytes()).await.unwrap();
            workers.push(worker);
        }
        sleep(Duration::from_secs(10)).await;
        report.add(
            format!("200 workers of {subscribers} subscribers: peak memory, MiB"),
            node.process.memory("VmHWM"),
        );
    }
}
