//! Workers that ack single facts, and a webhook that has a rate.

use std::time::Duration;

use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    report::Report,
    subscribers::{Sink, add},
    support::{
        client::Client,
        site::{Kind, Site},
    },
    traffic::{Connection, fill},
};

const WORKERS: usize = 16;

#[derive(Deserialize)]
struct Pulled {
    data: Vec<Fact>,
    receipt: Option<String>,
}

#[derive(Deserialize)]
struct Fact {
    seq: u64,
}

/// Works until a pull gives nothing, and returns how many facts it has acked.
async fn work(node: &Client, name: &str, is_one_by_one: bool) -> usize {
    let (mut connection, mut count) = (Connection::open(node).await, 0);
    let pull = format!("/subscribers/{name}/pull?limit=100");
    loop {
        let answer = node.request(reqwest::Method::POST, &pull).send().await.unwrap();
        let Pulled { data, receipt } =
            serde_json::from_slice(&answer.bytes().await.unwrap()).unwrap();
        let Some(receipt) = receipt else { return count };
        let mut ack = async |seqs: Option<[u64; 1]>| {
            let body = json!({ "receipt": receipt, "seqs": seqs }).to_string();
            connection.post_for_no_content(&format!("/subscribers/{name}/ack"), &body).await;
        };
        if is_one_by_one {
            for fact in &data {
                ack(Some([fact.seq])).await;
            }
        } else {
            ack(None).await;
        }
        count += data.len();
    }
}

pub async fn single_acks(kind: Kind, report: &mut Report) {
    const FACTS: u64 = 100_000;
    let site = Site::new(kind).await;
    let node = site.node().await;
    fill(&node, 0..FACTS).await;
    let rate = async |name, is_one_by_one| {
        add(&node, name, json!({ "handler": "pull", "filter": {}, "after": 0, "ordered": false }))
            .await;
        let started = Instant::now();
        let counts = join_all((0..WORKERS).map(|_| work(&node, name, is_one_by_one))).await;
        assert_eq!(counts.iter().sum::<usize>() as u64, FACTS);
        FACTS as f64 / started.elapsed().as_secs_f64()
    };
    let whole = rate("whole", false).await;
    report.add("acked whole, facts/s", whole);
    report.add("acked one by one, over whole", rate("single", true).await / whole);
}

pub async fn rate_limit(kind: Kind, report: &mut Report) {
    const RATE: u64 = 100;
    const SECONDS: u64 = 10;
    let site = Site::new(kind).await;
    let mut node = site.node().await;
    fill(&node, 0..10_000).await;
    // The backlog is then read from the store.
    node.restart().await;
    for ordered in [true, false] {
        let sink = Sink::start(Duration::ZERO);
        let settings = json!({
            "handler": "webhook", "url": sink.url, "filter": {}, "after": 0,
            "ordered": ordered, "rate": format!("{RATE}/s"),
        });
        add(&node, ordered, settings).await;
        sleep(Duration::from_secs(SECONDS)).await;
        node.delete(&format!("/subscribers/{ordered}")).await.expect(204);
        report
            .add(format!("requests over the rate, ordered = {ordered}"), sink.rate() / RATE as f64);
    }
}
