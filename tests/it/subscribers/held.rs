//! The entries that retention leaves in place, because a subscriber is still owed them.

use serde_json::{Value, json};

use super::{add_webhook, assert_whole_and_by_subject};
use crate::{
    backup::{fixture, import},
    records::order,
    support::{client::Client, events::*, receiver::Receiver, site::Site, until},
};

crate::on_both_backends!(
    an_owed_entry_is_kept_once_and_only_for_those_that_are_owed_it,
    subjects_that_are_behind_keep_their_order_below_the_mark,
    owed_versions_of_a_record_do_not_bring_it_back,
    the_copies_of_format_2_go_back_into_the_log,
);
crate::on_backend!(embedded: a_store_that_is_full_names_the_subscriber_that_holds_entries);

const QUICK: &str = "retention = { max_age = '5s', min_age = '5s' }";

/// Stores one more entry, since the last is never trimmed, and waits until all others are.
async fn trim_all(node: &Client) {
    let last = node.store(event("last", json!({}))).await["seq"].as_u64().unwrap();
    until("the trimming", async || node.get("/events?after=0").await.json["gap"]["to"] == last - 1)
        .await;
}

/// Waits until the store has just these entries, and no copy of any.
async fn wait_for_stored(site: &Site, wanted: Value) {
    until(&format!("the store to have {wanted}"), async || {
        let backup = site.run(&["export"]).await.stdout;
        let lines = backup.lines().map(|line| line.parse::<Value>().unwrap());
        let mut seqs: Vec<_> = lines.filter_map(|line| line["entry"]["seq"].as_u64()).collect();
        seqs.sort_unstable();
        assert!(!backup.contains(r#""kind":"kept""#));
        json!(seqs) == wanted
    })
    .await;
}

async fn add_worker(node: &Client, name: &str, filter: Value) {
    let settings = json!({ "handler": "pull", "filter": filter, "after": 0 });
    node.put(&format!("/subscribers/{name}"), settings).await.expect(201);
}

/// Pulls and acks once, and returns the seqs.
async fn work(node: &Client, name: &str, limit: usize) -> Value {
    let pulled =
        node.post(&format!("/subscribers/{name}/pull?limit={limit}"), "").await.expect(200);
    if !pulled["receipt"].is_null() {
        let ack = json!({ "receipt": pulled["receipt"] });
        node.post(&format!("/subscribers/{name}/ack"), ack).await.expect(204);
    }
    column(items(&pulled["data"]), "/seq")
}

async fn an_owed_entry_is_kept_once_and_only_for_those_that_are_owed_it(mut site: Site) {
    let mut node = site.configure(QUICK).node().await;
    add_worker(&node, "a", json!({ "subject": "a" })).await;
    add_worker(&node, "ab", json!({ "subject": ["a", "b"] })).await;
    let events = about(["a", "b", "c", "a", "b", "c"]);
    node.store(&events).await;
    trim_all(&node).await;
    wait_for_stored(&site, json!([1, 2, 4, 5, 7])).await;

    node.get(&format!("/events/{}", events[0]["id"].as_str().unwrap())).await.expect(404);
    assert_eq!(node.get("/events?subject=a").await.json["data"], json!([]));
    assert_eq!(node.get("/latest").await.json["data"], json!([]));
    add_worker(&node, "late", json!({})).await;
    assert_eq!(work(&node, "late", 10).await, json!([7]));
    // A resend neither removes the owed entry nor stores its event a second time.
    assert_eq!(node.store(&events[0]).await["seq"], 1);

    node.restart().await;
    assert_eq!(work(&node, "ab", 3).await, json!([1, 2, 4]));
    wait_for_stored(&site, json!([1, 4, 5, 7])).await;
    node.delete("/subscribers/ab").await.expect(204);
    wait_for_stored(&site, json!([1, 4, 7])).await;
    assert_eq!(work(&node, "a", 10).await, json!([1, 4]));
    wait_for_stored(&site, json!([7])).await;
    until("the holds to go", async || !site.run(&["export"]).await.stdout.contains("hold:")).await;
}

async fn subjects_that_are_behind_keep_their_order_below_the_mark(mut site: Site) {
    const HEAD: u64 = 3000;
    const SUBJECTS: u64 = 40;
    let (node, receiver) = (site.configure(QUICK).node().await, Receiver::start());
    receiver
        .answer(|call| if call.seqs().iter().any(|seq| seq % SUBJECTS < 30) { 503 } else { 200 });
    let settings = json!({ "filter": { "type": "app" }, "ordered": "subject", "batch": 5 });
    add_webhook(&node, &receiver, "a", settings.clone()).await;
    node.store(about((1..=HEAD).map(|seq| seq % SUBJECTS))).await;
    trim_all(&node).await;

    receiver.answer(|_| 200);
    node.put("/subscribers/a", super::webhook(&receiver, "a", settings)).await.expect(200);
    receiver.wait_for_taken("a", HEAD as usize).await;
    assert_whole_and_by_subject(&receiver.taken("a"), HEAD, SUBJECTS);
    wait_for_stored(&site, json!([HEAD + 1])).await;
}

async fn owed_versions_of_a_record_do_not_bring_it_back(mut site: Site) {
    let node = site.configure(QUICK).node().await;
    add_worker(&node, "ones", json!({ "where": "event.payload.value.quantity == 1" })).await;
    for (id, quantity) in [("gone", 1), ("changed", 1), ("gone", 2), ("changed", 2), ("changed", 3)]
    {
        node.put(&format!("/records/order/{id}"), order(quantity)).await.expect(200);
    }
    assert!(node.delete("/records/order/gone").await.status < 300);
    trim_all(&node).await;
    let assert_values = async || {
        node.get("/records/order/gone").await.expect(404);
        assert_eq!(
            column(items(&node.get("/records/order").await.json["data"]), "/value"),
            json!([order(3)])
        );
    };
    wait_for_stored(&site, json!([1, 2, 5, 6, 7])).await;
    assert_values().await;

    assert_eq!(work(&node, "ones", 10).await, json!([1, 2]));
    wait_for_stored(&site, json!([5, 7])).await;
    assert_values().await;
}

/// The fixture's subscriber has copies of the facts 2 to 5, and was told to send 1 again.
async fn the_copies_of_format_2_go_back_into_the_log(site: Site) {
    let backup = std::fs::read_to_string(fixture(2, "backup.jsonl")).unwrap();
    import(&site, &backup, &[]).await.expect(0, &[]);
    let node = site.node().await;
    wait_for_stored(&site, json!([2, 3, 4, 5, 6])).await;
    assert_eq!(column(&node.log().await, "/seq"), json!([6]));
    assert_eq!(node.get("/subscribers/w").await.json["cursor"], 1);
    node.post("/subscribers/w/seek", json!({ "after": 4 })).await.expect(204);
    assert_eq!(work(&node, "w", 10).await, json!([1, 5, 6]));
    wait_for_stored(&site, json!([6])).await;
}

async fn a_store_that_is_full_names_the_subscriber_that_holds_entries(mut site: Site) {
    let node = site.configure(QUICK).node().await;
    add_worker(&node, "forgotten", json!({})).await;
    node.store(apps(3)).await;
    trim_all(&node).await;
    let _make_room = site.fail_appends();
    until("the fault", async || {
        node.post("/events", app("a")).await.problem(503, "repeat");
        node.stats().await["faults"].to_string().contains("the subscriber forgotten is still owed")
    })
    .await;
}
