//! Many feed clients, and one that comes from far behind.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::{task::JoinSet, time::Instant};

use crate::{
    bare, latency,
    report::{Report, quantile},
    support::{
        client::Client,
        feed::Feed,
        site::{Kind, Site},
    },
    traffic::fill,
};

async fn connect(node: &Client, count: usize) -> Vec<Feed> {
    stream::iter(0..count).map(|_| node.feed("")).buffered(50).collect().await
}

pub async fn a_thousand_clients(kind: Kind, report: &mut Report) {
    const SECONDS: u64 = 5;
    for rate in [200, 1000] {
        let site = Site::new(kind).await;
        let node = site.node().await;
        let readers = connect(&node, 999).await.into_iter().map(|mut feed| async move {
            feed.read_whole(0, rate * SECONDS).await;
            Instant::now()
        });
        let (readers, started): (JoinSet<_>, _) = (readers.collect(), Instant::now());
        let mut times = latency::at(&node, rate, SECONDS).await;
        let last = readers.join_all().await.into_iter().max().unwrap();
        let behind = (last - started).saturating_sub(Duration::from_secs(SECONDS));
        report.add(format!("{rate} events/s: median POST to feed, ms"), quantile(&mut times, 0.5));
        report.add(
            format!("{rate} events/s: the slowest client ends behind by, ms"),
            behind.as_secs_f64() * 1000.0,
        );
    }
}

pub async fn idle_clients(kind: Kind, report: &mut Report) {
    const CLIENTS: usize = 10_000;
    let site = Site::new(kind).await;
    let node = site.node().await;
    let before = node.process.memory("VmRSS");
    let mut feeds = connect(&node, CLIENTS).await;
    // Each has been written to a few times, so that its buffers are in use.
    for _ in 0..3 {
        for feed in &mut feeds {
            feed.text().await.unwrap();
        }
    }
    report.add(
        "memory for each of 10,000 idle clients, KiB",
        (node.process.memory("VmRSS") - before) * 1024.0 / CLIENTS as f64,
    );
}

pub async fn resume(kind: Kind, report: &mut Report) {
    const ENTRIES: u64 = 1_000_000;
    let site = Site::new(kind).await;
    let node = site.node().await;
    fill(&node, 0..ENTRIES).await;
    let bare = bare::range_read(&site, ENTRIES).await;
    let started = Instant::now();
    node.feed("after=0").await.read_whole(0, ENTRIES).await;
    let rate = ENTRIES as f64 / started.elapsed().as_secs_f64();
    report.add("bare range read, entries/s", bare);
    report.add("resumed feed, entries/s", rate);
    report.add("feed over bare read", rate / bare);
}
