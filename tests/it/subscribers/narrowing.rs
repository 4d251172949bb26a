//! No fact leaves that its subscriber does not select now, whatever it selected before.

use serde_json::{Value, json};

use super::{add_webhook, merged, webhook};
use crate::{
    keys::ADMIN,
    support::{client::Client, events::*, receiver::Receiver, site::Site},
};

crate::on_both_backends!(
    a_resent_or_replayed_fact_reaches_no_worker_after_a_narrowing,
    a_resent_or_replayed_fact_reaches_no_webhook_after_a_narrowing,
    a_letter_stays_unless_its_own_subscriber_still_selects_it,
    a_pull_that_waits_through_a_narrowing_obeys_it,
);

async fn put_workers(node: &Client, filter: Value, status: u16) {
    let settings = json!({ "handler": "pull", "filter": filter, "after": 0 });
    node.put("/subscribers/w", settings).await.expect(status);
}

async fn skip(node: &Client, seq: u64) {
    node.post("/subscribers/w/skip", json!({ "seq": seq })).await.expect(204);
}

/// Leaves seq 1 replayed and seq 2 resent, both ahead of the log's facts.
async fn replay_and_resend(node: &Client) {
    skip(node, 1).await;
    assert_eq!(
        node.post("/dead-letters/replay?reason=skipped", "").await.expect(202)["replayed"],
        1
    );
    node.post("/subscribers/w/resend", json!({ "seq": 2 })).await.expect(202);
}

async fn a_resent_or_replayed_fact_reaches_no_worker_after_a_narrowing(mut site: Site) {
    let node = site.set("API_KEY", ADMIN).node().await;
    let grant = json!({ "name": "a", "scopes": ["consume"], "filter": { "subject": "a" } });
    let (customer, _) = node.new_key(grant).await;
    node.store(about(["b", "b", "a"])).await;
    put_workers(&node, json!({}), 201).await;
    replay_and_resend(&node).await;
    put_workers(&node, json!({ "subject": "a" }), 200).await;

    let pulled = customer.post("/subscribers/w/pull?wait=60s", "").await.expect(200);
    assert_eq!(column(items(&pulled["data"]), "/seq"), json!([3]));
    customer.post("/subscribers/w/ack", json!({ "receipt": pulled["receipt"] })).await.expect(204);
    node.wait_for_stat("/subscribers/w/backlog", 0).await;
}

async fn a_resent_or_replayed_fact_reaches_no_webhook_after_a_narrowing(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    node.store(about(["b", "b", "a"])).await;
    add_webhook(&node, &receiver, "w", json!({ "after": 0, "enabled": false })).await;
    replay_and_resend(&node).await;
    let narrow =
        merged(webhook(&receiver, "w", json!({})), json!({ "filter": { "subject": "a" } }));
    node.put("/subscribers/w", narrow).await.expect(200);

    node.wait_for_stat("/subscribers/w/backlog", 0).await;
    assert_eq!(receiver.taken("w"), [3]);
}

async fn a_letter_stays_unless_its_own_subscriber_still_selects_it(site: Site) {
    let node = site.node().await;
    node.store(about(["b", "a"])).await;
    put_workers(&node, json!({}), 201).await;
    skip(&node, 1).await;
    let id = node.wait_for_letters(1).await[0]["id"].take();
    let one = format!("/dead-letters/{}/replay", id.as_str().unwrap());
    let replay_all =
        async || node.post("/dead-letters/replay?queue=subscriber.w", "").await.expect(202);

    put_workers(&node, json!({ "subject": "a" }), 200).await;
    node.post(&one, "").await.problem(409, "outside the subscriber's current filter");
    assert_eq!(replay_all().await, json!({ "replayed": 0, "outsideFilter": 1 }));

    node.delete("/subscribers/w").await.expect(204);
    put_workers(&node, json!({}), 201).await;
    node.post(&one, "").await.problem(409, "that parked it");
    assert_eq!(replay_all().await, json!({ "replayed": 0, "withoutQueue": 1 }));

    // A letter of format 2 names no subscriber, so its age decides.
    skip(&node, 1).await;
    let backup = site.run(&["export"]).await.expect(0, &[]).stdout;
    assert_eq!(backup.matches("x-subscriber-id").count(), 2);
    let copy = Site::new(site.kind).await;
    crate::backup::import(&copy, &backup.replace("x-subscriber-id", "x"), &[]).await.expect(0, &[]);
    let replayed = copy.node().await.post("/dead-letters/replay?queue=subscriber.w", "").await;
    assert_eq!(replayed.expect(202), json!({ "replayed": 1, "withoutQueue": 1 }));
}

async fn a_pull_that_waits_through_a_narrowing_obeys_it(site: Site) {
    let node = site.node().await;
    put_workers(&node, json!({}), 201).await;
    let narrowing = async {
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
        put_workers(&node, json!({ "subject": "a" }), 200).await;
        node.store(about(["b", "a"])).await;
    };
    let (pulled, ()) = tokio::join!(node.post("/subscribers/w/pull?wait=60s", ""), narrowing);
    assert_eq!(column(items(&pulled.expect(200)["data"]), "/seq"), json!([2]));
}
