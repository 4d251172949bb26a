//! What subscribers cost the senders, and how fast they get their facts.

use std::{sync::Arc, time::Duration};

use actix_web::{App, HttpResponse, HttpServer, dev::ServerHandle, web};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::{
    latency,
    report::{Report, quantile},
    support::{
        client::Client,
        node::Node,
        process::free_port,
        site::{Kind, Site},
    },
    traffic::{Mix, drive, fill, requests, steadily, time_of},
};

const EVENTS: u64 = 200_000;

/// A receiver that only counts, so that it takes little of the shared processor.
pub struct Sink {
    pub url: String,
    seen: Arc<Mutex<Seen>>,
    server: ServerHandle,
}

#[derive(Default)]
struct Seen {
    facts: u64,
    /// For each request, the `occurredAt` of its first fact, and when it came.
    requests: Vec<(jiff::Timestamp, Instant)>,
}

fn count_facts(body: &[u8]) -> u64 {
    memchr::memmem::find_iter(body, br#"{"log":""#).count() as u64
}

impl Sink {
    pub fn start(delay: Duration) -> Self {
        let (port, seen) = (free_port(), Arc::<Mutex<Seen>>::default());
        let shared = web::Data::from(seen.clone());
        let receive = move |seen: web::Data<Mutex<Seen>>, body: String| async move {
            let (now, time) = (Instant::now(), body.split_once(r#""occurredAt":""#).unwrap().1);
            seen.lock().requests.push((time[..time.find('"').unwrap()].parse().unwrap(), now));
            if !delay.is_zero() {
                sleep(delay).await;
            }
            seen.lock().facts += count_facts(body.as_bytes());
            HttpResponse::NoContent().finish()
        };
        let app = move || {
            App::new()
                .app_data(shared.clone())
                .app_data(web::PayloadConfig::new(4 << 20))
                .default_service(web::to(receive))
        };
        let server = HttpServer::new(app).workers(1).disable_signals().tcp_nodelay(true);
        let server = server.bind(("127.0.0.1", port)).unwrap().run();
        let sink = Self { url: format!("http://127.0.0.1:{port}/"), seen, server: server.handle() };
        tokio::spawn(server);
        sink
    }

    /// Returns the requests per second, from the first request to the last.
    pub fn rate(&self) -> f64 {
        let requests = &self.seen.lock().requests;
        let intervals = requests.len() - 1;
        intervals as f64 / (requests[intervals].1 - requests[0].1).as_secs_f64()
    }

    pub async fn wait_for(&self, facts: u64) {
        while self.seen.lock().facts < facts {
            sleep(Duration::from_millis(2)).await;
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        drop(self.server.stop(false));
    }
}

pub async fn add(node: &Client, name: impl std::fmt::Display, settings: Value) {
    node.put(&format!("/subscribers/{name}"), settings).await.expect(201);
}

/// They are named `s0`, `s1` and so on.
pub async fn add_all(node: &Client, all: impl IntoIterator<Item = Value>) {
    let adding =
        all.into_iter().enumerate().map(|(n, settings)| add(node, format!("s{n}"), settings));
    stream::iter(adding).buffer_unordered(8).count().await;
}

fn per_second(count: u64, started: Instant) -> f64 {
    count as f64 / started.elapsed().as_secs_f64()
}

struct Ingested {
    rate: f64,
    peak_memory: f64,
    stored_bytes: f64,
}

async fn ingest(kind: Kind, subscribers: Vec<Value>, then: impl AsyncFnOnce(Instant)) -> Ingested {
    let site = Site::new(kind).await;
    let mut node: Node = site.node().await;
    add_all(&node, subscribers).await;
    let (requests, started) = (requests(Mix::BuiltIn, 0..EVENTS, 500), Instant::now());
    let rate = drive(std::slice::from_ref(&node), &requests, EVENTS, 4).await;
    then(started).await;
    let peak_memory = node.process.memory("VmHWM");
    node.stop().await;
    Ingested { rate, peak_memory, stored_bytes: stored_bytes(&site).await }
}

/// Without free pages and logs, whose size depends on when they were last reused.
pub async fn stored_bytes(site: &Site) -> f64 {
    if site.kind == Kind::Embedded {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        return site.sqlite().query_row(sql, [], |row| row.get(0)).unwrap();
    }
    let stats = site.mongo().await.run_command(mongodb::bson::doc! { "dbStats": 1 }).await.unwrap();
    json!(stats.get("dataSize")).as_f64().unwrap()
}

pub async fn twenty_that_are_down(kind: Kind, report: &mut Report) {
    let down = json!({ "handler": "webhook", "url": format!("http://127.0.0.1:{}/", free_port()), "filter": {} });
    let none = ingest(kind, Vec::new(), async |_| {}).await;
    let twenty = ingest(kind, vec![down; 20], async |_| {}).await;
    report.add("ingestion with 20 that are down, over none", twenty.rate / none.rate);
    report.add("their extra disk, %", (twenty.stored_bytes / none.stored_bytes - 1.0) * 100.0);
}

/// Each wants the events of one user, which together are two in five, or else a subject that has none.
pub async fn a_thousand_narrow_ones(kind: Kind, report: &mut Report) {
    let none = ingest(kind, Vec::new(), async |_| {}).await;
    for batch in [1, 100] {
        let sink = Sink::start(Duration::ZERO);
        let settings = |n| json!({ "handler": "webhook", "url": sink.url, "batch": batch, "filter": { "subject": format!("user-{n}") } });
        let delivered = async |started| {
            sink.wait_for(EVENTS * 2 / 5).await;
            report.add(
                format!("batch = {batch}: until the last is delivered, facts/s"),
                per_second(EVENTS * 2 / 5, started),
            );
        };
        let many = ingest(kind, (0..1000).map(settings).collect(), delivered).await;
        report.add(
            format!("batch = {batch}: ingestion with 1,000, over none"),
            many.rate / none.rate,
        );
        report.add(
            format!("batch = {batch}: extra memory, MiB"),
            many.peak_memory - none.peak_memory,
        );
    }
}

pub async fn by_subject(kind: Kind, report: &mut Report) {
    const FACTS: u64 = 10_000;
    let (site, sink) = (Site::new(kind).await, Sink::start(Duration::from_millis(50)));
    let node = site.node().await;
    fill(&node, 0..FACTS).await;
    let started = Instant::now();
    add(&node, "s", json!({ "handler": "webhook", "url": sink.url, "filter": {}, "after": 0, "ordered": "subject", "concurrency": 64 })).await;
    sink.wait_for(FACTS).await;
    report.add("by subject, over the limit of 1,280/s", per_second(FACTS, started) / 1280.0);
}

pub async fn backfill(kind: Kind, report: &mut Report) {
    const FACTS: u64 = 1_000_000;
    let (site, sink) = (Site::new(kind).await, Sink::start(Duration::ZERO));
    let node = site.node().await;
    fill(&node, 0..FACTS).await;
    let (bare, started) = (crate::bare::range_read(&site, FACTS).await, Instant::now());
    node.feed("after=0").await.read_whole(0, FACTS).await;
    let feed = per_second(FACTS, started);

    let started = Instant::now();
    add(
        &node,
        "pushed",
        json!({ "handler": "webhook", "url": sink.url, "filter": {}, "after": 0, "batch": 500 }),
    )
    .await;
    sink.wait_for(FACTS).await;
    let pushed = per_second(FACTS, started);

    let (started, mut count) = (Instant::now(), 0);
    add(&node, "pulled", json!({ "handler": "pull", "filter": {}, "after": 0 })).await;
    while count < FACTS {
        let request = node.request(reqwest::Method::POST, "/subscribers/pulled/pull?limit=500");
        let body = request.send().await.unwrap().text().await.unwrap();
        count += count_facts(body.as_bytes());
        let receipt = body.rsplit_once(r#""receipt":"#).unwrap().1;
        node.post("/subscribers/pulled/ack", format!(r#"{{"receipt":{receipt}"#)).await.expect(204);
    }
    let pulled = per_second(FACTS, started);
    report.add("a feed's catch-up, entries/s", feed);
    report.add("feed over bare read", feed / bare);
    report.add("pushed over feed", pushed / feed);
    report.add("pulled over feed", pulled / feed);
}

pub async fn latency(kind: Kind, report: &mut Report) {
    const RATE: u64 = 200;
    const SECONDS: u64 = 5;
    let (site, sink) = (Site::new(kind).await, Sink::start(Duration::ZERO));
    let node = site.node().await;
    let to_feed = quantile(&mut latency::at(&node, RATE, SECONDS).await, 0.5);
    add(&node, "s", json!({ "handler": "webhook", "url": sink.url, "filter": {} })).await;
    let sent = steadily(&node, RATE, RATE * SECONDS).await;
    sink.wait_for(RATE * SECONDS).await;
    let took = |(time, arrived): &(jiff::Timestamp, Instant)| {
        (*arrived - sent[time.duration_since(time_of(0)).as_millis() as usize]).as_secs_f64()
            * 1000.0
    };
    let to_webhook = quantile(&mut Vec::from_iter(sink.seen.lock().requests.iter().map(took)), 0.5);
    report.add("median from POST to webhook, ms", to_webhook);
    report.add("over POST to feed", to_webhook / to_feed);
}
