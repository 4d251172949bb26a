//! An embedded log of many millions of events with random ids, beside its peers.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{
    growth::disk_bytes,
    peers::Peer,
    report::{Report, quantile},
    support::{node::Node, process::Signal, site::Site},
    throughput::{BATCHES, Shape},
    traffic::{Mix, drive, requests},
};

pub const MILLION: u64 = 1_000_000;

/// Sends the events of this million, which is counted from 0, and returns their rate.
pub async fn send_million(node: &Node, million: u64) -> f64 {
    let requests = requests(Mix::Plain, million * MILLION..(million + 1) * MILLION, BATCHES.each);
    drive(std::slice::from_ref(node), &requests, MILLION, BATCHES.connections).await
}

/// What the process has caused to be written to the disk so far.
fn bytes_written(node: &Node) -> f64 {
    let counts = std::fs::read_to_string(format!("/proc/{}/io", node.process.id())).unwrap();
    counts.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
}

/// The median, in ms, of five starts after a kill, each until the node has stored an event.
async fn time_to_start(node: &mut Node) -> f64 {
    let mut times = Vec::new();
    for _ in 0..5 {
        node.end(Signal::KILL).await;
        let started = Instant::now();
        node.respawn();
        while !node.is_ready().await {
            sleep(Duration::from_millis(1)).await;
        }
        node.store(crate::support::events::app("after a kill")).await;
        times.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    quantile(&mut times, 0.5)
}

/// `MILLIONS` makes the log longer than ten million, for its memory and its last rate.
pub async fn beside_peers(report: &mut Report) {
    let millions =
        std::env::var("MILLIONS").map_or(10, |given| given.parse::<u64>().unwrap().max(10));
    let shape = Shape { events: MILLION, ..BATCHES };
    let (valkey, jetstream) = (Peer::Valkey.rate(shape).await, Peer::JetStream.rate(shape).await);
    report.add("Valkey, events/s", valkey);
    report.add("JetStream, events/s", jetstream);

    let site = Site::embedded();
    let mut node = site.node().await;
    let first = send_million(&node, 0).await;
    report.add("the first million, events/s", first);
    report.add("the first million over Valkey", first / valkey);
    let mut peak = node.process.memory("VmHWM");
    let first_start = time_to_start(&mut node).await;

    for million in 1..9 {
        send_million(&node, million).await;
    }
    let written = bytes_written(&node);
    let tenth = send_million(&node, 9).await;
    report.add("the tenth million, events/s", tenth);
    report.add("the tenth million over Valkey", tenth / valkey);
    report.add("the tenth million over JetStream", tenth / jetstream);
    report.add("bytes written for each of them", (bytes_written(&node) - written) / MILLION as f64);
    peak = peak.max(node.process.memory("VmHWM"));
    report.add("peak memory at ten million, MiB", peak);
    report.add("bytes kept for each event", disk_bytes(&site).await / (10 * MILLION) as f64);
    let tenth_start = time_to_start(&mut node).await;
    report.add("a start after a kill at ten million, ms", tenth_start);
    report.add("over a start at one million", tenth_start / first_start);

    for million in 10..millions {
        let rate = send_million(&node, million).await;
        if million + 1 == millions {
            report.add(format!("million {millions}, events/s"), rate);
            report.add("peak memory then, MiB", peak.max(node.process.memory("VmHWM")));
        }
    }
}
