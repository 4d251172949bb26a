//! This binary beside an earlier one, which `BEFORE` names.

use std::{process::Command, time::Duration};

use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    growth::{disk_bytes, first_page},
    latency,
    long::{MILLION, send_million},
    report::{Report, quantile},
    support::{
        events::{app, items},
        node::Node,
        site::{Kind, Site},
    },
    throughput::{BATCHES, SINGLES},
    traffic::{Mix, drive, requests},
};

pub async fn earlier_node(site: &Site) -> Node {
    let mut command = Command::new(std::env::var("BEFORE").expect("BEFORE to name a binary"));
    command.env_clear().envs(&site.environment);
    Node::start(command, site).await
}

/// Times in ms, with their names.
async fn time_reads(node: &Node) -> [(&'static str, f64); 5] {
    let to_feed = quantile(&mut latency::at(node, 200, 3).await, 0.5);
    for part in 0..20 {
        let mut rare = app("rare");
        rare["payload"]["note"] = json!("zyzzyva");
        node.store(rare).await;
        let requests = requests(Mix::Plain, part * 50_000..(part + 1) * 50_000, BATCHES.each);
        drive(std::slice::from_ref(node), &requests, 50_000, BATCHES.connections).await;
    }
    // The index is saved meanwhile.
    sleep(Duration::from_secs(3)).await;

    let mut catch_ups = Vec::new();
    for _ in 0..3 {
        let started = Instant::now();
        node.feed("after=0").await.read_whole(0, MILLION).await;
        catch_ups.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    let mut by_id = Vec::new();
    for seq in (1..MILLION).step_by(4999) {
        let page = node.get(&format!("/events?after={seq}&limit=1")).await.json;
        let path = format!("/events/{}", items(&page["data"])[0]["raw"]["id"].as_str().unwrap());
        let started = Instant::now();
        node.get(&path).await.expect(200);
        by_id.push(started.elapsed().as_secs_f64() * 1000.0);
    }
    [
        ("from POST to feed at 200 events/s", to_feed),
        ("a feed's catch-up of a million", quantile(&mut catch_ups, 0.5)),
        ("the 20 matches of a rare word", first_page(node, "q=zyzzyva", 20).await),
        ("one entry by its id", quantile(&mut by_id, 0.5)),
        ("100 entries of one subject", first_page(node, "subject=user-757", 100).await),
    ]
}

pub async fn reads(report: &mut Report) {
    let (earlier_site, site) = (Site::embedded(), Site::embedded());
    let earlier = time_reads(&earlier_node(&earlier_site).await).await;
    for ((name, now), (_, earlier)) in time_reads(&site.node().await).await.into_iter().zip(earlier)
    {
        report.add(format!("{name}, ms"), now);
        report.add(format!("{name}, over before"), now / earlier);
    }
}

pub async fn rates(kind: Kind, report: &mut Report) {
    for (name, shape) in [("batches", BATCHES), ("single events", SINGLES)] {
        let requests = requests(Mix::BuiltIn, 0..shape.events, shape.each);
        let rate = async |node| drive(&[node], &requests, shape.events, shape.connections).await;
        let (earlier_site, site) = (Site::new(kind).await, Site::new(kind).await);
        let earlier = rate(earlier_node(&earlier_site).await).await;
        report.add(format!("{name}, over before"), rate(site.node().await).await / earlier);
    }
}

pub async fn migration(report: &mut Report) {
    let site = Site::embedded();
    let mut earlier = earlier_node(&site).await;
    for million in 0..10 {
        send_million(&earlier, million).await;
    }
    earlier.stop().await;
    let (before, started) = (disk_bytes(&site).await, Instant::now());
    let (node, mut peak) = (Node::spawn(site.command(), &site), before);
    while !node.is_ready().await {
        peak = peak.max(disk_bytes(&site).await);
        sleep(Duration::from_millis(20)).await;
    }
    report.add("from start to ready with ten million entries, s", started.elapsed().as_secs_f64());
    assert_eq!(node.store(app("new")).await["seq"], 10 * MILLION + 1);
    report.add("the disk before, MB", before / 1e6);
    report.add("the most disk beyond that, MB", (peak - before) / 1e6);
    report.add("the disk afterwards, MB", disk_bytes(&site).await / 1e6);
    report.add("peak memory, MiB", node.process.memory("VmHWM"));
}
