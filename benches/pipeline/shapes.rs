//! Other kinds of input than small events at `/events`, on the embedded back end.

use tokio::time::Instant;

use crate::{
    growth::disk_bytes,
    long::MILLION,
    report::Report,
    support::site::Site,
    throughput::BATCHES,
    traffic::{Connection, Mix, drive, requests},
};

pub async fn each(report: &mut Report) {
    let mut plain = 0.0;
    for (name, mix, events, each) in [
        ("200-byte events", Mix::Plain, 500_000, 500),
        ("senders' own ids", Mix::OwnIds, 500_000, 500),
        ("/logs", Mix::Pino, 500_000, 500),
        ("OTLP as JSON", Mix::Otlp, 500_000, 500),
        ("5 KB events", Mix::Text(5000), 50_000, 50),
        ("500 KB events", Mix::Text(500_000), 500, 1),
    ] {
        let (site, requests) = (Site::embedded(), requests(mix, 0..events, each));
        let mut node = site.node().await;
        let rate = drive(std::slice::from_ref(&node), &requests, events, BATCHES.connections).await;
        let sent = requests.iter().map(Vec::len).sum::<usize>() as f64;
        let megabytes = rate * sent / events as f64 / 1e6;
        plain = if mix == Mix::Plain { megabytes } else { plain };
        node.stop().await;
        report.add(format!("{name}: events/s"), rate);
        report.add(format!("{name}: bytes/s over 200-byte events"), megabytes / plain);
        report.add(format!("{name}: bytes kept over bytes sent"), disk_bytes(&site).await / sent);
    }
    resend(report).await;
    one_at_a_time(report).await;
}

async fn resend(report: &mut Report) {
    let (site, requests) = (Site::embedded(), requests(Mix::Plain, 0..MILLION, BATCHES.each));
    let node = site.node().await;
    let first = drive(std::slice::from_ref(&node), &requests, MILLION, BATCHES.connections).await;
    let started = Instant::now();
    drive(std::slice::from_ref(&node), &requests, 0, BATCHES.connections).await;
    let again = MILLION as f64 / started.elapsed().as_secs_f64();
    assert_eq!(node.metric("throughline_events_duplicate_total").await, Some(MILLION as f64));
    report.add("a resend of a million: events/s", again);
    report.add("a resend of a million: over their first sending", again / first);
}

/// Each event is a commit of its own, as at one event a second. No step of the log depends on time.
async fn one_at_a_time(report: &mut Report) {
    const EVENTS: u64 = 50_000;
    let site = Site::embedded();
    let mut node = site.node().await;
    let mut connection = Connection::open(&node).await;
    for request in requests(Mix::Plain, 0..EVENTS, 1) {
        connection.post(&request).await;
    }
    node.stop().await;
    report.add("one commit for each event: bytes kept", disk_bytes(&site).await / EVENTS as f64);
}
