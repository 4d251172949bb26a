//! Alerts: what fires, what does not, and that each change is in the log once.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    backup::import,
    support::{
        client::{Client, Reply},
        events::*,
        eventually,
        process::Signal,
        site::{Kind, Site},
        until,
    },
};

crate::on_both_backends!(
    a_spike_fires_once_for_each_key_and_resolves,
    each_change_is_logged_once_through_kills,
    an_alert_whose_put_has_raced_a_delete_fires,
    a_damaged_alert_is_shown_as_such_beside_the_others_and_can_be_put_again,
);
crate::on_backend!(embedded:
    our_own_downtime_is_no_silence,
    an_alert_is_changed_backed_up_and_deleted,
    wrong_settings_are_refused,
);
crate::on_backend!(services: an_event_that_waits_in_the_queue_is_no_silence);

async fn changes(node: &Client) -> Vec<Value> {
    node.pages("/events?type=throughline.alert&after", "0").await
}

async fn wait_for_changes(node: &Client, count: usize) -> Vec<Value> {
    eventually("an alert's changes", async || {
        Some(changes(node).await).filter(|all| all.len() >= count)
    })
    .await
}

fn errors(source: &str, count: usize) -> Value {
    (0..count)
        .map(|_| with(event("log", json!({ "body": "b", "severity": "error" })), "source", source))
        .collect()
}

async fn a_spike_fires_once_for_each_key_and_resolves(mut site: Site) {
    // With no filter, it would also count its own events if it could.
    let node = site
        .configure(
            "alerts.spike = { by = 'source', above = 50, window = '2s', description = 'Errors' }",
        )
        .node()
        .await;
    node.put(
        "/subscribers/pager",
        json!({ "handler": "pull", "filter": { "type": "throughline.alert" } }),
    )
    .await
    .expect(201);
    node.put(
        "/alerts/own",
        json!({ "filter": { "source": "throughline" }, "above": 0, "window": "1s" }),
    )
    .await
    .expect(201);
    node.store(errors("quiet", 50)).await;
    node.store(errors("api", 500)).await;
    let firing = wait_for_changes(&node, 1).await.remove(0);
    let since = &node.log().await[100]["processed"]["receivedAt"];
    assert_eq!(
        firing["raw"]["payload"],
        json!({ "name": "spike", "key": "api", "state": "firing", "count": 51, "since": since,
            "seq": 101, "description": "Errors" })
    );

    let all = wait_for_changes(&node, 2).await;
    assert_eq!(column(&all, "/processed/subject"), json!(["spike/api", "spike/api"]));
    assert_eq!(column(&all, "/processed/classification"), json!(["critical", "normal"]));
    assert_eq!(column(items(&node.get("/alerts").await.json["data"]), "/firing"), json!([[], []]));
    let facts = node.post("/subscribers/pager/pull", "").await.expect(200);
    assert_eq!(column(items(&facts["data"]), "/payload/state"), json!(["firing", "resolved"]));
}

async fn each_change_is_logged_once_through_kills(mut site: Site) {
    site.configure("alerts.silence = { by = 'subject', silent_for = '500ms' }");
    let mut nodes = vec![site.node().await];
    while site.kind == Kind::Services && nodes.len() < 3 {
        nodes.push(site.node().await);
    }
    nodes[0]
        .put("/alerts/spike", json!({ "by": "subject", "above": 1, "window": "300ms" }))
        .await
        .expect(201);
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..8 {
        let victim = round % nodes.len();
        let subjects = (0..20).flat_map(|n| [format!("{round}-{n}"), format!("{round}-{n}")]);
        nodes[0].store(about(subjects)).await;
        sleep(Duration::from_millis(random.u64(..900))).await;
        nodes[victim].end(Signal::KILL).await;
        nodes[victim].revive().await;
    }
    let mut states = std::collections::BTreeMap::<_, Vec<_>>::new();
    for change in wait_for_changes(&nodes[0], 3 * 160).await {
        states
            .entry(change["processed"]["subject"].to_string())
            .or_default()
            .push(change["raw"]["payload"]["state"].clone());
    }
    assert_eq!(states.len(), 2 * 160);
    for (subject, states) in states {
        let wanted =
            if subject.contains("spike/") { &["firing", "resolved"][..] } else { &["firing"] };
        assert_eq!(states, wanted, "{subject}");
    }
    for node in &nodes {
        assert_eq!(items(&node.get("/alerts/silence").await.json["firing"]).len(), 160);
    }
}

async fn our_own_downtime_is_no_silence(mut site: Site) {
    let mut node =
        site.configure("alerts.quiet = { by = 'subject', silent_for = '6s' }").node().await;
    node.store(about(["back", "gone"])).await;
    node.end(Signal::KILL).await;
    sleep(Duration::from_secs(7)).await;
    node.revive().await;
    sleep(Duration::from_secs(1)).await;
    node.store(about(["back"])).await;
    assert_eq!(wait_for_changes(&node, 1).await[0]["processed"]["subject"], "quiet/gone");
    node.store(about(["gone"])).await;
    until("it to resolve", async || {
        changes(&node).await.iter().any(|change| change["raw"]["payload"]["state"] == "resolved")
    })
    .await;
}

async fn an_event_that_waits_in_the_queue_is_no_silence(mut site: Site) {
    use throughline::broker::Message;
    let node = site.configure("alerts.quiet = { by = 'subject', silent_for = '3s' }").node().await;
    node.store(about(["sending", "silent"])).await;
    // The worker waits five seconds for the event that this claims to follow.
    let mut blocker = Message::empty_pack();
    blocker.properties = blocker.properties.with("x-follows", Some(uuid::Uuid::new_v4()));
    site.backend().await.broker.publish(&[blocker]).await.unwrap();
    let sending = async {
        loop {
            Reply::try_of(
                node.request(reqwest::Method::POST, "/events").body(about(["sending"]).to_string()),
            )
            .await
            .unwrap()
            .expect(202);
            sleep(Duration::from_millis(200)).await;
        }
    };
    let found =
        tokio::select! { found = wait_for_changes(&node, 1) => found, never = sending => never };
    assert_eq!(column(&found, "/processed/subject"), json!(["quiet/silent"]));
}

async fn an_alert_is_changed_backed_up_and_deleted(site: Site) {
    let mut node = site.node().await;
    node.store(errors("before", 9)).await;
    let settings = json!({ "by": "source", "above": 20, "window": "1h" });
    node.put("/alerts/a", &settings).await.expect(201);
    node.store(errors("api", 21)).await;
    node.store(Value::from_iter((0..2000).map(|n| with(app("a"), "source", n.to_string())))).await;
    until("the limit to be met", async || {
        node.get("/alerts/a").await.json["keyLimitReachedAt"].is_string()
    })
    .await;
    let changed = node.put("/alerts/a", with(settings.clone(), "above", 30)).await.expect(200);
    assert_eq!(json!([changed["firing"], changed["keys"]]), json!([["api"], 2000]));
    wait_for_changes(&node, 1).await;
    node.stop().await;

    let copy = Site::embedded();
    import(&copy, &site.run(&["export"]).await.stdout, &[]).await.expect(0, &[]);
    let node = copy.node().await;
    assert_eq!(node.get("/alerts/a").await.json["firing"], json!(["api"]));
    node.put("/alerts/a", with(settings, "by", "type")).await.expect(200);
    assert_eq!(
        column(&wait_for_changes(&node, 2).await, "/raw/payload/state"),
        json!(["firing", "resolved"])
    );
    node.delete("/alerts/a").await.expect(204);
    node.get("/alerts/a").await.problem(404, "no alert");
}

async fn wrong_settings_are_refused(mut site: Site) {
    let node = site.configure("alerts.file.silent_for = '1h'").node().await;
    for (settings, pointer) in [
        (json!({}), "/above"),
        (json!({ "above": 1 }), "/window"),
        (json!({ "above": -1, "window": "1m" }), "/above"),
        (json!({ "above": 1, "window": "0s" }), "/window"),
        (json!({ "above": 1, "window": "1m", "silent_for": "1m" }), "/silent_for"),
        (json!({ "silent_for": "1m", "by": "region" }), "/by"),
        (json!({ "silent_for": "1m", "filter": { "type": "*a" } }), "/filter/type"),
    ] {
        assert_eq!(
            node.put("/alerts/a", &settings).await.expect(422)["errors"][0]["pointer"],
            pointer,
            "{settings}"
        );
    }
    node.put("/alerts/file", json!({ "silent_for": "1m" })).await.problem(409, "file");
    node.delete("/alerts/file").await.problem(409, "file");
    site.configure("alerts.a = { above = 1, by = 'source' }")
        .run(&["check"])
        .await
        .expect(78, &["alerts.a.window"]);
}

async fn send_until_it_fires(node: &Client, name: &str) {
    until("the alert to fire", async || {
        node.store(app("a")).await;
        node.get(&format!("/alerts/{name}")).await.expect(200)["firing"] == json!([null])
    })
    .await;
}

async fn an_alert_whose_put_has_raced_a_delete_fires(site: Site) {
    let node = site.node().await;
    node.put("/alerts/a", json!({ "above": 0, "window": "1h" })).await.expect(201);
    // The DELETE's second step comes after both of the PUT's.
    site.set_state("alert-progress:a", None).await;
    send_until_it_fires(&node, "a").await;
    node.delete("/alerts/a").await.expect(204);
    node.delete("/alerts/a").await.expect(404);
}

async fn a_damaged_alert_is_shown_as_such_beside_the_others_and_can_be_put_again(site: Site) {
    let (mut node, settings) = (site.node().await, json!({ "above": 0, "window": "1h" }));
    for name in ["a", "b", "c"] {
        node.put(&format!("/alerts/{name}"), &settings).await.expect(201);
    }
    node.stop().await;
    site.set_state("alert:a", Some("{")).await;
    site.set_state("alert-progress:b", Some("{")).await;
    node.revive().await;

    let listed = node.get("/alerts").await.expect(200);
    let is_damaged = items(&listed["data"]).iter().map(|alert| alert["error"].is_string());
    assert_eq!(Vec::from_iter(is_damaged), [true, true, false]);
    node.wait_for_logged("an alert is damaged", 2).await;
    send_until_it_fires(&node, "c").await;
    for name in ["a", "b"] {
        node.put(&format!("/alerts/{name}"), &settings).await.expect(200);
        send_until_it_fires(&node, name).await;
    }
}
