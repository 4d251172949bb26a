//! The continuous backup, with MinIO on the same cores.

use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use crate::{
    report::{Report, quantile},
    support::{
        node::Node,
        proxy::Proxy,
        services::Minio,
        site::{Kind, Site},
    },
    throughput::BATCHES,
    traffic::{Connection, Mix, drive, fill, requests},
};

async fn backed_up(kind: Kind, minio: &Minio, port: u16) -> Site {
    let mut site = Site::new(kind).await;
    let prefix = site.name.clone();
    minio.attach(&mut site, &prefix, port);
    site
}

/// Sends batches at `rate` events a second, for `seconds`.
async fn send_steadily(node: &Node, rate: u64, seconds: u64) {
    let mut ticks = interval(Duration::from_secs_f64(BATCHES.each as f64 / rate as f64));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Burst);
    let mut connection = Connection::open(node).await;
    for first in (0..rate * seconds).step_by(BATCHES.each as usize) {
        let batch = requests(Mix::BuiltIn, first..first + BATCHES.each, BATCHES.each);
        ticks.tick().await;
        connection.post(&batch[0]).await;
    }
}

pub async fn cost_and_lag(kind: Kind, report: &mut Report) {
    let minio = Minio::start().await;
    let events = if kind == Kind::Embedded { 1_500_000 } else { 150_000 };
    let batches = requests(Mix::BuiltIn, 0..events, BATCHES.each);
    let rate = async |site: &Site, connections| {
        drive(&[site.node().await], &batches, events, connections).await
    };
    let off = rate(&Site::new(kind).await, BATCHES.connections).await;
    let on = rate(&backed_up(kind, &minio, minio.port).await, BATCHES.connections).await;
    report.add("without a backup, events/s", off);
    report.add("with a backup, over without", on / off);
    for connections in [BATCHES.connections, 32] {
        let mut site = backed_up(kind, &minio, minio.port).await;
        let synchronous =
            rate(site.set("THROUGHLINE__BACKUP__SYNCHRONOUS", true), connections).await;
        report.add(format!("synchronous from {connections} senders, over not"), synchronous / on);
    }

    let site = backed_up(kind, &minio, minio.port).await;
    let (node, mut lags) = (site.node().await, Vec::new());
    let sample = async {
        loop {
            sleep(Duration::from_millis(50)).await;
            lags.extend(node.stats().await["backup"]["lagSeconds"].as_f64());
        }
    };
    tokio::select! {
        () = send_steadily(&node, off as u64 / 2, 15) => {}
        () = sample => {}
    }
    report.add("lag at half of the full rate, 99th percentile, s", quantile(&mut lags, 0.99));
    report.add("memory at its peak, MiB", node.process.memory("VmHWM"));
}

/// Each count is of 70 seconds, so that it includes a checkpoint.
pub async fn request_rate(kind: Kind, report: &mut Report) {
    const SECONDS: u64 = 70;
    let minio = Minio::start().await;
    let per_minute = async |rate| {
        let proxy = Proxy::to(minio.port).await;
        let site = backed_up(kind, &minio, proxy.port).await;
        let node = site.node().await;
        node.wait_for_stat("/backup/through", 0).await;
        sleep(Duration::from_secs(1)).await;
        let before = proxy.http_requests();
        match rate {
            0 => sleep(Duration::from_secs(SECONDS)).await,
            _ => send_steadily(&node, rate, SECONDS).await,
        }
        (proxy.http_requests() - before) as f64 * 60.0 / SECONDS as f64
    };
    let (idle, busy) = tokio::join!(per_minute(0), per_minute(10_000));
    report.add("requests a minute, idle", idle);
    report.add("requests a minute, at 10,000 events/s", busy);
}

pub async fn restore(kind: Kind, report: &mut Report) {
    let (minio, step) = (Minio::start().await, 500_000);
    let entries = if kind == Kind::Embedded { 10_000_000 } else { step };
    let site = backed_up(kind, &minio, minio.port).await;
    let (mut node, mut ingesting) = (site.node().await, 0.0);
    for first in (0..entries).step_by(step as usize) {
        ingesting += step as f64 / fill(&node, first..first + step).await;
    }
    node.stop().await;

    let mut empty = Site::new(kind).await;
    minio.attach(&mut empty, &site.name, minio.port);
    let started = Instant::now();
    let node = empty.node().await;
    let restoring = started.elapsed().as_secs_f64();
    node.wait_for_stat("/head", entries).await;
    report.add(format!("restore of {entries} entries, s"), restoring);
    report.add("speed of the restore, over ingesting them", ingesting / restoring);
    report.add("memory at its peak, MiB", node.process.memory("VmHWM"));
}
