//! What streams cost, and how far they keep out of each other's way.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use crate::{
    latency,
    report::{Report, processor_time, quantile},
    support::{
        node::Node,
        site::{Kind, Site},
    },
    traffic::{Mix, drive, requests},
};

const EVENTS: u64 = 200_000;

async fn node_with(kind: Kind, streams: usize) -> (Node, Site) {
    let mut site = Site::new(kind).await;
    site.configure(&(0..streams).map(|n| format!("streams.s{n} = {{}}\n")).collect::<String>());
    (site.node().await, site)
}

pub async fn beside_each_other(kind: Kind, report: &mut Report) {
    let mut rates = Vec::new();
    for streams in [1, 4] {
        let (node, _site) = node_with(kind, streams as usize).await;
        let (share, started) = (requests(Mix::BuiltIn, 0..EVENTS / streams, 500), Instant::now());
        let send =
            async |n| drive(&[node.stream(&format!("s{n}"))], &share, EVENTS / streams, 4).await;
        join_all((0..streams).map(send)).await;
        rates.push(EVENTS as f64 / started.elapsed().as_secs_f64());
    }
    report.add("four streams together, over one", rates[1] / rates[0]);

    let (node, _site) = node_with(kind, 1).await;
    let quiet = quantile(&mut latency::at(&node, 200, 2).await, 0.5);
    // The flood is sent from a thread of its own, so that it does not hold up this one's clock.
    let (flooded, events) = (node.stream("s0"), (rates[0] * 5.0) as u64 / 500 * 500);
    let flood = requests(Mix::BuiltIn, 0..events, 500);
    let sending = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(drive(&[flooded], &flood, events, 4))
    });
    tokio::time::sleep(Duration::from_millis(500)).await;
    let stored = async || node.stream("s0").stats().await["head"].as_f64().unwrap();
    let (before, started) = (stored().await, Instant::now());
    let beside = quantile(&mut latency::at(&node, 200, 2).await, 0.5);
    let flood_rate = (stored().await - before) / started.elapsed().as_secs_f64();
    assert!(!sending.is_finished());
    tokio::task::spawn_blocking(|| sending.join().unwrap()).await.unwrap();
    report.add("median from POST to feed beside a flooded stream, ms", beside);
    report.add("over the quiet median", beside / quiet);
    report.add("the flood's rate meanwhile, over one stream alone", flood_rate / rates[0]);
}

pub async fn idle(kind: Kind, report: &mut Report) {
    const STREAMS: usize = 16;
    const SECONDS: f64 = 5.0;
    let mut costs = Vec::new();
    for streams in [0, STREAMS] {
        let (node, _site) = node_with(kind, streams).await;
        tokio::time::sleep(Duration::from_secs(6)).await;
        let before = processor_time(node.process.id());
        tokio::time::sleep(Duration::from_secs_f64(SECONDS)).await;
        costs.push([
            node.process.memory("VmRSS"),
            (processor_time(node.process.id()) - before) / SECONDS * 100.0,
        ]);
    }
    for (index, name) in ["memory, MiB", "processor, % of a core"].iter().enumerate() {
        report.add(
            format!("an idle stream's {name}"),
            (costs[1][index] - costs[0][index]) / STREAMS as f64,
        );
    }
}

pub async fn all_busy(kind: Kind, report: &mut Report) {
    const STREAMS: usize = 63;
    const EACH: u64 = 100_000;
    let ((node, _site), share) =
        (node_with(kind, STREAMS).await, requests(Mix::BuiltIn, 0..EACH, 500));
    let send = async |n| drive(&[node.stream(&format!("s{n}"))], &share, EACH, 1).await;
    let started = Instant::now();
    join_all((0..STREAMS).map(send)).await;
    report.add(
        "63 busy streams, events/s",
        (STREAMS as u64 * EACH) as f64 / started.elapsed().as_secs_f64(),
    );
    report.add("their peak memory, MiB", node.process.memory("VmHWM"));
}
