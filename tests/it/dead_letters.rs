//! Listing, replaying and discarding.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{events::*, process::Signal, site::Site, until};

crate::on_both_backends!(
    letters_are_listed_filtered_and_discarded,
    a_rejected_event_is_stored_by_a_replay_once_its_type_is_declared,
    a_replay_that_dies_halfway_loses_nothing,
);
crate::on_backend!(services: what_the_broker_dead_letters_itself_is_archived_and_can_be_replayed);

fn deploys(count: usize) -> Vec<Value> {
    (0..count)
        .map(|n| without(event("deploy", json!({ "n": n })), "id"))
        .chain([app("valid")])
        .collect()
}

async fn letters_are_listed_filtered_and_discarded(site: Site) {
    let node = site.node().await;
    let batch = deploys(3);
    node.store(json!(batch)).await;
    node.post("/events", with(batch[3].clone(), "source", "other")).await.expect(202);
    let letters = node.wait_for_letters(4).await;
    assert_eq!(
        column(&letters, "/reason"),
        json!(["invalid", "invalid", "invalid", "id_conflict"])
    );

    let page = node.get("/dead-letters?reason=invalid&queue=events.work&limit=2").await.expect(200);
    assert_eq!(page, json!({ "data": [letters[2], letters[1]], "next": letters[1]["id"] }));
    let rest = node
        .get(&format!("/dead-letters?limit=1&before={}", page["next"].as_str().unwrap()))
        .await
        .expect(200);
    assert_eq!(rest, json!({ "data": [letters[0]], "next": null }));
    assert_eq!(
        node.get("/dead-letters?queue=subscriber.audit").await.expect(200)["data"],
        json!([])
    );

    let first = format!("/dead-letters/{}", letters[0]["id"].as_str().unwrap());
    node.delete(&first).await.expect(204);
    node.delete(&first).await.problem(404, "no such");
    node.post(&format!("{first}/replay"), "").await.problem(404, "no such");
    node.post("/dead-letters/replay", "").await.problem(400, "queue or reason");
    assert_eq!(node.wait_for_letters(3).await, letters[1..]);
}

async fn a_rejected_event_is_stored_by_a_replay_once_its_type_is_declared(mut site: Site) {
    let mut node = site.node().await;
    node.store(json!(deploys(2))).await;
    let first = node.wait_for_letters(2).await;

    // While the cause lasts, each is parked again, as a new letter.
    assert_eq!(
        node.post("/dead-letters/replay", json!({ "reason": "invalid" })).await.expect(202)["replayed"],
        2
    );
    let again = node.wait_for_letters(2).await;
    assert!(again[0]["id"] != first[0]["id"] && column(&again, "/body") == column(&first, "/body"));

    site.configure("types.deploy = {}");
    node.restart().await;
    node.post("/dead-letters/replay?reason=invalid", "").await.expect(202);
    let log = node.wait_for_log(3).await;
    assert_eq!(column(&log[1..], "/raw/payload/n"), json!([0, 1]));
    assert_eq!(log[1]["raw"]["timestamp"], log[0]["raw"]["timestamp"]);
}

async fn a_replay_that_dies_halfway_loses_nothing(mut site: Site) {
    const LETTERS: usize = 3000;
    let mut node = site.node().await;
    node.store(json!(deploys(LETTERS))).await;
    node.wait_for_stat("/failedCount", LETTERS).await;
    site.configure("types.deploy = {}");
    node.restart().await;

    let mut feed = node.feed("").await;
    let replaying = tokio::spawn(
        node.request(reqwest::Method::POST, "/dead-letters/replay?reason=invalid").send(),
    );
    feed.seq().await.unwrap();
    node.end(Signal::KILL).await;
    let _ = replaying.await;

    node.revive().await;
    node.post("/dead-letters/replay?reason=invalid", "").await.expect(202);
    node.wait_for_stat("/queueDepth", 0).await;
    let log = node.wait_for_log(1 + LETTERS).await;
    assert_eq!(
        log[1..]
            .iter()
            .map(|entry| entry["raw"]["payload"]["n"].as_u64())
            .collect::<BTreeSet<_>>()
            .len(),
        LETTERS
    );
    assert_eq!(node.stats().await["failedCount"], 0);
}

async fn what_the_broker_dead_letters_itself_is_archived_and_can_be_replayed(site: Site) {
    site.node().await.stop().await;
    let (channel, sent) = (site.amqp().await, app("expired"));
    let (body, expiring) =
        (sent.to_string(), lapin::BasicProperties::default().with_expiration("1".into()));
    channel
        .basic_publish(
            "events".into(),
            "events.a".into(),
            Default::default(),
            body.as_bytes(),
            expiring,
        )
        .await
        .unwrap()
        .await
        .unwrap();
    let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
    until("it to expire", async || {
        channel
            .queue_declare("events.dead".into(), passive, Default::default())
            .await
            .unwrap()
            .message_count()
            == 1
    })
    .await;

    let node = site.node().await;
    let letter = node.wait_for_letters(1).await.remove(0);
    assert_eq!(
        json!([letter["queue"], letter["reason"], letter["body"]]),
        json!(["events.work", "expired", sent])
    );
    node.post("/dead-letters/replay?reason=expired", "").await.expect(202);
    assert_eq!(node.wait_for_log(1).await[0]["raw"]["id"], sent["id"]);
}
