//! Workers that answer for single facts, ask for more time, delay and park.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    merged,
    pull::{add, pull, settle},
};
use crate::{
    erasure::erase,
    support::{client::Client, events::*, process::Signal, site::Site},
};

crate::on_both_backends!(
    a_bad_fact_is_given_back_alone_and_the_rest_of_its_pull_is_done_once,
    an_extended_receipt_outlasts_its_timeout,
    a_delay_uses_up_no_retry_and_holds_up_what_must_follow,
    a_workers_error_is_in_the_delivery_log_and_the_letter_until_an_erasure,
);
crate::on_backend!(embedded: a_bad_answer_is_refused_with_a_pointer_and_changes_nothing);

async fn answer(node: &Client, action: &str, receipt: &Value, more: Value) -> u16 {
    settle(node, action, &merged(receipt.clone(), more)).await
}

/// Pulls, and returns each fact's seq and attempt, and the body that settles them.
async fn pull_attempts(node: &Client) -> (Value, Value) {
    let pulled = node.post("/subscribers/w/pull?wait=60s", "").await.expect(200);
    let each = items(&pulled["data"]).iter().map(|fact| json!([fact["seq"], fact["attempt"]]));
    (each.collect(), json!({ "receipt": pulled["receipt"] }))
}

async fn a_bad_fact_is_given_back_alone_and_the_rest_of_its_pull_is_done_once(site: Site) {
    let mut node = site.node().await;
    add(&node, json!({ "ordered": false, "ack_timeout": "1h" })).await;
    node.store(apps(5)).await;
    let (_, receipt) = pull(&node, "").await;
    assert_eq!(answer(&node, "ack", &receipt, json!({ "seqs": [4, 1] })).await, 204);
    assert_eq!(answer(&node, "nack", &receipt, json!({ "seqs": [2] })).await, 204);
    node.end(Signal::KILL).await;
    node.revive().await;
    for (action, seq, status) in
        [("ack", 1, 204), ("nack", 2, 204), ("ack", 2, 409), ("nack", 4, 409)]
    {
        assert_eq!(answer(&node, action, &receipt, json!({ "seqs": [seq] })).await, status);
    }
    assert_eq!(settle(&node, "ack", &receipt).await, 204);

    let (again, next) = pull_attempts(&node).await;
    assert_eq!(again, json!([[2, 2]]));
    assert_eq!(answer(&node, "ack", &receipt, json!({ "seqs": [2] })).await, 409);
    assert_eq!(settle(&node, "ack", &next).await, 204);
    assert_eq!(node.get("/subscribers/w").await.json["cursor"], 5);
}

async fn an_extended_receipt_outlasts_its_timeout(site: Site) {
    let node = site.node().await;
    add(&node, json!({ "ack_timeout": "3s" })).await;
    node.store(apps(1)).await;
    let (_, receipt) = pull(&node, "").await;
    // Only a pull ends a late loan, so the extension comes in time however slow the machine is.
    sleep(Duration::from_secs(3)).await;
    let extended_at = Instant::now();
    assert_eq!(settle(&node, "extend", &receipt).await, 204);
    assert_eq!(pull_attempts(&node).await.0, json!([[1, 2]]));
    assert!(extended_at.elapsed() >= Duration::from_secs(3));
    assert_eq!(settle(&node, "extend", &receipt).await, 409);
}

async fn a_delay_uses_up_no_retry_and_holds_up_what_must_follow(site: Site) {
    let node = site.node().await;
    let settings = json!({ "ordered": "subject", "retry": { "max_retries": 0 } });
    add(&node, settings).await;
    node.store(about(["a", "b", "a", "b"])).await;
    let (_, receipt) = pull(&node, "").await;
    assert_eq!(answer(&node, "ack", &receipt, json!({ "seqs": [4] })).await, 409);
    let delayed_at = Instant::now();
    assert_eq!(answer(&node, "nack", &receipt, json!({ "seqs": [1], "delay": "2s" })).await, 204);
    assert_eq!(answer(&node, "ack", &receipt, json!({ "seqs": [3] })).await, 409);
    assert_eq!(settle(&node, "ack", &receipt).await, 409);
    assert_eq!(answer(&node, "ack", &receipt, json!({ "seqs": [2, 4] })).await, 204);
    assert_eq!(node.get("/subscribers/w").await.json["state"], "healthy");

    assert_eq!(pull_attempts(&node).await.0, json!([[1, 2], [3, 2]]));
    assert!(delayed_at.elapsed() >= Duration::from_secs(2));
    let logged = node.get("/subscribers/w/deliveries?outcome=delayed").await.expect(200);
    assert_eq!(column(items(&logged["data"]), "/seq"), json!([1]));
    assert_eq!(node.stats().await["failedCount"], 0);
}

async fn a_workers_error_is_in_the_delivery_log_and_the_letter_until_an_erasure(site: Site) {
    const ERROR: &str = "no mailbox for ann@example.com";
    let node = site.node().await;
    add(&node, json!({ "filter": { "type": "app" } })).await;
    node.store(about(["bob", "ann@example.com", "bob"])).await;
    let (_, receipt) = pull(&node, "").await;
    let park = json!({ "seqs": [2], "park": true, "error": ERROR });
    assert_eq!(answer(&node, "nack", &receipt, park).await, 204);
    assert_eq!(settle(&node, "ack", &receipt).await, 204);
    node.store(about(["ann@example.com"])).await;
    let (_, late) = pull(&node, "").await;

    let letter = node.wait_for_letters(1).await.remove(0);
    let told = ["reason", "error", "attempts"].map(|name| &letter[name]);
    assert_eq!(json!(told), json!(["rejected", ERROR, 1]));
    let logged = async || node.get("/subscribers/w/deliveries?seq=2").await.json["data"][0].take();
    assert_eq!(logged().await["error"], ERROR);
    assert_eq!(erase(&node, json!({ "subject": "ann@example.com" })).await, 2);
    assert_eq!(answer(&node, "nack", &late, json!({ "park": true, "error": ERROR })).await, 204);
    assert_eq!(logged().await["error"], "a worker rejected it");
    let letters = node.get("/dead-letters").await.json.to_string();
    let deliveries = node.get("/subscribers/w/deliveries").await.json.to_string();
    for shown in [letters, deliveries, node.stats().await.to_string(), node.output()] {
        assert!(!shown.contains("no mailbox"), "{shown}");
    }
}

async fn a_bad_answer_is_refused_with_a_pointer_and_changes_nothing(site: Site) {
    let node = site.node().await;
    add(&node, json!({})).await;
    node.store(apps(2)).await;
    let (_, receipt) = pull(&node, "").await;
    for (action, more, pointer) in [
        ("ack", json!({ "seqs": [1, 3] }), "/seqs"),
        ("ack", json!({ "seqs": vec![1; 1001] }), "/seqs"),
        ("nack", json!({ "delay": "8d" }), "/delay"),
        ("nack", json!({ "delay": 600 }), "/delay"),
        ("nack", json!({ "delay": "1s", "park": true }), "/delay"),
    ] {
        let reply =
            node.post(&format!("/subscribers/w/{action}"), merged(receipt.clone(), more)).await;
        assert_eq!(reply.expect(422)["errors"][0]["pointer"], pointer);
    }
    assert_eq!(node.get("/subscribers/w").await.json["backlog"], 2);
    assert_eq!(settle(&node, "ack", &receipt).await, 204);
}
