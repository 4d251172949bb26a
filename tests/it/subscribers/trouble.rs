//! Webhooks that are disabled for failing, and the events that tell of a subscriber's trouble.

use serde_json::{Value, json};

use super::{add_webhook, merged, pull};
use crate::support::{
    client::Client, events::*, eventually, process::Signal, receiver::Receiver, site::Site, until,
};

crate::on_both_backends!(
    a_410_disables_a_webhook_which_keeps_its_place_until_it_is_enabled,
    retention_does_not_wait_for_a_webhook_that_has_failed_for_too_long,
    parked_facts_are_one_event_and_a_parked_notice_causes_no_other,
);
crate::on_backend!(embedded: a_webhook_of_the_file_stays_disabled_until_it_is_patched);

/// Waits for `count` events of subscribers' trouble, and returns all that there are.
async fn notices(node: &Client, count: usize) -> Vec<Value> {
    eventually("the notices", async || {
        let all = node.pages("/events?type=throughline.subscriber&after", "0").await;
        (all.len() >= count).then_some(all)
    })
    .await
}

async fn wait_until_disabled(node: &Client) -> Value {
    node.wait_for_stat("/subscribers/a/state", "disabled").await;
    node.get("/subscribers/a").await.expect(200)
}

async fn a_410_disables_a_webhook_which_keeps_its_place_until_it_is_enabled(site: Site) {
    let (receiver, mut node) = (Receiver::start(), site.node().await);
    receiver.answer(|_| 410);
    let settings = json!({ "filter": { "type": "app" }, "body": "{'seq': fact.seq}" });
    add_webhook(&node, &receiver, "a", settings).await;
    node.store(apps(3)).await;
    let shown = wait_until_disabled(&node).await;
    assert_eq!(json!([shown["enabled"], shown["backlog"]]), json!([false, 3]));
    assert_eq!(shown["disabledReason"], "the receiver answered 410 Gone");
    notices(&node, 1).await;
    node.end(Signal::KILL).await;
    node.revive().await;

    let put_back = node.put("/subscribers/a", &shown).await.expect(200);
    let patched = node.patch("/subscribers/a", json!({ "rate": "50/s" })).await.expect(200);
    assert_eq!(
        [&put_back, &patched].map(|view| &view["disabledReason"]),
        [&shown["disabledReason"]; 2]
    );
    assert_eq!(receiver.calls("a").len(), 1);

    receiver.answer(|_| 200);
    let enabled = node.patch("/subscribers/a", json!({ "enabled": true })).await.expect(200);
    assert_eq!(json!([enabled["disabledReason"], enabled["body"]]), json!([null, shown["body"]]));
    assert_eq!(receiver.wait_for_taken("a", 3).await, seqs(1..=3));
    let told = notices(&node, 2).await;
    assert_eq!(column(&told, "/raw/payload/state"), json!(["disabled", "recovered"]));
    assert_eq!(column(&told, "/processed/classification"), json!(["critical", "normal"]));
    assert_eq!(column(&told, "/processed/subject"), json!(["a", "a"]));
}

async fn retention_does_not_wait_for_a_webhook_that_has_failed_for_too_long(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|_| 503);
    let node = site.configure("retention = { max_age = '5s', min_age = '5s' }").node().await;
    let settings = json!({ "filter": { "type": "app" }, "disable_after": "never" });
    add_webhook(&node, &receiver, "a", settings).await;
    let trimmed = async |through| {
        until("the trimming", async || {
            node.get("/events").await.json["gap"]["to"].as_u64() >= Some(through)
        })
        .await
    };
    node.store(apps(11)).await;
    trimmed(10).await;
    assert_eq!(node.get("/subscribers/a").await.json["backlog"], 11);

    node.patch("/subscribers/a", json!({ "disable_after": "1s" })).await.expect(200);
    assert_eq!(
        wait_until_disabled(&node).await["disabledReason"],
        "it has failed for 1s with no success"
    );
    node.wait_for_stat("/subscribers/a/missed", json!({ "from": 1, "to": 11 })).await;

    until("the hold to go", async || site.state_keys("hold:").await.is_empty()).await;

    receiver.answer(|_| 200);
    node.patch("/subscribers/a", json!({ "enabled": true })).await.expect(200);
    let next = node.store(json!([app("next")])).await["seqs"][0].as_u64().unwrap();
    assert_eq!(receiver.wait_for_taken("a", 1).await, json!([next]));
}

async fn parked_facts_are_one_event_and_a_parked_notice_causes_no_other(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|_| 400);
    let pager =
        json!({ "filter": { "type": "throughline.subscriber" }, "retry": { "max_retries": 0 } });
    add_webhook(&node, &receiver, "pager", pager).await;
    pull::add(&node, json!({ "filter": { "type": "app" } })).await;
    node.store(apps(3)).await;
    for limit in [2, 1] {
        let (_, receipt) = pull::pull(&node, &format!("limit={limit}")).await;
        assert_eq!(
            pull::settle(&node, "nack", &merged(receipt, json!({ "park": true }))).await,
            204
        );
        notices(&node, 1).await;
    }
    node.wait_for_letters(4).await;

    // The webhook `a` is looked at after the others, so its notice shows that they have had their turn.
    receiver.answer(|_| 410);
    add_webhook(&node, &receiver, "a", json!({ "after": 0 })).await;
    let told = notices(&node, 2).await;
    assert_eq!(column(&told, "/raw/payload/name"), json!(["w", "a"]));
    assert_eq!(
        json!([told[0]["raw"]["payload"]["state"], told[0]["raw"]["payload"]["count"]]),
        json!(["parked", 2])
    );
}

async fn a_webhook_of_the_file_stays_disabled_until_it_is_patched(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|_| 410);
    let mut node = site.configure(&Receiver::subscriber(receiver.port, "a", "")).node().await;
    node.store(apps(1)).await;
    wait_until_disabled(&node).await;
    receiver.answer(|_| 200);
    node.restart().await;
    assert_eq!(node.get("/subscribers/a").await.json["state"], "disabled");
    node.patch("/subscribers/a", json!({ "batch": 2 })).await.problem(409, "configuration file");
    node.patch("/subscribers/a", json!({ "enabled": true })).await.expect(200);
    assert_eq!(receiver.wait_for_taken("a", 1).await[0], 1);
}
