//! Webhooks in the configuration file: retries, outages and signatures.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    records::order,
    support::{
        events::*,
        process::free_port,
        receiver::{Answer, Call, Receiver},
        site::Site,
        until,
    },
};

crate::on_both_backends!(
    a_cancellation_arrives_after_its_placement_also_when_that_is_retried,
    three_retries_are_four_attempts_and_a_replay_reaches_no_other_subscriber,
    without_order_a_retry_holds_nothing_up,
    a_receiver_that_is_down_gets_everything_afterwards_in_order,
    a_retry_count_outlasts_a_restart,
    a_disabled_or_removed_subscriber_keeps_its_place_through_retention,
    by_default_only_an_answer_that_blames_the_fact_parks_it,
);
crate::on_backend!(embedded:
    a_webhook_is_signed_and_can_have_a_body_of_its_own,
    a_webhook_goes_through_no_proxy_but_the_configured_one,
    retry_after_is_honoured_a_timeout_is_an_outage_and_no_redirect_is_followed,
);

/// Writing the default out changes nothing.
const DEFAULT_RETRY: &str = "retry = { max_retries = 3, initial_delay = '1s' }";
const QUICK: &str = "retry = { max_retries = 3, initial_delay = '20ms' }";

/// A subscriber that leaves out the events which tell of parked facts.
fn without_notices(receiver: &Receiver, name: &str, more: &str) -> String {
    let filter = "filter.type = ['app', 'sensor']";
    Receiver::subscriber(receiver.port, name, &format!("{filter}\n{more}"))
}

fn seqs_of(calls: &[Call]) -> Value {
    column(calls.iter().map(|call| &call.json), "/seq")
}

async fn a_cancellation_arrives_after_its_placement_also_when_that_is_retried(mut site: Site) {
    let receiver = Receiver::start();
    let mut statuses = [400, 400].into_iter();
    receiver.answer(move |_| statuses.next().unwrap_or(200));
    let node = site
        .configure(&Receiver::subscriber(receiver.port, "copy", "retry.initial_delay = '200ms'"))
        .node()
        .await;
    node.put("/records/order/1", order(1)).await.expect(200);
    node.delete("/records/order/1").await.expect(200);
    let calls = receiver.wait_for_calls("copy", 4).await;
    assert_eq!(
        column(calls.iter().map(|call| &call.json), "/payload"),
        json!([order(1), order(1), order(1), null])
    );
    assert!(calls[2].at - calls[1].at >= Duration::from_millis(400));
}

async fn three_retries_are_four_attempts_and_a_replay_reaches_no_other_subscriber(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|call| if call.path == "/picky" && call.json["seq"] == 1 { 400 } else { 200 });
    let both = ["picky", "easy"].map(|name| without_notices(&receiver, name, QUICK)).concat();
    let node = site.configure(&both).node().await;
    node.store(apps(2)).await;

    let letter = node.wait_for_letters(1).await.remove(0);
    let told = json!([
        letter["queue"],
        letter["reason"],
        letter["attempts"],
        letter["error"],
        letter["body"]["seq"]
    ]);
    assert_eq!(
        told,
        json!([
            "subscriber.picky",
            "retries_exhausted",
            4,
            "the receiver answered 400 Bad Request",
            1
        ])
    );
    assert_eq!(seqs_of(&receiver.wait_for_calls("picky", 5).await), json!([1, 1, 1, 1, 2]));
    let stats = node.wait_for_stat("/subscribers/picky/failing", false).await;
    assert_eq!(
        (&stats["subscribers"]["picky"]["lastError"], &stats["subscribers"]["easy"]["lastError"]),
        (&letter["error"], &Value::Null)
    );

    receiver.answer(|_| 200);
    assert_eq!(node.wait_for_log(3).await[2]["raw"]["payload"]["state"], "parked");
    assert_eq!(
        node.post("/dead-letters/replay?queue=subscriber.picky", "").await.expect(202)["replayed"],
        1
    );
    node.store(app("last")).await;
    assert_eq!(receiver.wait_for_taken("picky", 3).await, json!([2, 1, 4]));
    assert_eq!(seqs_of(&receiver.wait_for_calls("easy", 3).await), json!([1, 2, 4]));
}

async fn without_order_a_retry_holds_nothing_up(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|call| if call.json["seq"] == 1 { 422 } else { 200 });
    let settings = "ordered = false\nretry = { max_retries = 2, initial_delay = '1s' }";
    let node = site.configure(&without_notices(&receiver, "any", settings)).node().await;
    node.store(apps(10)).await;
    assert_eq!(node.wait_for_letters(1).await[0]["attempts"], 3);
    let calls = receiver.calls("any");
    assert_eq!(
        (calls.len(), &calls[11].json["seq"], receiver.taken("any").len()),
        (12, &json!(1), 9)
    );
}

async fn a_receiver_that_is_down_gets_everything_afterwards_in_order(mut site: Site) {
    let (port, healthy) = (free_port(), Receiver::start());
    let down = Receiver::subscriber(port, "secret-path", "retry.max_retries = 0")
        .replace("subscribers.secret-path", "subscribers.down");
    let config = format!("{down}{}", Receiver::subscriber(healthy.port, "up", ""));
    let node = site.configure(&config).set("LOG_LEVEL", "debug").node().await;
    node.store(apps(30)).await;
    assert_eq!(healthy.wait_for_taken("up", 30).await, seqs(1..=30));
    node.wait_for_logged("waiting for its receiver", 3).await;
    let stats = node.wait_for_stat("/subscribers/down/backlog", 30).await;
    assert!(stats["subscribers"]["down"]["lastError"].as_str().unwrap().contains("unreachable"));
    for shown in [stats.to_string(), node.output(), node.get("/metrics").await.text().into()] {
        assert!(!shown.contains("secret-path") && !shown.contains(&format!("127.0.0.1:{port}")));
    }

    let back = Receiver::start_on(port);
    let mut statuses = [200, 429, 200, 502, 200, 503, 200, 504].into_iter();
    back.answer(move |_| statuses.next().unwrap_or(200));
    assert_eq!(back.wait_for_taken("secret-path", 30).await, seqs(1..=30));
    assert_eq!(node.wait_for_stat("/subscribers/down/failing", false).await["failedCount"], 0);
}

async fn by_default_only_an_answer_that_blames_the_fact_parks_it(mut site: Site) {
    let (receiver, mut attempts) = (Receiver::start(), std::collections::HashMap::new());
    receiver.answer(move |call| {
        let attempt = attempts.entry((call.path.clone(), call.json["seq"].as_u64())).or_insert(0);
        *attempt += 1;
        match (call.json["seq"].as_u64(), &*call.path) {
            (Some(1), "/ordered") => *[500, 404, 401, 408, 522].get(*attempt - 1).unwrap_or(&200),
            (Some(1), "/any") => *[500, 422, 422, 422].get(*attempt - 1).unwrap_or(&200),
            (Some(1), _) => 422,
            _ => 200,
        }
    });
    let subscribers = [("ordered", DEFAULT_RETRY), ("any", "ordered = false"), ("picky", "")];
    let config = subscribers.map(|(name, more)| without_notices(&receiver, name, more));
    let node = site.configure(&config.concat()).node().await;
    node.store(apps(3)).await;

    assert_eq!(receiver.wait_for_taken("ordered", 3).await, seqs(1..=3));
    assert_eq!(receiver.wait_for_taken("any", 3).await[2], 1);
    let letter = node.wait_for_letters(1).await.remove(0);
    assert_eq!(json!([letter["queue"], letter["attempts"]]), json!(["subscriber.picky", 4]));
}

async fn a_webhook_goes_through_no_proxy_but_the_configured_one(mut site: Site) {
    let (receiver, proxy) = (Receiver::start(), Receiver::start());
    let proxy_url = format!("http://127.0.0.1:{}", proxy.port);
    for variable in ["HTTP_PROXY", "http_proxy", "ALL_PROXY"] {
        site.set(variable, &proxy_url);
    }
    let hook = Receiver::subscriber(receiver.port, "hook", "");
    let mut node = site.configure(&hook).node().await;
    node.store(app("a")).await;
    receiver.wait_for_taken("hook", 1).await;

    site.configure(&format!("webhooks.proxy = '{proxy_url}'\n{hook}"));
    node.restart().await;
    node.store(app("b")).await;
    assert_eq!(proxy.wait_for_taken("hook", 1).await, json!([2]));
    assert_eq!(receiver.taken("hook"), [1]);
}

async fn a_retry_count_outlasts_a_restart(mut site: Site) {
    let receiver = Receiver::start();
    receiver.answer(|_| 400);
    let retry = "retry = { max_retries = 2, initial_delay = '1s' }";
    let mut node = site.configure(&without_notices(&receiver, "hook", retry)).node().await;
    node.store(app("a")).await;
    receiver.wait_for_calls("hook", 2).await;
    node.restart().await;
    assert_eq!(
        (&node.wait_for_letters(1).await[0]["attempts"], receiver.calls("hook").len()),
        (&json!(3), 3)
    );
}

async fn a_disabled_or_removed_subscriber_keeps_its_place_through_retention(mut site: Site) {
    const RETENTION: &str = "retention = { max_age = '5s', min_age = '5s' }\n";
    let receiver = Receiver::start();
    let hook = |name, more| Receiver::subscriber(receiver.port, name, more);
    let all = [RETENTION, &hook("paused", ""), &hook("removed", "")].concat();
    let mut node = site.configure(&all).node().await;
    site.configure(&[RETENTION, &hook("paused", "enabled = false")].concat());
    node.restart().await;
    node.store(apps(50)).await;
    until("the trimming", async || node.get("/events").await.json["gap"]["to"] == 49).await;
    let removed = node.get("/subscribers/removed").await.expect(200);
    assert_eq!(json!([removed["orphaned"], removed["backlog"]]), json!([true, 50]));
    assert!(receiver.calls("paused").is_empty() && receiver.calls("removed").is_empty());

    site.configure(&all);
    node.restart().await;
    for name in ["paused", "removed"] {
        assert_eq!(receiver.wait_for_taken(name, 50).await, seqs(1..=50));
    }
    node.delete("/subscribers/removed").await.problem(409, "configuration file");
    site.configure("");
    node.restart().await;
    node.delete("/subscribers/removed").await.expect(204);
    node.get("/subscribers/removed").await.expect(404);
}

async fn a_webhook_is_signed_and_can_have_a_body_of_its_own(mut site: Site) {
    let (receiver, key) = (Receiver::start(), b"a key of thirty-two bytes, quite");
    let mut statuses = [500].into_iter();
    receiver.answer(move |_| statuses.next().unwrap_or(200));
    let settings = format!(
        "{QUICK}\nsecret_env = 'SECRET'\nbody = '{{\"text\": fact.kind + \" \" + fact.payload.action}}'"
    );
    site.set("SECRET", format!("whsec_{}", BASE64_STANDARD.encode(key)));
    let node = site.configure(&without_notices(&receiver, "chat", &settings)).node().await;
    node.store(json!([app("said \"hi\""), critical()])).await;

    let calls = receiver.wait_for_calls("chat", 2).await;
    let header = |call: &Call, name| call.headers.get(name).unwrap().to_str().unwrap().to_owned();
    for call in &calls {
        assert_eq!(call.json, json!({ "text": "app said \"hi\"" }));
        let [id, timestamp, signature] =
            ["webhook-id", "webhook-timestamp", "webhook-signature"].map(|name| header(call, name));
        assert!(id == header(&calls[0], "webhook-id") && !id.contains('.'));
        assert!(jiff::Timestamp::now().as_second() - timestamp.parse::<i64>().unwrap() < 300);
        let tag = BASE64_STANDARD.decode(signature.strip_prefix("v1,").unwrap()).unwrap();
        let key = aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, key);
        aws_lc_rs::hmac::verify(&key, format!("{id}.{timestamp}.{}", call.body).as_bytes(), &tag)
            .unwrap();
    }
    let letter = node.wait_for_letters(1).await.remove(0);
    assert_eq!(
        json!([letter["reason"], letter["attempts"], letter["body"]["seq"]]),
        json!(["invalid", 1, 2])
    );
}

async fn retry_after_is_honoured_a_timeout_is_an_outage_and_no_redirect_is_followed(
    mut site: Site,
) {
    let receiver = Receiver::start();
    let mut answers = [
        Answer { header: Some(("retry-after", "2".into())), ..429.into() },
        Answer { delay: Duration::from_secs(60), ..500.into() },
        Answer { header: Some(("location", "/elsewhere".into())), ..307.into() },
    ]
    .into_iter();
    receiver.answer(move |_| answers.next().unwrap());
    let node = site
        .configure(&without_notices(&receiver, "hook", "timeout = '1s'\npark_after = '0s'"))
        .node()
        .await;
    node.store(app("a")).await;
    assert!(node.wait_for_letters(1).await[0]["error"].as_str().unwrap().contains("307"));
    let calls = receiver.calls("hook");
    assert!(
        calls.len() == 3
            && calls[1].at - calls[0].at >= Duration::from_secs(2)
            && receiver.calls("elsewhere").is_empty()
    );
}
