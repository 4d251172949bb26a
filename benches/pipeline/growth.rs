//! What happens as the log, or a request, grows.

use std::{fs::File, process::Stdio, time::Duration};

use mongodb::bson::doc;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use crate::{
    report::{Report, quantile},
    support::{
        client::Client,
        events::{items, temperature, with},
        process::Process,
        site::{Kind, Site},
    },
    traffic::{Connection, Mix, drive, fill, requests, time_of},
};

pub async fn first_page(node: &Client, query: &str, entries: usize) -> f64 {
    let mut times = Vec::new();
    for _ in 0..31 {
        let started = Instant::now();
        let body = node
            .request(reqwest::Method::GET, &format!("/events?{query}"))
            .send()
            .await
            .unwrap()
            .bytes()
            .await
            .unwrap();
        times.push(started.elapsed().as_secs_f64() * 1000.0);
        assert_eq!(
            items(&serde_json::from_slice::<Value>(&body).unwrap()["data"]).len(),
            entries,
            "{query}"
        );
    }
    quantile(&mut times, 0.5)
}

/// Twenty rare events lie among the first 100,000, as far from the head as they can be.
pub async fn history(kind: Kind, report: &mut Report) {
    let mut site = Site::new(kind).await;
    let node = site.configure("types.rare = {}").node().await;
    for first in (0..100_000).step_by(5000) {
        let rare = with(
            with(with(temperature(75.0, "C"), "type", "rare"), "source", "rare"),
            "subject",
            "rare",
        );
        node.store(Value::from_iter([rare, temperature(75.0, "C")])).await;
        fill(&node, first..first + 5000).await;
    }
    let range =
        |first: u64, length| format!("since={}&until={}", time_of(first), time_of(first + length));
    let queries = [
        ("a common type", "type=sensor".into(), 100),
        ("a rare type", "type=rare".into(), 20),
        ("a rare source", "source=rare".into(), 20),
        ("a subject of one in 1,000", "subject=user-757".into(), 100),
        ("a rare subject", "subject=rare".into(), 20),
        ("a rare classification", "classification=warning".into(), 20),
        ("an absent subject of a common type", "type=app&subject=nobody".into(), 0),
        ("an early range of 50 ms", range(20_000, 50), 50),
        ("an early range of 60 s", range(20_000, 60_000), 100),
    ];
    let mut small = Vec::new();
    for (_, query, entries) in &queries {
        small.push(first_page(&node, query, *entries).await);
    }
    fill(&node, 100_000..1_000_000).await;
    for ((name, query, entries), small) in queries.iter().zip(small) {
        let large = first_page(&node, query, *entries).await;
        report.add(format!("{name}: at a million, ms"), large);
        report.add(format!("{name}: over 100,000"), large / small);
    }

    let (backup, target) = (site.path("backup.jsonl"), Site::new(kind).await);
    let exporting = Process::spawn(
        site.command().arg("export").stdout(File::create(&backup).unwrap()).stderr(Stdio::null()),
    );
    report.add("export of a million entries: peak memory, MiB", peak_memory(exporting).await);
    let importing =
        Process::spawn(target.command().arg("import").arg(backup).stderr(Stdio::null()));
    report.add("import of them: peak memory, MiB", peak_memory(importing).await);
}

async fn peak_memory(mut process: Process) -> f64 {
    let mut peak = 0.0;
    while process.status().inspect(|status| assert!(status.success())).is_none() {
        peak = process.try_memory("VmHWM").unwrap_or(peak);
        sleep(Duration::from_millis(20)).await;
    }
    peak
}

pub async fn scaling(kind: Kind, report: &mut Report) {
    let mut figures = Vec::new();
    for events in [10_000, 100_000] {
        let site = Site::new(kind).await;
        let (node, request) = (site.node().await, requests(Mix::Ordered, 0..events, events));
        let idle = node.process.memory("VmHWM");
        let (mut feed, mut connection, started) =
            (node.feed("").await, Connection::open(&node).await, Instant::now());
        tokio::join!(connection.post(&request[0]), feed.read_whole(0, events));
        figures.push([started.elapsed().as_secs_f64(), node.process.memory("VmHWM") - idle]);
    }
    report.add(
        "one request of 100,000 events over one of 10,000: time",
        figures[1][0] / figures[0][0],
    );
    report.add("the same: added memory", figures[1][1] / figures[0][1]);
}

pub async fn disk_bytes(site: &Site) -> f64 {
    if site.kind == Kind::Embedded {
        // A file may be gone by the time that it is measured.
        let files = std::fs::read_dir(site.path("data")).unwrap();
        return files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len() as f64)).sum();
    }
    let stats = site.mongo().await.run_command(doc! { "dbStats": 1 }).await.unwrap();
    serde_json::to_value(stats.get("totalSize")).unwrap().as_f64().unwrap()
}

/// Of the stopped node's file, which then has no write-ahead log.
pub async fn bytes_per_event(report: &mut Report) {
    const EVENTS: u64 = 1_000_000;
    let site = Site::embedded();
    let mut node = site.node().await;
    drive(std::slice::from_ref(&node), &requests(Mix::Plain, 0..EVENTS, 500), EVENTS, 4).await;
    node.stop().await;
    report.add("disk for a 200-byte event, bytes", disk_bytes(&site).await / EVENTS as f64);
    let sql =
        "SELECT name, pgsize FROM dbstat('main', 1) WHERE pgsize > 100000 ORDER BY pgsize DESC";
    let connection = site.sqlite();
    for part in connection.prepare(sql).unwrap().query_map([], |row| row.try_into()).unwrap() {
        let (name, bytes): (String, f64) = part.unwrap();
        report.add(format!("of it in {name}"), bytes / EVENTS as f64);
    }
}

/// An hour at 1,000 events/s, of which about the last 25 s are kept. MongoDB gives space back only
/// many minutes after a delete, so no shorter run shows where it levels off.
pub async fn retention(kind: Kind, report: &mut Report) {
    const RATE: u64 = 1000;
    let mut site = Site::new(kind).await;
    let node = site.configure("retention = { max_bytes = '10MB', min_age = '5s' }").node().await;
    let mut connection = Connection::open(&node).await;
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    for second in 1..=3600_u64 {
        ticks.tick().await;
        let mix = if second.is_multiple_of(2) { Mix::Ordered } else { Mix::BuiltIn };
        connection.post(&requests(mix, second * RATE..(second + 1) * RATE, RATE)[0]).await;
        if second.is_multiple_of(300) {
            let used = disk_bytes(&site).await / f64::from(1 << 20);
            report.add(format!("disk use after {} min, MiB", second / 60), used);
        }
    }
}
