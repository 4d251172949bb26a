//! Workers that pull.

use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{assert_whole_and_by_subject, merged};
use crate::support::{
    client::Client,
    events::*,
    eventually,
    site::{Kind, Site},
};

crate::on_both_backends!(
    workers_on_any_nodes_share_the_facts_and_keep_each_subjects_order,
    facts_come_again_after_a_nack_or_a_timeout_and_a_loan_outlasts_a_restart,
    a_fact_that_spends_its_retries_alone_is_parked_and_can_be_replayed,
);
crate::on_backend!(embedded: a_pull_waits_for_a_fact_and_ends_when_the_node_stops, a_pull_that_scans_ends_with_its_wait_and_the_next_goes_on);

pub async fn add(node: &Client, more: Value) {
    node.put("/subscribers/w", merged(json!({ "handler": "pull", "filter": {} }), more))
        .await
        .expect(201);
}

/// The seqs, and the body that settles them.
pub async fn pull(node: &Client, query: &str) -> (Vec<u64>, Value) {
    let pulled = node.post(&format!("/subscribers/w/pull?{query}"), "").await.expect(200);
    let seqs = items(&pulled["data"]).iter().map(|fact| fact["seq"].as_u64().unwrap());
    (seqs.collect(), json!({ "receipt": pulled["receipt"] }))
}

pub async fn settle(node: &Client, action: &str, receipt: &Value) -> u16 {
    node.post(&format!("/subscribers/w/{action}"), receipt).await.status
}

async fn workers_on_any_nodes_share_the_facts_and_keep_each_subjects_order(site: Site) {
    let count = if site.kind == Kind::Services { 2 } else { 1 };
    let nodes = join_all((0..count).map(|_| site.node())).await;
    add(&nodes[0], json!({ "ordered": "subject" })).await;
    nodes[0].store(about((1..=600).map(|seq| seq % 20))).await;

    let (first, second) =
        (pull(&nodes[0], "limit=5").await, pull(&nodes[count - 1], "limit=30").await);
    assert_eq!(first.0, [1, 2, 3, 4, 5]);
    assert!(second.0.len() == 30 && second.0.iter().all(|seq| !(1..=5).contains(&(seq % 20))));
    for receipt in [&first.1, &second.1, &first.1] {
        assert_eq!(settle(&nodes[0], "ack", receipt).await, 204);
    }

    let taken = Mutex::new([first.0, second.0].concat());
    join_all((0..4).map(async |worker| {
        while taken.lock().len() < 600 {
            let (seqs, receipt) = pull(&nodes[worker % count], "limit=7&wait=100ms").await;
            if !seqs.is_empty() {
                taken.lock().extend(seqs);
                assert_eq!(settle(&nodes[(worker + 1) % count], "ack", &receipt).await, 204);
            }
        }
    }))
    .await;
    assert_whole_and_by_subject(&taken.lock(), 600, 20);
    assert_eq!(pull(&nodes[0], "").await, (Vec::new(), json!({ "receipt": null })));
    assert_eq!(nodes[0].stats().await["subscribers"]["w"]["backlog"], 0);
}

async fn facts_come_again_after_a_nack_or_a_timeout_and_a_loan_outlasts_a_restart(site: Site) {
    let mut node = site.node().await;
    add(&node, json!({ "ack_timeout": "1h" })).await;
    node.store(apps(6)).await;
    let (_, given_back) = pull(&node, "limit=3").await;
    assert_eq!(settle(&node, "nack", &given_back).await, 204);
    let (again, receipt) = pull(&node, "limit=3&wait=60s").await;
    assert_eq!((again, settle(&node, "ack", &given_back).await), (vec![1, 2, 3], 409));
    node.restart().await;
    assert!(pull(&node, "").await.0.is_empty());
    assert_eq!(settle(&node, "ack", &receipt).await, 204);

    let hasty = json!({ "handler": "pull", "filter": {}, "ack_timeout": "100ms" });
    node.put("/subscribers/w", hasty).await.expect(200);
    let (lost, late) = pull(&node, "").await;
    let (again, receipt) = pull(&node, "wait=60s").await;
    assert_eq!((&lost, &again), (&vec![4, 5, 6], &lost));
    assert_eq!(
        (settle(&node, "ack", &late).await, settle(&node, "ack", &receipt).await),
        (409, 204)
    );
}

async fn a_fact_that_spends_its_retries_alone_is_parked_and_can_be_replayed(site: Site) {
    let (node, mut taken) = (site.node().await, Vec::new());
    let retry = json!({ "max_retries": 1, "initial_delay": "10ms" });
    add(&node, json!({ "filter": { "type": "app" }, "retry": retry })).await;
    node.store(apps(8)).await;
    while taken.len() < 7 {
        let (seqs, receipt) = pull(&node, "wait=60s").await;
        let is_good = !seqs.contains(&3);
        assert_eq!(settle(&node, if is_good { "ack" } else { "nack" }, &receipt).await, 204);
        taken.extend(seqs.into_iter().filter(|_| is_good));
    }
    assert_eq!(taken, [1, 2, 4, 5, 6, 7, 8]);
    assert_eq!(node.wait_for_letters(1).await[0]["body"]["seq"], 3);
    node.post("/dead-letters/replay?queue=subscriber.w", "").await.expect(202);
    assert_eq!(pull(&node, "wait=60s").await.0, [3]);
}

async fn a_pull_waits_for_a_fact_and_ends_when_the_node_stops(site: Site) {
    let mut node = site.node().await;
    add(&node, json!({ "filter": { "type": "sensor" } })).await;
    let sending = async { (node.store(app("a")).await, node.store(critical()).await) };
    let ((seqs, _), _) = tokio::join!(pull(&node, "wait=60s"), sending);
    assert_eq!(seqs, [2]);
    node.post("/subscribers/w/pull?wait=61s", "").await.problem(400, "wait");
    node.post("/subscribers/audit/pull", "").await.expect(409);

    let worker = node.clone();
    let stopping = async {
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        node.stop().await;
    };
    assert!(tokio::join!(pull(&worker, "wait=60s"), stopping).0.0.is_empty());
}

async fn a_pull_that_scans_ends_with_its_wait_and_the_next_goes_on(site: Site) {
    let node = site.node().await;
    // Each of these costs the filter all the steps that it may take, for seconds in all.
    let count = if cfg!(debug_assertions) { 150 } else { 2000 };
    node.store(Value::from_iter((0..count).map(|_| event("t", json!({ "l": vec![1; 200] })))))
        .await;
    node.store(event("t", json!({ "l": [] }))).await;
    let slow = "event.payload.l.all(a, event.payload.l.all(b, a == b))";
    add(&node, json!({ "filter": { "where": slow }, "after": 0 })).await;

    assert!(pull(&node, "").await.0.is_empty());
    let found = eventually("the fact", async || pull(&node, "").await.0.pop()).await;
    assert_eq!(found, count + 1);
}
