//! Backfill, order by subject, batches and probes.

use std::time::Duration;

use serde_json::json;

use super::{add_webhook, assert_whole_and_by_subject};
use crate::support::{
    events::*,
    receiver::{Answer, Receiver},
    site::Site,
    until,
};

crate::on_both_backends!(
    a_backfill_goes_through_history_and_on_into_the_live_log,
    a_stuck_subject_holds_up_no_other_and_outlasts_retention_and_a_restart,
    webhooks_that_park_while_they_read_the_store_hold_up_no_reader,
);
crate::on_backend!(embedded:
    a_batch_is_split_until_only_the_bad_fact_is_parked,
    subjects_go_side_by_side_and_an_outage_is_probed_by_one_request,
);

async fn a_backfill_goes_through_history_and_on_into_the_live_log(site: Site) {
    let (receiver, mut node) = (Receiver::start(), site.node().await);
    node.store(about((1..=5000).map(|seq| seq % 1000))).await;
    node.restart().await;
    let all = json!({ "after": 0, "batch": 300, "ordered": "subject" });
    add_webhook(&node, &receiver, "all", all).await;
    add_webhook(&node, &receiver, "one", json!({ "after": 7, "filter": { "subject": "7" } })).await;
    let condition = json!({ "where": "event.payload.userId == '8'" });
    add_webhook(
        &node,
        &receiver,
        "some",
        json!({ "after": 0, "filter": condition, "bindings": ["*.*.app"] }),
    )
    .await;
    node.store(about((5001..=5010).map(|seq| seq % 1000))).await;

    assert_eq!(receiver.wait_for_taken("one", 5).await, json!([1007, 2007, 3007, 4007, 5007]));
    assert_eq!(receiver.calls("one")[0].json["subject"], "7");
    assert_eq!(receiver.wait_for_taken("some", 6).await, json!([8, 1008, 2008, 3008, 4008, 5008]));
    receiver.wait_for_taken("all", 5010).await;
    assert_whole_and_by_subject(&receiver.taken("all"), 5010, 1000);
    assert!(
        receiver.calls("all").iter().all(|call| call.json.is_array() && call.facts().len() <= 300)
    );
}

async fn a_stuck_subject_holds_up_no_other_and_outlasts_retention_and_a_restart(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|call| if call.json["subject"] == "1" { 500 } else { 200 });
    let mut node = site.configure("retention = { max_age = '5s', min_age = '5s' }").node().await;
    add_webhook(&node, &receiver, "a", json!({ "ordered": "subject" })).await;
    node.store(about((1..=300).map(|seq| seq % 3))).await;
    receiver.wait_for_taken("a", 200).await;
    until("the trimming", async || node.get("/events").await.json["gap"]["to"] == 299).await;
    node.restart().await;
    let shown = node.get("/subscribers/a").await.expect(200);
    assert_eq!(json!([shown["cursor"], shown["backlog"]]), json!([0, 100]));

    receiver.answer(|call| if call.header("x-mended").is_empty() { 500 } else { 200 });
    let settings = json!({
        "handler": "webhook", "filter": {}, "ordered": "subject", "headers": { "x-mended": "yes" },
    });
    node.put("/subscribers/a", settings).await.expect(200);
    receiver.wait_for_taken("a", 300).await;
    assert_whole_and_by_subject(&receiver.taken("a"), 300, 3);
    assert_eq!(node.wait_for_stat("/subscribers/a/cursor", 300).await["failedCount"], 0);
}

async fn a_batch_is_split_until_only_the_bad_fact_is_parked(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|call| if call.seqs().contains(&11) { 422 } else { 200 });
    node.store(apps(40)).await;
    let retry = json!({ "max_retries": 1, "initial_delay": "10ms" });
    add_webhook(
        &node,
        &receiver,
        "a",
        json!({ "filter": { "type": "app" }, "after": 0, "batch": 32, "retry": retry }),
    )
    .await;
    assert_eq!(
        receiver.wait_for_taken("a", 39).await,
        json!(Vec::from_iter((1..=40).filter(|seq| *seq != 11)))
    );
    let letter = node.wait_for_letters(1).await.remove(0);
    assert_eq!(json!([letter["body"]["seq"], letter["attempts"]]), json!([11, 2]));
}

async fn subjects_go_side_by_side_and_an_outage_is_probed_by_one_request(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|_| Answer { delay: Duration::from_secs(2), ..503.into() });
    node.store(about(1..=50)).await;
    add_webhook(
        &node,
        &receiver,
        "a",
        json!({ "after": 0, "ordered": "subject", "concurrency": 8 }),
    )
    .await;
    let calls = receiver.wait_for_calls("a", 11).await;
    assert!(calls[..8].iter().all(|call| call.json["seq"].as_u64() <= Some(8)));
    // Call 8 may start before a second fact has failed. Each later one waits for the one before it.
    assert!(calls[8].at - calls[0].at >= Duration::from_secs(2));
    assert!(calls[10].at - calls[9].at >= Duration::from_secs(2));
    assert_ne!(calls[9].json["seq"], calls[10].json["seq"]);

    receiver.answer(|_| 200);
    receiver.wait_for_taken("a", 50).await;
    assert_eq!(node.stats().await["failedCount"], 0);
}

/// Parking a fact reads the store, while the same webhook has another read in flight.
async fn webhooks_that_park_while_they_read_the_store_hold_up_no_reader(site: Site) {
    let (receiver, mut node) = (Receiver::start(), site.node().await);
    receiver.answer(|_| 400);
    node.store(apps(5000)).await;
    // The entries are then no longer in memory.
    node.restart().await;
    let retry = json!({ "max_retries": 1, "initial_delay": "100ms" });
    let settings = json!({ "after": 0, "ordered": false, "retry": retry });
    for number in 0..48 {
        add_webhook(&node, &receiver, &format!("w{number}"), settings.clone()).await;
    }
    for thousands in 1..=10 {
        until("another thousand to be parked", async || {
            let parked = node.get("/dead-letters/count").await.expect(200)["count"].as_u64();
            parked > Some(thousands * 1000)
        })
        .await;
    }
    assert_eq!(items(&node.get("/events?after=0").await.expect(200)["data"]).len(), 100);
    node.delete("/subscribers/w0").await.expect(204);
}
