//! Listing, replaying and discarding.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{events::*, process::Signal, site::Site, until};

crate::on_both_backends!(
    letters_are_listed_filtered_and_discarded,
    a_rejected_event_is_stored_by_a_replay_once_its_type_is_declared,
    a_replay_that_dies_halfway_loses_nothing,
    a_large_replay_leaves_room_for_senders,
);
crate::on_backend!(services: what_the_broker_dead_letters_itself_is_archived_and_can_be_replayed);

fn deploys(count: usize) -> Vec<Value> {
    (0..count)
        .map(|n| without(event("deploy", json!({ "n": n })), "id"))
        .chain([app("valid")])
        .collect()
}

async fn letters_are_listed_filtered_and_discarded(mut site: Site) {
    site.refuse_undeclared_types();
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

    let id = |index: usize| letters[index]["id"].as_str().unwrap();
    for (query, count) in [(String::new(), 4), (format!("reason=invalid&after={}", id(0)), 2)] {
        assert_eq!(node.get(&format!("/dead-letters/count?{query}")).await.json["count"], count);
    }
    let none_before = node.delete(&format!("/dead-letters?reason=invalid&before={}", id(0))).await;
    assert_eq!(none_before.expect(200)["discarded"], 0);

    let first = format!("/dead-letters/{}", id(0));
    node.delete(&first).await.expect(204);
    node.delete(&first).await.problem(404, "no such");
    node.post(&format!("{first}/replay"), "").await.problem(404, "no such");
    node.post("/dead-letters/replay", "").await.problem(400, "queue or reason");
    assert_eq!(node.wait_for_letters(3).await, letters[1..]);

    node.delete("/dead-letters").await.problem(400, "queue or reason");
    let discard = async |query| node.delete(&format!("/dead-letters?{query}")).await.expect(200);
    assert_eq!(discard("queue=subscriber.audit&reason=invalid").await, json!({ "discarded": 0 }));
    assert_eq!(discard("queue=events.work&reason=invalid").await, json!({ "discarded": 2 }));
    assert_eq!(node.wait_for_letters(1).await, letters[3..]);
    let arguments = ["dead-letters", "discard", "--reason", "id_conflict", "--url", &node.url("")];
    assert_eq!(site.run(&arguments).await.expect(0, &[]).stdout, "1 discarded\n");
}

async fn a_rejected_event_is_stored_by_a_replay_once_its_type_is_declared(mut site: Site) {
    site.refuse_undeclared_types();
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
    site.refuse_undeclared_types();
    const LETTERS: usize = 3000;
    let mut node = site.node().await;
    node.store(json!(deploys(LETTERS))).await;
    node.wait_for_stat("/failedCount", LETTERS).await;
    node.stop().await;

    // The worker waits seconds at each of these for the event that it follows, so the replay comes
    // to the end of its share of the backlog, and is sure to be halfway when it is killed.
    let (backend, awaited) = (site.backend().await, app("awaited"));
    let mut waiting = throughline::broker::Message::empty_pack();
    waiting.properties = waiting.properties.with("x-follows", awaited["id"].as_str());
    backend.broker.publish(&vec![waiting; 17]).await.unwrap();
    backend.store.close().await;
    site.configure("types.deploy = {}\nlimits.backlog = 200");
    node.revive().await;

    let replaying = tokio::spawn(
        node.request(reqwest::Method::POST, "/dead-letters/replay?reason=invalid").send(),
    );
    until("a part to be replayed", async || node.stats().await["failedCount"] != LETTERS).await;
    node.end(Signal::KILL).await;
    assert!(replaying.await.unwrap().is_err());

    let backend = site.backend().await;
    assert!(
        (1..LETTERS as u64)
            .contains(&backend.store.count_letters(&Default::default()).await.unwrap())
    );
    crate::contract::append(&backend, &[awaited]).await;
    backend.store.close().await;
    node.revive().await;
    node.post("/dead-letters/replay?reason=invalid", "").await.expect(202);
    node.wait_for_stat("/queueDepth", 0).await;
    let log = node.wait_for_log(2 + LETTERS).await;
    assert_eq!(
        log[2..]
            .iter()
            .map(|entry| entry["raw"]["payload"]["n"].as_u64())
            .collect::<BTreeSet<_>>()
            .len(),
        LETTERS
    );
    assert_eq!(node.stats().await["failedCount"], 0);
}

async fn a_large_replay_leaves_room_for_senders(mut site: Site) {
    site.refuse_undeclared_types();
    const LETTERS: usize = 4000;
    let mut node = site.node().await;
    // One is no object, and so cannot be packed with the others.
    let mut events = deploys(LETTERS);
    events.insert(700, json!(["2026-01-01T00:00:00Z", null]));
    node.store(json!(events)).await;
    node.wait_for_stat("/failedCount", LETTERS + 1).await;
    site.configure("types.deploy = {}\nlimits.backlog = 100");
    node.restart().await;

    let replay = async {
        node.post("/dead-letters/replay?reason=invalid", "").await.expect(202);
        node.wait_for_stat("/eventTypeDistribution/deploy", LETTERS).await;
    };
    let send = async {
        loop {
            node.store(app("live")).await;
        }
    };
    tokio::select! { () = replay => {}, () = send => {} }
    let replayed = node.pages("/events?type=deploy&limit=1000&after", "0").await;
    assert_eq!(column(&replayed, "/raw/payload/n"), Value::from_iter(0..LETTERS));
    node.wait_for_letters(1).await;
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
