//! Making, changing and steering subscribers over HTTP.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{add_webhook, merged, webhook};
use crate::support::{
    events::*,
    eventually,
    receiver::{Call, Receiver},
    site::Site,
    until,
};

crate::on_both_backends!(
    a_subscriber_is_made_changed_and_deleted_and_keeps_its_cursor,
    the_delivery_log_resend_skip_and_seek,
);
crate::on_backend!(embedded:
    bad_settings_are_422_with_a_pointer,
    after_a_rotation_both_secrets_sign_and_nothing_secret_is_shown,
    with_keys_a_url_reaches_only_allowed_networks,
    the_command_line_does_the_same,
);
crate::on_backend!(services: a_change_on_one_node_takes_effect_on_the_one_that_sends);

async fn a_subscriber_is_made_changed_and_deleted_and_keeps_its_cursor(site: Site) {
    let (receiver, mut node) = (Receiver::start(), site.node().await);
    node.store(apps(2)).await;
    assert_eq!(add_webhook(&node, &receiver, "a", json!({})).await["cursor"], 2);
    node.store(app("x")).await;
    assert_eq!(receiver.wait_for_taken("a", 1).await, json!([3]));

    let settings = json!({ "handler": "webhook", "filter": { "type": "sens*" }, "after": 0 });
    node.put("/subscribers/a", with(settings.clone(), "enabled", false)).await.expect(200);
    node.store(json!([critical(), app("y"), critical()])).await;
    node.restart().await;
    let shown = node.get("/subscribers/a").await.expect(200);
    assert_eq!(json!([shown["cursor"], shown["backlog"], shown["enabled"]]), json!([3, 2, false]));
    node.put("/subscribers/a", settings).await.expect(200);
    assert_eq!(receiver.wait_for_taken("a", 3).await, json!([3, 4, 6]));

    let listed = node.pages("/subscribers?limit=1&after", "0").await;
    assert_eq!(column(&listed, "/name"), json!(["a", "audit", "notifications"]));
    node.put("/subscribers/audit", "{}").await.problem(409, "configuration file");
    node.delete("/subscribers/a").await.expect(204);
    node.delete("/subscribers/a").await.expect(404);
    node.store(critical()).await;
    add_webhook(&node, &receiver, "a", json!({})).await;
    node.store(critical()).await;
    assert_eq!(receiver.wait_for_taken("a", 4).await, json!([3, 4, 6, 8]));
}

async fn a_change_on_one_node_takes_effect_on_the_one_that_sends(site: Site) {
    let (receiver, first) = (Receiver::start(), site.node().await);
    add_webhook(&first, &receiver, "old", json!({})).await;
    first.store(app("a")).await;
    receiver.wait_for_taken("old", 1).await;
    let second = site.node().await;
    second.wait_for_stat("/subscribers/old/cursor", 1).await;

    receiver.answer(|call| if call.path == "/old" { 503 } else { 200 });
    second.store(app("b")).await;
    second.put("/subscribers/old", webhook(&receiver, "new", json!({}))).await.expect(200);
    assert_eq!(receiver.wait_for_taken("new", 1).await, json!([2]));
    second.post("/subscribers/old/resend", json!({ "seq": 1 })).await.expect(202);
    assert_eq!(receiver.wait_for_taken("new", 2).await, json!([2, 1]));
}

async fn bad_settings_are_422_with_a_pointer(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    for (wrong, pointer, words) in [
        (json!({ "bindings": ["invoice.*"] }), "/bindings", "event.*.invoice.#"),
        (json!({ "filter": null }), "/bindings", "binds nothing"),
        (json!({ "filter": { "type": "a*b" } }), "/filter/type", "*"),
        (json!({ "filter": { "typ": "a" } }), "/filter/typ", ""),
        (json!({ "filter": { "where": "payload.n > 1" } }), "/filter/where", "event"),
        (json!({ "filter": { "classification": "bad" } }), "/filter/classification", ""),
        (
            json!({ "handler": "log", "url": null, "filter": null, "bindings": ["#"] }),
            "/handler",
            "only for the file",
        ),
        (json!({ "url": "ftp://hush/" }), "/url", "http"),
        (json!({ "url": null }), "/url", "required"),
        (json!({ "url_env": "HOME" }), "/url_env", "only for the configuration file"),
        (json!({ "secret": "hush" }), "/secret", "whsec_"),
        (json!({ "headers": { "a": "hush\r\nb: c" } }), "/headers", "line break"),
        (json!({ "headers": "hush" }), "/headers", ""),
        (json!({ "headers": { "Host": "hush" } }), "/headers", "host"),
        (json!({ "batch": 1001 }), "/batch", "1000"),
        (json!({ "concurrency": 0 }), "/concurrency", "1"),
        (json!({ "ordered": "yes please" }), "/ordered", "subject"),
        (json!({ "after": 1 }), "/after", "head"),
        (json!({ "timeout": "soon" }), "/timeout", ""),
        (json!({ "ack_timeout": "1s" }), "/ack_timeout", "pull"),
        (json!({ "retry": { "max_retries": -1 } }), "/retry/max_retries", ""),
        (json!({ "body": "fact." }), "/body", "line 1"),
        (json!({ "colour": "red" }), "/colour", ""),
    ] {
        let problem =
            node.put("/subscribers/a", webhook(&receiver, "a", wrong)).await.problem(422, "");
        let error = &problem["errors"][0];
        let is_clear =
            error["pointer"] == pointer && error["detail"].as_str().unwrap().contains(words);
        assert!(is_clear && !problem.to_string().contains("hush"), "{pointer}: {problem}");
    }
    node.put("/subscribers/a%20b", webhook(&receiver, "a", json!({}))).await.problem(422, "");
    node.put("/subscribers/a", "[]").await.problem(422, "object");
    node.get("/subscribers/a").await.expect(404);
}

fn is_signed_by(call: &Call, secret: &str) -> bool {
    use aws_lc_rs::hmac;
    let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(&secret[6..]).unwrap());
    let signed =
        [call.header("webhook-id"), call.header("webhook-timestamp"), &call.body].join(".");
    let signature = format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&key, signed.as_bytes())));
    call.header("webhook-signature").split(' ').any(|given| given == signature)
}

async fn after_a_rotation_both_secrets_sign_and_nothing_secret_is_shown(mut site: Site) {
    let (receiver, node) = (Receiver::start(), site.set("LOG_LEVEL", "debug").node().await);
    let mut statuses = [500].into_iter();
    receiver.answer(move |_| statuses.next().unwrap_or(200));
    let settings = webhook(
        &receiver,
        "hush-path",
        json!({ "headers": { "authorization": "Bearer hush-token" } }),
    );
    let made = node.put("/subscribers/a", settings).await.expect(201);
    let (old, new) = (made["secret"].as_str().unwrap(), "whsec_aHVzaCBodXNoIGh1c2ggaHVzaCBodXNo");
    node.store(app("a")).await;
    receiver.wait_for_taken("hush-path", 1).await;
    let changed = node
        .put("/subscribers/a", json!({ "handler": "webhook", "filter": {}, "secret": new }))
        .await;
    node.store(app("b")).await;

    let calls = receiver.wait_for_calls("hush-path", 3).await;
    let signers = |call| [old, new].map(|secret| is_signed_by(call, secret));
    assert_eq!((signers(&calls[1]), signers(&calls[2])), ([true, false], [true, true]));
    assert_eq!(calls[2].header("authorization"), "Bearer hush-token");
    until("the delivery log", async || {
        node.get("/subscribers/a/deliveries").await.json["data"][2].is_object()
    })
    .await;
    let mut shown = changed.text().to_owned() + &node.output();
    for path in
        ["/subscribers", "/subscribers/a", "/subscribers/a/deliveries", "/stats", "/metrics"]
    {
        shown += node.get(path).await.text();
    }
    for secret in ["hush", &old[6..], &new[6..], &format!("127.0.0.1:{}", receiver.port)] {
        assert!(!shown.contains(secret), "{secret}");
    }
}

async fn the_delivery_log_resend_skip_and_seek(site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    receiver.answer(|call| if call.json["seq"] == 2 { 503 } else { 200 });
    add_webhook(&node, &receiver, "a", json!({ "filter": { "type": "app" } })).await;
    node.store(json!([app("a"), app("b"), app("c"), critical()])).await;
    let failed = eventually("a failed delivery", async || {
        node.get("/subscribers/a/deliveries?outcome=failed").await.json["data"].get(0).cloned()
    })
    .await;
    assert_eq!(json!([failed["seq"], failed["status"]]), json!([2, 503]));
    let shown = node.get("/subscribers/a").await.expect(200);
    assert_eq!(
        json!([shown["cursor"], shown["backlog"], shown["lastError"]]),
        json!([1, 2, failed["error"]])
    );

    let act = async |action: &str, body: Value| {
        node.post(&format!("/subscribers/a/{action}"), body).await
    };
    act("skip", json!({ "seq": 1 })).await.expect(409);
    act("skip", json!({ "seq": 2 })).await.expect(204);
    assert_eq!(receiver.wait_for_taken("a", 2).await, json!([1, 3]));
    assert_eq!(node.wait_for_letters(1).await[0]["reason"], "skipped");

    receiver.answer(|_| 200);
    for unwanted in [0, 4, 5] {
        act("resend", json!({ "seq": unwanted })).await.expect(404);
    }
    act("resend", json!({ "seq": 1 })).await.expect(202);
    assert_eq!(receiver.wait_for_taken("a", 3).await, json!([1, 3, 1]));
    act("seek", json!({ "after": 5 })).await.problem(422, "head");
    act("seek", json!({ "after": 1 })).await.expect(204);
    assert_eq!(receiver.wait_for_taken("a", 5).await, json!([1, 3, 1, 2, 3]));

    let path = "/subscribers/a/deliveries?outcome=delivered&limit=2";
    let first = eventually("the whole log", async || {
        Some(node.get(path).await.json)
            .filter(|page| column(items(&page["data"]), "/seq") == json!([3, 2]))
    })
    .await;
    let rest = node.pages(&format!("{path}&before"), first["next"].as_str().unwrap()).await;
    assert_eq!(column(&rest, "/seq"), json!([1, 3, 1]));
    assert_eq!(items(&node.get("/subscribers/a/deliveries?seq=3").await.json["data"]).len(), 2);
}

async fn with_keys_a_url_reaches_only_allowed_networks(mut site: Site) {
    const ALLOWED: &str = "webhooks.allowed_networks = ['127.0.0.0/8']";
    let receiver = Receiver::start();
    let mut node = site.set("API_KEY", "a-key-with-every-scope").configure(ALLOWED).node().await;
    add_webhook(&node, &receiver, "address", json!({})).await;
    add_webhook(
        &node,
        &receiver,
        "name",
        json!({ "url": receiver.url("name").replace("127.0.0.1", "localhost") }),
    )
    .await;
    node.store(app("a")).await;
    for name in ["address", "name"] {
        receiver.wait_for_taken(name, 1).await;
    }

    site.configure(&Receiver::subscriber(receiver.port, "file", ""));
    node.restart().await;
    node.put("/subscribers/b", webhook(&receiver, "b", json!({})))
        .await
        .problem(422, "allowed_networks");
    node.store(app("b")).await;
    assert_eq!(receiver.wait_for_taken("file", 1).await, json!([2]));
    for name in ["address", "name"] {
        let stats = node.wait_for_stat(&format!("/subscribers/{name}/failing"), true).await;
        assert!(
            stats["subscribers"][name]["lastError"].as_str().unwrap().contains("allowed_networks")
        );
        assert_eq!(receiver.calls(name).len(), 1);
    }
}

async fn the_command_line_does_the_same(mut site: Site) {
    let (receiver, node) = (Receiver::start(), site.node().await);
    node.store(json!([app("a"), critical(), app("b")])).await;
    site.set("PORT", node.port);
    let run = async |words: &str| {
        site.run(&Vec::from_iter(["subscribers"].into_iter().chain(words.split(' ')))).await
    };
    let lines = async |words: &str| -> Vec<Value> {
        run(words).await.expect(0, &[]).stdout.lines().map(|line| line.parse().unwrap()).collect()
    };

    lines("put w --pull --after 0 --type a* --where event.payload.action!=''").await;
    assert_eq!(column(&lines("pull w --limit 1").await, "/seq"), json!([1, 3]));
    assert!(lines("pull w").await.is_empty());
    for action in ["seek w 0", "skip w 1", "resend w 3"] {
        run(action).await.expect(0, &[]);
    }
    assert_eq!(column(&lines("pull w").await, "/seq"), json!([3, 3]));
    until("the delivery log", async || lines("deliveries w --seq 3").await.len() == 3).await;

    let file = merged(webhook(&receiver, "h", json!({})), json!({ "batch": 9 }));
    let file = site.write("settings.json", format!("\u{feff}{file:#}"));
    assert!(lines(&format!("put h --settings {file} --after 1")).await[0]["secret"].is_string());
    assert_eq!(receiver.wait_for_calls("h", 1).await[0].seqs(), [2, 3]);
    run("put h --pull --batch 2").await.expect(1, &["422", "/batch"]);
    assert_eq!(lines("show h").await[0]["batch"], 9);
    run("delete h").await.expect(0, &[]);
    assert_eq!(column(&lines("list").await, "/name"), json!(["audit", "notifications", "w"]));
}
