//! What an operator does with a webhook: patch, test, search, seek by time, limit its rate, and read
//! what its receiver has answered.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{add_webhook, pull};
use crate::{
    erasure::erase,
    support::{
        events::*,
        receiver::{Answer, Receiver},
        site::Site,
    },
};

crate::on_both_backends!(
    a_rate_spaces_all_requests_and_retries_too,
    a_failed_delivery_keeps_the_start_of_the_answer_until_an_erasure,
    a_seek_by_time_goes_to_the_first_entry_that_arrived_then,
    the_list_is_narrowed_by_state_and_by_a_part_of_the_name,
);
crate::on_backend!(embedded:
    a_patch_changes_only_what_it_names,
    a_test_request_is_signed_and_leaves_the_log_alone,
);

async fn a_rate_spaces_all_requests_and_retries_too(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    let mut statuses = [200, 500, 200].into_iter().cycle();
    receiver.answer(move |_| statuses.next().unwrap());
    node.store(apps(12)).await;
    let started = Instant::now();
    add_webhook(&node, &receiver, "a", json!({ "after": 0, "ordered": false, "rate": "10/s" }))
        .await;
    receiver.wait_for_taken("a", 12).await;
    for (earlier, call) in receiver.calls("a").iter().enumerate() {
        assert!(call.at - started >= Duration::from_millis(100) * earlier as u32, "{earlier}");
    }
}

async fn a_failed_delivery_keeps_the_start_of_the_answer_until_an_erasure(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver
        .answer(|_| Answer { body: format!("no user ann: {}", "é".repeat(2000)), ..422.into() });
    let settings = json!({ "filter": { "type": "app" }, "retry": { "max_retries": 0 } });
    add_webhook(&node, &receiver, "a", settings).await;
    node.store(about(["ann"])).await;
    let letter = node.wait_for_letters(1).await.remove(0);
    let logged = async || node.get("/subscribers/a/deliveries").await.json["data"][0].take();
    assert_eq!(logged().await["response"], format!("no user ann: {}", "é".repeat(505)));
    for shown in [letter.to_string(), node.stats().await.to_string(), node.output()] {
        assert!(!shown.contains("no user"), "{shown}");
    }
    erase(&node, json!({ "subject": "ann" })).await;
    let after = logged().await;
    assert_eq!(json!([after["status"], after["response"]]), json!([422, null]));
}

async fn a_seek_by_time_goes_to_the_first_entry_that_arrived_then(site: Site) {
    let node = site.node().await;
    for _ in 0..3 {
        node.store(apps(40)).await;
        sleep(Duration::from_millis(5)).await;
    }
    pull::add(&node, json!({})).await;
    let second = node.log().await[40]["processed"]["receivedAt"].clone();
    for (since, cursor) in
        [(second, 40), (json!("2001-01-01T00:00:00Z"), 0), (json!("2999-01-01T00:00:00Z"), 120)]
    {
        node.post("/subscribers/w/seek", json!({ "since": since })).await.expect(204);
        assert_eq!(node.get("/subscribers/w").await.json["cursor"], cursor);
    }
    node.post("/subscribers/w/seek", json!({ "since": "noon" })).await.problem(422, "/since");
    node.post("/subscribers/w/seek", json!({})).await.problem(422, "since");
}

async fn the_list_is_narrowed_by_state_and_by_a_part_of_the_name(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|call| if call.path.ends_with("down") { 503 } else { 200 });
    for name in ["Shop-1-down", "shop-2", "shop-3-down", "other-down"] {
        add_webhook(&node, &receiver, name, json!({})).await;
    }
    add_webhook(&node, &receiver, "shop-4", json!({ "enabled": false })).await;
    node.store(apps(1)).await;
    node.wait_for_stat("/subscriberStates/failing", 3).await;
    let names = async |query| {
        column(&node.pages(&format!("/subscribers?limit=1&{query}&after"), "-").await, "/name")
    };
    assert_eq!(names("state=failing&q=SHOP").await, json!(["Shop-1-down", "shop-3-down"]));
    assert_eq!(names("state=disabled").await, json!(["shop-4"]));
    assert_eq!(names("state=healthy&q=a").await, json!(["audit", "notifications"]));
    node.get("/subscribers?state=ill").await.problem(400, "state");
}

async fn a_patch_changes_only_what_it_names(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    let settings = json!({
        "filter": { "type": "app", "source": "x" }, "headers": { "x-a": "1", "x-b": "2" }, "rate": "9/s",
        "disable_after": "never", "park_after": "5m", "retry": { "max_retries": 1 },
    });
    let mut made = add_webhook(&node, &receiver, "a", settings).await;
    let secret = made.as_object_mut().unwrap().remove("secret").unwrap();
    assert_eq!(node.put("/subscribers/a", &made).await.expect(200), made);

    let patch = json!({ "filter": { "source": null }, "headers": { "x-a": null }, "rate": null });
    let patched = node.patch("/subscribers/a", patch).await.expect(200);
    assert_eq!(patched, with(with(made, "filter", json!({ "type": "app" })), "rate", Value::Null));
    node.store(apps(1)).await;
    let call = receiver.wait_for_calls("a", 1).await.remove(0);
    assert_eq!([call.header("x-a"), call.header("x-b")], ["", "2"]);
    let rolled = node.patch("/subscribers/a", json!({ "secret": null })).await.expect(200);
    assert!(rolled["secret"].is_string() && rolled["secret"] != secret);

    for (patch, pointer, told) in [
        (json!({ "rate": "fast" }), "/rate", "100/s"),
        (json!({ "disable_after": "soon" }), "/disable_after", "never"),
        (json!({ "disable_after": "0s" }), "/disable_after", "from 1s"),
        (json!({ "park_after": "31d" }), "/park_after", "30d"),
        (json!({ "url": null }), "/url", "required"),
        (json!({ "headers": { "x-size": "Größe" } }), "/headers", "outside ASCII"),
    ] {
        let error = node.patch("/subscribers/a", patch).await.expect(422)["errors"][0].take();
        assert!(
            error["pointer"] == pointer && error["detail"].to_string().contains(told),
            "{error}"
        );
    }
    node.patch("/subscribers/b", json!({ "enabled": false })).await.expect(404);
}

async fn a_test_request_is_signed_and_leaves_the_log_alone(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|call| Answer {
        body: "thanks".into(),
        ..if call.path == "/a" { 200 } else { 401 }.into()
    });
    add_webhook(&node, &receiver, "a", json!({ "enabled": false })).await;
    add_webhook(&node, &receiver, "b", json!({ "body": "{'n': fact.payload.n}" })).await;
    let test = async |name, body: &str| {
        let result = node.post(&format!("/subscribers/{name}/test"), body).await.expect(200);
        json!([result["status"], result["error"], result["response"]])
    };
    for _ in 0..2 {
        assert_eq!(test("a", "").await, json!([200, null, "thanks"]));
    }
    let calls = receiver.calls("a");
    assert!(
        calls[0].json["kind"] == "throughline.test"
            && calls[0].header("webhook-signature").starts_with("v1,")
    );
    assert_ne!(calls[0].header("webhook-id"), calls[1].header("webhook-id"));
    assert!(test("b", "").await[1].as_str().unwrap().contains("body expression"));
    let refused = test("b", r#"{"payload": {"n": 7}}"#).await;
    assert_eq!(refused, json!([401, "the receiver answered 401 Unauthorized", "thanks"]));
    assert_eq!(receiver.calls("b")[0].json, json!({ "n": 7 }));
    let stats = node.stats().await;
    assert_eq!(json!([stats["head"], stats["subscribers"]["b"]["state"]]), json!([0, "healthy"]));
}
