//! Readers that have nothing to do, or that hang, cost the others nothing and miss nothing.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::net::TcpListener;

use super::{add_webhook, webhook};
use crate::support::{events::*, receiver::Receiver, site::Site, until};

crate::on_both_backends!(
    each_waiting_reader_wakes_for_the_entries_under_its_type_prefix,
    a_wider_filter_applies_from_when_it_is_given,
);
crate::on_backend!(embedded:
    an_idle_node_writes_nothing,
    webhooks_that_hang_leave_memory_for_one_that_does_not,
);

async fn each_waiting_reader_wakes_for_the_entries_under_its_type_prefix(site: Site) {
    let (node, receiver) = (site.node().await, Receiver::start());
    let filter = json!({ "type": "invoice.*" });
    add_webhook(&node, &receiver, "hook", json!({ "filter": filter })).await;
    let worker = json!({ "handler": "pull", "filter": filter, "ordered": false });
    node.put("/subscribers/worker", worker).await.expect(201);
    node.put("/alerts/any", json!({ "filter": filter, "above": 1, "window": "1h" }))
        .await
        .expect(201);
    let mut feed = node.feed("type=invoice.*").await;

    let pulls =
        join_all((0..2).map(|_| node.post("/subscribers/worker/pull?limit=1&wait=60s", "")));
    let sending = async {
        for name in ["invoices", "invoice.paid", "order.invoice.paid", "invoice.sent"] {
            node.store(event(name, json!({}))).await;
        }
    };
    let (pulls, ()) = tokio::join!(pulls, sending);
    let mut pulled: Vec<_> =
        pulls.iter().map(|pull| pull.json["data"][0]["seq"].as_u64()).collect();
    pulled.sort();
    assert_eq!(pulled, [Some(2), Some(4)]);
    assert_eq!(column(&feed.entries(2).await, "/seq"), json!([2, 4]));
    assert_eq!(receiver.wait_for_taken("hook", 2).await, json!([2, 4]));
    assert_eq!(node.wait_for_log(5).await[4]["raw"]["payload"]["state"], "firing");
}

async fn a_wider_filter_applies_from_when_it_is_given(site: Site) {
    let (node, receiver) = (site.node().await, Receiver::start());
    add_webhook(&node, &receiver, "hook", json!({ "filter": { "subject": "a" } })).await;
    let mut feed = node.feed("subject=b").await;
    node.store(about(["b", "b"])).await;
    feed.entries(2).await;
    node.put("/subscribers/hook", webhook(&receiver, "hook", json!({}))).await.expect(200);
    node.store(about(["b"])).await;
    assert_eq!(receiver.wait_for_taken("hook", 1).await, json!([3]));
}

async fn an_idle_node_writes_nothing(site: Site) {
    let (node, receiver) = (site.node().await, Receiver::start());
    add_webhook(&node, &receiver, "all", json!({})).await;
    node.put("/subscribers/worker", json!({ "handler": "pull", "filter": { "subject": "none" } }))
        .await
        .expect(201);
    node.put("/alerts/spike", json!({ "by": "subject", "above": 5, "window": "10s" }))
        .await
        .expect(201);
    node.store(about(["a", "b"])).await;
    receiver.wait_for_taken("all", 2).await;

    // The number changes with every commit of another connection.
    let file = site.sqlite();
    let version = || file.query_row("PRAGMA data_version", [], |row| row.get::<_, i64>(0)).unwrap();
    until("six seconds with no write", async || {
        let before = version();
        node.post("/subscribers/worker/pull?wait=6s", "").await.expect(200);
        version() == before
    })
    .await;
}

/// Together they would hold more than the node's memory for facts, for longer than the test waits.
async fn webhooks_that_hang_leave_memory_for_one_that_does_not(site: Site) {
    let (node, receiver) = (site.node().await, Receiver::start());
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", silent.local_addr().unwrap());
    for n in 0..20 {
        let settings =
            json!({ "url": url, "ordered": false, "timeout": "5m", "filter": { "type": "app" } });
        add_webhook(&node, &receiver, &format!("hangs-{n}"), settings).await;
    }
    let large = |name| event(name, json!({ "action": "a", "text": "x".repeat(300_000) }));
    for _ in 0..16 {
        node.store(large("app")).await;
    }
    let mut hanging = Vec::new();
    while let Ok(connection) = tokio::time::timeout(Duration::from_secs(1), silent.accept()).await {
        hanging.push(connection);
    }
    add_webhook(&node, &receiver, "healthy", json!({})).await;
    node.store(json!([large("other"), large("other")])).await;
    assert_eq!(receiver.wait_for_taken("healthy", 2).await, json!([17, 18]));
}
